"""What `make bench-card` has measured so far, and the files in which it is kept."""

from __future__ import annotations

import dataclasses
import json
import re
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import paired
from benchmarks.card_runs import Run
from mtflms.files import write_atomically
from mtflms.units import MIB

COSTS_FORMAT = 2
DONE = "done"
_HEADER = ["workload", "way", "card", "peak", "ms a step", "slowdown (90% interval)", "rounds", "losses differ by"]
_HEADER += ["predicted ms", "predicted slowdown", "predicted peak", "to host", "recomputed", "result"]


@dataclass
class Row:
    run: Run
    state: str = "waiting"  # Its stage, DONE, or why it failed.
    pid: int | None = None
    card_mib: int | None = None
    peak_bytes: int | None = None
    losses: list[float] = field(default_factory=list)
    loss_gap: float | None = None  # The largest, relative to the reference's.
    seconds: list[float] = field(default_factory=list)  # Of each step but those that warm up.
    rounds: list[tuple[float, float]] = field(default_factory=list)  # Its own seconds, and the reference's.
    plan: dict[str, float] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def step_seconds(self) -> float | None:
        seconds = [own for own, _ in self.rounds] or self.seconds
        return statistics.median(seconds) if seconds else None

    def summary(self) -> dict[str, Any]:
        slowdown = paired.slowdown(self.rounds)
        return {
            "how": self.run.how,
            "card_mib": self.card_mib,
            "peak_bytes": self.peak_bytes,
            "step_seconds": self.step_seconds,
            "slowdown": slowdown and slowdown._asdict(),
        }

    def cells(self) -> list[str]:
        def shown(value: float | None, unit: float, style: str) -> str:
            return "" if value is None else format(value / unit, style)

        plan = self.plan
        return [
            *(f"`{self.run.workload}`", self.run.how, shown(self.card_mib, 1, ",.0f")),
            *(shown(self.peak_bytes, MIB, ",.0f"), shown(self.step_seconds, 1e-3, ",.1f")),
            *(str(paired.slowdown(self.rounds) or ""), str(len(self.rounds) or ""), shown(self.loss_gap, 1, ".0e")),
            shown(plan.get("predicted_seconds"), 1e-3, ",.1f"),
            shown(plan.get("predicted_seconds"), plan.get("stock_seconds", 1), ".2f"),
            *(shown(plan.get(f"{name}_bytes"), MIB, ",.0f") for name in ("predicted_peak", "to_host", "recomputed")),
            self.state.replace("|", "/"),
        ]


class Results:
    """Each file is replaced whole whenever it changes, so a kill at any moment leaves all that was measured."""

    def __init__(self, folder: Path, runs: list[Run]) -> None:
        self.folder, self.rows = folder, [Row(run) for run in runs]
        self.card: dict[str, Any] = {}
        self.card_costs: dict[str, Any] = {}
        self.steps: dict[str, dict[str, Any]] = {}
        self._date, self._log = time.strftime("%Y-%m-%d"), ""

    def heading(self) -> str:
        if not self.card:
            return "The card has not been checked."
        versions = ", ".join(f"{name} {version}" for name, version in self.card["versions"].items())
        times = "Times are emulated" if self.card["emulated"] else "Times are measured"
        return f"{self.card['description']}; {versions}; {self._date}.\n{times}, or predicted. Sizes are in MiB."

    def table(self) -> str:
        lines = (_HEADER, ["---"] * len(_HEADER), *(row.cells() for row in self.rows))
        return f"{self.heading()}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)

    def write(self) -> None:
        rows = [dataclasses.asdict(row) | row.summary() | {"run": str(row.run)} for row in self.rows]
        write_atomically(self.folder / "rows.json", json.dumps({"card": self.card, "date": self._date, "rows": rows}))
        write_atomically(self.folder / "table.md", self.table())
        if self.steps:
            write_atomically(self.folder / "costs.json", self._costs())

    def log(self, title: object, text: str) -> None:
        self._log += f"==== {title}\n{text}\n"
        write_atomically(self.folder / "log.txt", self._log)

    def _costs(self) -> str:
        """Made to be committed: one op a line, to four digits. The whole steps are there to judge a replay by."""
        steps = {
            workload: {"measured": [row.summary() for row in self.rows if _is_measured(row, workload)], **step}
            for workload, step in self.steps.items()
        }
        costs = {"format": COSTS_FORMAT, "date": self._date, "card": self.card, **self.card_costs, "steps": steps}
        rounded = json.loads(json.dumps(costs), parse_float=lambda text: float(f"{float(text):.4g}"))
        return (
            re.sub(r'\{\s+("count": \d+,)\s+(\S+ \S+)\s+(\S+ \S+)\s+\}', r"{\1 \2 \3}", json.dumps(rounded, indent=1))
            + "\n"
        )


def _is_measured(row: Row, workload: str) -> bool:
    return row.run.workload == workload and row.step_seconds is not None
