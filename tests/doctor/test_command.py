import gzip
import io
import json
import subprocess
import sys

import pytest

from mtflms.cli.main import main
from mtflms.doctor import view
from mtflms.doctor.diagnosis import Diagnosis
from tests.doctor import examples as logs
from tests.processes import environment, mtflms_command, run


@pytest.mark.parametrize(
    ("log", "verdict", "status"),
    [(logs.TRAINING, "healthy", 0), (logs.SKIPPED, "problem", 1), ("hello", "undetermined", 0)],
)
def test_json_and_exit_status(tmp_path, capsys, log, verdict, status):
    (tmp_path / "run.log.gz").write_bytes(gzip.compress(log.encode()))
    assert main(["doctor", str(tmp_path / "run.log.gz"), "--json"]) == status
    answer = json.loads(capsys.readouterr().out)
    assert answer["verdict"] == verdict
    assert set(answer["findings"][0]) == {"code", "severity", "message", "fix", "evidence"}


def test_standard_input_gets_the_cause_its_line_and_the_fix(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((logs.GPU + logs.oom()).encode())))
    assert main(["doctor", "-"]) == 1
    text = capsys.readouterr().out
    assert text.startswith("Verdict: problem (device_oom)")
    assert "line 2: OOM when allocating" in text
    assert "fix: Train within" in text


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent\x1b[2J.log"], "Cannot read absent.log: No such file"),
        (["."], "Is a directory"),
        ([sys.executable], "binary file"),
        (["--timeout=nan"], "--timeout is nan"),
        (["--timeout=0"], "--timeout is 0"),
    ],
)
def test_bad_input_exits_with_2(capsys, args, words):
    assert main(["doctor", *args]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("args", "code"), [(["run.log"], "missing_cuda_libraries"), ([], "tensorflow_broken")])
def test_it_answers_with_no_tensorflow_installed(tmp_path, args, code):
    (tmp_path / "run.log").write_text(logs.SKIPPED)
    program = "import sys; sys.modules['tensorflow'] = None; from mtflms.cli.main import main; sys.exit(main())"
    done = run([sys.executable, "-c", program, "doctor", "--json", *args], cwd=tmp_path).expect(1)
    assert json.loads(done.stdout)["findings"][0]["code"] == code


def test_a_reader_that_leaves_early_causes_no_traceback():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(mtflms_command("doctor", "-"), env=environment(), **pipes) as doctor:
        doctor.stdout.close()
        doctor.stdin.write(logs.SKIPPED.encode())
        doctor.stdin.close()
        assert (doctor.stderr.read(), doctor.wait()) == (b"", 1)


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize(
    "line",
    [
        "job.sh: line 4: 9120 Killed    python fit.py --password {0} --data=https://me:{0}@files.example/a",
        "--api_key=" + "{0}" * 40 + " Dst tensor is not initialized",
        "upload with token={0} failed",
    ],
)
def test_no_secret_in_a_log_is_printed(tmp_path, capsys, line, flags):
    (tmp_path / "run.log").write_text(logs.TRAINING + line.format("Zq8vTr4wLm"))
    main(["doctor", str(tmp_path / "run.log"), *flags])
    text = capsys.readouterr().out
    assert "line 3: " in text
    assert "Zq8vTr4wLm" not in text


def test_no_secret_in_the_machines_table_is_printed():
    diagnosis = Diagnosis.of([], works=True, table=[("CUDA_VISIBLE_DEVICES", "'https://me:Zq8vTr4wLm@files.example'")])
    for text in (diagnosis.to_json(), view.render(diagnosis)):
        assert "files.example" in text
        assert "Zq8vTr4wLm" not in text
