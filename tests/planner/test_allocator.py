import pytest

from mtflms.planner.allocator import _Arena, failed_requests, needed_bytes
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


def about(mib):
    """The replay scatters a few tiny buffers among the listed ones."""
    return pytest.approx(mib * MIB, abs=4096)


def test_free_bytes_in_two_pieces_do_not_hold_one_tensor():
    """The second tensor pins the middle of the card, and the hole before it is too small for the third."""
    split = schedule([4, 1, 6], Step(0, makes=(0,)), Step(1, (0,), (1,)), Step(2, (1,), (2,)), fixed_mib=3)
    assert split.usage.max() == 10 * MIB
    assert needed_bytes(split) == about(14)
    assert failed_requests(split, 13 * MIB) == {3: 6 * MIB}
    assert not failed_requests(split, 15 * MIB)


def test_neighbouring_holes_join():
    arena = _Arena(12, guess=0)
    first, middle, last = (arena.take(4) for _ in range(3))
    arena.give(first)
    arena.give(last)
    assert arena.take(8) is None
    arena.give(middle)
    assert arena.take(12) == (0, 12)


def test_a_request_takes_the_smallest_hole_that_holds_it_and_all_of_one_less_than_twice_its_size():
    arena = _Arena(100, guess=0)
    large, _, small, _ = (arena.take(size) for size in (8, 1, 3, 1))
    arena.give(large)
    arena.give(small)
    assert (arena.take(2), arena.take(2)) == ((9, 12), (0, 2))


def test_scratch_space_is_asked_for_and_given_back():
    with_scratch = Step(0, (), (0,), 8 * MIB, scratch=(8 * MIB,))
    own = schedule([1, 8], with_scratch, Step(1, (0,), (1,)))
    assert needed_bytes(own) == about(9)
    assert failed_requests(own, 8 * MIB)[1] == 8 * MIB


@pytest.mark.parametrize(("fence", "needed_mib"), [(2, 4), (3, 8)])
def test_a_buffer_on_its_way_out_holds_its_room_until_its_fence(fence, needed_mib):
    steps = Step(0, makes=(0,)), Step(1, makes=(1,)), Step(2), Step(3, (0,))
    assert needed_bytes(schedule([4, 4], *steps, sends=[Send(0, 1, fence)], loads=[Load(0, 4, 4)])) == about(needed_mib)


def test_the_leanest_schedule_moves_every_idle_buffer():
    timeline = schedule([4, 4], Step(0, makes=(0,)), Step(1, makes=(1,)), Step(2, (0,))).timeline
    leanest = leanest_schedule(timeline, costs())
    assert (leanest.sends, leanest.loads) == ((Send(0, 1, 2),), (Load(0, 3, 3),))
    assert leanest.usage.tolist() == [0, 4 * MIB, 4 * MIB, 4 * MIB, 0]
