"""Runs a probe in a child process, so that the doctor still answers when the probe crashes or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import IO, Any

from mtflms.units import MIB


@dataclass(frozen=True)
class Outcome:
    """How a probe ended, and what it said."""

    facts: dict[str, Any]  # All that it reported before it ended.
    output: str
    status: int | None  # None if it ran out of time.
    limit_seconds: float

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"gave no answer in {self.limit_seconds:g} s"
        return f"crashed with {signal_name(-self.status)}" if self.status < 0 else f"failed (exit status {self.status})"


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def python_command(code: str) -> list[str]:
    """Returns a command that runs `code` with this process's own import path."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!r}\n{code}"]


def run_probe(code: str, limit_seconds: float) -> Outcome:
    """Runs Python `code`, which reports by calling `tell(name=value)` with values that JSON can hold."""
    # Files, not pipes: a grandchild that keeps a pipe open would keep the doctor waiting.
    with tempfile.TemporaryFile() as answers, tempfile.TemporaryFile() as output:
        prologue = (
            "import faulthandler, json, os\n"
            "faulthandler.enable()\n"
            f"faulthandler.dump_traceback_later({limit_seconds * 0.9})\n"
            f"def tell(**facts): os.write({answers.fileno()}, json.dumps(facts).encode() + b'\\n')\n"
        )
        child = subprocess.Popen(
            python_command(f"{prologue}{code}\nos._exit(0)"),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[answers.fileno()],
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "NO_GCE_CHECK": "true"},
            start_new_session=True,
        )
        try:
            status = child.wait(limit_seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in the driver cannot be killed.
                    child.wait(2)
        facts: dict[str, Any] = {}
        for line in _tail(answers).split("\n")[:-1]:
            facts |= json.loads(line)
        return Outcome(facts, _tail(output), status, limit_seconds)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - MIB))
    return file.read().decode(errors="replace")
