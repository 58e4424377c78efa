"""What a Program needs when nothing orders it: in TensorFlow's usual order, and in the worst order there is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mtflms.planner.costs import Roofline
from mtflms.planner.program import Program


def worst_order_bytes(program: Program, card: int) -> int:
    """No less than any order can hold, resident bytes included.

    Along a run of buffers that each have one reader, which makes the next, only two neighbours are alive at once.
    """
    readers = defaultdict(set)
    for index, op in enumerate(program.ops):
        for tensor in op.inputs if not program.is_view[index] else ():
            readers[program.buffer_of[tensor]].add(index)
    values = {buffer: tensor for buffer, tensor in program.buffers_on(card) if tensor.role == "value"}
    kept = {program.buffer_of[result] for result in program.results}
    open_runs: dict[int, tuple[int, int]] = {}  # For the op that ends a run so far: the last buffer, and the most.
    total = program.resident_bytes(card)
    for index, op in enumerate(program.ops):
        own = op.workspace_bytes if op.card == card else 0
        if op.loop:
            own += op.loop.at_once * (worst_order_bytes(op.loop.body, card) - op.loop.body.resident_bytes(card))
        made = [buffer for buffer in op.outputs if buffer in values]
        last, most = open_runs.pop(index, (0, 0))
        most = max(most, last + own + sum(values[buffer].bytes for buffer in made))
        if len(made) == 1 and len(readers[made[0]]) == 1 and made[0] not in kept:
            (reader,) = readers[made[0]]
            if reader not in open_runs:
                open_runs[reader] = (values[made[0]].bytes, most)
                continue
        total += most
    return total


class Profile(NamedTuple):
    """The bytes in use as the ops run, the time at which each starts, and the op and the buffers of the peak."""

    usage: np.ndarray
    clock: np.ndarray
    at_peak: frozenset[int]
    peak_op: int

    @property
    def peak_bytes(self) -> int:
        return int(self.usage.max(initial=0))


def stock_profile(program: Program, card: int, roofline: Roofline) -> Profile:
    """Predicts a run of the graph as it is: the executor takes ready ops in turn, and overwrites inputs if it can."""
    order = list(_ready_first(program))
    position = {op: at for at, op in enumerate(order)}
    last_read = {program.buffer_of[result]: len(order) - 1 for result in program.results}
    for at, index in enumerate(order):
        for tensor in program.ops[index].inputs + program.ops[index].outputs:
            last_read[program.buffer_of[tensor]] = max(at, last_read.get(program.buffer_of[tensor], 0))
    values = {buffer: tensor for buffer, tensor in program.buffers_on(card) if tensor.role == "value"}
    change = np.zeros(len(order) + 1, dtype=np.int64)
    for buffer, value in values.items():
        change[position[value.op]] += value.bytes
        change[last_read[buffer] + 1] -= value.bytes
    usage = program.resident_bytes(card) + np.cumsum(change[:-1])
    seconds = np.zeros(len(order))
    for at, index in enumerate(order):
        op = program.ops[index]
        if op.loop:
            inner = stock_profile(op.loop.body, card, roofline)
            counted = op.loop.body.resident_bytes(card) + sum(values[t].bytes for t in op.outputs if t in values)
            usage[at] += max(0, inner.peak_bytes - counted)
            usage[at] -= sum({b: values[b].bytes for p in op.loop.carried if (b := op.inputs[p]) in values}.values())
            seconds[at] = op.loop.trips * inner.clock[-1]
        elif op.card == card and not program.is_view[index]:
            usage[at] += op.workspace_bytes
            seconds[at] = roofline.seconds(op.work)
            if op.work.is_in_place and op.outputs and op.outputs[0] in values:
                size = values[op.outputs[0]].bytes
                dying = (program.buffer_of[tensor] for tensor in op.inputs)
                usage[at] -= size * any(b in values and values[b].bytes == size and last_read[b] == at for b in dying)
    peak = int(usage.argmax())
    alive = frozenset(buffer for buffer, tensor in values.items() if position[tensor.op] <= peak <= last_read[buffer])
    return Profile(usage, np.concatenate([[0.0], np.cumsum(seconds)]), alive, order[peak])


def _ready_first(program: Program) -> Iterator[int]:
    depth: list[int] = []
    for index, before in enumerate(program.predecessors):
        depth.append(max([depth[op] for op in before], default=0) + (not program.is_view[index]))
    return iter(sorted(range(len(depth)), key=depth.__getitem__))
