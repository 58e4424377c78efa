"""Follows the entries of the stacks that stay on a card.

Note [Entries]: a stack's bytes count for the whole step, but it has no place of its own. Each entry stays where its op
made it, among whatever else was on the card then, and may cut the free memory in two. So the replay keeps each until
it is popped, or until its stack's last use, and a step with such entries has no proof.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from mtflms.planner import nursery
from mtflms.planner.arena import Arena, Block
from mtflms.planner.program import NONE, Op, Program, StackWay
from mtflms.planner.state import arguments_of

_ALIGNMENT = 256
_NURSED_SHARE = 0.01  # Of a card. In the nursery an entry takes three times its size.
_SLOTS, _SLOTS_AN_OP = 512, 0.01  # A lower limit makes more slots, and each costs two ops in every step.


class Use(NamedTuple):
    """What an op does with a stack. The buffer has `rows` entries."""

    stack: str
    way: StackWay
    buffer: int = NONE
    rows: int = 1

    def entry_bytes(self, buffer_bytes: int) -> int:
        return -(-buffer_bytes // (self.rows * _ALIGNMENT)) * _ALIGNMENT


def uses_of(program: Program, op: Op, card: int) -> Iterator[Use]:
    """Those of a loop are the buffers from outside that its body puts on stacks."""
    if op.loop:
        used = {own.stack for _, own, _ in op.loop.body.all_ops() if own.stack_way and own.card == card}
        given = dict(zip(arguments_of(body := op.loop.body), op.inputs, strict=False))
        inner = (use for own in body.ops for use in uses_of(body, own, card) if use.way == "put")
        yield from (use._replace(buffer=program.buffer_of[given[use.buffer]]) for use in inner if use.buffer in given)
        yield from (Use(stack, "") for stack in op.loop.stacks if stack in used)
    elif op.stack and op.card == card and op.type != "Stack":
        for tensor in {"put": op.inputs, "cut": op.inputs, "pop": op.outputs, "get": op.outputs}.get(op.stack_way, ()):
            rows = max((1, *program.tensors[tensor].shape[:1])) if op.stack_way == "cut" else 1
            yield Use(op.stack, op.stack_way, program.buffer_of[tensor], rows)
        yield Use(op.stack, "")


def small_limit(program: Program, card: int, card_bytes: int) -> int:
    """The nursery's usual limit, or a lower one where the entries below it would make the nursery too large."""
    bytes_by_size, ops = Counter[int](), 0
    for own, op, trips in program.all_ops():
        ops += trips
        for use in uses_of(own, op, card) if op.stack_way in ("put", "cut") else ():
            if use.way and (tensor := own.tensors[use.buffer]).role == "value" and tensor.card == card:
                size_bytes = use.entry_bytes(tensor.bytes)
                bytes_by_size[size_bytes] += trips * use.rows * size_bytes
    usual, most_slots = nursery.small_limit(card_bytes), max(_SLOTS, _SLOTS_AN_OP * ops)
    limit, below = usual, 0
    for size_bytes in sorted(own for own in bytes_by_size if own <= usual):
        if below < most_slots * (size_bytes - _ALIGNMENT) / 2:
            limit = size_bytes - _ALIGNMENT
        if (below := below + bytes_by_size[size_bytes]) > _NURSED_SHARE * card_bytes and limit < usual:
            return limit
    return usual


def followed_bytes(program: Program, card: int) -> int:
    """Of the stacks on a card. Whole copies of a stack are not followed, and keep their room to themselves."""
    copies = Counter(op.stack for _, op, _ in program.all_ops() if op.stack_way == "copy")
    stacks = (tensor for _, tensor in program.buffers_on(card) if "stack" in tensor.role)
    return sum(tensor.bytes // (1 + copies[program.ops[tensor.op].stack]) for tensor in stacks)


class Tally(NamedTuple):
    """The length of each stack, and the bytes in the holes that could take another of the latest entries."""

    entries: dict[str, int]
    usable_bytes: int


class Memory:
    """An Arena whose blocks stacks can hold too. A block is free once all have let go of it."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._entries: dict[str, list[tuple[int, Block | None]]] = defaultdict(list)
        self._more_holders: dict[Block | None, int] = {}

    def is_shared(self, block: Block | None) -> bool:
        return block is not None and block in self._more_holders

    def give(self, block: Block | None) -> None:
        if block not in self._more_holders:
            self.arena.give(block)
        elif more := self._more_holders.pop(block) - 1:
            self._more_holders[block] = more

    def put(self, stack: str, size_bytes: int, block: Block | None) -> None:
        self._entries[stack].append((size_bytes, block))
        self._more_holders[block] = self._more_holders.get(block, 0) + 1

    def add(self, stacks: Collection[str], size_bytes: int) -> Block | None:
        """A new entry, which nothing but these stacks holds."""
        block = self.arena.take(size_bytes)
        for stack in stacks:
            self.put(stack, size_bytes, block)
        self.give(block)
        return block

    def entry(self, use: Use, size_bytes: int) -> Block | None:
        """The latest of that size, for the caller to hold."""
        entries = self._entries[use.stack]
        at = next((at for at in reversed(range(len(entries))) if entries[at][0] == size_bytes), None)
        if at is None or use.way == "pop":
            return None if at is None else entries.pop(at)[1]
        block = entries[at][1]
        self._more_holders[block] = self._more_holders.get(block, 0) + 1
        return block

    def tally(self) -> Tally:
        least_bytes = max((own[-1][0] for own in self._entries.values() if own), default=0)
        return Tally({stack: len(own) for stack, own in self._entries.items()}, self.arena.free_bytes(least_bytes))

    def empty(self, stacks: Iterable[str]) -> None:
        for stack in stacks:
            for _, block in self._entries.pop(stack, ()):
                self.give(block)
