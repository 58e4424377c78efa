"""A Schedule in which every request is proven to find a hole, for a card that has hardly more room than one op needs.

Note [Compaction]: wherever an allocator puts a block, it ends no higher than the highest block before it, plus its own
size. So each buffer has a known ceiling. An op's requests are safe if they all fit above the highest ceiling, or if the
free bytes are too many to be cut into holes that are all too small. Until one of the two holds, buffers go to the host,
the highest first. At worst the op's own inputs go too, and come back side by side onto an empty card. A loop
asks for one piece, in which its body has a proof of its own.

None of this depends on timing, on the order of a kernel's requests or on the branch that is taken, and it holds for
any smaller batch.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from mtflms.planner.program import NONE
from mtflms.planner.swaps import Gaps, Load, Schedule, Send
from mtflms.planner.timeline import Step, Timeline

_STORE_STEPS = 32  # What only the host needs is waited for after so many, since it holds pinned memory too.


class Needs(NamedTuple):
    """At each step, if the card is emptied before each: the capacity that is proven to do, and the bytes in use."""

    capacity: np.ndarray
    usage: np.ndarray


def needs(timeline: Timeline, unsplit_bytes: int) -> Needs:
    walk = _Walk(timeline, unsplit_bytes, 0, is_careful=True)
    capacity = np.array(list(walk.run())) + timeline.fixed_bytes
    return Needs(capacity, np.array(walk.usage))


def compacted(timeline: Timeline, card_bytes: int, unsplit_bytes: int) -> Schedule | None:
    """It moves no more than its proof takes. There is one for any capacity that `needs` gives."""
    free_bytes = card_bytes - timeline.fixed_bytes
    for is_careful in (False, True):
        walk, most = _Walk(timeline, unsplit_bytes, free_bytes, is_careful), 0
        for needed in walk.run():
            if (most := max(most, needed)) > free_bytes:
                break
        else:
            sends = tuple(Send(*value, fence) for value, fence in sorted(walk.sends.items(), key=lambda s: s[0][::-1]))
            return Schedule(timeline, sends, tuple(walk.loads), np.array(walk.usage), 0, timeline.fixed_bytes + most)
    return None


def _workspace_bytes(step: Step) -> int:
    return step.body.peak_bytes if step.body else step.workspace_bytes


class _Way(NamedTuple):
    """How a step is made safe: what leaves the card first, and the loaded input that its output is written over."""

    needed_bytes: int
    ceiling: float
    leaving: Collection[int]
    overwritten: int


class _Walk:
    """With `is_careful`, the card is emptied before each buffer that will have to stay, so that it lies low."""

    def __init__(self, timeline: Timeline, unsplit_bytes: int, free_bytes: int, is_careful: bool) -> None:
        self.timeline, self.size, self.gaps = timeline, timeline.size, Gaps(timeline)
        self.unsplit_bytes, self.free_bytes, self.is_careful = unsplit_bytes, free_bytes, is_careful
        self.ceiling: dict[int, float] = {}  # Of the buffers on the card.
        self.made: dict[int, int] = {}
        self.sends: dict[tuple[int, int], int] = dict.fromkeys(self.gaps.stores, NONE)
        self.loads: list[Load] = []
        self.usage: list[int] = []

    def run(self) -> Iterator[int]:
        """Yields the bytes that each step needs, beside the fixed ones."""
        dying = defaultdict(list)
        for (buffer, _), last in self.gaps.last_touch.items():
            dying[last].append(buffer)
        for position, step in enumerate(self.timeline.steps):
            way = self._way(position, step)
            for buffer in way.leaving:
                del self.ceiling[buffer]
                if buffer in self.made and self.sends.get((buffer, self.made[buffer]), NONE) == NONE:
                    self.sends[buffer, self.made[buffer]] = position
            self.made.update(dict.fromkeys(step.makes + step.arrives, position))
            loaded = [buffer for buffer in step.reads if buffer not in self.ceiling and buffer not in step.arrives]
            self.loads += [Load(buffer, position, position) for buffer in loaded]
            self.ceiling.update(dict.fromkeys((*loaded, *step.arrives, *step.makes), way.ceiling))
            self.ceiling.update(dict.fromkeys(self._untimed(step), math.inf))
            self.ceiling.pop(way.overwritten, None)
            in_use = sum(map(self.size.__getitem__, self.ceiling)) + _workspace_bytes(step)
            if step.body:  # Its outputs are the body's, or else they are its inputs still.
                in_use -= sum(map(self.size.__getitem__, step.makes))
                places = {own.output: self.ceiling.get(own.source) for own in step.body.carries if own.is_settled}
                self.ceiling.update({buffer: places.get(buffer) or math.inf for buffer in step.makes})
            self.usage.append(self.timeline.fixed_bytes + in_use)
            for buffer in dying[position]:
                if self.sends.get((buffer, self.made.get(buffer, NONE))) != NONE:  # One that is stored has to wait.
                    self.ceiling.pop(buffer, None)
            yield way.needed_bytes

    def _untimed(self, step: Step) -> list[int]:
        """What an unchained op makes may come at any time, and so be anywhere."""
        return [buffer for buffer in step.arrives if buffer not in self.timeline.gated]

    def _stays(self, buffer: int, position: int) -> bool:
        return buffer not in self.timeline.movable or position <= self.gaps.last_hold.get(buffer, NONE)

    def _way(self, position: int, step: Step) -> _Way:
        free = [buffer for buffer in self.ceiling if not self._stays(buffer, position)]
        is_low = self.is_careful and any(self._stays(buffer, position + 1) for buffer in step.makes + step.arrives)
        if self.free_bytes and not is_low:
            stored = [
                buffer
                for buffer in free
                if self.gaps.stores.get((buffer, self.made.get(buffer, NONE)), position) < position - _STORE_STEPS
            ]
            if (way := self._without(step, stored)).needed_bytes <= self.free_bytes:
                return way
            free.sort(key=lambda buffer: -self.ceiling[buffer])
            for order in ([buffer for buffer in free if buffer not in step.reads], free):
                for count in sorted({min(2**power, len(order)) for power in range(len(order).bit_length() + 1)}):
                    if (way := self._without(step, order[:count])).needed_bytes <= self.free_bytes:
                        return way
        return self._without(step, free)

    def _without(self, step: Step, leaving: Collection[int]) -> _Way:
        size, gone = self.size, set(leaving)
        staying = {buffer: ceiling for buffer, ceiling in self.ceiling.items() if buffer not in gone}
        staying.update(dict.fromkeys(self._untimed(step), math.inf))
        coming = [buffer for buffer in dict.fromkeys(step.reads + step.arrives) if buffer not in staying]
        # Only of a fresh copy is it sure that nothing else holds it.
        overwritten = next((own for own in step.overwrites if own in coming and own not in step.arrives), NONE)
        made = () if step.body else step.makes[overwritten != NONE :]
        requests = [*(size[buffer] for buffer in (*coming, *made)), *step.scratch]
        rest = _workspace_bytes(step) - sum(step.scratch)
        asked = sum(requests) + rest
        ceiling = max(staying.values(), default=0) + asked + min(max(requests, default=0), self.unsplit_bytes)
        taken = sum(own + min(own, self.unsplit_bytes) for own in (*map(size.__getitem__, staying), *requests))
        holes = len(staying) + len(requests) + bool(rest) - 1
        anywhere = taken + rest + max(0, holes) * max(*requests, rest, 0)
        return _Way(int(min(ceiling, anywhere)), ceiling, leaving, overwritten)
