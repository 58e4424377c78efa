"""Follows the entries of the stacks that stay on a card.

Note [Entries]: a stack's bytes count for the whole step, but it has no place of its own. Each entry stays where its op
made it, among whatever else was on the card then, and may cut the free memory in two. So the replay keeps each until
it is popped, or until its stack's last use, and a step with such entries has no proof.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mtflms.planner import nursery
from mtflms.planner.arena import Arena, Block
from mtflms.planner.program import ALIGNMENT, NONE, Op, Program, StackWay, aligned
from mtflms.planner.state import arguments_of

_LUMPS = 32
_NURSED_SHARE = 0.01  # Of a card. In the nursery an entry takes three times its size.
_SLOTS = 512  # A lower limit makes more slots, and each costs two ops in every step.


class Use(NamedTuple):
    """What an op does with a stack. It concerns so many `entries` of `entry_bytes` each, in or from the buffer."""

    stack: str
    way: StackWay = ""
    buffer: int = NONE
    entry_bytes: int = 0
    entries: int = 1


def uses_of(program: Program, op: Op, card: int) -> Iterator[Use]:
    """Those of a loop are its stacks from outside, and the buffers from outside that its body puts on any."""
    if op.loop:
        given = dict(zip(arguments_of(body := op.loop.body), op.inputs, strict=False))
        for use in (use for own in body.ops for use in uses_of(body, own, card)):
            if use.way == "put" and use.buffer in given:
                yield _with_entry(program, use.stack, "put", given[use.buffer], card)
        used = {own.stack for _, own, _ in body.all_ops() if own.stack_way and own.card == card}
        yield from (Use(stack) for stack in op.loop.stacks if stack in used)
    elif op.stack and op.card == card and op.type != "Stack":
        tensors = {"put": op.inputs, "cut": op.inputs, "pop": op.outputs, "get": op.outputs}.get(op.stack_way, ())
        yield from (_with_entry(program, op.stack, op.stack_way, tensor, card) for tensor in tensors)
        yield Use(op.stack)


def _with_entry(program: Program, stack: str, way: StackWay, tensor: int, card: int) -> Use:
    """An entry is a whole buffer, unless it is cut. A variable or a constant that is put takes no more room."""
    shown, buffer = program.tensors[tensor], program.tensors[owner := program.buffer_of[tensor]]
    if way != "cut":
        return Use(stack, way, owner, buffer.bytes * (buffer.card == card and buffer.role == "value"))
    rows = max((1, *shown.shape[:1]))
    return Use(stack, way, owner, aligned(math.ceil(shown.bytes / rows)) * (shown.card == card), rows)


def _entries(program: Program, card: int) -> Iterator[tuple[Use, int]]:
    """What makes entries, with their number in a step."""
    for own, op, trips in program.all_ops():
        if op.stack_way in ("put", "cut"):
            yield from ((use, trips * use.entries) for use in uses_of(own, op, card) if use.entry_bytes)


def of_many_scalars(program: Program, card: int) -> set[str]:
    """The stacks that had better be on the host. No limit is below their entries, so they would fill the nursery.

    A scalar that outlives the step would then get a slot far up the card, and be in the way of the next plan.
    """
    entries = list(_entries(program, card))
    scalars = {use.stack for use, _ in entries} - {use.stack for use, _ in entries if use.entry_bytes > ALIGNMENT}
    return scalars if sum(count for use, count in entries if use.stack in scalars) > _SLOTS / 2 else set()


def small_limit(program: Program, card: int, card_bytes: int) -> int:
    """The nursery's usual limit, or a lower one where the entries below it would make the nursery too large."""
    bytes_by_size, usual = Counter[int](), nursery.small_limit(card_bytes)
    for use, count in _entries(program, card):
        bytes_by_size[use.entry_bytes] += count * use.entry_bytes
    limit, below = usual, 0
    for size_bytes in sorted(own for own in bytes_by_size if own <= usual):
        if below < _SLOTS * (size_bytes - ALIGNMENT) / 2:
            limit = size_bytes - ALIGNMENT
        if (below := below + bytes_by_size[size_bytes]) > _NURSED_SHARE * card_bytes and limit < usual:
            return limit
    return usual


def followed_bytes(program: Program, card: int) -> int:
    """Of the stacks on a card. Whole copies of a stack are not followed, and keep their room to themselves."""
    copies = Counter(op.stack for _, op, _ in program.all_ops() if op.stack_way == "copy")
    stacks = (tensor for _, tensor in program.buffers_on(card) if tensor.is_a_stack)
    return sum(tensor.bytes // (1 + copies[program.ops[tensor.op].stack]) for tensor in stacks)


class Tally(NamedTuple):
    """The bytes in each stack, and the sizes of the holes."""

    stacks: Counter[str]
    holes: list[int]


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
        self._entries[stack].append((size_bytes, self._held(block)))

    def _held(self, block: Block | None) -> Block | None:
        self._more_holders[block] = self._more_holders.get(block, 0) + 1
        return block

    def add(self, stack: str, size_bytes: int) -> Block | None:
        """A new entry, which nothing else holds."""
        self.put(stack, size_bytes, block := self.arena.take(size_bytes))
        self.give(block)
        return block

    def entry(self, use: Use) -> Block | None:
        """The latest of its size, for the caller to hold."""
        entries = self._entries[use.stack]
        at = next((at for at in reversed(range(len(entries))) if entries[at][0] == use.entry_bytes), None)
        if at is None:
            return None
        return entries.pop(at)[1] if use.way == "pop" else self._held(entries[at][1])

    def tally(self) -> Tally:
        held = {stack: sum(size for size, _ in own) for stack, own in self._entries.items()}
        return Tally(Counter(held), self.arena.holes())

    def repeat(self, before: Tally, times: float) -> Iterator[tuple[int, Block | None]]:
        """Changes each stack so many `times` more as it has since `before`, in lumps. Yields each new one.

        They include the crumbs that were left between the entries, which are too small for another.
        """
        now = self.tally()
        grown, shrunk = now.stacks - before.stacks, before.stacks - now.stacks
        least_bytes = max((self._entries[stack][-1][0] for stack in grown), default=0)
        crumbs = [sum(size for size in own.holes if size < least_bytes) for own in (before, now)]
        share = times / _LUMPS * (1 + min(1, max(0, crumbs[1] - crumbs[0]) / max(1, grown.total())))
        owed = dict.fromkeys(shrunk, 0.0)
        for _ in range(_LUMPS if times else 0):
            for stack in shrunk:
                owed[stack] += times / _LUMPS * shrunk[stack]
                while self._entries[stack] and self._entries[stack][-1][0] <= owed[stack]:
                    size_bytes, block = self._entries[stack].pop()
                    owed[stack] -= size_bytes
                    self.give(block)
            for stack, grown_bytes in grown.items():
                yield (size_bytes := math.ceil(share * grown_bytes)), self.add(stack, size_bytes)

    def empty(self, stacks: Iterable[str]) -> None:
        for stack in stacks:
            for _, block in self._entries.pop(stack, ()):
                self.give(block)
