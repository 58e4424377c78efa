"""The entries of a stack lie where they were made, and a plan has to hold with them there."""

import random

import pytest

from mtflms.planner import replay
from mtflms.planner.allocator import failed_requests
from mtflms.planner.arena import Arena
from mtflms.planner.fit import fit
from mtflms.planner.planner import NoRoomError, Planner
from mtflms.planner.program import Op
from mtflms.planner.replay import Replay
from mtflms.planner.stacks import Memory, Use
from mtflms.units import MIB
from tests.planner.programs import TINY, Builder, rooms

KEPT = {"stack": "kept", "pure": False}


def loop(b, x, body, made, trips, stacks=("kept",)):
    (result,) = b.loop(body.finish_body([made]), [x], [], trips)
    b.ops[-1] = b.ops[-1]._replace(loop=b.ops[-1].loop._replace(stacks=stacks))
    return result


def stacking(trips, entry_bytes, below_bytes, wide_bytes, stays=""):
    """A block lies below the entries while they are made. A wide tensor comes before they are popped, and after."""
    b, forward, backward = Builder(), Builder(), Builder()
    below = b.op(b.batch(TINY), size=below_bytes, stays="excluded")
    x = b.op(below, size=entry_bytes)
    entry = forward.op(forward.argument(b, x, carried=True), size=entry_bytes)
    pushed = forward.op(entry, size=0, stack_way="put", **KEPT)
    x = b.op(loop(b, x, forward, forward.op(entry, pushed, size=entry_bytes), trips), below, size=TINY)
    x = b.op(b.op(x, size=wide_bytes, name="between"), size=entry_bytes)
    carried = backward.argument(b, x, carried=True)
    popped = backward.op(carried, size=entry_bytes, stack_way="pop", **KEPT)
    x = b.op(loop(b, x, backward, backward.op(carried, popped, size=entry_bytes), trips), size=TINY)
    end = b.op(b.op(x, size=wide_bytes, name="after"), size=TINY)
    contents = {"bytes": trips * entry_bytes, "role": "stack", "stays_because": stays}
    b.add(Op("", "Stack", 0, orderable=False, **KEPT), [contents])
    return b.finish([end])


def places(program):
    own = Planner(program, rooms(program, 4000 * MIB)).plan(rooms(program, 4000 * MIB)).cards[0].schedule
    requests = Replay(own).requests(Arena(0).extend(4000 * MIB))
    return {program.tensors[buffer].name: block[0] for _, buffer, _, block in requests if buffer >= 0}


@pytest.mark.parametrize("trips", [10, 48, 49, 500])
def test_entries_keep_their_places_until_they_are_popped(trips):
    found = places(stacking(trips, MIB, 20 * MIB, 30 * MIB))
    assert (20 + trips) * MIB <= found["between:0"] <= (24 + trips) * MIB
    assert found["after:0"] < 4 * MIB


def handing_over(seed):
    """Beside a stack with one large entry, a loop fills a second stack, and another moves that into a third."""
    chance, b, filling, moving = random.Random(seed), Builder(), Builder(), Builder()
    trips, large_bytes = chance.randint(60, 200), chance.randint(8, 128) * MIB
    x = b.op(b.op(b.batch(TINY), size=large_bytes), size=0, stack="large", stack_way="put", pure=False)
    x = b.op(b.op(x, size=chance.randint(20, 120) * MIB))
    entry = filling.op(filling.argument(b, x, carried=True))
    x = loop(b, x, filling, filling.op(entry, filling.op(entry, size=0, stack_way="put", **KEPT)), trips)
    x = b.op(b.op(x, size=300 * MIB, name="filled"))
    carried = moving.argument(b, x, carried=True)
    entry = moving.op(carried, moving.op(carried, stack_way="pop", **KEPT))
    pushed = moving.op(entry, size=0, stack="third", stack_way="put", pure=False)
    x = loop(b, x, moving, moving.op(entry, pushed), trips, ("kept", "third"))
    end = b.op(b.op(x, size=300 * MIB, name="moved", stack="third", pure=False), stack="large", pure=False)
    for stack, size_bytes in {"large": large_bytes, "kept": trips * MIB, "third": trips * MIB}.items():
        b.add(Op("", "Stack", 0, orderable=False, pure=False, stack=stack), [{"bytes": size_bytes, "role": "stack"}])
    return b.finish([end])


@pytest.mark.parametrize("seed", range(10))
def test_lumps_end_about_where_all_the_trips_would(seed, monkeypatch):
    lumped = places(program := handing_over(seed))
    monkeypatch.setattr(replay, "_STACKING_TRIPS", 1000)
    exact = places(program)
    for name in ("filled:0", "moved:0"):
        assert exact[name] - 4 * MIB <= lumped[name] <= exact[name] + 16 * MIB


def test_rows_that_are_cut_from_a_variable_are_followed_and_their_reader_is_not_repeated():
    b = Builder()
    table = b.variable(100 * MIB)
    b.tensors[table] = b.tensors[table]._replace(shape=(100, MIB // 4))
    read = b.op(b.op(table, size=0, stack_way="cut", **KEPT), size=20 * MIB, name="read", stack="kept")
    b.add(Op("", "Stack", 0, orderable=False, **KEPT), [{"bytes": 100 * MIB, "role": "stack"}])
    program = b.finish([b.op(read, size=TINY)])
    assert places(program)["read:0"] == 100 * MIB
    steps = Planner(program, rooms(program, 400 * MIB)).timelines[0].steps
    assert [step.repeatable for step in steps if step.op == b[read]] == [False]


def test_a_budget_that_is_offered_moves_a_tiny_stack_as_the_refused_one_did():
    program = stacking(3, 512, 6 * MIB, 47 * MIB)
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, MIB))
    assert fit(program, rooms(program, refusal.value.needed_bytes)).on_host


def test_a_stack_goes_to_the_host_where_it_would_cut_the_free_memory_in_two():
    """Its bytes and the wide tensor's would fit."""
    program = stacking(10, MIB, 20 * MIB, 30 * MIB)
    kinds = [[own.kind for own in fit(program, rooms(program, mib * MIB)).on_host] for mib in (50, 70)]
    assert kinds == [["stack"], []]


@pytest.mark.parametrize("seed", range(20))
def test_a_stack_that_cannot_move_is_offered_a_card_on_which_its_plan_holds(seed):
    chance = random.Random(seed)
    sizes = (chance.choice([1, 2, 5]) * MIB // 2, chance.randint(3, 30) * MIB, chance.randint(3, 40) * MIB)
    program = stacking(chance.choice([3, 20, 80]), *sizes, stays="an op uses it")
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, MIB))
    own = fit(program, rooms(program, refusal.value.needed_bytes)).plan.cards[0]
    assert not failed_requests(own.schedule, own.room.card_bytes, own.room.allocator_settings)


def test_many_small_entries_need_little_more_than_their_bytes():
    program = stacking(20_000, 32 << 10, MIB, MIB)
    fitted = fit(program, rooms(program, 750 * MIB))
    assert not fitted.on_host
    assert fitted.plan.cards[0].peak_bytes < 640 * MIB


def test_many_scalars_wait_on_the_host_and_leave_the_nursery_small():
    few, many = (fit(own, rooms(own, 64 * MIB)) for own in (stacking(n, TINY, MIB, MIB) for n in (20, 2000)))
    assert (len(few.on_host), len(many.on_host)) == (0, 1)
    assert many.plan.cards[0].schedule.timeline.nursery.slots < 20


def test_the_nursery_has_room_for_the_rows_that_a_large_tensor_is_cut_into():
    b = Builder()
    x = b.op(b.batch(TINY))
    b.tensors[x] = b.tensors[x]._replace(shape=(256, 1024))
    program = b.finish([b.op(x, size=0, stack_way="cut", **KEPT)])
    own = fit(program, rooms(program, 200 * MIB)).plan.cards[0].schedule.timeline.nursery
    assert own.slots * (own.slot_bytes // (4 << 10)) >= 256


@pytest.mark.parametrize("seed", range(20))
def test_a_block_is_free_once_its_maker_and_each_stack_have_let_go(seed):
    chance, memory, held = random.Random(seed), Memory(Arena(0).extend(1000)), []
    for _ in range(60):
        stack, way = chance.choice("ab"), chance.choice(["take", "give", "put", "pop", "get"])
        if way == "take":
            held.append(block := memory.arena.take(4))
            assert held.count(block) == 1
        elif way in ("pop", "get"):
            held += filter(None, [memory.entry(Use(stack, way, entry_bytes=4))])
        elif held and way == "put":
            memory.put(stack, 4, chance.choice(held))
        elif held:
            memory.give(held.pop(chance.randrange(len(held))))
    memory.empty("ab")
    assert sum(memory.arena.holes()) == 1000 - 4 * len(set(held))
