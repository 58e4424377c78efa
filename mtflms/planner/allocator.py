"""Replays a Schedule on a model of a card's allocator, to find where free memory is in too many pieces.

Note [Fragmentation]: edges bound the bytes in use, but a tensor needs its bytes in one piece. A plan fixes the order of
its requests and frees (see Note [One order of requests]) and keeps small buffers apart (Note [Nursery]), so each step
lays out its memory as the replay does. What stays unknown is just how much of the margin is free, and what a kernel
does on a card that has not been tried. So a plan is replayed for each amount that makes a difference, and once with no
margin and with kernels that differ.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mtflms.planner.arena import Arena, Block
from mtflms.planner.nursery import UNSPLIT_SHARE
from mtflms.planner.program import NONE
from mtflms.planner.swaps import Schedule
from mtflms.planner.timeline import Timeline

HEADROOM_REQUESTS = 1.5
_HEADROOM_SHARE = 0.04
_MOST_REPLAYS = 32
_CONSTANTS, _SLOTS = 8, 8  # What may lie in the margin: each executor's constants and those that it folds, and crumbs.
_UNBOUNDED = 1 << 60
_COMMON_SHARE = 0.8
_OTHER_KERNELS = 0.1  # In the last replay, the share of the ops that do not write over an input after all.
_GUESSES = 8  # So many such replays, where some kernels are not familiar.
_MOST_TRIPS = 3


class AllocatorSettings(NamedTuple):
    """How a card's allocator is set.

    Attributes:
        spare_bytes: What it has beyond the room that a plan may use.
        stock_unsplit_bytes: As for an Arena, if TensorFlow's own options have opened the card.
    """

    spare_bytes: int = 0
    stock_unsplit_bytes: int = 0

    def unsplit_bytes(self, room_bytes: int) -> int:
        return self.stock_unsplit_bytes or int(UNSPLIT_SHARE * (room_bytes + self.spare_bytes))


def headroom(timeline: Timeline, card_bytes: int, requests: float = HEADROOM_REQUESTS) -> np.ndarray:
    """The bytes to leave free at each step: so many of the common large `requests`, or half the step's own."""
    size = timeline.size
    largest = np.array([size[step.makes[0]] if step.makes else 0 for step in timeline.steps])
    ascending = np.sort(largest)
    common = ascending[np.searchsorted(np.cumsum(ascending), _COMMON_SHARE * ascending.sum())]
    share = min(1.0, requests / HEADROOM_REQUESTS)
    spare = np.maximum((share * largest / 2).astype(np.int64), int(requests * common))
    spare += int(share * _HEADROOM_SHARE * (card_bytes - timeline.fixed_bytes))
    # No hole that tensors leave can hold a workspace that dwarfs them all, so its room stays clear for the whole step.
    pieces = np.array([max(step.scratch, default=0) for step in timeline.steps])
    return spare + pieces.max() - pieces if pieces.max() > 2 * largest.max() else spare


def failed_requests(schedule: Schedule, card_bytes: int, settings: AllocatorSettings) -> dict[int, int]:
    """For the first replay that finds no piece large enough, the steps at which it does so and the bytes asked for."""
    replay, free_bytes = Replay(schedule), card_bytes - schedule.timeline.fixed_bytes
    timeline, unsplit_bytes = schedule.timeline, settings.unsplit_bytes(card_bytes)
    unsure_bytes = _CONSTANTS * timeline.constant_bytes + _SLOTS * timeline.nursery.slot_bytes
    failed: dict[int, int] = {}

    def leeway(size_bytes: int, doubt: float = 0.0, borrows: bool = False, seed: int = 0) -> int:
        arena = Arena(unsplit_bytes).extend(size_bytes)
        for position, _, asked_bytes, block in replay.requests(arena, doubt, borrows, seed):
            if block is None:
                failed[position] = max(asked_bytes, failed.get(position, 0))
        return arena.leeway_bytes

    for seed in range(1 if all(step.is_familiar for step in timeline.steps) else _GUESSES):
        if not failed:
            leeway(free_bytes, _OTHER_KERNELS, seed=seed)
    spare_bytes, most_bytes = (
        max(0, settings.spare_bytes - unsure_bytes),
        settings.spare_bytes + _SLOTS * timeline.nursery.slot_bytes,
    )
    while not failed and spare_bytes <= most_bytes:
        least = min(leeway(free_bytes + spare_bytes, 0.0, own) for own in {False, bool(timeline.steps[0].arrives)})
        spare_bytes += max(least, unsure_bytes // _MOST_REPLAYS, 1)
    return failed


def needed_bytes(schedule: Schedule, unsplit_bytes: int) -> int:
    """The highest address that any replay reaches when there is no limit."""
    replay, reached = Replay(schedule), 0
    for doubt in (0.0, _OTHER_KERNELS, 1.0):
        blocks = replay.requests(Arena(unsplit_bytes).extend(_UNBOUNDED), doubt)
        reached = max(reached, max((block[1] for *_, block in blocks if block), default=0))
    return max(int(schedule.usage.max()), schedule.timeline.fixed_bytes + reached)


class Replay:
    """The requests and frees of a Schedule, in their order."""

    def __init__(self, schedule: Schedule) -> None:
        self._timeline, steps = schedule.timeline, schedule.timeline.steps
        self._loads: dict[int, list[int]] = defaultdict(list)
        self._dying: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Buffers, each with its fence or NONE.
        first_uses = {(load.buffer, load.use) for load in schedule.loads}
        fences = {(s.buffer, s.made): len(steps) if s.fence == NONE else s.fence for s in schedule.sends}
        for load in schedule.loads:
            self._loads[load.start].append(load.buffer)
        alive: dict[int, tuple[int, int]] = {}
        for position, step in enumerate(steps):
            new = step.makes + step.arrives
            for buffer in new + step.reads + step.holds:
                last, fence = alive.get(buffer, (position, NONE))
                if last < position and (buffer in new or (buffer, position) in first_uses):
                    self._dying[last].append((buffer, fence))
                    fence = NONE
                alive[buffer] = (position, fences.get((buffer, position), fence))
        for buffer, (last, fence) in alive.items():
            self._dying[last].append((buffer, fence))

    def requests(
        self, arena: Arena, doubt: float = 0.0, borrows: bool = False, seed: int = 0
    ) -> Iterator[tuple[int, int, int, Block | None]]:
        """Yields each one's step, buffer or NONE, size and block. What one trip of a loop ends with, the next has.

        If it `borrows`, what the first begins with lies elsewhere and is not its to write over, as a constant is not.
        The larger the `seed`, the more of the kernels that are not familiar write over an input.
        """
        steps, size, chance = self._timeline.steps, self._timeline.size, random.Random(seed)
        carried: dict[int, list[Block | None]] = defaultdict(list)
        for trip in range(_MOST_TRIPS if steps[0].arrives and steps[-1].holds else 1):
            borrowed = frozenset(steps[0].arrives if borrows and not trip else ())
            blocks: dict[int, Block | None] = {}
            fenced: dict[int, list[Block | None]] = defaultdict(list)
            for position, step in enumerate(steps):
                for block in fenced.pop(position, ()):
                    arena.give(block)
                dying, kept = self._dying.get(position, ()), NONE
                overwrites = step.overwrites
                if seed and step.makes and not step.is_familiar and chance.random() < seed / (_GUESSES - 1):
                    overwrites = tuple(own for own in step.reads if size[own] == size[step.makes[0]])
                if overwrites and step.makes and chance.random() >= doubt:
                    free = (own for own in overwrites if (own, NONE) in dying and own not in step.holds)
                    kept = next((own for own in free if own not in borrowed), NONE)
                own = [(buffer, size[buffer]) for buffer in step.makes[kept != NONE :]]
                scratch = [(NONE, piece) for piece in ((step.workspace_bytes,) if step.is_loop else step.scratch)]
                scratch = [piece for piece in scratch if piece[1] > self._timeline.nursery.slot_bytes]
                arriving = (*self._loads.get(position, ()), *step.arrives)
                coming = [(buffer, size[buffer]) for buffer in arriving if position or buffer not in borrowed]
                temporaries = []
                for buffer, size_bytes in coming + (scratch + own if step.takes_scratch_first else own + scratch):
                    block = (
                        carried[size_bytes].pop() if not position and carried[size_bytes] else arena.take(size_bytes)
                    )
                    if buffer == NONE:
                        temporaries.append(block)
                    else:
                        blocks[buffer] = block
                    yield position, buffer, size_bytes, block
                if kept != NONE:
                    blocks[step.makes[0]] = blocks.pop(kept, None)
                for block in temporaries:
                    arena.give(block)
                for buffer, fence in dying:
                    block = blocks.pop(buffer, None)
                    if position == len(steps) - 1:
                        carried[size[buffer]].append(block)
                    else:
                        fenced[max(fence, position + 1)].append(block)
            for block in fenced[len(steps)]:
                arena.give(block)
