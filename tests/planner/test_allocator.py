import random

import pytest

from mtflms.planner.allocator import AllocatorSettings, failed_requests, needed_bytes
from mtflms.planner.arena import Arena
from mtflms.planner.program import NONE
from mtflms.planner.search import leanest_schedule
from mtflms.planner.swaps import Gaps, Load, Schedule, Send
from mtflms.planner.timeline import Step, Timeline
from mtflms.units import MIB
from tests.planner.programs import costs


def schedule(sizes_mib, *steps, sends=(), loads=(), fixed_mib=0):
    size = {buffer: own * MIB for buffer, own in enumerate(sizes_mib)}
    timeline = Timeline([Step(NONE), *steps, Step(NONE)], size, fixed_mib * MIB, frozenset(size))
    usage = Gaps(timeline).least_usage if sends else Gaps(timeline).usage
    return Schedule(timeline, tuple(sends), tuple(loads), usage)


def test_free_bytes_in_two_pieces_do_not_hold_one_tensor():
    """The second tensor pins the middle of the card, and the hole before it is too small for the third."""
    split = schedule([4, 1, 6], Step(0, makes=(0,)), Step(1, (0,), (1,)), Step(2, (1,), (2,)), fixed_mib=3)
    assert split.usage.max() == 10 * MIB
    assert needed_bytes(split, 0) == 14 * MIB
    assert failed_requests(split, 13 * MIB, AllocatorSettings()) == {3: 6 * MIB}
    assert not failed_requests(split, 14 * MIB, AllocatorSettings())


def test_a_sum_that_starts_from_a_constant_may_stay_where_its_first_term_was_made():
    """That is above the 4 MiB, so the next trip has no piece for the 7. In a place of its own it is in nobody's way."""
    steps = [
        Step(NONE, arrives=(0,)),
        Step(0, workspace_bytes=7 * MIB, scratch=(7 * MIB,)),
        Step(1, makes=(1,)),
        Step(2, (1,), (2,)),
        Step(3, (0, 2), (3,), overwrites=(0, 2)),
        Step(NONE, holds=(3,)),
    ]
    timeline = Timeline(steps, {0: MIB, 1: 4 * MIB, 2: MIB, 3: MIB}, 0, frozenset())
    loop = Schedule(timeline, (), (), Gaps(timeline).usage)
    assert failed_requests(loop, 9 * MIB, AllocatorSettings()) == {1: 7 * MIB}
    assert not failed_requests(loop, 12 * MIB, AllocatorSettings())


def test_neighbouring_holes_join():
    arena = Arena().extend(12)
    first, middle, last = (arena.take(4) for _ in range(3))
    arena.give(first)
    arena.give(last)
    assert arena.take(8) is None
    arena.give(middle)
    assert arena.take(12) == (0, 12)


def test_a_request_takes_the_smallest_hole_that_holds_it_and_all_of_one_less_than_twice_its_size():
    arena = Arena().extend(100)
    large, _, small, _ = (arena.take(size) for size in (8, 1, 3, 1))
    arena.give(large)
    arena.give(small)
    assert (arena.take(2), arena.take(2)) == ((9, 12), (0, 2))


def test_scratch_space_is_asked_for_and_given_back():
    with_scratch = Step(0, (), (0,), 8 * MIB, scratch=(8 * MIB,))
    own = schedule([1, 8], with_scratch, Step(1, (0,), (1,)))
    assert needed_bytes(own, 0) == 9 * MIB
    assert failed_requests(own, 8 * MIB, AllocatorSettings())[1] == 8 * MIB


@pytest.mark.parametrize(("fence", "needed_mib"), [(2, 4), (3, 8)])
def test_a_buffer_on_its_way_out_holds_its_room_until_its_fence(fence, needed_mib):
    steps = Step(0, makes=(0,)), Step(1, makes=(1,)), Step(2), Step(3, (0,))
    assert (
        needed_bytes(schedule([4, 4], *steps, sends=[Send(0, 1, fence)], loads=[Load(0, 4, 4)]), 0) == needed_mib * MIB
    )


def test_the_leanest_schedule_moves_every_idle_buffer():
    timeline = schedule([4, 4], Step(0, makes=(0,)), Step(1, makes=(1,)), Step(2, (0,))).timeline
    leanest = leanest_schedule(timeline, costs())
    assert (leanest.sends, leanest.loads) == ((Send(0, 1, 2),), (Load(0, 3, 3),))
    assert leanest.usage.tolist() == [0, 4 * MIB, 4 * MIB, 4 * MIB, 0]


@pytest.mark.parametrize("seed", range(30))
def test_within_its_leeway_a_larger_arena_puts_everything_in_the_same_place(seed):
    def starts(size_bytes):
        arena, chance, taken, found = Arena(seed % 3 * 8).extend(size_bytes), random.Random(seed), [], []
        for _ in range(60):
            if len(taken) > 5:
                arena.give(taken.pop(chance.randrange(len(taken))))
            taken.append(arena.take(chance.randint(1, 40)))
            found.append(taken[-1] and taken[-1][0])
        return found, arena.leeway_bytes

    found, leeway = starts(260)
    assert all(starts(260 + more)[0] == found for more in range(min(leeway, 50))) or None in found
