"""How long ops and copies take on one card."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mtflms.planner.program import Work


@dataclass(frozen=True)
class Roofline:
    """An op takes the longer of its arithmetic and its memory traffic, plus its transposes and its launch.

    `unit_seconds` is the time for one unit of `Work.amount`, by kind. For `stream` and the transposes, that is a byte.
    """

    launch_seconds: float
    unit_seconds: Mapping[str, float]

    def seconds(self, work: Work) -> float:
        if work.kind == "free":
            return 0.0
        unit = self.unit_seconds
        kernel = max(work.amount * unit.get(work.kind, 0.0), work.touched_bytes * unit["stream"])
        return self.launch_seconds + kernel + work.transposed_bytes * unit["transpose"]


@dataclass(frozen=True)
class Link:
    """One card's share of the link to the host."""

    to_host_bytes_per_second: float
    to_card_bytes_per_second: float
    source: Literal["measured", "configured", "assumed"]


@dataclass(frozen=True)
class Costs:
    roofline: Roofline
    link: Link

    def to_host_seconds(self, size_bytes: float) -> float:
        return 2 * self.roofline.launch_seconds + size_bytes / self.link.to_host_bytes_per_second

    def to_card_seconds(self, size_bytes: float) -> float:
        return 2 * self.roofline.launch_seconds + size_bytes / self.link.to_card_bytes_per_second

    def drag_seconds(self, size_bytes: float) -> float:
        """What a copy costs the kernels even when nothing waits for it: its launch and its memory traffic."""
        return self.roofline.launch_seconds + size_bytes * self.roofline.unit_seconds["stream"]


# For a card that cannot be measured: a V100 in float32 on PCIe 3, at what such a card sustains.
ASSUMED_ROOFLINE = Roofline(
    6e-6,
    {
        "matmul": 1 / 12e12,
        "batch_matmul": 1 / 8e12,
        "conv": 1 / 10e12,
        "stream": 1 / 750e9,
        "transpose": 1 / 300e9,
        "scatter": 1 / 200e9,
    },
)
ASSUMED_LINK = Link(12e9, 12e9, "assumed")
