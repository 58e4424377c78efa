"""Finds the fastest Schedule for one card: a sweep over the price of a byte, scored by the simulator."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mtflms.core.costs import Costs
from mtflms.core.recompute import Cuts, activation_peak
from mtflms.core.simulate import host_peak_bytes, simulate
from mtflms.core.swaps import Gaps, Schedule, schedule_swaps
from mtflms.core.timeline import Timeline

_PATIENCE = 0.35
_COARSE_PRICES = 7
_REFINEMENTS = 3


@dataclass(frozen=True)
class Room:
    """What one card's plan may use."""

    card_bytes: int
    costs: Costs
    recompute: bool = True
    host_bytes: float = math.inf


@dataclass(frozen=True)
class _Candidate:
    score: tuple[float, float]
    gaps: Gaps
    schedule: Schedule | None


def best_schedule(timeline: Timeline, room: Room) -> Schedule | None:
    """Returns None if nothing fits the card. If nothing fits the host, returns what needs the least of it."""
    plain = _score(Gaps(timeline), room)
    if plain.gaps.usage.max() <= room.card_bytes:
        return plain.schedule
    best = plain
    cuts = Cuts(timeline, activation_peak(timeline), room.recompute)
    if prices := cuts.price_range():
        seen = {frozenset[int](): plain}

        def at(log_price: float, patience: float = _PATIENCE) -> _Candidate:
            repeated, _ = cuts.solve(math.exp(log_price), patience)
            if repeated not in seen:
                seen[repeated] = _score(Gaps(cuts.repeat(repeated)), room)
            return seen[repeated]

        grid, stride = np.linspace(math.log(prices[0]), math.log(prices[1]), _COARSE_PRICES, retstep=True)
        centre = min(grid, key=lambda log_price: at(log_price).score)
        for _ in range(_REFINEMENTS):
            stride /= 2
            centre = min((centre, centre - stride, centre + stride), key=lambda log_price: at(log_price).score)
        best = min(seen.values(), key=lambda candidate: candidate.score)
    if best.schedule and best.schedule.loads:
        spare = room.card_bytes - timeline.fixed_bytes
        roomier = [_score(best.gaps, room, int(share * spare)) for share in (0.05, 0.15)]
        best = min([best, *roomier], key=lambda candidate: candidate.score)
    return best.schedule


def _score(gaps: Gaps, room: Room, slack_bytes: int = 0) -> _Candidate:
    schedule = schedule_swaps(gaps, room.card_bytes, room.costs, slack_bytes)
    if schedule is None:
        return _Candidate((math.inf, math.inf), gaps, None)
    host_excess = max(0.0, host_peak_bytes(schedule) - room.host_bytes) if room.host_bytes < math.inf else 0.0
    return _Candidate((host_excess, simulate(schedule, room.costs).seconds), gaps, schedule)
