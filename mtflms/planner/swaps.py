"""Chooses which buffers wait on the host, and places their copies, so that a Timeline stays within a capacity.

Note [Fences]: a buffer's room is free only when its copy to the host has finished. The first step that needs the room
waits for the copy, and the buffer is held until then.

Note [Gates]: a copy to the card allocates when it starts, so it waits for the step after which there is room.
With both, the bound holds at any link speed, and timing only decides how fast the step is.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mtflms.planner.costs import Costs
from mtflms.planner.program import NONE
from mtflms.planner.timeline import Timeline

_LOOKAHEAD = 4  # How many loads that find no room may be overtaken by later ones.
_CAUTION = 1.5  # Copies are started as if they were this much slower than predicted.
_STORE_PATIENCE = 0.005  # The share of the step for which a store may be overdue before a step waits for it.
_STALL_WEIGHT = 8.0  # A second that stalls the card, against a second of link time that may well be hidden.


class Send(NamedTuple):
    """A copy to the host that starts after the step `made`. The step `fence`, if there is one, waits for it."""

    buffer: int
    made: int
    fence: int


class Load(NamedTuple):
    """A copy to the card that starts with the step `start`, for the step `use`."""

    buffer: int
    start: int
    use: int


@dataclass(frozen=True)
class Schedule:
    """All that one card does in a step, and the bytes in use at each link of its chain.

    Attributes:
        proven_bytes: If it is compacted, the capacity that its proof takes. See Note [Compaction].
    """

    timeline: Timeline
    sends: tuple[Send, ...]
    loads: tuple[Load, ...]
    usage: np.ndarray
    slack_bytes: int = 0
    proven_bytes: int = 0


class _Gap(NamedTuple):
    """The steps strictly between `left` and `back`, in which nothing touches the value that `made` made."""

    buffer: int
    made: int
    left: int
    back: int


class Gaps:
    """Where each buffer of a Timeline is idle."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.optional: list[_Gap] = []
        self.first_loads: list[_Gap] = []  # Buffers that start on the host have no choice.
        self.last_hold = {buffer: index for index, step in enumerate(timeline.steps) for buffer in step.holds}
        self.last_touch: dict[tuple[int, int], int] = {}  # For each value: a buffer, and the step that made it.
        made: dict[int, int] = {}
        last: dict[int, int] = {}
        movable, last_hold = timeline.movable, self.last_hold
        offered = {buffer: index for index, step in enumerate(timeline.steps) for buffer in step.offers}
        for index, step in enumerate(timeline.steps):
            for buffer in step.makes + step.arrives:
                if buffer in made:
                    self.last_touch[buffer, made[buffer]] = last[buffer]
                made[buffer] = last[buffer] = index
            for buffer in step.holds + step.reads:
                if buffer not in last:
                    made[buffer] = NONE
                    self.first_loads.append(_Gap(buffer, NONE, offered.get(buffer, 0), index))
                elif index - last[buffer] > 1 and buffer in movable and last[buffer] >= last_hold.get(buffer, 0):
                    self.optional.append(_Gap(buffer, made[buffer], last[buffer], index))
                last[buffer] = index
        self.last_touch.update(((buffer, made[buffer]), index) for buffer, index in last.items())
        # Nor have the values that a host op needs. Here is the last step to touch each.
        self.stores = {
            (buffer, index): self.last_touch[buffer, index]
            for index, step in enumerate(timeline.steps)
            for buffer in step.stores
        }

    @cached_property
    def usage(self) -> np.ndarray:
        """The bytes in use at each step if nothing is swapped out."""
        timeline, first_use = self.timeline, {gap.buffer: gap.back for gap in self.first_loads}
        change = [0] * (len(timeline.steps) + 1)
        for (buffer, made), last in self.last_touch.items():
            change[first_use[buffer] if made == NONE else made] += timeline.size[buffer]
            change[last + 1] -= timeline.size[buffer]
        return timeline.fixed_bytes + np.cumsum(change[:-1]) + [step.workspace_bytes for step in timeline.steps]

    @cached_property
    def least_usage(self) -> np.ndarray:
        """The bytes in use at each step if every idle buffer is on the host."""
        change = np.zeros(len(self.usage), dtype=np.int64)
        _, _, left, back, size, _ = self.columns
        np.subtract.at(change, left + 1, size)
        np.add.at(change, back, size)
        return self.usage + np.cumsum(change)

    @cached_property
    def columns(self) -> np.ndarray:
        """For the optional gaps: a row for each of their fields, their sizes, and whether the host has them anyway."""
        size = self.timeline.size
        rows = [(*gap, size[gap.buffer], gap.made == NONE or gap[:2] in self.stores) for gap in self.optional]
        return np.array(rows, dtype=np.int64).reshape(-1, 6).T


def schedule_swaps(gaps: Gaps, capacity: np.ndarray, costs: Costs, slack_bytes: int = 0) -> Schedule:
    """No step's capacity may be below its least usage. `slack_bytes` more are moved, as room for copies under way."""
    clock, usage = gaps.timeline.clock, gaps.usage.copy()
    evicted = _evict(gaps, usage, np.maximum(capacity - slack_bytes, gaps.least_usage), clock, costs)
    return replace(_place_copies(gaps, evicted, usage, capacity, clock, costs), slack_bytes=slack_bytes)


def _evict(gaps: Gaps, usage: np.ndarray, limit: np.ndarray, clock: np.ndarray, costs: Costs) -> list[_Gap]:
    """Relieves the worst step again and again, each time by the gap that does the most good for its copies."""
    if (usage <= limit).all():
        return []
    if (limit == gaps.least_usage).all():
        usage[:] = limit
        return gaps.optional
    over = np.concatenate([[0], np.cumsum(usage > limit)])
    _, _, left, back, _, _ = gaps.columns
    useful = np.flatnonzero(over[back] > over[left + 1])
    buffer, made, left, back, size, is_on_host = gaps.columns.take(useful, axis=1)
    out_seconds = costs.to_host_seconds(0) + size / costs.link.to_host_bytes_per_second
    in_seconds = costs.to_card_seconds(0) + size / costs.link.to_card_bytes_per_second
    out_seconds[is_on_host > 0] = 0
    due, is_open = gaps.timeline.due, np.ones(len(useful), dtype=bool)
    chosen: list[int] = []
    excess = usage - limit
    while excess[worst := int(np.argmax(excess))] > 0:
        options = np.flatnonzero(is_open & (left < worst) & (back > worst))
        if len(chosen) % 8 == 0:
            over = np.concatenate([[0], np.cumsum(excess > 0)])
        relieved = np.minimum(size[options], excess[worst]) * (over[back[options]] - over[left[options] + 1])
        stall = np.maximum(0, out_seconds[options] - (due[worst] - clock[made[options] + 1]).clip(0))
        stall += np.maximum(0, in_seconds[options] - (clock[back[options]] - clock[worst + 1]))
        waits = (clock[back[options]] - clock[left[options]]) / (clock[-1] or 1)
        cost = out_seconds[options] + in_seconds[options] + _STALL_WEIGHT * stall
        best = options[np.argmax(relieved * (1 + waits) / cost)]
        is_open[best] = False
        out_seconds[(buffer == buffer[best]) & (made == made[best])] = 0  # One copy on the host serves every gap.
        excess[left[best] + 1 : back[best]] -= size[best]
        chosen.append(best)
    evicted = []
    for best in reversed(chosen):
        idle = slice(left[best] + 1, back[best])
        if excess[idle].max() + size[best] <= 0:
            excess[idle] += size[best]
        else:
            evicted.append(gaps.optional[useful[best]])
    usage[:] = excess + limit
    return evicted


def _load_times(loads: list[_Gap], timeline: Timeline, costs: Costs) -> list[float]:
    """When each load should start, if all are to be in time on a link that takes them in turn."""
    size, times = timeline.size, [0.0] * len(loads)
    free_until = float("inf")
    for index in reversed(range(len(loads))):
        seconds = _CAUTION * costs.to_card_seconds(size[loads[index].buffer])
        free_until = min(free_until, timeline.due[loads[index].back]) - seconds
        times[index] = float(free_until - seconds - 0.01 * timeline.seconds)
    return times


def _place_copies(
    gaps: Gaps, evicted: list[_Gap], usage: np.ndarray, capacity: np.ndarray, clock: np.ndarray, costs: Costs
) -> Schedule:
    """Walks the steps, and shares out the spare room: to sends that are still under way, and to early loads."""
    timeline = gaps.timeline
    size, times = dict(timeline.size), clock.tolist()
    due = sorted(evicted + gaps.first_loads, key=lambda gap: (gap.back, gap.buffer))
    start_times = _load_times(due, timeline, costs)
    leaving = defaultdict(list)
    for gap in evicted:
        leaving[gap.left + 1].append((gap.buffer, gap.made))
    for value, last in gaps.stores.items():
        leaving[last + 1].append(value)
    sent_after = defaultdict(list)
    for buffer, made in sorted({(gap.buffer, gap.made) for gap in evicted if gap.made != NONE} | gaps.stores.keys()):
        sent_after[made].append(buffer)

    finished: dict[tuple[int, int], float] = {}  # When each send that no step waits for yet should be over.
    lingering: dict[tuple[int, int], int] = {}  # Idle values that still hold their room, and since which step.
    lingering_bytes = 0
    stored: deque[tuple[float, tuple[int, int]]] = (
        deque()
    )  # Those that only the host needs, with when they are overdue.
    sends: dict[tuple[int, int], int] = dict.fromkeys(gaps.stores, NONE)
    loads: list[Load] = []
    blocked_until: dict[_Gap, int] = {}
    arrival: dict[int, float] = {}
    queue = deque(zip(due, start_times, strict=True))
    spare = capacity - usage
    held = np.zeros(len(usage), dtype=np.int64)
    now = out_free = in_free = 0.0
    for index in range(len(timeline.steps)):
        for value in leaving.get(index, ()):
            if value in finished:
                lingering[value] = index
                lingering_bytes += size[value[0]]
                if gaps.stores.get(value) == index - 1:
                    overdue = _CAUTION * max(0, finished[value] - now) + _STORE_PATIENCE * times[-1]
                    stored.append((now + overdue, value))
        postponed: list[tuple[_Gap, float]] = []
        free_bytes = None  # What is spare, less the sends that are under way.
        while queue and (queue[0][0].back <= index or queue[0][1] <= times[index + 1]) and len(postponed) < _LOOKAHEAD:
            gap, _ = entry = queue.popleft()
            if gap.back > index and (index <= gap.left or index <= blocked_until.get(gap, 0)):
                postponed.append(entry)
                continue
            value, need = (gap.buffer, gap.made), size[gap.buffer]
            if gap.back > index:
                if free_bytes is None:
                    free_bytes = spare.item(index) - sum([size[v[0]] for v in lingering if finished[v] > now])
                # A load that is merely early must not make this step wait for a send.
                if need > free_bytes and not (free_bytes >= 0 and value in lingering and finished[value] > now):
                    postponed.append(entry)
                    continue
                if (too_full := np.flatnonzero(spare[index : gap.back] < need)).size:
                    blocked_until[gap] = index + too_full.item(-1)
                    postponed.append(entry)
                    continue
                spare[index : gap.back] -= need
            free_bytes = None
            if value in lingering:  # Nothing has needed its room, so it never left.
                del lingering[value]
                lingering_bytes -= need
            else:
                loads.append(Load(gap.buffer, index, gap.back))
                in_free = max(in_free, now) + costs.to_card_seconds(need)
                arrival[gap.back] = in_free
        queue.extendleft(reversed(postponed))
        while lingering and (lingering_bytes > spare.item(index) or index == len(timeline.steps) - 2):
            value = min(lingering, key=finished.__getitem__)
            del lingering[value]
            lingering_bytes -= size[value[0]]
            sends[value] = index
            now = max(now, finished.pop(value))
        while stored and stored[0][0] < now:  # Until its fence it may hold pinned memory too.
            if (value := stored.popleft()[1]) in lingering:
                del lingering[value]
                lingering_bytes -= size[value[0]]
                sends[value] = index
                del finished[value]
        held[index] = lingering_bytes
        now = max(now, arrival.get(index, 0.0)) + times[index + 1] - times[index]
        for buffer in sent_after.get(index, ()):
            out_free = finished[buffer, index] = max(out_free, now) + costs.to_host_seconds(size[buffer])
    copies = tuple(
        Send(buffer, made, fence) for (buffer, made), fence in sorted(sends.items(), key=lambda s: s[0][::-1])
    )
    return Schedule(timeline, copies, tuple(loads), capacity - spare + held)
