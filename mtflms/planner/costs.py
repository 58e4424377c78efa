"""How long ops and copies take on one card.

Note [Two clocks]: a real card's executor only launches a kernel, and goes on to the next while the card works. So an op
has a time on the host and one on the card, and a step of many small ops is as slow as its launches. A software card
computes as it launches, so there the two are one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from mtflms.planner.program import Work

_VIEW_SHARE = 0.2  # Of a launch: what the executor takes for an op that has no kernel.
_LAUNCHES_A_COPY = 3  # With the links that hold or gate it, and the executor's change of thread.


class Cost(NamedTuple):
    """See Note [Two clocks]."""

    host_seconds: float
    card_seconds: float


@dataclass(frozen=True)
class Roofline:
    """A kernel takes the longer of its arithmetic and its memory traffic, plus its transposes.

    Attributes:
        unit_seconds: The time for one unit of `Work.amount`, by kind. For `stream` and the transposes, that is a byte.
        overlaps: Whether the card works while further kernels are launched.
        timed: What has been measured of a step's own ops, by `Work.call`. It goes before the rest.
        scaled: Likewise, for ops that could not be timed, from those like them that could.
    """

    launch_seconds: float
    unit_seconds: Mapping[str, float]
    overlaps: bool = False
    timed: Mapping[str, Cost] = field(default_factory=dict)
    scaled: Mapping[str, Cost] = field(default_factory=dict)

    def cost(self, work: Work) -> Cost:
        if work.kind == "free":
            return self.together(_VIEW_SHARE * self.launch_seconds, 0.0)
        if known := self.timed.get(work.call) or self.scaled.get(work.call):
            return known
        unit = self.unit_seconds
        kernel = max(work.amount * unit.get(work.kind, 0.0), work.touched_bytes * unit["stream"])
        return self.together(self.launch_seconds, kernel + work.transposed_bytes * unit["transpose"])

    def together(self, launch_seconds: float, kernel_seconds: float) -> Cost:
        whole = launch_seconds + kernel_seconds
        return Cost(launch_seconds, kernel_seconds) if self.overlaps else Cost(whole, whole)

    def seconds(self, work: Work) -> float:
        """What one more such op adds, in a row of them."""
        return max(self.cost(work))


@dataclass(frozen=True)
class Link:
    """One card's share of the link to the host. `latency_seconds` pass before an op can wait for even a small copy."""

    to_host_bytes_per_second: float
    to_card_bytes_per_second: float
    source: Literal["measured", "configured", "assumed"]
    latency_seconds: float = 0.0

    def slower(self, times: float) -> Link:
        return replace(
            self,
            to_host_bytes_per_second=self.to_host_bytes_per_second / times,
            to_card_bytes_per_second=self.to_card_bytes_per_second / times,
        )


@dataclass(frozen=True)
class Costs:
    roofline: Roofline
    link: Link

    @property
    def latency_seconds(self) -> float:
        return max(self.link.latency_seconds, 2 * self.roofline.launch_seconds)

    def to_host_seconds(self, size_bytes: float) -> float:
        return self.latency_seconds + size_bytes / self.link.to_host_bytes_per_second

    def to_card_seconds(self, size_bytes: float) -> float:
        return self.latency_seconds + size_bytes / self.link.to_card_bytes_per_second

    def drag(self, size_bytes: float) -> Cost:
        """What a copy costs the kernels even when nothing waits for it: its launch and its memory traffic."""
        own = self.roofline
        return own.together(_LAUNCHES_A_COPY * own.launch_seconds, size_bytes * own.unit_seconds["stream"])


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
    overlaps=True,
)
ASSUMED_LINK = Link(12e9, 12e9, "assumed")
