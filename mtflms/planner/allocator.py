"""Replays a Schedule on a model of TensorFlow's best-fit allocator, to find where free memory is in too many pieces.

Note [Fragmentation]: edges bound the bytes in use, but a tensor needs its bytes in one piece. The pieces depend on
things that no plan fixes: when a copy ends, and which kernels reuse an input. So a plan keeps headroom beside each
large request, and is replayed under several guesses at those things before it is used.
"""

from __future__ import annotations

import bisect
import random
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mtflms.planner.program import NONE
from mtflms.planner.swaps import Schedule
from mtflms.planner.timeline import Timeline

HEADROOM_REQUESTS = 1.5
_GUESSES = 4
_UNSPLIT_BYTES = 128 << 20
_UNBOUNDED = 1 << 60
_COMMON_SHARE = 0.8
_CRUMB_BYTES, _CRUMB_CHANCE, _CRUMB_STEPS = 256, 0.1, 40  # Stand-ins for the small buffers that no step lists.
_CARRIED_BYTES = 1 << 16


def headroom(timeline: Timeline, card_bytes: int, requests: float = HEADROOM_REQUESTS) -> np.ndarray:
    """The bytes to leave free at each step: so many of the common large `requests`, or half the step's own."""
    size = timeline.size
    largest = np.array([size[step.makes[0]] if step.makes else 0 for step in timeline.steps])
    ascending = np.sort(largest)
    common = ascending[np.searchsorted(np.cumsum(ascending), _COMMON_SHARE * ascending.sum())]
    spare = np.maximum(largest // 2, int(requests * common)) + int(0.04 * (card_bytes - timeline.fixed_bytes))
    # No hole that tensors leave can hold a workspace that dwarfs them all, so its room stays clear for the whole step.
    pieces = np.array([max(step.scratch, default=0) for step in timeline.steps])
    return spare + pieces.max() - pieces if pieces.max() > 2 * largest.max() else spare


def failed_requests(schedule: Schedule, card_bytes: int) -> dict[int, int]:
    """For the first replay that finds no piece large enough, the steps at which it does so and the bytes asked for."""
    events = _Events(schedule)
    failed: dict[int, int] = {}
    for guess in range(_GUESSES):
        arena = _Arena(int((card_bytes - schedule.timeline.fixed_bytes) * (1 - 0.004 * guess)), guess)
        for position, size_bytes in events.replay(arena, guess):
            failed[position] = max(size_bytes, failed.get(position, 0))
        if failed:
            break
    return failed


def needed_bytes(schedule: Schedule) -> int:
    """The highest address that any replay reaches when there is no limit."""
    events, arenas = _Events(schedule), [_Arena(_UNBOUNDED, guess) for guess in range(_GUESSES)]
    for guess, arena in enumerate(arenas):
        assert not list(events.replay(arena, guess))
    return max(int(schedule.usage.max()), schedule.timeline.fixed_bytes + max(arena.reached for arena in arenas))


class _Arena:
    def __init__(self, size_bytes: int, guess: int) -> None:
        # Unless our options opened the card, a request gets the whole of a piece that is less than twice its size.
        self.unsplit_bytes = 0 if guess == 2 else _UNSPLIT_BYTES
        self.holes = [(size_bytes, 0)]  # By size and then by address, which is the order in which they are tried.
        self.size_at, self.start_of = {0: size_bytes}, {size_bytes: 0}
        self.reached = 0

    def take(self, size_bytes: int) -> tuple[int, int] | None:
        at = bisect.bisect_left(self.holes, (size_bytes, 0))
        if at == len(self.holes):
            return None
        hole_bytes, start = self.holes.pop(at)
        del self.size_at[start], self.start_of[start + hole_bytes]
        if hole_bytes - size_bytes < min(size_bytes, self.unsplit_bytes):
            size_bytes = hole_bytes
        if hole_bytes > size_bytes:
            self._add(start + size_bytes, start + hole_bytes)
        self.reached = max(self.reached, start + size_bytes)
        return start, start + size_bytes

    def give(self, block: tuple[int, int] | None) -> None:
        if block is None:
            return
        start, end = block
        if start in self.start_of:
            start = self._remove(self.start_of[start])[0]
        if end in self.size_at:
            end = self._remove(end)[1]
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self.holes, (end - start, start))
        self.size_at[start], self.start_of[end] = end - start, start

    def _remove(self, start: int) -> tuple[int, int]:
        size_bytes = self.size_at.pop(start)
        del self.start_of[start + size_bytes], self.holes[bisect.bisect_left(self.holes, (size_bytes, start))]
        return start, start + size_bytes


class _Events:
    """When each value of each buffer is last touched, and when it is loaded."""

    def __init__(self, schedule: Schedule) -> None:
        self.timeline = schedule.timeline
        loads: dict[int, list[int]] = defaultdict(list)
        self.dying: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Buffers, each with its fence or NONE.
        first_uses = {(load.buffer, load.use) for load in schedule.loads}
        fences = {(send.buffer, send.made): send.fence for send in schedule.sends}
        for load in schedule.loads:
            loads[load.start].append(load.buffer)
        alive: dict[int, tuple[int, int]] = {}
        for position, step in enumerate(self.timeline.steps):
            new = step.makes + step.arrives
            for buffer in new + step.reads + step.holds:
                if (
                    buffer in alive
                    and alive[buffer][0] < position
                    and (buffer in new or (buffer, position) in first_uses)
                ):
                    last, fence = alive.pop(buffer)
                    self.dying[last].append((buffer, fence))
                fence = alive[buffer][1] if buffer in alive else NONE
                if (buffer, position) in fences:
                    fence = (
                        len(self.timeline.steps) - 1 if fences[buffer, position] == NONE else fences[buffer, position]
                    )
                alive[buffer] = (position, fence)
        for buffer, (last, fence) in alive.items():
            self.dying[last].append((buffer, fence))
        size = self.timeline.size
        self.requests = [
            (*loads.get(at, ()), *step.arrives, *step.makes) for at, step in enumerate(self.timeline.steps)
        ]
        self.twins = {  # The input that a step may write over.
            position: buffer
            for position, dying in self.dying.items()
            if (step := self.timeline.steps[position]).in_place and step.makes
            for buffer, fence in reversed(dying)
            if fence == NONE and buffer in step.reads and size[buffer] == size[step.makes[0]]
        }

    def replay(self, arena: _Arena, guess: int) -> Iterator[tuple[int, int]]:
        """Yields each request that fails. What the first pass ends with, a loop's second pass starts with."""
        steps, size = self.timeline.steps, self.timeline.size
        chance = random.Random(guess)
        carried: dict[int, list[tuple[int, int] | None]] = defaultdict(list)
        for _ in range(2 if sum(size[buffer] for buffer in steps[-1].holds) > _CARRIED_BYTES else 1):
            blocks: dict[int, tuple[int, int] | None] = {}
            released: dict[int, list[tuple[int, int] | None]] = defaultdict(list)
            for position, step in enumerate(steps):
                for block in released.pop(position, ()):
                    arena.give(block)
                if guess and chance.random() < _CRUMB_CHANCE:
                    released[min(position + chance.randint(1, _CRUMB_STEPS), len(steps))].append(
                        arena.take(_CRUMB_BYTES)
                    )
                dying = self.dying.get(position, ())
                twin = self.twins.get(position)
                for buffer in self.requests[position]:
                    if twin is not None and buffer == step.makes[0] and (guess == 0 or chance.random() < 0.9):
                        blocks[buffer] = blocks.pop(twin, None)
                    elif position == 0 and carried[size[buffer]]:
                        blocks[buffer] = carried[size[buffer]].pop()
                    else:
                        blocks[buffer] = arena.take(size[buffer])
                        if blocks[buffer] is None:
                            yield position, size[buffer]
                if step.scratch:
                    pieces = [arena.take(piece) for piece in step.scratch]
                    if None in pieces:
                        yield position, step.scratch[pieces.index(None)]
                    for block in pieces:
                        arena.give(block)
                for buffer, fence in dying:
                    block = blocks.pop(buffer, None)
                    if position == len(steps) - 1:
                        carried[size[buffer]].append(block)
                    elif fence > position + 1 and guess % 2:
                        released[chance.randint(position + 1, fence) if guess > 1 else fence].append(block)
                    else:
                        arena.give(block)
            for block in released[len(steps)]:
                arena.give(block)
