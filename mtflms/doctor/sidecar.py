"""A watcher process beside a training run, which explains a death that the run cannot report itself."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from mtflms.doctor import host
from mtflms.doctor.child import python_command


@contextlib.contextmanager
def watch(
    report_dir: str | Path, log_path: str | Path | None = None, mode: str = "train", stderr: int | None = None
) -> Iterator[None]:
    """Watches this process while the block runs.

        with watch(f"{model_dir}/mtflms", log_path):
            train()

    Leaving the block in any way, an exception or Ctrl-C included, ends the watcher in silence. If the process dies
    inside it (SIGKILL, SIGSEGV, abort), the watcher prints a diagnosis, adds it to the log and to the `mode` report in
    `report_dir`, and exits. It reads what is written to `log_path` from now on, so open that file first. It prints to
    the descriptor `stderr`, by default this process's own: enter the block before redirecting that to a pipe which this
    process reads. If the watcher cannot start, the run goes on without it.
    """
    log = Path(log_path).absolute() if log_path is not None else None
    kills = host.oom_kills()
    run = {
        "pid": os.getpid(),
        "report_dir": str(report_dir) if "://" in str(report_dir) else str(Path(report_dir).absolute()),
        "mode": mode,
        "log_path": log and str(log),
        "log_start_bytes": log.stat().st_size if log and log.is_file() else 0,
        "started": time.time(),
        "oom_kills": (kills.in_cgroup, kills.on_machine),
    }
    try:
        watcher = subprocess.Popen(
            python_command(f"from mtflms.doctor import watcher; watcher.main(watcher.Run(**{run!r}))"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,  # Out of reach of Ctrl-C, and of a kill that is sent to the run's process group.
        )
    except OSError:
        watcher = None
    try:
        yield
    finally:
        if watcher and os.getpid() == run["pid"]:  # A forked worker that unwinds does not speak for the run.
            watcher.kill()
            watcher.communicate()
