"""The resident memory of whole runs, against what `plan` says of it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import commands
from mtflms.units import MIB

TABLES = ("host_memory",)

# Each is a card, and the command that trains up to a step.
_RUNS: dict[str, tuple[int, Callable[[int], list[str]]]] = {
    "`t5-mini`, 8 x (256, 64)": (400, lambda step: commands.t5("t5-mini", 8, 256, 64, step)),
    "T5-small, 4 x (512, 128)": (900, lambda step: commands.t5("t5-small", 4, 512, 128, step)),
    "T5-large, 1 x (128, 32)": (1280, lambda step: commands.t5("t5-large", 1, 128, 32, step)),
    "BERT-large, Adam, 2 x 128": (1536, lambda step: commands.bert(2, 128, step)),
}


def _mtflms(card_mib: int, words: Sequence[str], folder: Path) -> tuple[str, int]:
    """Returns what it prints, and its peak resident memory."""
    with (folder / "stdout").open("w") as stdout:
        command = [sys.executable, "-m", "mtflms", f"--softgpu={card_mib}MiB", *words]
        child = subprocess.Popen(command, cwd=folder, stdout=stdout)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode == 0, command
    return (folder / "stdout").read_text(), usage.ru_maxrss << 10


def row(name: str) -> list[str]:
    card_mib, command = _RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        commands.write_inputs(Path(folder), for_bert=command(1)[0] == "run")
        said = json.loads(_mtflms(card_mib, ["plan", "--json", *command(2)], Path(folder))[0])["host_bytes"]
        peaks = [_mtflms(card_mib, command(step), Path(folder))[1] for step in (2, 4)]
    return [name, f"{card_mib:,}", *(f"{size / MIB:,.0f}" for size in (said, *peaks)), f"{max(peaks) / said:.2f}"]


def host_memory() -> list[list[str]]:
    header = ["run", "card", "`plan` says", "from scratch", "from its checkpoint", "the larger / `plan`'s"]
    return [header, *map(row, _RUNS)]
