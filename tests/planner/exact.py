"""The fastest Schedule of a small Timeline, found by trying every choice of keep, swap and recompute.

A dropped buffer is made again just before its next use, as often as need be. A swapped
one may have any fence and any start for its load.
"""

import dataclasses
import heapq
import itertools
import math

import numpy as np

from mtflms.planner.simulate import simulate
from mtflms.planner.swaps import Load, Schedule, Send


def fastest_seconds(timeline, room, capacity_of):
    """`capacity_of(timeline, least_usage)` gives the bytes that each step may use."""
    maker = {buffer: step for step in timeline.steps for buffer in step.makes}
    best, seen, queue = math.inf, set(), [(timeline.seconds, tuple(timeline.steps))]
    while queue and queue[0][0] < best:
        seconds, steps = heapq.heappop(queue)
        own = dataclasses.replace(timeline, steps=steps)
        best = _fastest_swaps(own, room.costs, capacity_of, best)
        for buffer, _, _, back in _idle_gaps(own)[1] if room.recompute else ():
            longer = (*steps[:back], maker[buffer]._replace(again=True), *steps[back:])
            if maker[buffer].repeatable and longer not in seen:
                seen.add(longer)
                heapq.heappush(queue, (seconds + maker[buffer].seconds, longer))
    return best


def _idle_gaps(timeline):
    """The usage with nothing swapped, and each (buffer, step that made it, last use, next use) with steps between."""
    usage = np.array([timeline.fixed_bytes + step.workspace_bytes for step in timeline.steps])
    made, last, gaps = {}, {}, []
    for at, step in enumerate(timeline.steps):
        for buffer in step.reads:
            usage[last[buffer] + 1 : at + 1] += timeline.size[buffer]
            if at - last[buffer] > 1 and buffer in timeline.movable:
                gaps.append((buffer, made[buffer], last[buffer], at))
            last[buffer] = at
        for buffer in step.makes:
            made[buffer] = last[buffer] = at
            usage[at] += timeline.size[buffer]
    return usage, gaps


def _fastest_swaps(timeline, costs, capacity_of, best):
    usage, gaps = _idle_gaps(timeline)
    relief = np.zeros((len(gaps) + 1, len(usage)), dtype=np.int64)  # The most that the gaps from each on can free.
    for index, (buffer, _, left, back) in enumerate(gaps):
        relief[: index + 1, left + 1 : back] += timeline.size[buffer]

    def choose(index, excess, sends, loads):
        nonlocal best
        if (excess > relief[index]).any():
            return
        copies = tuple(Send(*value, fence) for value, fence in sends.items())
        seconds = simulate(Schedule(timeline, copies, tuple(sorted(loads, key=lambda x: x.use)), usage), costs).seconds
        if seconds >= best:  # More copies never make it faster.
            return
        if excess.max() <= 0:
            best = seconds
            return
        buffer, made, left, back = gaps[index]
        choose(index + 1, excess, sends, loads)
        # Beyond the steps that are too full, an earlier fence or a later load frees nothing of use.
        full = [at for at in range(left + 1, back) if excess[at] > 0]
        for fence, last in itertools.combinations_with_replacement(full, 2):
            rest = excess.copy()
            rest[fence : last + 1] -= timeline.size[buffer]
            for start in range(last + 1, back + 1):
                choose(index + 1, rest, {(buffer, made): fence} | sends, [*loads, Load(buffer, start, back)])

    choose(0, usage - capacity_of(timeline, usage - relief[0]), {}, [])
    return best
