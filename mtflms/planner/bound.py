"""A time that no plan can beat, for the chosen order of ops, the room and the link.

At any step, what waits across it must be on the card, have gone over the link by then, or be made again. Putting a
price on each byte of that limit turns it into a minimum cut, and every price gives a valid bound.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from mtflms.planner.recompute import Cuts
from mtflms.planner.search import Room
from mtflms.planner.swaps import Gaps
from mtflms.planner.timeline import Timeline, activation_peak

_PRICES = 10


class Bound(NamedTuple):
    extra_seconds: float
    by: Literal["compute", "link", "one op"]


def lower_bound(timeline: Timeline, room: Room) -> Bound:
    """The least time that must be added to the Timeline's own."""
    gaps = Gaps(timeline)
    link, size = room.costs.link, timeline.size
    loads = sum(size[gap.buffer] for gap in gaps.first_loads) / link.to_card_bytes_per_second
    stores = sum(size[buffer] for buffer, _ in gaps.stores) / link.to_host_bytes_per_second
    bounds = [Bound(0.0, "compute"), Bound(max(loads, stores) - timeline.seconds, "link")]
    if gaps.usage.max() > room.card_bytes:
        bounds.append(_bound_at(activation_peak(timeline), timeline, room))
        bounds.append(_bound_at(int(gaps.least_usage.argmax()), timeline, room)._replace(by="one op"))
    return max(bounds, key=lambda bound: bound.extra_seconds)


def _bound_at(split: int, timeline: Timeline, room: Room) -> Bound:
    cuts = Cuts(timeline, split, room.recompute)
    link = room.costs.link
    before = float(timeline.clock[split + 1])
    out_rate, in_rate = link.to_host_bytes_per_second, link.to_card_bytes_per_second
    best = Bound(0.0, "compute")
    spare = room.card_bytes - timeline.fixed_bytes - timeline.steps[split].workspace_bytes
    low = min(cuts.price_range() or (1 / out_rate,))
    for price in np.geomspace(min(low, 1 / out_rate), 1 / out_rate, _PRICES if low < 1 / out_rate else 1):
        extra = cuts.solve(price)[1] - price * (spare + out_rate * before)
        if extra > best.extra_seconds:
            best = Bound(float(extra), "link" if price * out_rate > 0.999 else "compute")
    if not room.recompute:  # Otherwise loads may hide behind repeats, and their wait cannot be added.
        extra = cuts.solve(1 / in_rate)[1] - spare / in_rate - (timeline.seconds - before)
        best = max(best, Bound(best.extra_seconds + extra, "link"), key=lambda bound: bound.extra_seconds)
    return best
