"""Makes each card's Timeline of an ordered Program.

Note [The chain]: TensorFlow runs any op that is ready, so an order that is only assumed bounds nothing. The ops that
touch a buffer of any size that matters are chained by control edges. An op that is not chained, like an allreduce or
a product of scalars, is counted from the last link of the chain that it waits for to the first link that waits for it.

Note [Receives]: TensorFlow copies a tensor to another card as soon as it is made, wherever that card is in its own
chain just then. So the copy waits until its first reader's turn has come. The sender's chain waits for that reader in
turn, and then lets go of the tensor: at once if the two cards keep pace, as those of a mesh do, and otherwise later.
But TensorFlow itself lets go of both ends a moment after the reader has started, which no edge can wait for. So where
the cards are too tight for that, the tensor goes by way of the host, with a plan's own copies.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from mtflms.planner import stacks
from mtflms.planner.costs import Roofline
from mtflms.planner.order import Order
from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program
from mtflms.planner.timeline import Body, Step, Timeline, activation_peak

_BRANCHING = ("Switch", "_SwitchN", "Merge")
_SAME_PACE = 0.01  # The share of its step by which a card may be behind another.


def build_timelines(
    program: Program,
    order: Order,
    small_limits: Mapping[int, int],
    rooflines: Mapping[int, Roofline],
    by_way_of_host: bool = False,
) -> dict[int, Timeline]:
    """A Timeline for each card in `small_limits`, with no nursery. A loop's step lacks its bytes and seconds."""
    views = {card: _Card(program, order, card, limit, rooflines[card]) for card, limit in small_limits.items()}
    predecessors = [list(before) for before in program.predecessors]
    waits = defaultdict(list)
    crossings = [index for index, op in enumerate(program.ops) if _is_a_crossing(program, op, views)]
    relayed = {index for index in crossings if by_way_of_host and _can_be_relayed(program, program.ops[index], views)}
    for reader, op in _senders_waits(program, [index for index in crossings if index not in relayed], views):
        waits[op].append(reader)
        predecessors[op].append(reader)
    for before, op in itertools.chain(order.guards, *(itertools.pairwise(view.chain) for view in views.values())):
        predecessors[op].append(before)
    awaiting = {op for view in views.values() for op in view.chain}
    for op in order.ops:
        if program.ops[op].is_collective or not awaiting.isdisjoint(predecessors[op]):
            awaiting.add(op)
    busy = {op for view in views.values() for op in view.chain}.union(*predecessors)
    ends = dict.fromkeys([*program.targets, *(program.tensors[result].op for result in program.results)])
    late = tuple(op for op in ends if op not in busy and _can_wait(program.ops[op]))
    return {
        card: dataclasses.replace(view.timeline(predecessors, waits, awaiting, relayed), late=late)
        for card, view in views.items()
    }


def _can_wait(op: Op) -> bool:
    """An op that waits for nothing may be a variable or a queue, which all runs of a session share."""
    return op.orderable and bool(op.inputs or op.after)


def _is_a_crossing(program: Program, op: Op, views: Mapping[int, _Card]) -> bool:
    """Whether it copies a followed buffer from one card to another, for that one's chain."""
    if op.type != RECEIVE or op.card not in views or op.outputs[0] not in views[op.card].first_read:
        return False
    source = program.buffer_of[op.inputs[0]]
    return program.tensors[source].card in views and source in views[program.tensors[source].card].size


def _can_be_relayed(program: Program, op: Op, views: Mapping[int, _Card]) -> bool:
    source, made = program.buffer_of[op.inputs[0]], op.outputs[0]
    is_free = not program.tensors[made].stays_because and made not in views[op.card].read_unchained
    return is_free and views[program.tensors[source].card].can_store(source)


def _senders_waits(program: Program, crossings: list[int], views: Mapping[int, _Card]) -> Iterator[tuple[int, int]]:
    """The first reader of each, with the op of the sending card that waits for it. See Note [Receives]."""
    for op in map(program.ops.__getitem__, crossings):
        sender, own = views[program.tensors[program.buffer_of[op.inputs[0]]].card], views[op.card]
        step = own.first_read[op.outputs[0]]
        reader, due = own.chain[step - 1], own.clock[step - 1] - _SAME_PACE * sender.clock[-1]
        link = max(sender.steps_before(reader), bisect.bisect_left(sender.clock, due))
        yield from ((reader, waiting) for waiting in sender.chain[link : link + 1])


class _Card:
    """Sorts one card's ops into the chained and the unchained."""

    def __init__(self, program: Program, order: Order, card: int, small_limit: int, roofline: Roofline) -> None:
        self.program, self.order, self.card = program, order, card
        read = {*program.results, *(tensor for op in program.ops for tensor in op.inputs)}
        values = {  # Nothing is received for readers that have moved to the host.
            index: tensor.bytes
            for index, tensor in program.buffers_on(card)
            if tensor.role == "value" and (index in read or program.ops[tensor.op].type != RECEIVE)
        }
        self.small_limit = small_limit
        self.size = {index: size for index, size in values.items() if size > small_limit}
        self.small = {index: size for index, size in values.items() if size <= small_limit}
        self.chain: list[int] = []
        self.unchained: list[int] = []
        awaited = {*program.targets, *(before for op in program.ops for before in op.after)}
        for index in order.ops:
            op = program.ops[index]
            here = program.runs_on(op, card)
            asked_bytes = op.workspace_bytes
            if op.stack_way == "cut":
                asked_bytes += max((use.entry_bytes for use in stacks.uses_of(program, op, card)), default=0)
            matters = self._followed(op.inputs + op.outputs) or (here and asked_bytes > small_limit)
            if program.is_view[index]:
                # A view runs when its reader needs it, and is made again on a copy. Only an edge from it holds it.
                if matters and index in awaited:
                    (self.chain if here and op.orderable else self.unchained).append(index)
            elif here and op.orderable and (matters or op.writes or op.loop):
                self.chain.append(index)
            elif matters:
                self.unchained.append(index)
        self.step_of = {op: step for step, op in enumerate(self.chain, start=1)}
        self.steps = [Step(NONE), *self._chained_steps(roofline), Step(NONE)]
        self.clock = list(itertools.accumulate(step.seconds for step in self.steps))  # When each step ends.
        self.first_read = {buffer: at for at, step in reversed(list(enumerate(self.steps))) for buffer in step.reads}

    def can_store(self, buffer: int) -> bool:
        own = self.program.tensors[buffer]
        return buffer in self.size and not own.stays_because and own.op in self.step_of

    @functools.cached_property
    def read_unchained(self) -> set[int]:
        inputs = (tensor for op in self.unchained for tensor in self.program.ops[op].inputs)
        return set(self._followed((*inputs, *self.program.results)))

    def steps_before(self, op: int) -> int:
        """How many links come before it in the order. An edge from it to any later one closes no cycle."""
        return bisect.bisect_right(self.chain, self._turn[op], key=self._turn.__getitem__)

    @functools.cached_property
    def _turn(self) -> dict[int, int]:
        return {op: at for at, op in enumerate(self.order.ops)}

    def _followed(self, tensors: tuple[int, ...]) -> tuple[int, ...]:
        owner, size = self.program.buffer_of, self.size
        return tuple(dict.fromkeys([owner[tensor] for tensor in tensors if owner[tensor] in size]))

    def _source(self, tensor: int) -> int:
        """The buffer that a tensor shows, on whichever device. Each load of a variable reads it anew."""
        program = self.program
        while (op := program.ops[program.tensors[tensor := program.buffer_of[tensor]].op]).type == RECEIVE:
            tensor = op.inputs[0]
        return tensor

    def _windows(self, predecessors: list[list[int]]) -> tuple[list[int], list[int]]:
        """For each op, the last step that surely ends before it starts, and the first that surely starts after it."""
        step_of = self.step_of
        earliest, latest = [0] * len(predecessors), [len(self.chain) + 1] * len(predecessors)
        for op in self.order.ops:
            earliest[op] = step_of.get(op) or max([earliest[before] for before in predecessors[op]], default=0)
        for op in reversed(self.order.ops):
            step = step_of.get(op) or latest[op]
            for before in predecessors[op]:
                if step < latest[before]:
                    latest[before] = step
        return earliest, latest

    def timeline(
        self,
        predecessors: list[list[int]],
        waits: Mapping[int, list[int]],
        awaiting: Collection[int],
        relayed: Collection[int],
    ) -> Timeline:
        """`awaiting` are the ops that wait for any card's chain, or for another rank. `relayed` are receives."""
        program, size, step_of = self.program, dict(self.size), self.step_of
        tensors, end = program.tensors, len(self.chain) + 1
        movable = {index for index in size if not tensors[index].stays_because}
        earliest, latest = self._windows(predecessors)
        arrives, holds, stores, offers, writes = (defaultdict[int, list[int]](list) for _ in range(5))
        for index, op in enumerate(program.ops):
            if op.writes:  # A writer that is not in this chain may run as soon as the last step that it waits for.
                writes[earliest[index]] += op.writes
        holds[end] += self._followed(program.results)
        for index in self.unchained:
            op = program.ops[index]
            for buffer in self._followed(op.inputs):
                if index in relayed or (op.card == HOST and op.orderable and self.can_store(buffer)):
                    stores[step_of[tensors[buffer].op]].append(buffer)
                else:
                    holds[latest[index]].append(buffer)
        on_host, gated = set[int](), set[int]()
        for index in self.unchained:
            op = program.ops[index]
            made = [tensor for tensor in op.outputs if tensor in size]
            if op.type == RECEIVE and made and made[0] in self.first_read and made[0] not in self.read_unchained:
                # A buffer of int32 cannot be sent to the host, but one that comes from there need not be.
                may_load = made[0] in movable or tensors[made[0]].dtype == "int32"
                if index in relayed or (tensors[op.inputs[0]].card == HOST and may_load):
                    on_host.update(made)
                    offers[self.steps_before(index) if index in awaiting else 0] += made
                else:
                    gated.update(made)
                    arrives[self.first_read[made[0]]] += made
                continue
            if op.workspace_bytes and op.card == self.card:
                size[-1 - index] = op.workspace_bytes
                made.append(-1 - index)
            arrives[earliest[index]] += made
            holds[latest[index]] += made

        steps = list(self.steps)
        uses, entries = self._uses(earliest, latest)
        for step, own in uses.items():
            steps[step] = steps[step]._replace(uses=tuple(dict.fromkeys(own)))
        waiting = {step_of[op]: tuple(readers) for op, readers in waits.items() if op in step_of}
        for step in arrives.keys() | holds.keys() | stores.keys() | offers.keys() | writes.keys() | waiting.keys():
            steps[step] = steps[step]._replace(
                arrives=tuple(arrives[step]),
                holds=tuple(dict.fromkeys(holds[step])),
                stores=tuple(dict.fromkeys(stores[step])),
                offers=tuple(offers[step]),
                writes=tuple(writes[step]),
                waits=waiting.get(step, ()),
            )
        fixed_bytes = program.resident_bytes(self.card)
        timeline = Timeline(
            steps, size, fixed_bytes, frozenset(movable | on_host), frozenset(on_host), frozenset(gated)
        )
        return dataclasses.replace(
            timeline,
            small_bytes=self._small_bytes(timeline, earliest, latest),
            largest_small_bytes=max([*self.small.values(), *entries], default=0),
            small_limit=self.small_limit,
            small_entry_bytes=sum(entries),
            stack_bytes=stacks.followed_bytes(program, self.card),
            early=tuple(dict.fromkeys(self._early(earliest))),
            is_irregular=bool(arrives[0])
            or any(op.type in _BRANCHING and self._followed(op.inputs + op.outputs) for op in program.ops),
            constant_bytes=program.constant_bytes(self.card),
        )

    def _small_bytes(self, timeline: Timeline, earliest: list[int], latest: list[int]) -> int:
        """What the forward pass reads is kept to the end, since its reader may be repeated."""
        program, small, end = self.program, self.small, len(self.chain) + 1
        split, owner = activation_peak(timeline), program.buffer_of
        last = {owner[result]: end for result in program.results if owner[result] in small}
        change = np.zeros(end + 2, dtype=np.int64)
        for index, op in enumerate(program.ops):
            step = self.step_of.get(index)
            until = step or latest[index]
            may_repeat = step and step <= split and timeline.steps[step].repeatable
            for buffer in (owner[tensor] for tensor in op.inputs + op.outputs if owner[tensor] in small):
                last[buffer] = max(last.get(buffer, 0), end if may_repeat or self._is_remade(index) else until)
            if op.scratch and op.card == self.card and not step and -1 - index not in timeline.size:
                change[[earliest[index], until + 1]] += (op.workspace_bytes, -op.workspace_bytes)
        for buffer, until in last.items():
            change[earliest[program.tensors[buffer].op]] += small[buffer]
            change[until + 1] -= small[buffer]
        return int(np.cumsum(change).max())

    def _uses(self, earliest: list[int], latest: list[int]) -> tuple[dict[int, list[stacks.Use]], list[int]]:
        """Those of each step, and the sizes of the small entries, which are not followed."""
        uses, small = defaultdict(list), {}
        for index, op in enumerate(self.program.ops):
            for use in stacks.uses_of(self.program, op, self.card) if op.stack or op.loop else ():
                if use.entry_bytes > self.small_limit or (not use.way and index in self.step_of):
                    uses[self.step_of.get(index, (earliest if use.buffer in op.outputs else latest)[index])].append(use)
                elif use.way in ("put", "cut") and use.entry_bytes:
                    small[use.buffer, use.entries] = use.entry_bytes
        if any(self.program.tensors[own].dtype == "variant" for own in self.program.results):  # It may return any.
            stacked = (op.stack for op in self.program.ops if op.type == "Stack" and op.card == self.card)
            uses[len(self.chain) + 1] += map(stacks.Use, stacked)
        return uses, [size for (_, rows), size in small.items() for _ in range(rows)]

    def _is_remade(self, op: int) -> bool:
        """A view of a followed buffer is made again on each copy, and then needs its other inputs again."""
        return self.program.is_view[op] and self.program.buffer_of[self.program.ops[op].outputs[0]] in self.size

    def _early(self, earliest: list[int]) -> Iterator[int]:
        waiting: set[int] = set()
        for index, (op, before) in enumerate(zip(self.program.ops, self.program.predecessors, strict=True)):
            if earliest[index] or not waiting.isdisjoint(before):
                waiting.add(index)
            elif not self.small.keys().isdisjoint(op.outputs):
                first = before[0] if op.type == RECEIVE else index
                if _can_wait(self.program.ops[first]):
                    waiting.add(index)
                    yield first

    def _chained_steps(self, roofline: Roofline) -> list[Step]:
        program, card = self.program, self.card
        tensors = program.tensors
        spent = [[0.0, 0.0] for _ in self.chain]  # On the host and on the card.
        at = 0
        for index in self.order.ops if spent else ():
            at = self.step_of.get(index, at + 1) - 1  # The small ops since the last step take their time there.
            if (op := program.ops[index]).card == card:
                cost = roofline.cost(op.work)
                spent[at][0] += cost.host_seconds
                spent[at][1] += cost.card_seconds
        steps: list[Step] = []
        for index, (on_host, on_card) in zip(self.chain, spent, strict=True):
            op, seconds = program.ops[index], max(on_host, on_card)
            makes = tuple([tensor for tensor in op.outputs if tensor in self.size])
            small_bytes = sum([self.small.get(tensor, 0) for tensor in op.outputs])
            variables = tuple(
                [source for tensor in op.inputs if tensors[source := self._source(tensor)].role == "variable"]
            )
            stays = any(tensors[tensor].stays_because for tensor in makes)
            steps.append(
                Step(
                    index,
                    self._followed(op.inputs),
                    makes,
                    op.workspace_bytes + small_bytes,  # A repeat would make its small outputs a second time.
                    seconds,
                    variables=variables,
                    repeatable=op.pure and not stays and not op.stack,  # That would keep all of its stack alive.
                    overwrites=tuple([own for own in program.overwritten_by(op) if own in self.size]),
                    scratch=op.scratch,
                    takes_scratch_first=op.type == "Einsum",
                    body=op.loop and Body(op.loop.trips),
                    is_familiar=op.is_familiar if makes else op.type != "AssignVariableOp",  # It moves its variable.
                    host_idle=seconds - on_host,
                    card_idle=seconds - on_card,
                )
            )
        return steps
