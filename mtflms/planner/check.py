"""Proves, from the edited graph's edges alone, that it computes the same values within a bound.

It shares no logic with the planners, and takes nothing on trust from them: not even the chains, which it only uses
as the scale on which to measure lifetimes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from mtflms.planner.edits import Edits
from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program, Tensor


class BrokenPlanError(Exception):
    """The edits are not safe to apply."""


def check(program: Program, edits: Edits, capacities: Mapping[int, int]) -> dict[int, int]:
    """Returns the most bytes that each card can hold in any run, at any link speed. Raises BrokenPlanError."""
    peaks = _peaks(program, edits, list(capacities))
    for card, peak in peaks.items():
        if peak > capacities[card]:
            raise BrokenPlanError(f"{program.cards[card]} may hold {peak} bytes, and has room for {capacities[card]}")
    return peaks


def _peaks(program: Program, edits: Edits, cards: list[int]) -> dict[int, int]:
    graph = _EditedGraph(program, edits)
    graph.check_variables_and_fetches()
    inner = {}
    for index, op in enumerate(program.ops):
        if op.loop:
            if index not in edits.bodies:
                raise BrokenPlanError(f"iterations of {op.name} may overlap")
            inner[index] = _peaks(op.loop.body, edits.bodies[index], cards)
    return {card: graph.peak(card, {loop: peaks[card] for loop, peaks in inner.items()}) for card in cards}


class _EditedGraph:
    def __init__(self, program: Program, edits: Edits) -> None:
        self.program, self.edits = program, edits
        self.ops: list[Op] = list(program.ops)
        self.tensors: list[Tensor] = list(program.tensors)
        self.value = list(range(len(self.tensors)))  # The tensor of the Program that each tensor equals.
        for op in program.ops:
            if op.type == RECEIVE:
                self.value[op.outputs[0]] = self.value[op.inputs[0]]
        self._add_new_ops()
        for (index, position), tensor in edits.inputs.items():
            op = self.ops[index]
            self._require_same(op.name, op.inputs[position : position + 1], (tensor,), op.card)
            self.ops[index] = op._replace(inputs=(*op.inputs[:position], tensor, *op.inputs[position + 1 :]))
        self.before = [[self.tensors[tensor].op for tensor in op.inputs] + list(op.after) for op in self.ops]
        for first, then in edits.edges:
            # An update inside a branch can be made to wait, though nothing can wait for it.
            if not (self.ops[first].orderable and (self.ops[then].orderable or self.ops[then].writes)):
                raise BrokenPlanError(f"no edge can run from {self.ops[first].name} to {self.ops[then].name}")
            self.before[then].append(first)
        self.running = self._ops_that_run()
        self.owner: list[int] = []
        for index, own in enumerate(self.tensors):
            self.owner.append(index if own.view_of == NONE else self.owner[own.view_of])

    def _require_same(self, reader: str, old: tuple[int, ...], new: tuple[int, ...], card: int) -> None:
        if [self.value[tensor] for tensor in old] != [self.value[tensor] for tensor in new]:
            raise BrokenPlanError(f"{reader} would read another value")
        if any(self.tensors[b].card not in (self.tensors[a].card, card) for a, b in zip(old, new, strict=True)):
            raise BrokenPlanError(f"{reader} would read from another device")

    def _add_new_ops(self) -> None:
        for new in self.edits.new_ops:
            index = len(self.ops)
            op = Op(new.kind, new.kind, new.card, new.inputs, new.outputs)
            if new.kind == "repeat":
                old = self.ops[new.of]
                if not (old.pure or self.program.is_view[new.of]):
                    raise BrokenPlanError(f"{old.name} may give another value when it runs again")
                self._require_same(old.name, old.inputs, new.inputs, new.card)
                op = old._replace(card=new.card, inputs=new.inputs, outputs=new.outputs)
                for output in old.outputs:
                    tensor = self.tensors[output]
                    shown = NONE if tensor.view_of == NONE else new.inputs[old.inputs.index(tensor.view_of)]
                    self.tensors.append(tensor._replace(op=index, view_of=shown, card=min(tensor.card, new.card)))
                    self.value.append(self.value[output])
            elif new.kind != "barrier":
                tensor = self.tensors[new.inputs[0]]
                source, target = (new.card, HOST) if new.kind == "to_host" else (HOST, new.card)
                if tensor.card != source or (new.kind == "to_host" and tensor.stays_because):
                    raise BrokenPlanError(f"{tensor.name} cannot be copied {new.kind}")
                self.tensors.append(tensor._replace(op=index, card=target, view_of=NONE, role="value"))
                self.value.append(self.value[new.inputs[0]])
            self.ops.append(op)

    def _ops_that_run(self) -> list[int]:
        """The ops that the targets need, each after all that it waits for."""
        state = [0] * len(self.ops)  # 1 while its inputs are being visited, 2 afterwards.
        running = []
        stack = [*self.program.targets, *(self.tensors[result].op for result in self.program.results)]
        while stack:
            op = stack[-1]
            if state[op]:
                stack.pop()
                if state[op] == 1:
                    state[op] = 2
                    running.append(op)
                continue
            state[op] = 1
            for before in self.before[op]:
                if state[before] == 1:
                    raise BrokenPlanError(f"{self.ops[before].name} would wait for itself")
                if not state[before]:
                    stack.append(before)
        return running

    def check_variables_and_fetches(self) -> None:
        """A repeat must see the variables that its original saw, and a lone fetch must gain no effect."""
        bit = {index: 1 << n for n, index in enumerate(i for i, op in enumerate(self.program.ops) if op.has_effect)}
        writers: dict[int, int] = {}
        for index in bit:
            for variable in self.ops[index].writes:
                writers[variable] = writers.get(variable, 0) | bit[index]
        behind, ahead = [0] * len(self.ops), [0] * len(self.ops)
        for op in self.running:
            mask = bit.get(op, 0)
            for before in self.before[op]:
                if behind[before] is not mask:
                    mask = mask | behind[before] if mask else behind[before]
            behind[op] = mask
        for op in reversed(self.running):
            mask = ahead[op] | bit[op] if op in bit else ahead[op]
            for before in self.before[op]:
                ahead[before] = ahead[before] | mask if ahead[before] else mask
        for index, new in enumerate(self.edits.new_ops, start=len(self.program.ops)):
            if new.kind == "repeat" and not self.program.is_view[new.of]:
                for tensor in new.inputs:
                    changes = writers.get(self.owner[self.value[self.owner[tensor]]], 0)
                    if changes & ~(ahead[index] & ahead[new.of]) & ~(behind[index] & behind[new.of]):
                        raise BrokenPlanError(f"the repeat of {self.ops[index].name} may see an updated variable")
        original = self.program.effects_behind
        for op in self.program.watched:
            # Fetches with no more effects than this one come before it, and may lend it theirs.
            allowed = 0
            for mask in {original[other] for other in self.program.watched} if behind[op] != original[op] else ():
                allowed |= mask if mask.bit_count() <= original[op].bit_count() else 0
            if behind[op] & ~(allowed | original[op]):
                raise BrokenPlanError(f"fetching {self.ops[op].name} alone would run an update or pull a batch")

    def peak(self, card: int, loop_peaks: Mapping[int, int]) -> int:
        """Time is measured in ticks: link k of the chain runs during tick 2k + 1, and the even ticks lie between."""
        chain = self.edits.chains.get(card, [])
        for first, then in itertools.pairwise(chain):
            if first not in self.before[then]:
                raise BrokenPlanError(f"nothing makes {self.ops[then].name} wait for {self.ops[first].name}")
        tick = {op: 2 * link + 1 for link, op in enumerate(chain)}
        end = 2 * len(chain)
        first_tick, last_tick = [0] * len(self.ops), [end] * len(self.ops)
        for index in self.running:
            waits = [tick[before] + 1 if before in tick else first_tick[before] for before in self.before[index]]
            first_tick[index] = tick.get(index) or max(waits, default=0)
        for index in reversed(self.running):
            last_tick[index] = tick.get(index, last_tick[index])
            limit = tick[index] - 1 if index in tick else last_tick[index]
            for before in self.before[index]:
                if limit < last_tick[before]:
                    last_tick[before] = limit

        change = np.zeros(end + 2, dtype=np.int64)
        freed = {self.owner[result]: end for result in self.program.results}
        for index in self.running:
            op = self.ops[index]
            taken_over = {op.inputs[position] for position in op.loop.carried} if op.loop and index in tick else ()
            for tensor in op.inputs + op.outputs:
                until = last_tick[index] - (tensor in taken_over)
                if until > freed.get(self.owner[tensor], -1):
                    freed[self.owner[tensor]] = until
            extra = op.workspace_bytes if op.card == card else 0
            if op.loop:
                outputs = [self.tensors[tensor] for tensor in op.outputs]
                extra = max(
                    0, loop_peaks[index] - sum(t.bytes for t in outputs if t.card == card and t.view_of == NONE)
                )
            if extra:
                change[first_tick[index]] += extra
                change[last_tick[index] + 1] -= extra
        spans = [
            (first_tick[own.op], until, own.bytes) if own.role == "value" else (0, end, own.bytes)
            for buffer, until in freed.items()
            if (own := self.tensors[buffer]).card == card
        ]
        first, last, size = np.array(spans, dtype=np.int64).reshape(-1, 3).T
        np.add.at(change, first, size)
        np.add.at(change, last + 1, -size)
        return int(np.cumsum(change).max())
