"""A step as plain data: its ops, its tensors and the buffers behind them.

Ops and tensors are named by their index. A card is an index into `Program.cards`, or `HOST`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

HOST = -1
NONE = -1
ALIGNMENT = 256  # The allocator rounds every request up to this.
RECEIVE = "Receive"  # The op that stands for TensorFlow's own copy of a tensor onto a card.
LOAD = "_CopyFromHostToGpu"  # A plan's.

# `cut` copies rows into entries, `get` leaves its entry there, and `copy` makes one more of each.
StackWay = Literal["", "put", "cut", "pop", "get", "copy"]


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


class Work(NamedTuple):
    """What an op costs. `amount` is FLOPs for the kinds `matmul`, `batch_matmul` and `conv`, else elements.

    Ops with one `call` ask the same of the same kernel.
    """

    kind: str = "free"
    amount: float = 0.0
    touched_bytes: int = 0
    transposed_bytes: int = 0
    call: str = ""

    @property
    def is_in_place(self) -> bool:
        """Whether the kernel writes over an input of the same size that nothing else holds."""
        return self.kind in ("elementwise", "broadcast", "exp")

    @property
    def is_heavy(self) -> bool:
        return self.kind in ("matmul", "batch_matmul", "conv")


class Tensor(NamedTuple):
    """A tensor that is no view owns a buffer. In a loop's body, what the outer graph owns has no bytes.

    A `stack` is all that some ops of a loop keep from its iterations. Of an `open stack` only one iteration's bytes
    are known, so it cannot stay on a card.
    """

    name: str
    op: int
    card: int
    bytes: int
    view_of: int = NONE
    role: Literal["value", "variable", "constant", "stack", "open stack"] = "value"
    stays_because: str = ""  # Why it may be neither swapped nor recomputed, if so.
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    turn: int = 0  # For a variable, how many were made before it.

    @property
    def is_a_stack(self) -> bool:
        return self.role in ("stack", "open stack")


class Path(NamedTuple):
    """Where one thing that a loop carries is: among its inputs, its body's results, and its outputs if at all."""

    input: int
    result: int
    output: int


class Loop(NamedTuple):
    """A loop's body, for one iteration. The loop takes over its `carried` inputs, and makes its outputs from them."""

    body: Program
    trips: int
    carried: tuple[int, ...]
    accumulators: tuple[Path, ...] = ()  # The paths that are sums.
    at_once: int = 1  # How many iterations may overlap without a plan.
    paths: tuple[Path, ...] = ()
    stacks: tuple[str, ...] = ()  # Those that come from outside, and so outlast a trip.


class Op(NamedTuple):
    """An op is `orderable` if control edges can hold it back and wait for it, and `pure` if it may run twice."""

    name: str
    type: str
    card: int
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    work: Work = Work()
    scratch: tuple[int, ...] = ()  # The sizes of the kernel's temporaries.
    orderable: bool = True
    pure: bool = True
    writes: tuple[int, ...] = ()
    has_effect: bool = False  # It changes something that outlives the step: a variable, or the place in the input.
    loop: Loop | None = None
    is_collective: bool = False  # It waits for other ranks, or holds an op that does. See Note [Collectives].
    stack: str = ""  # The stack that it fills, empties or passes on. The op of type Stack has its tensor.
    stack_way: StackWay = ""
    overwrites: tuple[int, ...] = ()  # Input positions. Its output takes the first one's place that nothing else holds.
    is_familiar: bool = True  # If not, its kernel may write over any input of its output's size, or over none.

    @property
    def workspace_bytes(self) -> int:
        return sum(self.scratch)


@dataclass(frozen=True, eq=False)
class Program:
    """The ops that a step needs, each after its inputs, in the order in which the model made them.

    Attributes:
        targets: The ops that the step runs.
        results: The tensors that must still exist when it ends.
        needs_a_plan: Whether it may not run as it is, however much room there is.
    """

    cards: tuple[str, ...]
    ops: tuple[Op, ...]
    tensors: tuple[Tensor, ...]
    targets: tuple[int, ...]
    results: tuple[int, ...] = ()
    needs_a_plan: bool = False

    @cached_property
    def buffer_of(self) -> list[int]:
        """For each tensor, the tensor that owns its memory."""
        owners: list[int] = []
        for index, tensor in enumerate(self.tensors):
            owners.append(index if tensor.view_of == NONE else owners[tensor.view_of])
        return owners

    @cached_property
    def is_view(self) -> list[bool]:
        """For each op, whether all that it does is to give a buffer another name or shape."""
        tensors = self.tensors
        return [bool(op.outputs) and tensors[op.outputs[0]].view_of != NONE and not op.writes for op in self.ops]

    @cached_property
    def predecessors(self) -> list[tuple[int, ...]]:
        tensors = self.tensors
        return [tuple(dict.fromkeys([tensors[tensor].op for tensor in op.inputs] + list(op.after))) for op in self.ops]

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """The ops that are given each tensor, in their order."""
        found: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            for tensor in dict.fromkeys(op.inputs):
                found.setdefault(tensor, []).append(index)
        return found

    @cached_property
    def effects_behind(self) -> list[int]:
        """For each op, a bit for each op with an effect that running it would run, itself included."""
        masks: list[int] = []
        bit = 1
        for op, predecessors in zip(self.ops, self.predecessors, strict=True):
            mask = 0
            for predecessor in predecessors:
                if masks[predecessor]:
                    mask = mask | masks[predecessor] if mask else masks[predecessor]
            if op.has_effect:
                mask, bit = mask | bit, bit << 1
            masks.append(mask)
        return masks

    def waits(self, op: int, writer: int) -> bool:
        return not self.effects_behind[writer] & ~self.effects_behind[op]

    @cached_property
    def writers(self) -> dict[int, list[int]]:
        """The ops that change each variable, in their order."""
        found: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            for variable in op.writes:
                found.setdefault(variable, []).append(index)
        return found

    def overwritten_by(self, op: Op) -> list[int]:
        """The buffers that the op may write its output over: those that it reads whole, and only once."""
        owners = [self.buffer_of[tensor] for tensor in op.inputs] if op.overwrites else []
        whole = (
            owners[at] for at in op.overwrites if self.tensors[owners[at]].bytes == self.tensors[op.outputs[0]].bytes
        )
        return [buffer for buffer in whole if owners.count(buffer) == 1]

    def runs_on(self, op: Op, card: int) -> bool:
        """A loop runs on every card that its body uses."""
        return op.card == card or (op.loop is not None and card in op.loop.body.used_cards)

    @cached_property
    def used_cards(self) -> frozenset[int]:
        own = {tensor.card for tensor in self.tensors if tensor.bytes} - {HOST}
        return frozenset(own.union(*(op.loop.body.used_cards for op in self.ops if op.loop)))

    def buffers_on(self, card: int) -> Iterator[tuple[int, Tensor]]:
        for index, tensor in enumerate(self.tensors):
            if tensor.card == card and tensor.view_of == NONE and tensor.bytes:
                yield index, tensor

    def resident_bytes(self, card: int) -> int:
        """The variables, constants and stacks, which count as on the card all of the time. So do its loops'."""
        inside = sum(op.loop.body.resident_bytes(card) for op in self.ops if op.loop)
        return inside + sum(tensor.bytes for _, tensor in self.buffers_on(card) if tensor.role != "value")

    def lasting_bytes(self, card: int) -> int:
        """What stays between steps, which stacks do not."""
        return self.resident_bytes(card) - sum(own.bytes for _, own in self.buffers_on(card) if own.is_a_stack)

    def constant_bytes(self, card: int) -> int:
        inside = sum(op.loop.body.constant_bytes(card) for op in self.ops if op.loop)
        return inside + sum(tensor.bytes for _, tensor in self.buffers_on(card) if tensor.role == "constant")

    def all_ops(self, trips: int = 1) -> Iterator[tuple[Program, Op, int]]:
        """Every op, those in loops included, with its Program and how often it runs in a step."""
        for op in self.ops:
            if op.loop:
                yield from op.loop.body.all_ops(trips * op.loop.trips)
            else:
                yield self, op, trips
