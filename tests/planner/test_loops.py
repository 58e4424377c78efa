"""Plans for steps whose loops fill results a slice at a time, and the smallest cards that they have."""

import dataclasses
import random

import pytest

from mtflms.config import SwapConfig
from mtflms.devices.cards import Card
from mtflms.pipeline import choosing
from mtflms.pipeline.accounts import Outline
from mtflms.pipeline.planning import Hardware
from mtflms.planner import carried
from mtflms.planner.allocator import failed_requests
from mtflms.planner.arena import Arena
from mtflms.planner.fit import fit
from mtflms.planner.nursery import Nursery, small_limit
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import Op
from mtflms.planner.replay import Replay
from mtflms.units import MIB
from tests.planner.edited import check
from tests.planner.programs import TINY, Builder, costs, random_program, rooms
from tests.planner.test_fit import assert_safe

SEEDS = range(25)


def in_slices(b, x, sizes, slice_bytes, writes_over=(0,), start=None, trips=5):
    firsts = [start or b.op(b.batch(TINY), size=size) for size in sizes]
    body = Builder()
    totals, piece = [body.argument(b, own, carried=True) for own in firsts], body.argument(b, x)
    for _ in range(3):
        piece = body.op(piece, size=slice_bytes, scratch=(slice_bytes // 2,))
    made = [body.op(own, piece, size=body.tensors[own].bytes, overwrites=writes_over) for own in totals]
    return b.loop(body.finish_body(made), firsts, [x], trips)


def sliced_program(seed, writes_over=(0,)):
    chance, b = random.Random(seed), Builder()
    kept = [b.op(b.batch(TINY), size=8 * MIB)]
    for _ in range(chance.randint(1, 4)):
        sizes = [chance.choice([1, 4, 8, 12]) * MIB for _ in range(chance.randint(1, 3))]
        made = in_slices(b, kept[-1], sizes, chance.choice([1, 2, 6]) * MIB, writes_over, trips=chance.randint(1, 12))
        kept += [b.op(own, kept[-1], size=chance.choice([2, 8]) * MIB) for own in made]
    total = kept.pop()
    while kept:
        total = b.op(total, kept.pop(), size=MIB)
    return b.finish([b.op(total, size=TINY)])


def smallest(program):
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, MIB))
    return refusal.value.needed_bytes


@pytest.mark.parametrize("writes_over", [(0,), ()])
@pytest.mark.parametrize("seed", SEEDS)
def test_from_the_smallest_card_on_each_request_in_each_trip_finds_a_hole(seed, writes_over):
    program = sliced_program(seed, writes_over)
    for card_bytes in (int(share * smallest(program)) for share in (1, 1.2, 1.7)):
        plan = fit(program, rooms(program, card_bytes)).plan
        replay = Replay(plan.cards[0].schedule)
        arena = Arena(plan.cards[0].room.unsplit_bytes).extend(card_bytes - plan.cards[0].schedule.timeline.fixed_bytes)
        assert all(block for *_, block in replay.requests(arena))
        assert_safe(program, rooms(program, card_bytes), plan.edits(), runs=2)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_smallest_card_is_nearly_full(seed):
    program = sliced_program(seed)
    plan = fit(program, rooms(program, smallest(program))).plan
    assert plan.cards[0].schedule.usage.max() >= 0.85 * smallest(program)


@pytest.mark.parametrize(
    ("how", "count"), [("its own", 2), ("shared", 0), ("read later", 0), ("not written over", 0), ("second choice", 0)]
)
def test_a_result_is_settled_only_if_nothing_can_move_it(how, count):
    b = Builder()
    x = b.op(b.batch(TINY))
    start = b.op(x) if how in ("shared", "read later") else None
    writes_over = {"not written over": (), "second choice": (1, 0)}.get(how, (0, 1))
    made = in_slices(b, x, [MIB] * (1 if how == "read later" else 2), MIB, writes_over, start)
    program = b.finish([b.op(*made, *[start] * (how == "read later"))])
    assert [len(own) for own in carried.settled_paths(program).values()] == [count]


def test_what_a_loop_hands_on_is_not_taken_for_a_buffer_of_its_own():
    b = Builder()
    x = b.op(b.batch(TINY))
    (first,) = in_slices(b, x, [MIB], MIB)
    program = b.finish(in_slices(b, x, [MIB], MIB, start=first))
    assert [len(own) for own in carried.settled_paths(program).values()] == [1, 0]


def test_a_constant_in_a_loop_takes_its_room_for_the_whole_step():
    b, body = Builder(), Builder()
    x = b.op(b.batch(TINY))
    total = body.argument(b, x, carried=True)
    table = body.add(Op("", "Const", 0, orderable=False, pure=False), [{"bytes": 20 * MIB, "role": "constant"}])
    (made,) = b.loop(body.finish_body([body.op(total, table)]), [x], [], 3)
    program = b.finish([b.op(b.op(made, size=30 * MIB), size=TINY)])
    assert 51 * MIB <= smallest(program) <= 54 * MIB
    plan = fit(program, rooms(program, smallest(program))).plan
    assert check(program, plan.edits(), {0: smallest(program)})[0] >= 51 * MIB


@pytest.mark.parametrize("seed", [*range(2, 80, 4), 266, 370])
def test_a_plan_with_no_proof_has_passed_the_replay(seed):
    program = random_program(seed)
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, 1))
    for own in fit(program, rooms(program, refusal.value.needed_bytes)).plan.cards.values():
        assert own.schedule.proven_bytes or not failed_requests(
            own.schedule, own.room.card_bytes, own.room.allocator_settings
        )


def test_the_nursery_has_room_for_the_small_buffers_that_all_trips_stack_up():
    b, body = Builder(), Builder()
    x = b.op(b.batch(TINY))
    following = body.op(body.argument(b, x, carried=True))
    pushed = body.op(body.op(following, size=4 << 10), size=0, stack="kept", stack_way="put", pure=False)
    program = b.finish(b.loop(body.finish_body([body.op(following, pushed)]), [x], [], 50))
    nursery = fit(program, rooms(program, 64 * MIB)).plan.cards[0].schedule.timeline.nursery
    assert nursery.slots * (nursery.slot_bytes // (4 << 10)) >= 50


@pytest.mark.parametrize("card_gib", [1, 2, 16, 80])
def test_a_slot_beside_a_few_scalars_is_too_small_for_a_large_buffer(card_gib):
    for limit in (small_limit(card_gib << 30), 16 << 10):
        assert Nursery.holding(MIB, 4 << 10, card_gib << 30, limit).slot_bytes + 16 * TINY <= limit


def test_a_budget_in_which_only_stocks_own_step_fits_is_not_refused():
    """Stock's kernel writes over an input that a plan cannot move, and so may not count on."""
    b = Builder()
    x = b.op(b.batch(TINY), size=20 * MIB, stays="excluded")
    stock = b.finish([b.op(b.op(x, size=20 * MIB, overwrites=(0,), stays="excluded"), size=TINY)])
    forms = [Outline(own, stock, ()) for own in (dataclasses.replace(stock, needs_a_plan=True), stock)]

    def choice(card_mib, *unchanged):
        hardware = Hardware({0: Card("GPU:0", card_mib * MIB)}, lambda: [costs()], lambda card: 1e12)
        return choosing.choose(choosing.Listed(forms[:1], (), *unchanged), lambda form: hardware, SwapConfig(), None)

    assert isinstance(choice(22).outcome, NoRoomError)
    assert choice(22, forms[1]).outcome.action == "left_alone"
    assert choice(10, forms[1]).outcome.needed_bytes == 21 * MIB
