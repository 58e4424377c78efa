"""One card's view of an ordered step: the chain of ops that touch its buffers, and the bytes alive at each.

Note [The chain]: TensorFlow runs any op that is ready, so an order that is only assumed bounds nothing. The ops that
touch a buffer of any size that matters are chained by control edges. The remaining buffers are so small that all of
them are counted all of the time. An op that cannot be chained, like a receive or an allreduce, is counted
from the last link of the chain that it waits for to the first link that waits for it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtflms.planner.costs import Roofline
from mtflms.planner.order import Order
from mtflms.planner.program import HOST, NONE, RECEIVE, Program

_LARGE_BYTES = 64 << 10  # Below this, a copy's fixed cost outweighs the room that it makes.
_SMALL_SHARE = 0.01


class Step(NamedTuple):
    """One link of the chain. The first and the last step have no op."""

    op: int
    reads: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    workspace_bytes: int = 0
    seconds: float = 0.0
    arrives: tuple[int, ...] = ()  # Buffers that an unchained op may make from here on.
    holds: tuple[int, ...] = ()  # Buffers that an unchained op may need up to here.
    stores: tuple[int, ...] = ()  # Buffers that a host op needs, and that are ready from here on.
    variables: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    repeatable: bool = False
    again: bool = False
    in_place: bool = False
    scratch: tuple[int, ...] = ()  # The pieces of the workspace.


@dataclass(frozen=True)
class Timeline:
    """`fixed_bytes` is the variables, the constants and the small buffers. `on_host` buffers start out there."""

    steps: Sequence[Step]
    size: Mapping[int, int]
    fixed_bytes: int
    movable: frozenset[int]
    on_host: frozenset[int] = frozenset()

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


def build_timelines(
    program: Program, order: Order, capacities: Mapping[int, int], rooflines: Mapping[int, Roofline]
) -> dict[int, Timeline]:
    """Returns a Timeline for each card in `capacities`. A loop's step lacks its body's bytes and seconds."""
    views = {card: _Card(program, order, card, capacity) for card, capacity in capacities.items()}
    predecessors = [list(before) for before in program.predecessors]
    for before, op in order.guards:
        predecessors[op].append(before)
    for view in views.values():
        for before, op in itertools.pairwise(view.chain):
            predecessors[op].append(before)
    return {card: view.timeline(order, predecessors, rooflines[card]) for card, view in views.items()}


def _small_limit(sizes: list[int], capacity: int) -> int:
    """The size from which buffers are followed one by one: all smaller ones together fit in a sliver of the card."""
    ascending = np.sort(sizes)
    over = np.flatnonzero(np.cumsum(ascending) > _SMALL_SHARE * capacity)
    return min(_LARGE_BYTES, max(int(ascending[over[0]]), 257)) if over.size else _LARGE_BYTES


class _Card:
    """Sorts one card's ops into the chained and the unchained."""

    def __init__(self, program: Program, order: Order, card: int, capacity: int) -> None:
        self.program, self.card = program, card
        values = {index: tensor.bytes for index, tensor in program.buffers_on(card) if tensor.role == "value"}
        self.small = _small_limit(list(values.values()), capacity)
        self.large = max(self.small, min(_LARGE_BYTES, capacity // 2048))
        self.size = {index: size for index, size in values.items() if size >= self.small}
        self.fixed_bytes = program.resident_bytes(card) + sum(size for size in values.values() if size < self.small)
        self.chain: list[int] = []
        self.unchained: list[int] = []
        awaited = {*program.targets, *(before for op in program.ops for before in op.after)}
        for index in order.ops:
            op = program.ops[index]
            here = program.runs_on(op, card)
            matters = self._followed(op.inputs + op.outputs) or (here and op.workspace_bytes >= self.small)
            if program.is_view[index]:
                # A view runs when its reader needs it, and is made again on a copy. Only an edge from it holds it.
                if matters and index in awaited:
                    (self.chain if here and op.orderable else self.unchained).append(index)
            elif here and op.orderable and (matters or op.writes or op.loop):
                self.chain.append(index)
            elif matters:
                self.unchained.append(index)
            elif here:
                self.fixed_bytes += op.workspace_bytes

    def _followed(self, tensors: tuple[int, ...]) -> tuple[int, ...]:
        owner, size = self.program.buffer_of, self.size
        return tuple(dict.fromkeys([owner[tensor] for tensor in tensors if owner[tensor] in size]))

    def _source(self, tensor: int) -> int:
        """The buffer that a tensor shows, on whichever device. Each load of a variable reads it anew."""
        program = self.program
        while (op := program.ops[program.tensors[tensor := program.buffer_of[tensor]].op]).type == RECEIVE:
            tensor = op.inputs[0]
        return tensor

    def _windows(self, order: Order, predecessors: list[list[int]]) -> tuple[list[int], list[int]]:
        """For each op, the last step that surely ends before it starts, and the first that surely starts after it."""
        step_of = {op: step for step, op in enumerate(self.chain, start=1)}
        earliest, latest = [0] * len(predecessors), [len(self.chain) + 1] * len(predecessors)
        for op in order.ops:
            earliest[op] = step_of.get(op) or max([earliest[before] for before in predecessors[op]], default=0)
        for op in reversed(order.ops):
            step = step_of.get(op) or latest[op]
            for before in predecessors[op]:
                if step < latest[before]:
                    latest[before] = step
        return earliest, latest

    def timeline(self, order: Order, predecessors: list[list[int]], roofline: Roofline) -> Timeline:
        program, size = self.program, dict(self.size)
        tensors, end = program.tensors, len(self.chain) + 1
        movable = {index for index, own in size.items() if own >= self.large and not tensors[index].stays_because}
        step_of = {op: step for step, op in enumerate(self.chain, start=1)}
        earliest, latest = self._windows(order, predecessors)
        arrives, holds, stores, writes = (defaultdict[int, list[int]](list) for _ in range(4))
        for index, op in enumerate(program.ops):
            if op.writes:  # A writer that is not in this chain may run as soon as the last step that it waits for.
                writes[earliest[index]] += op.writes
        holds[end] += self._followed(program.results)
        received = {}
        for index in self.unchained:
            op = program.ops[index]
            for buffer in self._followed(op.inputs):
                if op.card == HOST and op.orderable and buffer in movable and tensors[buffer].op in step_of:
                    stores[step_of[tensors[buffer].op]].append(buffer)
                else:
                    holds[latest[index]].append(buffer)
            made = [tensor for tensor in op.outputs if tensor in size]
            if op.type == RECEIVE and made and made[0] in movable and tensors[op.inputs[0]].card == HOST:
                received[made[0]] = index
                continue
            if op.workspace_bytes and op.card == self.card:
                size[-1 - index] = op.workspace_bytes
                made.append(-1 - index)
            arrives[earliest[index]] += made
            holds[latest[index]] += made
        for buffer in received.keys() & {buffer for held in holds.values() for buffer in held}:
            index = received.pop(buffer)  # An unchained op reads TensorFlow's own copy, so that one stays.
            arrives[earliest[index]].append(buffer)
            holds[latest[index]].append(buffer)

        steps = [Step(NONE), *self._chained_steps(order, step_of, roofline), Step(NONE)]
        for step in arrives.keys() | holds.keys() | stores.keys() | writes.keys():
            steps[step] = steps[step]._replace(
                arrives=tuple(arrives[step]),
                holds=tuple(dict.fromkeys(holds[step])),
                stores=tuple(dict.fromkeys(stores[step])),
                writes=tuple(writes[step]),
            )
        return Timeline(steps, size, self.fixed_bytes, frozenset(movable), frozenset(received))

    def _chained_steps(self, order: Order, step_of: Mapping[int, int], roofline: Roofline) -> list[Step]:
        program, card = self.program, self.card
        tensors, owner = program.tensors, program.buffer_of
        steps: list[Step] = []
        between = 0.0
        for index in order.ops:
            op = program.ops[index]
            seconds = roofline.seconds(op.work) if op.card == card else 0.0
            if index not in step_of:
                between += seconds
                continue
            if steps and between:  # The small ops since the last step take their time there.
                steps[-1], between = steps[-1]._replace(seconds=steps[-1].seconds + between), 0.0
            makes = tuple([tensor for tensor in op.outputs if tensor in self.size])
            small = [
                tensors[t].bytes for t in op.outputs if t not in makes and owner[t] == t and tensors[t].card == card
            ]
            variables = tuple(
                [source for tensor in op.inputs if tensors[source := self._source(tensor)].role == "variable"]
            )
            stays = any(tensors[tensor].stays_because for tensor in makes)
            steps.append(
                Step(
                    index,
                    self._followed(op.inputs),
                    makes,
                    op.workspace_bytes + sum(small),  # A repeat would make its small outputs a second time.
                    seconds,
                    variables=variables,
                    repeatable=op.pure and not stays,
                    in_place=op.work.is_in_place,
                    scratch=op.scratch,
                )
            )
        return steps
