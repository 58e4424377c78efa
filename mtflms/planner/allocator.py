"""Finds where a Schedule leaves the free memory of a card in too many pieces.

Note [Fragmentation]: edges bound the bytes in use, but a tensor needs its bytes in one piece. A plan fixes the order of
its requests and frees (see Note [One order of requests]) and keeps small buffers apart (Note [Nursery]), so each step
lays out its memory as the replay does. What stays unknown is just how much of the margin is free, and what a kernel
does on a card that has not been tried. So a plan is replayed for each amount that makes a difference, and once with no
margin and with kernels that differ.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mtflms.planner.arena import Arena
from mtflms.planner.nursery import UNSPLIT_SHARE
from mtflms.planner.replay import GUESSES, Replay
from mtflms.planner.swaps import Schedule
from mtflms.planner.timeline import Timeline

HEADROOM_REQUESTS = 1.5
_HEADROOM_SHARE = 0.04
_MOST_REPLAYS = 32
_CONSTANTS, _SLOTS = 8, 8  # What may lie in the margin: each executor's constants and those that it folds, and crumbs.
_UNBOUNDED = 1 << 60
_COMMON_SHARE = 0.8
_OTHER_KERNELS = 0.1  # In the last replay, the share of the ops that do not write over an input after all.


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
    replay, timeline, unsplit_bytes = Replay(schedule), schedule.timeline, settings.unsplit_bytes(card_bytes)
    free_bytes = card_bytes - timeline.bottom_bytes
    unsure_bytes = _CONSTANTS * timeline.constant_bytes + _SLOTS * timeline.nursery.slot_bytes
    failed: dict[int, int] = {}

    def leeway(size_bytes: int, doubt: float = 0.0, borrows: bool = False, seed: int = 0) -> int:
        arena = Arena(unsplit_bytes).extend(size_bytes)
        for position, _, asked_bytes, block in replay.requests(arena, doubt, borrows, seed):
            if block is None:
                failed[position] = max(asked_bytes, failed.get(position, 0))
        return arena.leeway_bytes

    for seed in range(1 if replay.is_familiar else GUESSES):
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
    return max(int(schedule.usage.max()), schedule.timeline.bottom_bytes + reached)
