"""Finds the fastest Schedule for one card: a sweep over the price of a byte, scored by the simulator.

Note [Plans that survive error]: kernels that are 2.5 times faster than thought leave the copies as little time as a
link that is 2.5 times slower, and half the link is less bad than either. So each candidate is also simulated on such a
link, and a share of what it loses there counts against it: a small one if its ops have been timed, a larger one if not.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, replace

import numpy as np

from mtflms.planner import allocator, compaction
from mtflms.planner.costs import Costs
from mtflms.planner.rebuild import rebuild_in_gaps
from mtflms.planner.recompute import Cuts
from mtflms.planner.simulate import host_peak_bytes, simulate
from mtflms.planner.swaps import Gaps, Schedule, schedule_swaps
from mtflms.planner.timeline import Timeline, activation_peak

# For what no Program shows: small summaries, and the scratch space of a card's libraries.
MARGIN_SHARE = 0.02

_PATIENCES = (0.35, 0.15, 0.8)
_COARSE_PRICES = 7
_REFINEMENTS, _MORE_REFINEMENTS = 3, 5
_WORTH_MORE_SEARCH = 1.03
_MORE_SEARCH_STEPS = 15_000  # In all further sweeps together.
_REPAIRS, _LOOP_REPAIRS = 10, 2  # A loop that fails with all else out of its way needs another body.
_WIDENINGS, _WIDENING = 6, 1.5
_REPAIRED_CANDIDATES = 12
_SAFER_HEADROOM, _LESS_HEADROOM, _NO_HEADROOM = (2.5, 2.0), (1.0, 0.6), 0.0
_PRICE_OF_SAFETY = 1.01
_SLACK_SHARES = (0.05, 0.15)
_CLOSE_PRICES = 5  # So many of a sweep's best are tried with other amounts of headroom.
_ERROR = 2.5
_SCORE = operator.attrgetter("score")
_RISK_IF_MEASURED, _RISK = 0.02, 0.1
# Below this many times what the largest op needs, a proof is preferred. A replay of an irregular step says less.
_TIGHT, _TIGHT_IF_IRREGULAR = 1.2, 3.0


@dataclass(frozen=True)
class Room:
    """What one card's plan may use. With `is_unsure`, its sizes are guesses, so all that is idle leaves the card.

    It `is_tidy` if the variables lie side by side and nothing else is on the card, as a replay takes for granted.
    """

    card_bytes: int
    costs: Costs
    recompute: bool = True
    host_bytes: float = math.inf
    is_unsure: bool = False
    allocator_settings: allocator.AllocatorSettings = field(default_factory=allocator.AllocatorSettings)
    is_tidy: bool = True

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


def best_schedule(timeline: Timeline, room: Room) -> Schedule | None:
    """None unless one has a proof or passes the replay. If none fits the host, this needs the least of it."""
    gaps, free_bytes = Gaps(timeline), room.card_bytes - timeline.fixed_bytes
    moving_bytes = gaps.least_usage.max() - timeline.fixed_bytes
    if room.is_unsure and moving_bytes <= free_bytes:
        return leanest_schedule(timeline, room.costs)
    tight = _TIGHT_IF_IRREGULAR if timeline.is_irregular else _TIGHT
    needs_a_replay = any(step.body or step.uses for step in timeline.steps)

    def compacted() -> Schedule | None:
        """The bodies of its loops may have no proof, and stacks have none."""
        own = compaction.compacted(timeline, room.card_bytes, room.unsplit_bytes)
        fails = own and needs_a_replay and allocator.failed_requests(own, room.card_bytes, room.allocator_settings)
        return None if fails else own

    ways = [lambda: _replayed(gaps, room) if moving_bytes <= free_bytes else None, compacted]
    is_tight = free_bytes < tight * moving_bytes and not needs_a_replay
    return next(filter(None, (way() for way in (reversed(ways) if is_tight else ways))), None)


def _replayed(gaps: Gaps, room: Room) -> Schedule | None:
    timeline, plain = gaps.timeline, _score(gaps, room)
    assert plain is not None
    swaps = len(plain.schedule.sends) > len(plain.gaps.stores)
    sweep = _Sweep(Cuts(timeline, activation_peak(timeline), room.recompute) if swaps else None, room)
    candidates = [plain, *sweep.over_all_prices()]
    best = min(candidates, key=_SCORE)
    if best.score[0]:  # Headroom waits on the host too.
        candidates += filter(None, (_score(best.gaps, room, 0, own) for own in (*_LESS_HEADROOM, _NO_HEADROOM)))
    elif best.score[1] > _WORTH_MORE_SEARCH * timeline.seconds:
        amounts = _LESS_HEADROOM if room.is_tidy and timeline.is_replayed_exactly else (allocator.HEADROOM_REQUESTS,)
        for patience in _PATIENCES[: max(1, _MORE_SEARCH_STEPS // len(timeline.steps))]:
            candidates += sweep.near_the_best(patience, amounts[-1])
        for close in dict.fromkeys(own.gaps for own in sorted(candidates, key=_SCORE)[:_CLOSE_PRICES]):
            candidates += filter(None, (_score(close, room, 0, own) for own in amounts[:-1]))
    return _best_repaired(sorted(candidates, key=_SCORE), best, room)


def _best_repaired(candidates: list[_Candidate], usual: _Candidate, room: Room) -> Schedule | None:
    """A repair costs time, so they are tried until the next is no better as it is. `usual` is always among them."""
    best: _Candidate | None = None
    first = candidates[:_REPAIRED_CANDIDATES]
    for candidate in first + [usual] * all(own is not usual for own in first):
        if best and best.score <= (candidate.score[0], _PRICE_OF_SAFETY**0.5 * candidate.score[1]):
            break
        repaired = _repaired(_with_room_to_spare(candidate, room), room)
        if repaired and (best is None or repaired.score < best.score):
            best = repaired
    return best.schedule if best else None


def _with_room_to_spare(best: _Candidate, room: Room) -> _Candidate:
    """Moving more can make copies easier to hide. It also buys headroom, which is worth a little time."""
    if best.schedule.sends:
        spare = room.card_bytes - best.gaps.timeline.fixed_bytes
        roomier = [_score(best.gaps, room, int(share * spare), best.requests) for share in _SLACK_SHARES]
        best = min([best, *filter(None, roomier)], key=_SCORE)
    price = _PRICE_OF_SAFETY if room.is_tidy and best.gaps.timeline.is_replayed_exactly else _PRICE_OF_SAFETY**3
    for requests in _SAFER_HEADROOM if best.requests >= allocator.HEADROOM_REQUESTS else (allocator.HEADROOM_REQUESTS,):
        safer = _score(best.gaps, room, best.schedule.slack_bytes, requests)
        if safer and safer.score <= (best.score[0], price * best.score[1]):
            return safer
    return best


class _Sweep:
    """Each call returns the candidates that no earlier one has. A price is kept as its logarithm."""

    def __init__(self, cuts: Cuts | None, room: Room) -> None:
        self._cuts, self._room = cuts, room
        self._seen: dict[tuple[frozenset[int], float], _Candidate | None] = {}
        self._centre = self._stride = 0.0

    def over_all_prices(self) -> list[_Candidate]:
        if self._cuts is None or (prices := self._cuts.price_range()) is None:
            return []
        grid, stride = np.linspace(math.log(prices[0]), math.log(prices[1]), _COARSE_PRICES, retstep=True)
        self._stride, usual = float(stride), (_PATIENCES[0], allocator.HEADROOM_REQUESTS)
        self._centre = self._refined(min(grid, key=lambda own: self._at(own, *usual)), _REFINEMENTS, *usual)
        return list(filter(None, self._seen.values()))

    def near_the_best(self, patience: float, requests: float) -> list[_Candidate]:
        known = len(self._seen)
        if self._stride:
            self._refined(self._centre, _MORE_REFINEMENTS, patience, requests)
        return list(filter(None, list(self._seen.values())[known:]))

    def _refined(self, centre: float, times: int, patience: float, requests: float) -> float:
        for stride in (self._stride / 2**n for n in range(1, times + 1)):
            centre = min((centre, centre - stride, centre + stride), key=lambda own: self._at(own, patience, requests))
        return centre

    def _at(self, log_price: float, patience: float, requests: float) -> tuple[float, float]:
        cuts, room, price = self._cuts, self._room, math.exp(log_price)
        assert cuts is not None
        key = (cuts.solve(price, patience)[0], requests)
        if key not in self._seen:
            gaps = Gaps(cuts.repeat(key[0]))
            rebuilt = rebuild_in_gaps(gaps, _capacity(gaps, room, requests), cuts.split, price, room.costs)
            self._seen[key] = (rebuilt and _score(Gaps(rebuilt), room, 0, requests)) or _score(gaps, room, 0, requests)
        candidate = self._seen[key]
        return candidate.score if candidate else (math.inf, math.inf)


def _capacity(gaps: Gaps, room: Room, requests: float = allocator.HEADROOM_REQUESTS) -> np.ndarray:
    return np.maximum(room.card_bytes - allocator.headroom(gaps.timeline, room.card_bytes, requests), gaps.least_usage)


def _score(
    gaps: Gaps, room: Room, slack_bytes: int = 0, requests: float = allocator.HEADROOM_REQUESTS
) -> _Candidate | None:
    if gaps.least_usage.max() > room.card_bytes:
        return None
    return _scored(gaps, schedule_swaps(gaps, _capacity(gaps, room, requests), room.costs, slack_bytes), room, requests)


def _scored(gaps: Gaps, schedule: Schedule, room: Room, requests: float) -> _Candidate:
    """By the bytes that the host lacks, and then by its time. See Note [Plans that survive error]."""
    costs = room.costs
    host_excess = max(0.0, host_peak_bytes(schedule) - room.host_bytes) if room.host_bytes < math.inf else 0.0
    seconds, at_worst = (simulate(schedule, replace(costs, link=costs.link.slower(n))).seconds for n in (1, _ERROR))
    risk = _RISK_IF_MEASURED if costs.roofline.timed else _RISK
    return _Candidate((host_excess, seconds + risk * (at_worst - seconds)), gaps, schedule, requests)


def _repaired(candidate: _Candidate, room: Room) -> _Candidate | None:
    """Frees more before each request that would find no piece large enough. See Note [Fragmentation]."""
    gaps, schedule = candidate.gaps, candidate.schedule
    capacity = _capacity(gaps, room, candidate.requests)
    for attempt in range(1, _REPAIRS + _WIDENINGS + 1):
        failed = allocator.failed_requests(schedule, room.card_bytes, room.allocator_settings)
        if not failed:
            return candidate if attempt == 1 else _scored(gaps, schedule, room, candidate.requests)
        if any(gaps.timeline.steps[at].body and schedule.usage[at] == gaps.least_usage[at] for at in failed) and (
            attempt > _LOOP_REPAIRS
        ):
            break
        for position, size_bytes in failed.items():
            before = slice(max(0, position - 8 * attempt**2), position + 1)
            capacity[before] = np.minimum(capacity[before], schedule.usage[position] - attempt * size_bytes // 2)
        if attempt >= _REPAIRS:  # In a deep model each repair uncovers another, so all steps get more headroom.
            requests = candidate.requests * _WIDENING ** (attempt - _REPAIRS + 1)
            capacity = np.minimum(capacity, _capacity(gaps, room, requests))
        capacity = np.maximum(capacity, gaps.least_usage)
        schedule = schedule_swaps(gaps, capacity, room.costs, schedule.slack_bytes)
    return None
