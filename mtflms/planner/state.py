"""Turns a Program into one whose chosen variables and accumulated gradients live on the host.

Readers on a card receive them, and the planner times those copies like any other load. An update is still computed
on the card: what goes back to the host is the new value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program, Tensor, Work

_LEAST_BYTES = 64 << 10
_OVERWRITES = ("Assign", "AssignVariableOp")
_READS = ("Identity", "ReadVariableOp", "Merge", "Switch")  # They stay with what they show.
_GOLDEN = 0.6180339887


class Piece(NamedTuple):
    """A variable, whose `key` is its tensor; or a sum of the loop `loop`, whose `key` is its input position."""

    key: int
    card: int
    bytes: int
    loop: int = NONE


def movable_state(program: Program) -> list[Piece]:
    """What may live on the host, the cheapest first: optimizer slots, then accumulated gradients, then weights."""
    users = _users(program)
    slots: list[Piece] = []
    weights: list[Piece] = []
    for index, tensor in enumerate(program.tensors):
        is_variable = tensor.role == "variable" and tensor.card != HOST and not tensor.stays_because
        if not is_variable or tensor.bytes < _LEAST_BYTES or _is_seen_changing(program, users, index):
            continue
        if _is_understood(program, users, index, may_write=True):
            is_weight = _reaches_heavy_op(program, users, index)
            (weights if is_weight else slots).append(Piece(index, tensor.card, tensor.bytes))
    sums = [
        Piece(position, tensor.card, tensor.bytes, index)
        for index, op in enumerate(program.ops)
        for position, _, _ in (op.loop.accumulators if op.loop else ())
        if (tensor := program.tensors[op.inputs[position]]).card != HOST and tensor.bytes >= _LEAST_BYTES
    ]
    # Any first few of a kind are spread evenly over the layers, and so their copies are over the step.
    return [
        kind[n]
        for kind in (slots, sums, weights)
        for n in sorted(range(len(kind)), key=lambda n: (n + 1) * _GOLDEN % 1)
    ]


def _users(program: Program) -> dict[int, list[int]]:
    users = defaultdict(list)
    for index, op in enumerate(program.ops):
        for tensor in dict.fromkeys(op.inputs):
            users[tensor].append(index)
    return users


def _arguments(body: Program) -> list[int]:
    return [op.outputs[0] for op in body.ops if op.type == "Argument"]


def _is_understood(program: Program, users: Mapping[int, list[int]], variable: int, may_write: bool) -> bool:
    """It has at most one writer, whose result nothing reads, and nothing else needs to be on its device."""
    writers = [index for index in users.get(variable, ()) if variable in program.ops[index].writes]
    if len(writers) > may_write or len(writers) != program.writer_counts[variable]:
        return False  # The second: a writer that reaches it through a view, as in `tf.cond`.
    for index in users.get(variable, ()):
        op = program.ops[index]
        if op.loop:
            body = op.loop.body
            inside = [own for own, given in zip(_arguments(body), op.inputs, strict=True) if given == variable]
            if op.writes or not all(_is_understood(body, _users(body), own, may_write=False) for own in inside):
                return False
        elif index in writers:
            if not op.orderable or index in program.targets or any(t in users for t in op.outputs):
                return False
        elif program.tensors[variable].dtype == "resource" and op.type != "ReadVariableOp":
            passes_on = op.type in _READS and program.is_view[index]
            if not (passes_on and all(_is_understood(program, users, own, may_write=False) for own in op.outputs)):
                return False
    return True


def _is_seen_changing(program: Program, users: Mapping[int, list[int]], variable: int) -> bool:
    """Whether an op that waits for a ref variable's update reads it through a view that does not.

    The view shows the new value, as a moving average of the weights expects. A copy of it would show the old one.
    """
    ops, behind = program.ops, program.effects_behind
    writer = next((index for index in users.get(variable, ()) if variable in ops[index].writes), None)
    if writer is None or program.tensors[variable].dtype == "resource":
        return False

    def waits(index: int) -> bool:
        return not behind[writer] & ~behind[index]

    shown = [variable]
    for tensor in shown:
        for index in users.get(tensor, ()):
            op = ops[index]
            is_reader = variable not in op.writes and op.type != "Identity"
            if is_reader and waits(index) and not waits(program.tensors[tensor].op):
                return True
            if program.is_view[index]:
                shown += [output for output in op.outputs if program.tensors[output].view_of == tensor]
    return False


def _reaches_heavy_op(program: Program, users: Mapping[int, list[int]], tensor: int) -> bool:
    """A weight is multiplied with, or looked up in, through at most a cast and some views. A slot is not."""
    for index in users.get(tensor, ()):
        op = program.ops[index]
        if op.loop or op.work.is_heavy or op.type.startswith("Gather"):
            return True
        passes_on = program.is_view[index] or op.type in ("Cast", "Transpose")
        if passes_on and any(_reaches_heavy_op(program, users, output) for output in op.outputs):
            return True
    return False


class Origin(NamedTuple):
    """What an op of the new Program is, in terms of the old Program's op `of`.

    It is the `same` op, the same op `moved` to the host, a `receive`, or a host op that `holds` the old op's input
    at `position`. A writer in place becomes a `read` and an `assign` on the
    host for each such position, around an `update` of copies on the card.
    """

    kind: Literal["same", "moved", "receive", "holds", "read", "update", "assign"]
    of: int
    position: int = NONE


@dataclass(frozen=True)
class Streamed:
    """`old_tensor` is the old Program's tensor for each new one, or NONE. `bodies` are by new op."""

    program: Program
    origins: list[Origin]
    old_tensor: list[int]
    bodies: dict[int, Streamed]


def stream(program: Program, pieces: Collection[Piece]) -> Streamed:
    sums = defaultdict(set)
    for piece in pieces:
        sums[piece.loop].add(piece.key)
    return _Mover(program, sums[NONE], sums, ()).run()


class _Mover:
    def __init__(
        self, old: Program, on_host: Collection[int], sums: Mapping[int, set[int]], results: Collection[int]
    ) -> None:
        self.old, self.on_host, self.sums = old, set(on_host), sums
        self.result_ops = {old.tensors[old.results[result]].op for result in results}
        self.ops: list[Op] = []
        self.tensors: list[Tensor] = []
        self.origins: list[Origin] = []
        self.old_tensor: list[int] = []
        self.bodies: dict[int, Streamed] = {}
        self.new_tensor: dict[int, int] = {}
        self.new_ops: dict[int, list[int]] = {}  # What an op that waited for an old op now waits for.
        self.received: dict[tuple[int, int], int] = {}

    def run(self) -> Streamed:
        old = self.old
        for index, op in enumerate(old.ops):
            moved = [at for at, tensor in enumerate(op.inputs) if tensor in self.on_host]
            shows_moved = 0 in moved and old.is_view[index] and op.type in _READS
            if op.loop:
                self._loop(index, op, moved)
            elif index in self.result_ops:
                self._copy(index, op, [self._hold(index, 0)], HOST)
            elif self.on_host.intersection(op.outputs) or shows_moved or (0 in moved and op.type in _OVERWRITES):
                self._copy(index, op, [self.new_tensor[tensor] for tensor in op.inputs], HOST)
            elif self.on_host.intersection(op.writes):
                self._update(index, op, [at for at in moved if op.inputs[at] in op.writes])
            else:
                self._copy(index, op, [self._seen_by(op, tensor) for tensor in op.inputs], op.card)
        program = Program(
            old.cards,
            tuple(self.ops),
            tuple(self.tensors),
            tuple(new for target in old.targets for new in self.new_ops[target]),
            tuple(self.new_tensor[result] for result in old.results),
        )
        return Streamed(program, self.origins, self.old_tensor, self.bodies)

    def _add(self, op: Op, origin: Origin, outputs: list[tuple[Tensor, int]]) -> tuple[int, ...]:
        made = tuple(range(len(self.tensors), len(self.tensors) + len(outputs)))
        self.tensors += [tensor._replace(op=len(self.ops)) for tensor, _ in outputs]
        self.old_tensor += [old for _, old in outputs]
        self.ops.append(op._replace(outputs=made))
        self.origins.append(origin)
        return made

    def _after(self, op: Op) -> tuple[int, ...]:
        return tuple([new for before in op.after for new in self.new_ops[before]])

    def _copy(self, index: int, op: Op, inputs: list[int], card: int, host_outputs: Collection[int] = ()) -> None:
        is_moved = card != op.card
        self.on_host.update(op.outputs if is_moved else host_outputs)
        outputs = []
        for output in op.outputs:
            tensor = self.old.tensors[output]
            if tensor.view_of != NONE:
                tensor = tensor._replace(view_of=inputs[op.inputs.index(tensor.view_of)])
            outputs.append((tensor._replace(card=HOST) if output in self.on_host else tensor, output))
        writes = tuple([self.new_tensor[variable] for variable in op.writes])
        new = op._replace(card=card, inputs=tuple(inputs), after=self._after(op), writes=writes)
        self.new_ops[index] = [len(self.ops)]
        made = self._add(new, Origin("moved" if is_moved else "same", index), outputs)
        self.new_tensor.update(zip(op.outputs, made, strict=True))

    def _value(self, tensor: int, card: int) -> Tensor:
        return self.tensors[tensor]._replace(card=card, view_of=NONE, role="value", stays_because="")

    def _receive(self, source: int, card: int) -> int:
        if (source, card) not in self.received:
            op = Op(self.tensors[source].name, RECEIVE, card, (source,), orderable=False, pure=False)
            made = self._add(op, Origin("receive", NONE), [(self._value(source, card), self.old_tensor[source])])
            self.received[source, card] = made[0]
        return self.received[source, card]

    def _seen_by(self, op: Op, tensor: int) -> int:
        if tensor not in self.on_host or op.card == HOST or op.type == RECEIVE:
            return self.new_tensor[tensor]
        return self._receive(self.new_tensor[tensor], op.card)

    def _hold(self, index: int, position: int) -> int:
        return self._on_host(self.new_tensor[self.old.ops[index].inputs[position]], Origin("holds", index, position))

    def _on_host(self, source: int, origin: Origin) -> int:
        op = Op(self.tensors[source].name, "Identity", HOST, (source,))
        return self._add(op, origin, [(self._value(source, HOST), NONE)])[0]

    def _update(self, index: int, op: Op, positions: list[int]) -> None:
        variables = [self.new_tensor[op.inputs[at]] for at in positions]
        copies = {}
        for at, variable in zip(positions, variables, strict=True):
            shown = self._value(variable, HOST)._replace(view_of=variable)
            read = Op(shown.name, "Identity", HOST, (variable,), after=self._after(op))
            copies[at] = self._receive(self._add(read, Origin("read", index, at), [(shown, NONE)])[0], op.card)
        inputs = tuple(copies[at] if at in copies else self._seen_by(op, tensor) for at, tensor in enumerate(op.inputs))
        writes = tuple(self.new_tensor[variable] for variable in op.writes if variable not in self.on_host)
        update = op._replace(inputs=inputs, after=self._after(op), writes=writes, has_effect=bool(writes))
        values = self._add(update, Origin("update", index), [(self._value(v, op.card), NONE) for v in variables])
        self.new_ops[index] = []
        for at, variable, value in zip(positions, variables, values, strict=True):
            self.new_ops[index].append(len(self.ops))
            work = Work("elementwise", 0, self.tensors[value].bytes)
            assign = Op(
                op.name, "Assign", HOST, (variable, value), work=work, pure=False, writes=(variable,), has_effect=True
            )
            self._add(assign, Origin("assign", index, at), [])

    def _loop(self, index: int, op: Op, moved: list[int]) -> None:
        assert op.loop is not None
        sums = [own for own in op.loop.accumulators if own[0] in self.sums.get(index, ())]
        # What the loop carries from a variable on the host, other than a sum, it carries on the card.
        invariant = [at for at in moved if at not in op.loop.carried]
        held = {position: self._hold(index, position) for position, _, _ in sums}
        inputs = [
            held[at] if at in held else self.new_tensor[tensor] if at in invariant else self._seen_by(op, tensor)
            for at, tensor in enumerate(op.inputs)
        ]
        arguments = _arguments(op.loop.body)
        tensors = list(op.loop.body.tensors)
        for at in invariant:  # The outer Program counted it. Now the body must know how much it loads.
            tensors[arguments[at]] = tensors[arguments[at]]._replace(bytes=self.tensors[inputs[at]].bytes)
        moved_arguments = [arguments[at] for at in (*invariant, *held)]
        mover = _Mover(replace(op.loop.body, tensors=tuple(tensors)), moved_arguments, {}, [own[1] for own in sums])
        body = self.bodies[len(self.ops)] = mover.run()
        host_outputs = [op.outputs[output] for _, _, output in sums]
        self._copy(index, op._replace(loop=op.loop._replace(body=body.program)), inputs, op.card, host_outputs)
