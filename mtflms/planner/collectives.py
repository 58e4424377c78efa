"""Places the ops that wait for other ranks, such as an allreduce, in the order of a step.

Note [Collectives]: a collective ends only when every rank has started it. If one rank's chain waited for A before it
started B, and another's for B before A, both would wait for ever. Ranks have their own budgets, links and state on the
host, and so their own plans. But each starts its collectives in one sequence, which follows from the model alone, and
every edge of a plan points forward in its order. So the first collective that has not ended waits for no later one on
any rank.

No edge starts or ends at a collective itself, and what reads its result is put off while the backward pass goes on. So
several are under way at once, and the library can fuse them. They hold their inputs and outputs all that time.

A step that both fills and empties a queue or a staging area waits for itself in the same way, so those ops count too.
"""

from __future__ import annotations

from collections import deque

from mtflms.planner.program import NONE, Program

_CARD_SHARE = 1 / 32
_MOST_BYTES = 256 << 20  # Two of Horovod's fusion buffers: one on the wire, and one that fills.


def window_bytes(card_bytes: int) -> int:
    """How many bytes of inputs may be in collectives that nothing waits for yet."""
    return min(int(_CARD_SHARE * card_bytes), _MOST_BYTES)


def sequence(program: Program) -> list[int]:
    """The collectives, as their inputs become ready: by the last heavy op behind each, then as the model made them.

    It must depend on no size, time or placement, since those differ between ranks.
    """
    collectives = [index for index, op in enumerate(program.ops) if op.is_collective]
    last_heavy: list[int] = []
    for index, op in enumerate(program.ops if collectives else ()):
        behind = [last_heavy[before] for before in program.predecessors[index]]
        last_heavy.append(index if op.work.is_heavy or op.loop else max(behind, default=NONE))
    return sorted(collectives, key=last_heavy.__getitem__)


def haste(program: Program) -> dict[int, int]:
    """The ops around each collective that must not wait for the end of the backward pass. The lowest goes first.

    Until an op of the chain has read a result, neither it nor its input can leave the card. That goes before the cheap
    ops that prepare the next input, such as a cast or a scaling.
    """
    ops = program.ops
    found = {index: -2 for index, op in enumerate(ops) if op.is_collective}
    if not found:
        return {}
    passes_on = [is_view or not op.orderable for op, is_view in zip(ops, program.is_view, strict=True)]
    shows_result = set(found)
    readers: list[list[int]] = [[] for _ in ops]
    for index, predecessors in enumerate(program.predecessors):
        for before in predecessors:
            readers[before].append(index)
        if not shows_result.isdisjoint(predecessors):
            found.setdefault(index, -1)
            if passes_on[index]:
                shows_result.add(index)
    prepares = {index for index, op in enumerate(ops) if op.is_collective}
    is_past_model = True  # What was made after the backward pass may have other readers, like a check for overflow.
    for index in reversed(range(len(ops))):
        if ops[index].work.is_heavy or ops[index].loop:
            is_past_model = False
        elif not prepares.isdisjoint(readers[index]) and (is_past_model or prepares.issuperset(readers[index])):
            prepares.add(index)
            found.setdefault(index, -2 if passes_on[index] else 0)
    return found


class UnderWay:
    """The collectives that have started, oldest first, and whose readers are still put off."""

    def __init__(self, program: Program, most_bytes: int) -> None:
        self._program, self._spare_bytes = program, most_bytes
        self._started: deque[int] = deque()

    def __bool__(self) -> bool:
        return bool(self._started)

    def add(self, op: int) -> None:
        self._started.append(op)
        self._spare_bytes -= self._bytes(op)

    def take_due(self, is_idle: bool) -> int | None:
        """The oldest, if it must be waited for now: because too many bytes are under way, or no other op is ready."""
        if not self._started or (self._spare_bytes >= 0 and not is_idle):
            return None
        self._spare_bytes += self._bytes(self._started[0])
        return self._started.popleft()

    def _bytes(self, op: int) -> int:
        program = self._program
        return sum(program.tensors[tensor].bytes for tensor in program.ops[op].inputs)
