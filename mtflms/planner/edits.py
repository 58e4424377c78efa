"""Turns each card's Schedule into edits of the Program: new ops, new inputs and new control edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mtflms.planner.order import Order
from mtflms.planner.program import HOST, NONE, Program
from mtflms.planner.swaps import Schedule


class NewOp(NamedTuple):
    """A `repeat` runs the op `of` again. A `barrier` does nothing: it waits for sends, and loads wait for it."""

    kind: Literal["to_host", "to_card", "repeat", "barrier"]
    card: int
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    of: int = NONE


@dataclass
class Edits:
    """New ops and tensors are numbered on from the Program's own, and each new op comes after its inputs.

    Attributes:
        inputs: The new tensor for each (op, input position) that changes.
        edges: Control edges, as (first, then).
        chains: For each card, the ops that the edges put in a row. The checker starts from these.
        bodies: The edits inside each loop, which also runs one iteration at a time from now on.
    """

    new_ops: list[NewOp] = field(default_factory=list)
    inputs: dict[tuple[int, int], int] = field(default_factory=dict)
    edges: list[tuple[int, int]] = field(default_factory=list)
    chains: dict[int, list[int]] = field(default_factory=dict)
    bodies: dict[int, Edits] = field(default_factory=dict)


def make_edits(program: Program, order: Order, schedules: Mapping[int, Schedule], bodies: dict[int, Edits]) -> Edits:
    writer = _Writer(program, Edits(bodies=bodies))
    for card, schedule in schedules.items():
        writer.follow(card, schedule)
    chains = [set(chain) for chain in writer.edits.chains.values()]
    writer.edits.edges += [guard for guard in order.guards if not any(chain.issuperset(guard) for chain in chains)]
    return writer.edits


class _Writer:
    def __init__(self, program: Program, edits: Edits) -> None:
        self.program, self.edits = program, edits
        self.next_tensor = len(program.tensors)
        self.current: dict[int, int] = {}  # The copy or repeat that stands in for a buffer now.
        self.views: dict[tuple[int, int], tuple[int, ...]] = {}
        self.host_readers = defaultdict(list)
        for index, op in enumerate(program.ops):
            if op.card == HOST and op.orderable:
                for position, tensor in enumerate(op.inputs):
                    self.host_readers[program.buffer_of[tensor]].append((index, position))

    def add(self, op: NewOp, outputs: int) -> tuple[int, tuple[int, ...]]:
        made = tuple(range(self.next_tensor, self.next_tensor + outputs))
        self.next_tensor += outputs
        self.edits.new_ops.append(op._replace(outputs=made))
        return len(self.program.ops) + len(self.edits.new_ops) - 1, made

    def shown_on(self, tensor: int, copy: int, card: int) -> int:
        """Returns what `tensor` is on `copy` of its buffer, and repeats the views that lead to it."""
        program = self.program
        own = program.tensors[tensor]
        if own.view_of == NONE:
            return copy
        view = program.ops[own.op]
        if (own.op, copy) not in self.views:
            source = self.shown_on(own.view_of, copy, card)
            inputs = tuple(source if tensor == own.view_of else tensor for tensor in view.inputs)
            self.views[own.op, copy] = self.add(NewOp("repeat", card, inputs, of=own.op), len(view.outputs))[1]
        return self.views[own.op, copy][view.outputs.index(tensor)]

    def now(self, tensor: int, card: int) -> int:
        copy = self.current.get(self.program.buffer_of[tensor])
        return tensor if copy is None else self.shown_on(tensor, copy, card)

    def follow(self, card: int, schedule: Schedule) -> None:
        program, edits, timeline = self.program, self.edits, schedule.timeline
        sends, loads = defaultdict(list), defaultdict(list)
        for send in schedule.sends:
            sends[send.made].append(send)
        for load in schedule.loads:
            loads[load.start].append(load)
        on_host = {buffer: program.ops[program.tensors[buffer].op].inputs[0] for buffer in timeline.on_host}
        fences: dict[int, list[int]] = defaultdict(list)
        arriving: dict[int, dict[int, int]] = defaultdict(dict)
        chain = edits.chains[card] = []
        self.current = {}

        def link(op: int, position: int) -> None:
            edits.edges += [(before, op) for before in chain[-1:] + fences.pop(position, [])]  # See Note [Fences].
            chain.append(op)

        for position, step in enumerate(timeline.steps):
            if position in fences and (position in loads or step.op == NONE):
                link(self.add(NewOp("barrier", card), 0)[0], position)
            for load in loads.get(position, ()):
                copy, (arriving[load.use][load.buffer],) = self.add(NewOp("to_card", card, (on_host[load.buffer],)), 1)
                edits.edges += [(gate, copy) for gate in chain[-1:]]  # See Note [Gates].
            self.current.update(arriving.pop(position, {}))
            if step.op != NONE:
                op = program.ops[step.op]
                inputs = tuple([self.now(tensor, card) for tensor in op.inputs])
                if step.again:
                    repeat, outputs = self.add(NewOp("repeat", card, inputs, of=step.op), len(op.outputs))
                    self.current.update(
                        (old, new) for old, new in zip(op.outputs, outputs, strict=True) if old in step.makes
                    )
                    link(repeat, position)
                else:
                    edits.inputs.update({(step.op, at): new for at, new in enumerate(inputs) if new != op.inputs[at]})
                    link(step.op, position)
            for send in sends.get(position, ()):
                copy, (on_host[send.buffer],) = self.add(NewOp("to_host", card, (self.now(send.buffer, card),)), 1)
                if send.fence != NONE:
                    fences[send.fence].append(copy)
                for reader, at in self.host_readers[send.buffer] if send.buffer in step.stores else ():
                    tensor = program.ops[reader].inputs[at]
                    edits.inputs[reader, at] = self.shown_on(tensor, on_host[send.buffer], HOST)
