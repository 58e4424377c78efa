"""Finds the fastest Schedule for one card: a sweep over the price of a byte, scored by the simulator."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from mtflms.planner import allocator, compaction
from mtflms.planner.costs import Costs
from mtflms.planner.rebuild import rebuild_in_gaps
from mtflms.planner.recompute import Cuts
from mtflms.planner.simulate import host_peak_bytes, simulate
from mtflms.planner.swaps import Gaps, Schedule, schedule_swaps
from mtflms.planner.timeline import Timeline, activation_peak

_PATIENCE = 0.35
_COARSE_PRICES = 7
_REFINEMENTS = 3
_REPAIRS = 10
_WIDENINGS, _WIDENING = 6, 1.5
_REPAIRED_CANDIDATES = 3
_SAFER_HEADROOM, _LESS_HEADROOM = (2.5, 2.0), (0.75, 0.0)
_PRICE_OF_SAFETY = 1.03
# Below this many times what the largest op needs, a proof is preferred. A replay of an irregular step says less.
_TIGHT, _TIGHT_IF_IRREGULAR = 1.2, 3.0


@dataclass(frozen=True)
class Room:
    """What one card's plan may use. With `is_unsure`, its sizes are guesses, so all that is idle leaves the card."""

    card_bytes: int
    costs: Costs
    recompute: bool = True
    host_bytes: float = math.inf
    is_unsure: bool = False
    allocator_settings: allocator.AllocatorSettings = field(default_factory=allocator.AllocatorSettings)

    @property
    def unsplit_bytes(self) -> int:
        return self.allocator_settings.unsplit_bytes(self.card_bytes)

    def with_bytes(self, card_bytes: int) -> Room:
        """A part of the same card."""
        spare_bytes = self.allocator_settings.spare_bytes + self.card_bytes - card_bytes
        return replace(
            self,
            card_bytes=card_bytes,
            allocator_settings=self.allocator_settings._replace(spare_bytes=max(0, spare_bytes)),
        )


@dataclass(frozen=True)
class _Candidate:
    score: tuple[float, float]
    gaps: Gaps
    schedule: Schedule
    requests: float  # Its headroom.


def leanest_schedule(timeline: Timeline, costs: Costs) -> Schedule:
    """Every idle buffer is on the host. It is for a step in which too much has to stay for a proof."""
    gaps = Gaps(timeline)
    return schedule_swaps(gaps, gaps.least_usage, costs)


def best_schedule(timeline: Timeline, room: Room) -> Schedule:
    """A compacted or the leanest Schedule must fit the card. If none fits the host, this needs the least of it."""
    gaps, free_bytes = Gaps(timeline), room.card_bytes - timeline.fixed_bytes
    moving_bytes = gaps.least_usage.max() - timeline.fixed_bytes
    if room.is_unsure and moving_bytes <= free_bytes:
        return leanest_schedule(timeline, room.costs)
    tight = _TIGHT_IF_IRREGULAR if timeline.is_irregular else _TIGHT
    is_tight = free_bytes < tight * moving_bytes and not any(step.is_loop for step in timeline.steps)
    ways = [
        lambda: _replayed(gaps, room) if moving_bytes <= free_bytes else None,
        lambda: compaction.compacted(timeline, room.card_bytes, room.unsplit_bytes),
    ]
    found = (way() for way in (reversed(ways) if is_tight else ways))
    return next(filter(None, found), None) or leanest_schedule(timeline, room.costs)


def _replayed(gaps: Gaps, room: Room) -> Schedule | None:
    timeline, plain = gaps.timeline, _score(gaps, room)
    assert plain is not None
    candidates = [plain]
    swaps = len(plain.schedule.sends) > len(plain.gaps.stores)
    if swaps and (cuts := Cuts(timeline, activation_peak(timeline), room.recompute)).price_range():
        candidates += _sweep(cuts, room)
    if (best := min(candidates, key=lambda candidate: candidate.score)).score[0]:  # Headroom waits on the host too.
        candidates += filter(None, (_score(best.gaps, room, 0, requests) for requests in _LESS_HEADROOM))
    candidates.sort(key=lambda candidate: candidate.score)
    for candidate in candidates[:_REPAIRED_CANDIDATES]:
        if schedule := _repaired(_with_room_to_spare(candidate, room), room):
            return schedule
    return None


def _with_room_to_spare(best: _Candidate, room: Room) -> _Candidate:
    """Moving more can make copies easier to hide. It also buys headroom, which is worth a little time."""
    if best.schedule.sends:
        spare = room.card_bytes - best.gaps.timeline.fixed_bytes
        roomier = [_score(best.gaps, room, int(share * spare)) for share in (0.05, 0.15)]
        best = min([best, *filter(None, roomier)], key=lambda candidate: candidate.score)
    for requests in _SAFER_HEADROOM:
        safer = _score(best.gaps, room, best.schedule.slack_bytes, requests)
        if safer and safer.score <= (best.score[0], _PRICE_OF_SAFETY * best.score[1]):
            return safer
    return best


def _sweep(cuts: Cuts, room: Room) -> list[_Candidate]:
    seen: dict[frozenset[int], _Candidate | None] = {}

    def score_at(log_price: float) -> tuple[float, float]:
        price = math.exp(log_price)
        repeated, _ = cuts.solve(price, _PATIENCE)
        if repeated not in seen:
            gaps = Gaps(cuts.repeat(repeated))
            rebuilt = rebuild_in_gaps(gaps, _capacity(gaps, room), cuts.split, price, room.costs)
            seen[repeated] = (rebuilt and _score(Gaps(rebuilt), room)) or _score(gaps, room)
        candidate = seen[repeated]
        return candidate.score if candidate else (math.inf, math.inf)

    low, high = np.log(cuts.price_range() or ())
    grid, stride = np.linspace(low, high, _COARSE_PRICES, retstep=True)
    centre = min(grid, key=score_at)
    for _ in range(_REFINEMENTS):
        stride /= 2
        centre = min((centre, centre - stride, centre + stride), key=score_at)
    return list(filter(None, seen.values()))


def _capacity(gaps: Gaps, room: Room, requests: float = allocator.HEADROOM_REQUESTS) -> np.ndarray:
    return np.maximum(room.card_bytes - allocator.headroom(gaps.timeline, room.card_bytes, requests), gaps.least_usage)


def _score(
    gaps: Gaps, room: Room, slack_bytes: int = 0, requests: float = allocator.HEADROOM_REQUESTS
) -> _Candidate | None:
    if gaps.least_usage.max() > room.card_bytes:
        return None
    schedule = schedule_swaps(gaps, _capacity(gaps, room, requests), room.costs, slack_bytes)
    host_excess = max(0.0, host_peak_bytes(schedule) - room.host_bytes) if room.host_bytes < math.inf else 0.0
    return _Candidate((host_excess, simulate(schedule, room.costs).seconds), gaps, schedule, requests)


def _repaired(candidate: _Candidate, room: Room) -> Schedule | None:
    """Frees more before each request that would find no piece large enough. See Note [Fragmentation]."""
    gaps, schedule = candidate.gaps, candidate.schedule
    capacity = _capacity(gaps, room, candidate.requests)
    for attempt in range(1, _REPAIRS + _WIDENINGS + 1):
        failed = allocator.failed_requests(schedule, room.card_bytes, room.allocator_settings)
        if not failed:
            return schedule
        for position, size_bytes in failed.items():
            before = slice(max(0, position - 8 * attempt**2), position + 1)
            capacity[before] = np.minimum(capacity[before], schedule.usage[position] - attempt * size_bytes // 2)
        if attempt >= _REPAIRS:  # In a deep model each repair uncovers another, so all steps get more headroom.
            requests = candidate.requests * _WIDENING ** (attempt - _REPAIRS + 1)
            capacity = np.minimum(capacity, _capacity(gaps, room, requests))
        capacity = np.maximum(capacity, gaps.least_usage)
        schedule = schedule_swaps(gaps, capacity, room.costs, schedule.slack_bytes)
    return None
