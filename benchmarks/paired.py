"""A slowdown from steps that were taken in turn: the median of each round's ratio, with its 90% interval."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

FEWEST_ROUNDS = 5  # With fewer, even the least and the greatest ratio hold the median less than nine times in ten.
ENOUGH_ROUNDS, PRECISE_ENOUGH = 12, 0.03


class Slowdown(NamedTuple):
    median: float
    low: float
    high: float

    def is_within(self, error: float) -> bool:
        return max(self.median - self.low, self.high - self.median) <= error

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def slowdown(rounds: Sequence[Sequence[float]]) -> Slowdown | None:
    """Each round is a step's seconds and its reference's. The interval is the sign test's, which fits any noise."""
    ratios, count = sorted(own / reference for own, reference in rounds), len(rounds)
    if count < FEWEST_ROUNDS:
        return None
    at_most = itertools.accumulate(math.comb(count, below) for below in range(count))
    outside = sum(20 * ways <= 2**count for ways in at_most) - 1
    return Slowdown(statistics.median(ratios), ratios[outside], ratios[-1 - outside])
