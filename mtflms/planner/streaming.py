"""Turns a Program into one whose chosen variables, sums and stacks live on the host.

Readers on a card receive them, and the planner times those copies like any other load. What only shows a variable
goes to the host with it, so a branch that is not taken loads nothing. An update is still computed on the card: what
goes back to the host is the new value. The host itself only looks up and changes single rows, and as a last resort
does the whole update of a variable that is too large for the card.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program, Tensor, Work
from mtflms.planner.state import LOOKUPS, SHOWS, Piece, arguments_of, unseen_writers

_OVERWRITES = ("Assign", "AssignVariableOp")
_WRITES_ROWS = ("Scatter", "SparseApply", "ResourceScatter", "ResourceSparseApply")
_READS_NO_DATA = ("Shape", "Size", "Rank", "IsVariableInitialized")


class Origin(NamedTuple):
    """What an op of the new Program is, in terms of the old Program's op `of`.

    It is the `same` op, the same op `moved` to the host, a `receive`, or an op that `holds` the old op's input
    at `position`. A writer in place becomes a `read` and an `assign` for each variable that is elsewhere, around an
    `update` of copies.
    """

    kind: Literal["same", "moved", "receive", "holds", "read", "update", "assign"]
    of: int
    position: int = NONE


@dataclass(frozen=True)
class Streamed:
    """`old_tensor` is the old Program's tensor for each new one, or NONE. `bodies` are by new op.

    `edges` are the new Program's control edges that follow from none of the old one's, as (first, then).
    """

    program: Program
    origins: list[Origin]
    old_tensor: list[int]
    bodies: dict[int, Streamed]
    edges: list[tuple[int, int]]


def stream(program: Program, pieces: Collection[Piece], too_large: Collection[int] = ()) -> Streamed:
    """Variables whose number of elements is among `too_large` have their updates computed on the host."""
    sums = defaultdict(set)
    for piece in pieces:
        sums[piece.loop].add(piece.key)
    moved = sums.pop(NONE, set())
    stacks = {op.stack for op in program.ops if op.type == "Stack" and program.buffer_of[op.outputs[0]] in moved}
    return _Mover(program, moved, stacks, _updating(program, too_large), sums).run()


def _updating(program: Program, sizes: Collection[int]) -> set[int]:
    """The cheap ops on tensors of these sizes that no product needs."""
    needed, found = set[int](), set[int]()
    for index, op in reversed(list(enumerate(program.ops if sizes else ()))):
        if index in needed or op.work.is_heavy or op.loop:
            needed.update(program.tensors[tensor].op for tensor in op.inputs)
        elif op.orderable and op.inputs and not op.stack:
            tensors = [program.tensors[tensor] for tensor in op.inputs + op.outputs]
            if any(math.prod(own.shape) in sizes for own in tensors):
                found.add(index)
    return found


class _Mover:
    """`sums` are the positions of each loop's inputs that go to the host, and `results` those of a body's results."""

    def __init__(
        self,
        old: Program,
        moved: Collection[int],
        stacks: Collection[str],
        updating: Collection[int] = (),
        sums: Mapping[int, set[int]] | None = None,
        results: Collection[int] = (),
    ) -> None:
        self.old, self.stacks, self.updating, self.sums = old, stacks, updating, sums or {}
        self.on_host = set(moved)  # The old tensors that have left their card.
        self.state = set(moved)  # Those of them that are state, or show it.
        self.result_ops = {old.tensors[old.results[result]].op for result in results}
        self.ops: list[Op] = []
        self.tensors: list[Tensor] = []
        self.origins: list[Origin] = []
        self.old_tensor: list[int] = []
        self.bodies: dict[int, Streamed] = {}
        self.edges: list[tuple[int, int]] = []
        self.new_tensor: dict[int, int] = {}
        self.new_ops: dict[int, list[int]] = {}  # What an op that waited for an old op now waits for.
        self.updates: set[int] = set()
        self.received: dict[tuple[int, int], int] = {}

    def run(self) -> Streamed:
        old = self.old
        for index, op in enumerate(old.ops):
            if op.loop:
                self._loop(index, op)
            elif index in self.result_ops:
                self._copy(index, op, [self._hold(index, 0, self.new_tensor[op.inputs[0]])], HOST)
            elif self._goes_along(index, op):
                if op.inputs and op.inputs[0] in self.state and (op.type in SHOWS or op.writes):
                    self.state.update(op.outputs)
                self._copy(index, op, [self._on_host(index, at) for at in range(len(op.inputs))], HOST)
            elif self.state.intersection(op.writes):
                self._update(index, op)
            else:
                self._copy(index, op, [self._seen_by(index, at) for at in range(len(op.inputs))], op.card)
        program = Program(
            old.cards,
            tuple(self.ops),
            tuple(self.tensors),
            tuple(new for target in old.targets for new in self.new_ops[target]),
            tuple(self.new_tensor[result] for result in old.results),
        )
        return Streamed(program, self.origins, self.old_tensor, self.bodies, self.edges)

    def _goes_along(self, index: int, op: Op) -> bool:
        """Whether the op moves to the host as it is."""
        tensors = self.old.tensors
        if op.stack in self.stacks or self.state.intersection(op.outputs):
            return True
        if op.writes:
            is_for_host = op.type in _OVERWRITES or op.type.startswith(_WRITES_ROWS) or index in self.updating
            return is_for_host and self.state.issuperset(op.writes)
        if handles := [tensor for tensor in op.inputs if tensors[tensor].dtype == "resource"]:
            return not self.state.isdisjoint(handles)
        if not op.inputs or op.inputs[0] not in self.state:
            # A ref that stays on the card must stay a ref.
            shows_variable = self.old.is_view[index] and tensors[self.old.buffer_of[op.outputs[0]]].role == "variable"
            return index in self.updating and not shows_variable
        is_small_lookup = op.type.startswith(LOOKUPS) and tensors[op.outputs[0]].bytes < tensors[op.inputs[0]].bytes
        shows = op.type in SHOWS and self.old.is_view[index]
        return shows or is_small_lookup or op.type in _READS_NO_DATA or index in self.updating

    def _add(
        self, op: Op, origin: Origin, outputs: list[tuple[Tensor, int]], also: Iterable[int] = ()
    ) -> tuple[int, ...]:
        """The new op waits for the old ops `also`, which the old one did not."""
        made = tuple(range(len(self.tensors), len(self.tensors) + len(outputs)))
        waits = [new for old in also for new in self.new_ops[old]]
        self.edges += [(first, len(self.ops)) for first in waits]
        self.tensors += [tensor._replace(op=len(self.ops)) for tensor, _ in outputs]
        self.old_tensor += [old for _, old in outputs]
        self.ops.append(op._replace(outputs=made, after=(*op.after, *waits)))
        self.origins.append(origin)
        return made

    def _after(self, op: Op) -> tuple[int, ...]:
        """An update is done once it is stored, also for what takes its output."""
        updates = self.updates.intersection([self.old.tensors[tensor].op for tensor in op.inputs])
        return tuple([new for before in (*op.after, *sorted(updates)) for new in self.new_ops[before]])

    def _earlier_writers(self, index: int, variables: Iterable[int]) -> list[int]:
        """Two updates that each load, change and store a variable must take turns, or else one is lost."""
        earlier = (
            [own for own in self.old.writers[v] if own < index]
            for v in variables
            if v in self.state or index in self.updating
        )
        return [own[-1] for own in earlier if own and not self.old.waits(index, own[-1])]

    def _outputs(self, op: Op, inputs: list[int]) -> list[tuple[Tensor, int]]:
        outputs = []
        for output in op.outputs:
            tensor = self.old.tensors[output]
            card = HOST if output in self.on_host else tensor.card
            shown = NONE if tensor.view_of == NONE else inputs[op.inputs.index(tensor.view_of)]
            is_view = shown != NONE and self.tensors[shown].card == card
            outputs.append((tensor._replace(card=card, view_of=shown if is_view else NONE), output))
        return outputs

    def _copy(self, index: int, op: Op, inputs: list[int], card: int) -> None:
        is_moved = card != op.card
        self.on_host.update(own for own in op.outputs if is_moved and self.old.tensors[own].card != HOST)
        writes = tuple([self.new_tensor[variable] for variable in op.writes])
        new = op._replace(card=card, inputs=tuple(inputs), after=self._after(op), writes=writes)
        self.new_ops[index] = [len(self.ops)]
        origin, also = Origin("moved" if is_moved else "same", index), self._earlier_writers(index, op.writes)
        self.new_tensor.update(zip(op.outputs, self._add(new, origin, self._outputs(op, inputs), also), strict=True))

    def _value(self, tensor: int, card: int) -> Tensor:
        own = self.tensors[tensor]
        stays_because = own.stays_because if own.dtype == "int32" else ""
        return own._replace(card=card, view_of=NONE, role="value", stays_because=stays_because)

    def _receive(self, source: int, card: int) -> int:
        if (source, card) not in self.received:
            op = Op(self.tensors[source].name, RECEIVE, card, (source,), orderable=False, pure=False)
            made = self._add(op, Origin("receive", NONE), [(self._value(source, card), self.old_tensor[source])])
            self.received[source, card] = made[0]
        return self.received[source, card]

    def _on_host(self, index: int, position: int) -> int:
        """What an op that has moved reads: the tensor itself, and not its copy on the card."""
        tensor = self.old.ops[index].inputs[position]
        maker = self.old.ops[self.old.tensors[tensor].op]
        if maker.type == RECEIVE:
            return self.new_tensor[maker.inputs[0]]
        new = self.new_tensor[tensor]
        return new if self.tensors[new].card == HOST else self._after_writers(index, position)

    def _after_writers(self, index: int, position: int) -> int:
        """An input that crosses to another device. A copy of a ref variable from before its update would be stale."""
        old, tensor = self.old, self.old.ops[index].inputs[position]
        is_ref = old.tensors[old.buffer_of[tensor]].dtype != "resource"
        writers = unseen_writers(old, index, tensor) if is_ref else ()
        return self._hold(index, position, self.new_tensor[tensor], writers) if writers else self.new_tensor[tensor]

    def _seen_by(self, index: int, position: int) -> int:
        old, op = self.old, self.old.ops[index]
        tensor, new = op.inputs[position], self.new_tensor[op.inputs[position]]
        if tensor not in self.on_host or op.card == HOST or op.type == RECEIVE or not old.tensors[tensor].bytes:
            return new
        return self._receive(self._after_writers(index, position) if tensor in self.state else new, op.card)

    def _hold(self, index: int, position: int, source: int, after: Collection[int] = ()) -> int:
        card = self.tensors[source].card if after else HOST
        op = Op(self.tensors[source].name, "Identity", card, (source,))
        shown = self._value(source, card)._replace(view_of=source if after else NONE)
        return self._add(op, Origin("holds", index, position), [(shown, NONE)], after)[0]

    def _update(self, index: int, op: Op) -> None:
        """It runs on its card, or if too large on the host, with copies of the variables that are elsewhere."""
        place = HOST if index in self.updating else op.card
        home, owners = op.card if place == HOST else HOST, [self.old.buffer_of[tensor] for tensor in op.inputs]
        away = [variable for variable in op.writes if (variable in self.state) == (home == HOST)]
        variables = {owners.index(own): self.new_tensor[op.inputs[owners.index(own)]] for own in away}
        copies = {at: self._read(index, at, variable, home, place) for at, variable in variables.items()}
        inputs = [
            copies[at] if at in copies else self._on_host(index, at) if place == HOST else self._seen_by(index, at)
            for at in range(len(op.inputs))
        ]
        writes = tuple(self.new_tensor[variable] for variable in op.writes if variable not in away)
        values = [(self._value(variable, place), NONE) for variable in variables.values()]
        # Reading a resource variable whose rows have been changed makes a copy of it.
        scratch = op.scratch + tuple(own.bytes for own, _ in values if op.type.startswith(_WRITES_ROWS))
        update = op._replace(card=place, inputs=tuple(inputs), after=self._after(op), scratch=scratch, writes=writes)
        if op.inputs[0] in self.state:  # A writer's output is its first variable.
            self.on_host.update(op.outputs)
            self.state.update(op.outputs)
        kept = [] if 0 in variables else self._outputs(op, inputs)
        also = self._earlier_writers(index, set(op.writes) - set(away))
        made = self._add(update._replace(has_effect=bool(writes)), Origin("update", index), kept + values, also)
        self.new_tensor.update(zip(op.outputs, made[: len(kept)], strict=False))
        self.updates.add(index)
        self.new_ops[index] = []
        for (at, variable), value in zip(variables.items(), made[len(kept) :], strict=True):
            self._assign(index, at, variable, value if home == HOST else self._receive(value, home), home)

    def _read(self, index: int, position: int, variable: int, home: int, place: int) -> int:
        """On a card, a read counts as a copy, which it is for a variable that is looked up in."""
        op, tensor = self.old.ops[index], self.old.ops[index].inputs[position]
        shown = self._value(variable, home)._replace(view_of=variable if home == HOST else NONE)
        read = Op(shown.name, "Identity", home, (variable,), after=self._after(op), pure=home == HOST)
        also = [*self._earlier_writers(index, [self.old.buffer_of[tensor]]), *unseen_writers(self.old, index, tensor)]
        (made,) = self._add(read, Origin("read", index, position), [(shown, NONE)], dict.fromkeys(also))
        return made if place == HOST else self._receive(made, place)

    def _assign(self, index: int, position: int, variable: int, value: int, home: int) -> None:
        op = self.old.ops[index]
        written = (self.new_tensor[self.old.buffer_of[op.inputs[position]]],)
        work = Work("elementwise", 0, self.tensors[value].bytes)
        assign = Op(op.name, "Assign", home, (variable, value), work=work, pure=False, writes=written, has_effect=True)
        outputs = op.outputs if position == 0 else ()
        shown = [(self.old.tensors[own]._replace(card=home, view_of=variable), own) for own in outputs]
        self.new_ops[index].append(len(self.ops))
        self.new_tensor.update(zip(outputs, self._add(assign, Origin("assign", index, position), shown), strict=True))

    def _loop(self, index: int, op: Op) -> None:
        assert op.loop is not None
        sums = [own for own in op.loop.accumulators if own[0] in self.sums.get(index, ())]
        # What the loop carries from a variable on the host, other than a sum, it carries on the card.
        invariant = [at for at, tensor in enumerate(op.inputs) if tensor in self.state and at not in op.loop.carried]
        held = {at: self._hold(index, at, self._on_host(index, at)) for at in sorted(self.sums.get(index, ()))}
        inputs = [
            held[at] if at in held else self.new_tensor[tensor] if at in invariant else self._seen_by(index, at)
            for at, tensor in enumerate(op.inputs)
        ]
        arguments = arguments_of(op.loop.body)
        moved_arguments = [arguments[at] for at in (*invariant, *held)]
        tensors = list(op.loop.body.tensors)
        for at in (*invariant, *held):  # The outer Program counted it. Now the body must know how much it loads.
            tensors[arguments[at]] = tensors[arguments[at]]._replace(bytes=self.tensors[inputs[at]].bytes)
        body = replace(op.loop.body, tensors=tuple(tensors))
        mover = _Mover(body, moved_arguments, self.stacks, results=[result for _, result, _ in sums])
        streamed = self.bodies[len(self.ops)] = mover.run()
        host_outputs = [op.outputs[output] for _, _, output in sums]
        self.on_host.update(host_outputs)
        self.state.update(host_outputs)
        self._copy(index, op._replace(loop=op.loop._replace(body=streamed.program)), inputs, op.card)
