"""Predicts how long a Schedule takes on a card with one compute stream and one copy stream each way.

It is the host that waits at a fence and for a load, and a copy first waits for the kernels that have been launched.
See Note [Two clocks].
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from mtflms.planner.costs import Costs
from mtflms.planner.program import NONE
from mtflms.planner.swaps import Schedule


class Interval(NamedTuple):
    start_seconds: float
    end_seconds: float


class Simulation(NamedTuple):
    """The intervals are those of the Schedule's steps, sends and loads, in their order."""

    seconds: float
    steps: list[Interval]
    sends: list[Interval]
    loads: list[Interval]


def simulate(schedule: Schedule, costs: Costs) -> Simulation:
    size = schedule.timeline.size
    sends_after, loads_with = defaultdict(list), defaultdict(list)
    for index, send in enumerate(schedule.sends):
        sends_after[send.made].append(index)
    for index, load in enumerate(schedule.loads):
        loads_with[load.start].append(index)
    steps: list[Interval] = []
    sends, loads = [Interval(0, 0)] * len(schedule.sends), [Interval(0, 0)] * len(schedule.loads)
    fence_open: dict[int, float] = {}
    inputs_in: dict[int, float] = {}
    link, latency = costs.link, costs.latency_seconds
    host = card = out_free = in_free = 0.0
    for position, step in enumerate(schedule.timeline.steps):
        if position in fence_open:
            host = max(host, fence_open[position])
        for index in loads_with.get(position, ()):
            load = schedule.loads[index]
            start, drag = max(in_free, host, card), costs.drag(size[load.buffer])
            in_free = start + size[load.buffer] / link.to_card_bytes_per_second
            loads[index], inputs_in[load.use] = Interval(start, in_free), in_free + latency
            host, card = host + drag.host_seconds, max(host, card) + drag.card_seconds
        if position in inputs_in:
            host = max(host, inputs_in[position])
        start = max(host, card)
        host, card = host + step.seconds - step.host_idle, start + step.seconds - step.card_idle
        steps.append(Interval(start, max(host, card)))
        for index in sends_after.get(position, ()):
            send = schedule.sends[index]
            start, drag = max(out_free, host, card), costs.drag(size[send.buffer])
            out_free = start + size[send.buffer] / link.to_host_bytes_per_second
            sends[index] = Interval(start, out_free)
            if send.fence != NONE:
                fence_open[send.fence] = out_free + latency
            host, card = host + drag.host_seconds, max(host, card) + drag.card_seconds
    return Simulation(max(host, card, out_free), steps, sends, loads)


def host_peak_bytes(schedule: Schedule) -> int:
    """The most bytes that wait on the host at once. A copy is there from its send until it is last loaded."""
    size, end = schedule.timeline.size, len(schedule.timeline.steps)
    events = sorted(
        [(s.made, 1, s.buffer, s.fence) for s in schedule.sends] + [(x.use, 0, x.buffer, 0) for x in schedule.loads]
    )
    spans: list[list[int]] = []
    latest: dict[int, list[int]] = {}
    for position, is_send, buffer, fence in events:
        if is_send:
            latest[buffer] = [position, end - 1 if fence == NONE else fence, size[buffer]]
            spans.append(latest[buffer])
        elif buffer in latest:
            latest[buffer][1] = position
    change = [0] * (end + 1)
    for first, last, size_bytes in spans:
        change[first] += size_bytes
        change[last + 1] -= size_bytes
    peak = level = 0
    for step_change in change:
        level += step_change
        peak = max(peak, level)
    return peak
