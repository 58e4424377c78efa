"""The sidecar's own process: it samples the run's memory, and speaks only if the run dies. See `sidecar.watch`."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import select
import signal
import struct
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mtflms.doctor import host
from mtflms.doctor.child import signal_name
from mtflms.doctor.codes import ENDINGS, FIXES, FOLLOWS_FROM
from mtflms.doctor.logs import diagnose_end_of_run
from mtflms.doctor.view import render_findings
from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.units import format_size

_SAMPLE_SECONDS = 0.5
_DRAIN_SECONDS = 0.1  # The run's last words may still be in a pipe, on their way to the log.
_SAMPLES_KEPT = 6
_NEARLY_FULL = 0.9
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # Linux 6.15 and later.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass(frozen=True)
class Run:
    pid: int
    report_dir: str
    mode: Literal["train", "eval", "infer"]
    log_path: str | None
    log_start_bytes: int
    started: float
    oom_kills: tuple[int | None, int | None]


@dataclass(frozen=True)
class Death:
    """`status` is an exit status, or minus a signal, or None if unknown. The rest is from just before."""

    status: int | None
    resident_bytes: int
    memory: host.Memory
    kills_before: host.OomKills
    kills_after: host.OomKills


def main(run: Run) -> None:
    death = _wait_for_death(run)
    if death is None or death.status == 0:
        return
    time.sleep(_DRAIN_SECONDS)
    findings = explain_death(death, diagnose_end_of_run(run.log_path, run.log_start_bytes).findings)
    text = f"\nmtflms: the run died.{render_findings(findings)}\n".encode()
    with contextlib.suppress(OSError):  # Whoever read the run's output may have gone with it.
        os.write(2, text)
    if run.log_path:
        with contextlib.suppress(OSError), Path(run.log_path).open("ab") as log:
            log.write(text)
    _add_to_report(run, findings)


def _wait_for_death(run: Run) -> Death | None:
    """Returns None if the run lives on as another program."""
    try:
        pidfd = os.pidfd_open(run.pid)
    except (AttributeError, OSError):
        pidfd = None
    # A neighbour's death an hour ago must not count, so the counters are compared with those of a moment ago.
    kills = deque([host.OomKills(*run.oom_kills)], _SAMPLES_KEPT)
    resident_bytes, memory = 0, host.memory()
    # The pipe closes when the run dies, unless a forked worker still holds it: then this process is orphaned instead.
    while os.getppid() == run.pid:
        if resident_kib := host.read_counters(Path(f"/proc/{run.pid}/status")).get("VmRSS"):
            resident_bytes, memory = resident_kib * 1024, host.memory()
            kills.append(host.oom_kills())
        if select.select([sys.stdin], [], [], _SAMPLE_SECONDS)[0]:
            break
    status, deadline = _status(run.pid, pidfd), time.monotonic() + 1
    while (
        status is None
        and time.monotonic() < deadline
        and (os.getppid() == run.pid or Path(f"/proc/{run.pid}").exists())
    ):
        time.sleep(0.005)
        status = _status(run.pid, pidfd)
    if status is None and os.getppid() == run.pid and "VmRSS" in host.read_counters(Path(f"/proc/{run.pid}/status")):
        return None
    return Death(
        _status(run.pid, pidfd) if status is None else status, resident_bytes, memory, kills[0], host.oom_kills()
    )


def _status(pid: int, pidfd: int | None) -> int | None:
    """Only a parent is told how a process ended. Others can read it until the parent asks, or later from a pidfd."""
    fields = host.read_kernel_file(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    if len(fields) >= 50 and (int(fields[49]) or fields[0] == "Z"):
        with contextlib.suppress(ValueError):
            return os.waitstatus_to_exitcode(int(fields[49]))
    if pidfd is not None:
        with contextlib.suppress(OSError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            known, status = struct.unpack("Q52xi", info)
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None


def explain_death(death: Death, in_log: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Returns how the run ended, then whatever in its log may have led there."""
    ending = _ending(death, crashed=any(finding.code == "crashed" for finding in in_log))
    last_words = tuple(quote for found in in_log if found.code == ending.code for quote in found.evidence)
    ending = dataclasses.replace(ending, evidence=(*ending.evidence, *last_words))
    in_log = tuple(found for found in in_log if found.code not in ENDINGS)
    if ending.code == "crashed":
        return (*(found for found in in_log if found.severity == "fatal"), ending)
    related = FOLLOWS_FROM.get(ending.code, ())
    before = (found for found in in_log if found.code in related and found.fix)
    return (ending, *(dataclasses.replace(found, severity="warning") for found in before))


def _ending(death: Death, crashed: bool) -> Finding:
    before, after, memory = death.kills_before, death.kills_after, death.memory
    limit = "its cgroup's limit" if memory.ceiling_bytes < memory.total_bytes else "the machine's RAM"
    size = f"It last held {format_size(death.resident_bytes)}; {limit} is {format_size(memory.ceiling_bytes)}."
    evidence: tuple[str, ...] = (size,) if death.resident_bytes else ()
    if death.status in (None, -signal.SIGKILL):
        # A cgroup counts its own victims, whoever ran short. The machine's count may be of any process.
        counts = (
            (before.in_cgroup, after.in_cgroup)
            if after.in_cgroup is not None
            else (before.on_machine, after.on_machine)
        )
        was_full = (
            max(death.resident_bytes, memory.ceiling_bytes - memory.available_bytes)
            > _NEARLY_FULL * memory.ceiling_bytes
        )
        if counts[0] is not None and counts[1] is not None:
            if counts[1] > counts[0]:
                proof = f"The kernel's oom_kill count rose from {counts[0]} to {counts[1]}."
                message = "The host ran out of RAM, and the kernel's OOM killer ended the run."
                return Finding("host_killed", "fatal", message, FIXES["host_killed"], (proof, *evidence))
            evidence = ("The kernel's oom_kill count did not rise.", *evidence)
        if was_full:  # Also how earlyoom, systemd-oomd and some schedulers act, which the kernel does not count.
            message = "The run was killed with the host's RAM nearly full, most likely for want of it."
            return Finding("host_killed", "fatal", message, FIXES["host_killed"], evidence)
    if death.status is None and not crashed:
        message = "The run was killed or crashed, and the system does not say which. RAM was not short."
        return Finding(
            "killed", "fatal", message, "See the exit status: above 128, it is 128 plus the signal.", evidence
        )
    if death.status is None or death.status > 0 or -death.status in _CRASHES:
        how = (
            ""
            if death.status is None
            else f" with exit status {death.status}"
            if death.status > 0
            else f" with {signal_name(-death.status)}"
        )
        fix = "Read the last lines of the log. To check the installation: mtflms doctor"
        return Finding("crashed", "fatal", f"The run crashed{how}, outside Python's control.", fix)
    message = f"Something sent the run {signal_name(-death.status)}: a user, a scheduler or a time limit."
    return Finding("killed", "fatal", message, FIXES["killed"], evidence)


def _add_to_report(run: Run, findings: tuple[Finding, ...]) -> None:
    # Imported late, to keep the watcher small while the run needs the memory.
    from mtflms.report import store
    from mtflms.report.model import Report

    path, report = store.report_path(run.report_dir, run.mode), Report(mode=run.mode)
    with contextlib.suppress(OSError, ConfigError):
        if path.stat().st_mtime >= run.started - 0.02:  # A file's clock is coarser. An older report is another run's.
            report = store.read(path)
    store.write(dataclasses.replace(report, findings=(*findings, *report.findings)), run.report_dir)
