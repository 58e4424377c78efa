"""Drops buffers during short waits too, where they can be made again from what is on the card anyway.

The cut in `recompute` decides what waits from the forward pass to the backward one. When the room is tight, one
layer's own backward pass overflows as well, and its waits are too short to hide a copy.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import defaultdict

import numpy as np

from mtflms.planner.costs import Costs
from mtflms.planner.program import NONE
from mtflms.planner.swaps import Gaps
from mtflms.planner.timeline import Step, Timeline

_MAX_DEPTH = 12
_SMALL_INPUT = 8  # An input this many times smaller than the buffer is simply kept for longer.


def rebuild_in_gaps(
    gaps: Gaps, capacity: np.ndarray, split: int, seconds_per_byte: float, costs: Costs
) -> Timeline | None:
    """Returns None if nothing is worth dropping.

    Where moving all that waits across `split` would make room, a rebuild may cost the price of its bytes. Where even
    that would not, it may cost as much as the two copies that it saves.
    """
    timeline, size = gaps.timeline, gaps.timeline.size
    long_waits = np.zeros(len(capacity), dtype=np.int64)
    short = []
    for gap in gaps.optional:
        if gap.left <= split < gap.back:
            long_waits[gap.left + 1] += size[gap.buffer]
            long_waits[gap.back] -= size[gap.buffer]
        elif gap.made != NONE and (step := timeline.steps[gap.made]).repeatable and gap.buffer in step.makes:
            short.append(gap)
    excess = gaps.usage - capacity
    tight = excess - np.cumsum(long_waits)
    if tight.max() <= 0:
        return None
    over = np.concatenate([[0], np.cumsum(tight > 0)])
    lives = _Lives(gaps)
    options = []
    for gap in short:
        if over[gap.back] > over[gap.left + 1] and size[gap.buffer] * 32 > tight.max():
            limit = max(seconds_per_byte * size[gap.buffer], costs.to_card_seconds(size[gap.buffer]))
            seconds = lives.seconds_to_make(gap.buffer, gap.back, size[gap.buffer] // _SMALL_INPUT, limit)
            if seconds <= limit:
                options.append((seconds / size[gap.buffer] / (over[gap.back] - over[gap.left + 1]), gap))
    dropped = defaultdict(list)
    for _, gap in sorted(options):
        idle = slice(gap.left + 1, gap.back)
        if tight[idle].max() > 0:
            tight[idle] -= size[gap.buffer]
            dropped[gap.left].append(gap.buffer)
    return dataclasses.replace(timeline, steps=lives.with_rebuilds(dropped)) if dropped else None


class _Lives:
    """When each buffer exists, and how it is made."""

    def __init__(self, gaps: Gaps) -> None:
        self.steps, self.size = gaps.timeline.steps, gaps.timeline.size
        self.starts: dict[int, list[int]] = defaultdict(list)
        self.last_touch = gaps.last_touch
        self.written_at: dict[int, int] = {}
        self.last_hold = gaps.last_hold
        for position, step in enumerate(self.steps):
            for buffer in step.makes:
                self.starts[buffer].append(position)
            for variable in step.writes:
                self.written_at.setdefault(variable, position)

    def is_alive(self, buffer: int, position: int) -> bool:
        """What no chained op makes is never made again, so it counts as alive, and is kept for longer."""
        starts = self.starts.get(buffer)
        return not starts or self.last_touch[buffer, starts[bisect.bisect_left(starts, position) - 1]] >= position

    def maker(self, buffer: int, position: int) -> Step | None:
        step = self.steps[self.starts[buffer][0]]
        is_stale = any(self.written_at.get(variable, position) < position for variable in step.variables)
        is_held = any(self.last_hold.get(made, 0) >= position for made in step.makes)
        return step if step.repeatable and len(step.makes) == 1 and not is_stale and not is_held else None

    def seconds_to_make(self, buffer: int, position: int, small_bytes: int, limit: float, depth: int = 0) -> float:
        step = self.maker(buffer, position)
        if step is None or depth > _MAX_DEPTH:
            return math.inf
        seconds = step.seconds
        for source in step.reads:
            if seconds <= limit and self.size[source] > small_bytes and not self.is_alive(source, position):
                seconds += self.seconds_to_make(source, position, small_bytes, limit - seconds, depth + 1)
        return seconds

    def with_rebuilds(self, dropped: dict[int, list[int]]) -> list[Step]:
        """`dropped` holds, for each step, the buffers that are let go after it."""
        result: list[Step] = []
        absent: set[int] = set()

        def make(buffer: int, position: int, small_bytes: int, fresh: set[int]) -> None:
            step = self.maker(buffer, position)
            if step is None or buffer in fresh or len(fresh) > 4 * _MAX_DEPTH:
                return  # Its last value is kept for longer instead.
            fresh.add(buffer)
            for source in step.reads:
                if source in absent or (self.size[source] > small_bytes and not self.is_alive(source, position)):
                    make(source, position, small_bytes, fresh)
            result.append(step.repeated())

        for position, step in enumerate(self.steps):
            if absent:
                fresh: set[int] = set()
                for buffer in step.reads:
                    if buffer in absent:
                        make(buffer, position, self.size[buffer] // _SMALL_INPUT, fresh)
                absent.difference_update(step.reads + step.makes)
            result.append(step)
            absent.update(dropped.get(position, ()))
        return result
