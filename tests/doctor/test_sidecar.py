import os
import signal
import subprocess
import sys

import psutil
import pytest

from mtflms.doctor import watcher
from mtflms.doctor.host import Memory, OomKills
from mtflms.doctor.logs import diagnose_file, diagnose_text
from mtflms.findings import Finding
from mtflms.report import store
from mtflms.report.model import Report
from tests.doctor import examples as logs
from tests.doctor.test_host import GIB
from tests.processes import environment

RUN = """
import faulthandler, os, resource, signal, sys, time, psutil
from mtflms.doctor.sidecar import watch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGINT, signal.default_int_handler)
log = open("run.log", "a", buffering=1)
faulthandler.enable(log)
try:
    with watch("mtflms", "run.log"):
        print(psutil.Process().children()[0].pid, flush=True)
        exec(sys.stdin.read())
except KeyboardInterrupt:
    sys.exit(130)
"""


def run_watched(folder, code, before=lambda: None):
    """Returns the run's status and stderr. The pipes reach their end only when the watcher has let go of them too."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", RUN]
    with subprocess.Popen(command, cwd=folder, env=environment(), text=True, start_new_session=True, **pipes) as run:
        sidecar = psutil.Process(int(run.stdout.readline()))
        before()
        stderr = run.communicate(code, timeout=60)[1]
    while sidecar.is_running() and sidecar.status() != psutil.STATUS_ZOMBIE:
        psutil.wait_procs([sidecar], timeout=0.05)
    return run.returncode, stderr


def codes(folder):
    return [finding.code for finding in store.read(folder / "mtflms/report.json").findings]


@pytest.mark.parametrize(
    ("code", "status"),
    [("pass", 0), ("sys.exit(4)", 4), ("os._exit(0)", 0), ("os.killpg(0, signal.SIGINT); time.sleep(60)", 130)],
)
def test_a_run_that_ends_by_itself_or_by_ctrl_c_leaves_no_trace(tmp_path, code, status):
    assert run_watched(tmp_path, code) == (status, "")
    assert not (tmp_path / "mtflms").exists()


def test_a_killed_run_is_explained_in_its_report(tmp_path):
    report = Report(findings=(Finding("earlier", "warning", "Kept."),), planning_seconds=2.0)
    status, stderr = run_watched(
        tmp_path, "os.killpg(0, signal.SIGKILL)", before=lambda: store.write(report, str(tmp_path / "mtflms"))
    )
    assert status == -signal.SIGKILL
    assert "[killed] Something sent the run SIGKILL" in stderr
    assert codes(tmp_path) == ["killed", "earlier"]
    assert logs.answer_of(diagnose_file(tmp_path / "run.log")) == "killed"
    assert store.read(tmp_path / "mtflms/report.json").planning_seconds == 2.0


def test_an_abort_is_explained_by_this_runs_log_and_not_by_an_earlier_runs_files(tmp_path):
    (tmp_path / "run.log").write_text(logs.STALE)
    store.write(Report(findings=(Finding("earlier", "warning", "Another run's."),)), str(tmp_path / "mtflms"))
    os.utime(tmp_path / "mtflms/report.json", (0, 0))
    _, stderr = run_watched(tmp_path, "log.write('Unable to find a suitable algorithm\\n'); os.abort()")
    assert "line 2: Unable to find" in stderr
    assert codes(tmp_path) == ["workspace_oom", "crashed"]


def test_a_death_is_noticed_while_a_forked_worker_lives_on(tmp_path):
    code = """
if not os.fork():
    os.close(1), os.close(2)
    for _ in range(600):
        if os.path.exists("mtflms/report.json"): break
        time.sleep(0.1)
    else: open("gave-up", "w")
    os._exit(0)
os.kill(os.getpid(), signal.SIGSEGV)
"""
    run_watched(tmp_path, code)
    assert codes(tmp_path) == ["crashed"]
    assert not (tmp_path / "gave-up").exists()


def death(status=-signal.SIGKILL, resident_gib=1, before=(0, 0), after=(0, 0)):
    memory = Memory(64 * GIB, (8 - resident_gib) * GIB, 8 * GIB)
    return watcher.Death(status, resident_gib * GIB, memory, OomKills(*before), OomKills(*after))


@pytest.mark.parametrize(
    ("end", "code", "words"),
    [
        (death(after=(1, 1)), "host_killed", "OOM killer"),
        (death(None, after=(1, 1)), "host_killed", "OOM killer"),
        (death(before=(None, 3), after=(None, 4)), "host_killed", "OOM killer"),
        (death(resident_gib=8, before=(None, None), after=(None, None)), "host_killed", "most likely"),
        (death(after=(0, 1)), "killed", "SIGKILL"),
        (death(-signal.SIGTERM, after=(1, 1)), "killed", "SIGTERM"),
        (death(None), "killed", "does not say"),
        (death(-signal.SIGSEGV), "crashed", "SIGSEGV"),
        (death(3), "crashed", "exit status 3"),
    ],
)
def test_the_oom_killer_is_told_from_a_plain_kill(end, code, words):
    (finding,) = watcher.explain_death(end, ())
    assert finding.code == code
    assert words in finding.message


def test_an_oom_kill_keeps_only_the_lines_that_may_have_led_to_it():
    in_log = diagnose_text(logs.GPU + logs.COLOCATED + logs.PINNED).findings
    assert [f.code for f in watcher.explain_death(death(after=(1, 1)), in_log)] == ["host_killed", "pinned_host_oom"]


def test_a_crash_is_told_once_with_its_line():
    in_log = diagnose_text(logs.TRAINING + "F0102 03:04:05.678 99 op.cc:7] Bad rank").findings
    for status in (-signal.SIGABRT, None):
        (finding,) = watcher.explain_death(death(status), in_log)
        assert (finding.code, finding.evidence) == ("crashed", ("line 3: Bad rank",))


def test_an_error_that_the_run_survived_does_not_make_a_kill_a_crash():
    (finding,) = watcher.explain_death(death(None), diagnose_text(logs.TRAINING + "The upload failed").findings)
    assert finding.code == "killed"
