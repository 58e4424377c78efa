"""What one side of a verification is asked to do, and what it leaves behind."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mtflms.files import write_atomically

# The planned step, the stock step on the card, or the stock step on the CPU.
Side = Literal["mtflms", "stock", "cpu"]

_NAME = "record.json"


@dataclass(frozen=True)
class Trial:
    side: Side
    folder: str
    steps: int
    command: str
    args: list[str]
    cards: dict[str, Any]


@dataclass
class Record:
    """The losses, batches and changes of one side's steps.

    Attributes:
        batches: A digest of each step's input.
        variables: For each name: the `file` that holds its change over all steps, its `norm` and `sum` at the start,
            and the `epsilon` of its type.
        action: What mtflms did to the graph, as in a report.
        error: The finding that ended the run, if one did.
    """

    folder: str
    side: Side
    losses: list[float] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)
    variables: dict[str, dict[str, Any]] = field(default_factory=dict)
    action: str = ""
    stock_bytes: int = 0
    stock_fits: bool = True
    out_of_memory: bool = False
    error: dict[str, Any] | None = None

    def write(self) -> None:
        write_atomically(Path(self.folder, _NAME), json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Record | None:
        return cls(**json.loads((folder / _NAME).read_text())) if (folder / _NAME).exists() else None
