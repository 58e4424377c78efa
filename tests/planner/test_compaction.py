"""A compacted Schedule must find room under any allocator that puts a block at the start of a hole."""

import random

import pytest

from mtflms.planner import compaction
from mtflms.planner.arena import STOCK_UNSPLIT_BYTES
from mtflms.planner.fit import fit
from mtflms.planner.planner import NoRoomError, Planner
from mtflms.planner.program import NONE
from mtflms.units import MIB
from tests.planner.programs import Builder, random_program, rooms

SEEDS = [seed for seed in range(80) if seed % 4 != 2]  # A loop's step is a Schedule of its own.


def finds_room(schedule, free_bytes, unsplit_bytes, chance):
    """Takes any hole that is large enough, and makes each step's requests in any order."""
    timeline, blocks = schedule.timeline, {}
    fences = {(send.buffer, send.made): send.fence for send in schedule.sends}
    reloads = {(load.buffer, load.use) for load in schedule.loads}
    made = {}

    def is_needed(buffer, position):
        for at, step in enumerate(timeline.steps[position:], start=position):
            if (buffer, at) in reloads or buffer in step.makes + step.arrives:
                return False
            if buffer in step.reads + step.holds:
                return True
        return False

    for position, step in enumerate(timeline.steps):
        for buffer in list(blocks):
            fence = fences.get((buffer, made.get(buffer)), position)
            if not is_needed(buffer, position) and fence != NONE and fence <= position:
                del blocks[buffer]
        made |= dict.fromkeys(step.makes + step.arrives, position)
        loaded = [buffer for buffer, use in reloads if use == position]
        kept = next((own for own in step.overwrites if own in loaded and not is_needed(own, position + 1)), None)
        requests = [(own, timeline.size[own]) for own in (*loaded, *step.arrives, *step.makes[kept is not None :])]
        requests += [(("scratch", number), size) for number, size in enumerate(step.scratch)]
        for key, size in chance.sample(requests, len(requests)):
            edges = [0, *(edge for block in sorted(blocks.values()) for edge in block), free_bytes]
            holes = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if end - start >= size]
            if not holes:
                return False
            start, end = chance.choice(holes)
            blocks[key] = (start, end if end - start - size < min(size, unsplit_bytes) else start + size)
        if kept is not None:
            blocks[step.makes[0]] = blocks.pop(kept)
    return True


@pytest.mark.parametrize("unsplit_bytes", [0, STOCK_UNSPLIT_BYTES])
@pytest.mark.parametrize("seed", SEEDS)
def test_each_request_finds_a_hole_wherever_the_others_have_gone(seed, unsplit_bytes):
    program, chance = random_program(seed), random.Random(seed)
    timeline = Planner(program, rooms(program, 64 * MIB)).timelines[0]
    least = int(compaction.needs(timeline, unsplit_bytes).capacity.max())
    for card_bytes in (least, int(1.3 * least), 3 * least):
        schedule = compaction.compacted(timeline, card_bytes, unsplit_bytes)
        assert schedule.usage.max() <= schedule.proven_bytes <= card_bytes
        assert all(finds_room(schedule, card_bytes - timeline.fixed_bytes, unsplit_bytes, chance) for _ in range(5))


def _residual(overwrites):
    b = Builder()
    x = b.op(b.batch(256), size=8 * MIB)
    for _ in range(4):
        x = b.op(x, b.op(x, size=8 * MIB), size=8 * MIB, overwrites=overwrites)
    return b.finish([b.op(x, size=256)])


@pytest.mark.parametrize(("overwrites", "op_mib"), [((), 24), ((0, 1), 16)])
def test_the_smallest_card_is_little_more_than_the_largest_op(overwrites, op_mib):
    program = _residual(overwrites)
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, MIB))
    assert (refusal.value.op_bytes, refusal.value.needed_bytes) == (op_mib * MIB, (op_mib + 1) * MIB)
    assert fit(program, rooms(program, refusal.value.needed_bytes)).plan.cards[0].schedule.proven_bytes


def test_with_room_to_spare_nothing_moves():
    program = _residual(())
    timeline = Planner(program, rooms(program, 64 * MIB)).timelines[0]
    assert not compaction.compacted(timeline, 200 * MIB, 0).sends
