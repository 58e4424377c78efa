"""Decides which of a step's ops to time, takes what it can from the cache, and estimates the rest from those."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from mtflms.devices import calibration, op_times
from mtflms.devices.cards import Card, Session
from mtflms.graph.read.calls import Call
from mtflms.planner.costs import Cost, Roofline
from mtflms.planner.program import Program, Work

_LEFT_OUT_SHARE = 0.02  # The ops that together take less of the step are not timed.
_MOST_CALLS = 600
_MOST_SECONDS = 5.0  # For one run of all that are timed.
_ROOM_SHARE = 0.8
_GLANCED_AT, _BUSY = 4, 1.25  # So many ops are timed in each run. If they are that much faster now, all are.


def rooflines(
    program: Program,
    calls: Mapping[str, Call],
    cards: Sequence[Card],
    plain: Sequence[Roofline],
    session: Session,
    room_bytes: int,
    afresh: bool = False,
) -> list[Roofline]:
    """Each card's, with the times of the step's ops. Cards of one model share them. Probes stay within `room_bytes`.

    A card that is slower than the cache says counts as busy for a moment, unless it is asked `afresh`.
    """
    counts, found = _counts(program, calls), dict[str, Roofline]()
    for card, roofline in zip(cards, plain, strict=True):
        if card.model not in found:
            timed = _timed(_worth_timing(counts, calls, roofline, room_bytes), calls, roofline, card, session, afresh)
            found[card.model] = with_times(roofline, program, calls, timed)
    return [found[card.model] for card in cards]


def _counts(program: Program, calls: Mapping[str, Call]) -> Counter[Work]:
    counts = Counter[Work]()
    for _, op, trips in program.all_ops():
        counts[op.work] += trips * (op.work.call in calls)
    return +counts


def _worth_timing(
    counts: Mapping[Work, int], calls: Mapping[str, Call], roofline: Roofline, room_bytes: int
) -> list[Work]:
    """Those that take most of the step come first."""
    shares = {work: count * roofline.seconds(work) for work, count in counts.items()}
    left, spent, chosen = (1 - _LEFT_OUT_SHARE) * sum(shares.values()), 0.0, list[Work]()
    for work in sorted(shares, key=shares.__getitem__, reverse=True):
        call, seconds = calls[work.call], roofline.seconds(work)
        is_wanted = left > 0 and spent + seconds <= _MOST_SECONDS and len(chosen) < _MOST_CALLS
        if is_wanted and call.bytes <= _ROOM_SHARE * room_bytes and op_times.can_time(call):
            chosen.append(work)
            spent += seconds
        left -= shares[work]
    return chosen


def _timed(
    works: Sequence[Work], calls: Mapping[str, Call], roofline: Roofline, card: Card, session: Session, afresh: bool
) -> dict[str, Cost]:
    guesses, recorded = {work.call: roofline.cost(work) for work in works}, calibration.recorded_times(card)

    def measure(names: Sequence[str]) -> dict[str, Cost]:
        return op_times.measure({name: calls[name] for name in names}, guesses, roofline, card, session)

    known = [name for name in guesses if name in recorded]
    if glance := measure(known[:_GLANCED_AT]):  # Times that were taken on a busy card would otherwise stay for good.
        then, now = sum(max(recorded[name]) for name in glance), sum(map(max, glance.values()))
        if then > _BUSY * now or (afresh and now > _BUSY * then):
            known, recorded = [], {}
    if new := measure([name for name in guesses if name not in known]):
        calibration.record_times(card, new)
    return recorded | new


def with_times(roofline: Roofline, program: Program, calls: Mapping[str, Call], times: Mapping[str, Cost]) -> Roofline:
    """An op with no time of its own misses the roofline as do those of its kind and number format that have one."""

    def family(work: Work) -> tuple[object, ...]:
        return work.kind, *(own.dtype for own in calls[work.call].inputs[:1])

    counts = _counts(program, calls)
    timed = {work.call: times[work.call] for work in counts if work.call in times}
    sums: dict[object, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for work in (work for work in counts if work.call in timed):
        sums[family(work)][0] += timed[work.call].card_seconds
        sums[family(work)][1] += roofline.cost(work).card_seconds
    scaled = {}
    for work in (work for work in counts if work.call not in timed and family(work) in sums):
        (found, guessed), cost = sums[family(work)], roofline.cost(work)
        seconds = cost.card_seconds * found / (guessed or 1)
        scaled[work.call] = Cost(cost.host_seconds if roofline.overlaps else seconds, seconds)
    return dataclasses.replace(roofline, timed=timed, scaled=scaled)
