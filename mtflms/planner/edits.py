"""Turns each card's Schedule into edits of the Program: new ops, new inputs and new control edges.

Note [One order of requests]: a copy to the host would free its buffer whenever it ends, so a link of the chain holds
the buffer until its fence. Likewise for what an unchained op reads. A load asks for its buffer as it starts, and no
edge can wait for that. But a card's executor starts ready ops in turn, so links that do nothing are enough to put each
load before the next request, once the chain has waited for what is to be loaded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mtflms.planner.nursery import Nursery
from mtflms.planner.order import Order
from mtflms.planner.program import HOST, NONE, Program
from mtflms.planner.swaps import Schedule


class NewOp(NamedTuple):
    """A `repeat` runs the op `of` again, and a `receive` stands in for it. A `release` holds its input until it runs.

    An `await` only waits for a tensor of the host, and a `barrier` does nothing. A `nursery` lasts
    until its `nursery end`.
    """

    kind: Literal["to_host", "to_card", "receive", "repeat", "release", "await", "barrier", "nursery", "nursery end"]
    card: int
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    of: int = NONE
    nursery: Nursery = Nursery()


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
        self.stored: dict[int, tuple[int, tuple[int, ...]]] = {}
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

    def store(self, buffer: int) -> tuple[int, tuple[int, ...]]:
        """The one copy of a buffer that the host, and through it other cards, need."""
        if buffer not in self.stored:
            self.stored[buffer] = self.add(NewOp("to_host", self.program.tensors[buffer].card, (buffer,)), 1)
        return self.stored[buffer]

    def on_host(self, tensor: int) -> int:
        if self.program.tensors[tensor].card == HOST:
            return tensor
        return self.shown_on(tensor, self.store(self.program.buffer_of[tensor])[1][0], HOST)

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
        on_host = {
            buffer: self.on_host(program.ops[program.tensors[buffer].op].inputs[0])
            for buffer in sorted(timeline.on_host)
        }
        fences: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Each send, with the tensor that it copies.
        last_touch = {buffer: at for at, step in enumerate(timeline.steps) for buffer in step.reads + step.holds}
        made, awaited = set[int](), dict(on_host)
        arriving: dict[int, dict[int, int]] = defaultdict(dict)
        chain = edits.chains[card] = []
        self.current = {}

        def link(op: int, *waits: int) -> int:
            edits.edges += [(before, op) for before in (*chain[-1:], *waits)]
            chain.append(op)
            return op

        def start(kind: Literal["to_card", "receive"], source: int) -> int:
            """See Note [Gates]."""
            copy, (tensor,) = self.add(NewOp(kind, card, (source,)), 1)
            edits.edges += [(gate, copy) for gate in chain[-1:]]
            return tensor

        def pause() -> None:
            link(self.add(NewOp("barrier", card), 0)[0])

        def end_nursery() -> int:
            return link(self.add(NewOp("nursery end", card), 0)[0])

        if timeline.nursery.slots:
            nursery = link(self.add(NewOp("nursery", card, nursery=timeline.nursery), 0)[0])
            edits.edges += [(nursery, op) for op in timeline.early]
        for position, step in enumerate(timeline.steps):
            for copy, tensor in fences.pop(position, ()):  # See Note [Fences].
                link(self.add(NewOp("release", card, (tensor,)), 0)[0], copy)
            if timeline.nursery.slots and not timeline.late and position == len(timeline.steps) - 2:
                end_nursery()
            received = [buffer for buffer in step.arrives if buffer in timeline.gated]
            for number, load in enumerate(loads.get(position, ()), start=1):
                if load.buffer in awaited:
                    link(self.add(NewOp("await", card, (awaited.pop(load.buffer),)), 0)[0])
                arriving[load.use][load.buffer] = start("to_card", on_host[load.buffer])
                if number < len(loads[position]) or load.use > position or received:
                    pause()
            if position in loads and (loads[position][-1].use > position or received):
                pause()
            for buffer in received:  # See Note [Receives].
                self.current[buffer] = start("receive", program.ops[program.tensors[buffer].op].inputs[0])
            self.current.update(arriving.pop(position, {}))
            if step.op != NONE:
                op = program.ops[step.op]
                inputs = tuple([self.now(tensor, card) for tensor in op.inputs])
                if step.again:
                    repeat, outputs = self.add(NewOp("repeat", card, inputs, of=step.op), len(op.outputs))
                    self.current.update(
                        (old, new) for old, new in zip(op.outputs, outputs, strict=True) if old in step.makes
                    )
                    link(repeat)
                else:
                    edits.inputs.update({(step.op, at): new for at, new in enumerate(inputs) if new != op.inputs[at]})
                    link(step.op, *step.waits)
                made.update(step.makes)
                if any(program.tensors[buffer].dtype == "int32" for buffer in step.makes):
                    # Most kernels take these in host memory, and TensorFlow's own send holds one until it has returned.
                    pause()
                    pause()
            for buffer in step.holds if step.op != NONE else ():
                if last_touch[buffer] == position and buffer in made and buffer in timeline.movable:
                    link(self.add(NewOp("release", card, (buffer,)), 0)[0])
            for send in sends.get(position, ()):
                sent = self.now(send.buffer, card)
                copy, (on_host[send.buffer],) = (
                    self.store(sent) if sent in step.stores else self.add(NewOp("to_host", card, (sent,)), 1)
                )
                if send.fence != NONE:
                    fences[send.fence].append((copy, sent))
                for reader, at in self.host_readers[send.buffer] if send.buffer in step.stores else ():
                    tensor = program.ops[reader].inputs[at]
                    edits.inputs[reader, at] = self.shown_on(tensor, on_host[send.buffer], HOST)
        if timeline.nursery.slots and timeline.late:
            end = end_nursery()
            edits.edges += [(end, op) for op in timeline.late]
