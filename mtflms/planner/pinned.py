"""Replays what a plan keeps on the host on a model of TensorFlow's pool of pinned memory, and sizes that pool.

Note [The pinned pool]: it takes a region whenever no hole is large enough, and never gives one back. Each region is a
power of two and no smaller than the last, so left to itself it may take three times what it holds. But a request for a
larger power of two gets just that. So the pool is grown beforehand, by the binary digits of what the plan needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtflms.planner.arena import FIRST_REGION_BYTES, Arena, Block
from mtflms.planner.planner import Plan
from mtflms.planner.program import HOST, NONE, RECEIVE

STOCK_LIMIT_BYTES = 128 << 30
_SPARE_SHARE = 0.02  # For batches, and for copies that end in another order.
_GRAINS = 64  # The pool is sized to about this share of what it needs.


class Stay(NamedTuple):
    """A tensor in pinned memory, from one point of the step to another. The step runs from 0 to 1."""

    start: float
    end: float
    bytes: int


class PinnedPool(NamedTuple):
    """It has its first region once a card has been used at all."""

    regions: tuple[int, ...] = (FIRST_REGION_BYTES,)
    next_bytes: int = 2 * FIRST_REGION_BYTES
    limit_bytes: int = STOCK_LIMIT_BYTES

    @property
    def bytes(self) -> int:
        return sum(self.regions)

    def extended(self, request_bytes: int) -> PinnedPool:
        """If that takes it past its limit, the request fails."""
        size = max(self.next_bytes, 1 << (request_bytes - 1).bit_length())
        region = max(request_bytes, min(size, self.limit_bytes - self.bytes))
        return self._replace(regions=(*self.regions, region), next_bytes=size * (2 if size == self.next_bytes else 1))

    def after(self, stays: Iterable[Stay]) -> PinnedPool:
        pool, arena, blocks = self, Arena(), dict[int, Block | None]()
        for region in self.regions:
            arena.extend(region)
        ends = (((own.start, False, n, own.bytes), (own.end, True, n, own.bytes)) for n, own in enumerate(stays))
        for _, is_end, number, size_bytes in sorted(event for pair in ends for event in pair):
            if is_end:
                arena.give(blocks.pop(number))
            elif not blocks.setdefault(number, arena.take(size_bytes)):
                pool = pool.extended(size_bytes)
                blocks[number] = arena.extend(pool.regions[-1]).take(size_bytes)
        return pool


class Growth(NamedTuple):
    """The `requests` to make beforehand, one after the other, and the `pool` that there is in the end."""

    requests: tuple[int, ...]
    pool: PinnedPool


def growth(pool: PinnedPool, stays: Sequence[Stay]) -> Growth:
    """The smallest pool that is found to hold the `stays`."""
    held = peak_bytes(stays)
    stays = [*stays, *[Stay(-2, 2, max(256, int(_SPARE_SHARE * held / 8)))] * 8]
    best = Growth((), pool.after(stays))
    least = max(2 * max(pool.regions, default=0), pool.next_bytes)
    grain = 1 << (max(least, held // _GRAINS) - 1).bit_length()
    for more in range(max(1, -(-(held - pool.bytes) // grain)) * grain, best.pool.bytes - pool.bytes, grain):
        if pool.bytes + more >= best.pool.bytes:
            break
        digits = tuple(1 << power for power in range(more.bit_length()) if more >> power & 1)
        if pool.bytes + more <= pool.limit_bytes:
            best = min(best, _grown(pool, digits, stays), key=lambda own: own.pool.bytes)
    rest = pool.limit_bytes - pool.bytes
    if best.pool.bytes > pool.limit_bytes and rest > max(pool.regions, default=0):
        return min(best, _grown(pool, (rest // 256 * 256,), stays), key=lambda own: own.pool.bytes)
    return best


def _grown(pool: PinnedPool, requests: tuple[int, ...], stays: Sequence[Stay]) -> Growth:
    for request in requests:
        pool = pool.extended(request)
    return Growth(requests, pool.after(stays))


def peak_bytes(stays: Iterable[Stay]) -> int:
    level = peak = 0
    for *_, change in sorted(event for own in stays for event in ((own.start, 0, own.bytes), (own.end, 1, -own.bytes))):
        level += change
        peak = max(peak, level)
    return peak


def stays_of(plan: Plan, card: int, start: float = 0.0, end: float = 1.0) -> list[Stay]:
    """What waits on the host in one step, beside the state that lives there."""
    schedule, program = plan.cards[card].schedule, plan.program
    steps, size = schedule.timeline.steps, schedule.timeline.size
    stride = (end - start) / len(steps)
    uses = defaultdict(list)
    for load in schedule.loads:
        uses[load.buffer].append(load.use)
    stays = []
    for send in reversed(schedule.sends):
        later = [use for use in uses[send.buffer] if use > send.made]
        uses[send.buffer] = [use for use in uses[send.buffer] if use <= send.made]
        last = max([len(steps) - 1 if send.fence == NONE else send.fence, *later])
        stays.append(Stay(start + stride * send.made, start + stride * last, size[send.buffer]))
    for buffer in sorted(schedule.timeline.on_host):  # What the host makes for the card, it makes in pinned memory.
        source = program.tensors[program.buffer_of[program.ops[program.tensors[buffer].op].inputs[0]]]
        if source.role == "value" and program.ops[source.op].type not in ("Argument", "Loop", RECEIVE) and uses[buffer]:
            is_input = all(program.tensors[own].card == HOST for own in program.ops[source.op].inputs)
            first = 0 if is_input else min(uses[buffer])
            stays.append(Stay(start + stride * first, start + stride * max(uses[buffer]), size[buffer]))
    for position, step in enumerate(steps):
        if step.op in plan.loops:
            stays += stays_of(plan.loops[step.op], card, start + stride * position, start + stride * (position + 1))
    return stays
