"""The frame around any launcher: what reaches the terminal, what goes to the log, and what a failure leaves."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import types

import pytest

from mtflms.cli.main import main
from mtflms.launcher import progress
from mtflms.redaction import MASK, of_process
from mtflms.report.model import Device, Report
from mtflms.runtime import journal
from tests import processes

NOISE = """
    os.write(2, b"2024-01-02 03:04:05.678901: I tensorflow/a.cc:1] native news\\nthat goes on\\n")
    os.write(2, b"2024-01-02 03:04:05.678901: E xla/b.cc:2] Unable to register cuDNN factory: twice\\n")
    logging.getLogger("tensorflow").warning("python worry")
    warnings.warn("old api")
"""
HIDDEN = ("native news", "that goes on", "cuDNN factory", "python worry", "old api")


def launch(folder, *bodies, verbose=False):
    body = textwrap.indent("".join(map(textwrap.dedent, bodies)), "    ")
    head = "import logging, os, sys, warnings\nfrom mtflms.launcher.launch import launched\n"
    return processes.run_python(f"{head}with launched(sys.argv[1], {verbose}):\n{body}", folder)


def logged(folder):
    """The log, less the command, which quotes the program."""
    log = (folder / "mtflms/run.log").read_text()
    return re.sub(rf"(?s)mtflms: the command: .*?{re.escape(str(folder))}", "", log)


def test_noise_goes_to_the_log_and_errors_to_both(tmp_path):
    errors = """
        os.write(2, b"E0000 00:00:17.1 5 c.cc:3] native fault\\nin two lines\\n")
        logging.getLogger("absl").error("python fault")
        print("the user's own words", file=sys.stderr)
    """
    stderr = launch(tmp_path, NOISE, errors).expect(0).stderr
    assert not any(text in stderr for text in HIDDEN)
    assert all(text in stderr for text in ("native fault", "in two lines", "python fault", "own words"))
    assert all(text in logged(tmp_path) for text in (*HIDDEN, "native fault", "python fault"))


def test_verbose_shows_it_all(tmp_path):
    stderr = launch(tmp_path, NOISE, verbose=True).expect(0).stderr
    assert all(text in stderr for text in HIDDEN)


def test_a_crash_shows_its_last_words(tmp_path):
    crash = """
        import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.write(2, b"2024-01-02 03:04:05.678901: W tensorflow/a.cc:1] hmm\\nsome unheard-of last words")
        os.abort()
    """
    assert "some unheard-of last words" in launch(tmp_path, crash).expect(-signal.SIGABRT).stderr


def test_an_unknown_exception_keeps_its_traceback_and_leaves_a_report(tmp_path):
    stderr = launch(tmp_path, "{}['key']").expect(1).stderr
    assert "KeyError: 'key'" in stderr
    assert "KeyError" in json.loads((tmp_path / "mtflms/report.json").read_text())["findings"][0]["message"]


def test_no_secret_reaches_the_terminal_the_log_or_the_report(tmp_path):
    (tmp_path / "a.gin").write_text("login.password = %WORD")
    body = """
        import gin
        from mtflms.launcher.launch import gin_loading, load_gin
        login = gin.configurable("login")(lambda password=None: password)
        load_gin(gin_loading.Loader(), [sys.argv[1] + "/a.gin"], [sys.argv[4].partition("=")[2]])
        given = f"{sys.argv[3]} {os.environ['HF_TOKEN']}"
        os.write(2, f"E0000 00:00:17.1 5 c.cc:3] native fault {given}\\n".encode())
        logging.getLogger("absl").error("python fault %s %s", given, login())
        raise OSError(f"refused {given} {login()}")
    """
    program = tmp_path / "program.py"
    program.write_text(
        "import logging, os, sys\nfrom mtflms.launcher.launch import launched\nfrom mtflms import MtflmsError\n"
        f"try:\n  with launched(sys.argv[1], False):{body}\nexcept MtflmsError as error:\n  sys.exit(str(error))"
    )
    args = ["--password", "MADEUP1", "--gin_param=WORD='MADEUP2'", "--max_tokens=7"]
    stderr = processes.run([sys.executable, program, tmp_path, *args], env={"HF_TOKEN": "MADEUP3"}).expect(1).stderr
    texts = {"terminal": stderr} | {path.name: path.read_text() for path in (tmp_path / "mtflms").iterdir()}
    assert not [name for name, text in texts.items() if "MADEUP" in text]
    for name in ("terminal", "run.log"):
        assert all(f"{words} {MASK} {MASK}" in texts[name] for words in ("native fault", "python fault", "refused"))
    assert all("--max_tokens=7" in texts[name] for name in ("run.log", "report.json", "report.html"))


@pytest.mark.parametrize(
    "command",
    [
        "--token=MADEUP1 run",
        "convert a b --token MADEUP2",
        "convert https://me:MADEUP3@example.org/a b",
        "plan --model t5-small --password MADEUP4",
        "run --secret=MADEUP5 a.py",
    ],
)
def test_a_wrong_command_is_quoted_without_its_secret(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(command.split()))
    of_process.cache_clear()
    stderr = capsys.readouterr().err
    assert MASK in stderr
    assert "MADEUP" not in stderr


def test_a_command_that_was_copied_from_a_report_does_not_run(capsys):
    assert main(["run", "absent.py", "--password", MASK]) == 2
    assert f"a mask where a secret was: --password {MASK}" in capsys.readouterr().err


def test_the_last_lines_speed_leaves_out_the_last_save(capsys, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    hook = progress.ProgressHook(None, 4, None, 3)
    for clock.now in (1.0, 2.0, 3.0):
        hook.after_run(types.SimpleNamespace(session=None), types.SimpleNamespace(results=1.0))
    clock.now = 100.0
    hook.end(None)
    assert "step 3/3  loss 1  4.0 examples/s" in capsys.readouterr().err


def test_the_last_lines_peak_is_the_trainings_after_an_evaluation(capsys):
    for mode, peak_bytes in (("train", 8 << 20), ("eval", 2 << 20)):
        journal.publish(Report(mode=mode, devices=(Device("GPU:0", measured_peak_bytes=peak_bytes),)), None)
    hook = progress.ProgressHook(None, 4, None, 1)
    hook.after_run(types.SimpleNamespace(session=None), types.SimpleNamespace(results=1.0))
    assert "peak 8.00 MiB" in capsys.readouterr().err


def test_a_terminal_gets_a_bar():
    code = """
import types
from mtflms.launcher.progress import ProgressHook
hook = ProgressHook(None, 4, None, 3)
for loss in (3.0, 2.0, 1.0):
    hook.after_run(types.SimpleNamespace(session=None), types.SimpleNamespace(results=loss))
hook.end(None)
"""
    ours, theirs = pty.openpty()
    env = processes.environment(TERM="xterm", COLUMNS=120)
    subprocess.run([sys.executable, "-c", code], stderr=theirs, env=env, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "step 3/3" in shown
    assert "examples/s" in shown
    assert "━" in shown
