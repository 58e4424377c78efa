"""The planner and the lower bound, against an exact solver on small steps."""

import dataclasses
import functools
import random
import statistics

import numpy as np
import pytest

from mtflms.planner import allocator, search
from mtflms.planner.bound import lower_bound
from mtflms.planner.program import NONE
from mtflms.planner.search import Room, leanest_schedule
from mtflms.planner.simulate import simulate
from mtflms.planner.swaps import Gaps
from mtflms.planner.timeline import Step, Timeline
from mtflms.units import MIB
from tests.planner.exact import fastest_seconds
from tests.planner.programs import costs

SEEDS = range(40)
# For these seeds. A schedule that no repair gets past the allocator falls back to the leanest, which can be far slower.
WORST_FACTOR, MEAN_FACTOR = 1.5, 1.05


def best_schedule(timeline, room):
    return search.best_schedule(timeline, room) or leanest_schedule(timeline, room.costs)


@functools.cache
def problem(seed, layers=5):
    """A chain of cheap and dear layers and its backward pass, in a room that holds only part of the activations."""
    chance = random.Random(seed)
    size = {layer: chance.choice([2, 4, 4, 8]) * MIB for layer in range(layers)}
    size |= dict.fromkeys(range(layers, 2 * layers), MIB)
    seconds = [chance.choice([0.05e-3, 0.1e-3, 1e-3, 2e-3]) for _ in range(layers)]
    forward = [
        Step(n, (n - 1,) * (n > 0), (n,), 0, seconds[n], repeatable=chance.random() < 0.8) for n in range(layers)
    ]
    backward = [
        Step(layers + n, (layers - 1 - n, *(layers + n - 1,) * (n > 0)), (layers + n,), 0, 2 * seconds[-1 - n])
        for n in range(layers)
    ]
    timeline = Timeline([Step(NONE), *forward, *backward, Step(NONE)], size, MIB, frozenset(range(layers)))
    link = costs(chance.choice([1e9, 4e9, 12e9, 50e9]))
    least = allocator.needed_bytes(leanest_schedule(timeline, link), 0)
    most = Gaps(timeline).usage.max() + allocator.headroom(timeline, least).max()
    return timeline, Room(int(least + chance.uniform(0.1, 0.9) * max(0, most - least)), link, seed % 4 > 0)


@functools.cache
def factor(seed):
    """The solver leaves the planner's least headroom free too, but need not pass the replay of the allocator."""
    timeline, room = problem(seed)
    exact = fastest_seconds(
        timeline,
        room,
        lambda own, least: np.clip(
            room.card_bytes - allocator.headroom(own, room.card_bytes, search._LESS_HEADROOM[-1]),
            least,
            room.card_bytes,
        ),
    )
    schedule = best_schedule(timeline, room)
    assert schedule.usage.max() <= room.card_bytes
    return simulate(schedule, room.costs).seconds / exact


@pytest.mark.parametrize("seed", SEEDS)
def test_the_planner_is_near_the_best_schedule(seed):
    assert 1 - 1e-9 <= factor(seed) <= WORST_FACTOR


def test_the_planner_is_nearer_on_average():
    assert statistics.mean(map(factor, SEEDS)) <= MEAN_FACTOR


@pytest.mark.parametrize("seed", range(12))
def test_more_card_or_a_faster_link_costs_no_more_than_the_price_of_safety(seed):
    """The search gives up to 1% for headroom and a little for a plan that survives error, so it is not strict."""
    timeline = problem(seed, layers=8)[0]
    least, most = allocator.needed_bytes(leanest_schedule(timeline, costs()), 0), 1.3 * Gaps(timeline).usage.max()
    links, cards = list(map(costs, (5e8, 1e9, 5e9, 5e10))), np.linspace(least, most, 5).astype(int).tolist()
    seconds = np.array([[simulate(best_schedule(timeline, Room(n, own)), own).seconds for own in links] for n in cards])
    assert all((seconds <= 1.03 * np.minimum.accumulate(seconds, axis)).all() for axis in (0, 1))


def test_a_swap_that_gains_little_and_risks_much_gives_way_to_a_repeat():
    """The copy is just hidden, and repeating its maker adds 1%. On a slower link the step would take twice as long."""
    steps = [
        Step(0, makes=(0,), seconds=0.02, repeatable=True),
        Step(1, seconds=1.0),
        Step(2, workspace_bytes=10 * MIB),
        Step(3, seconds=1.0),
        Step(4, reads=(0,)),
    ]
    timeline = Timeline([Step(NONE), *steps, Step(NONE)], {0: 4 * MIB}, 0, frozenset({0}))
    risky, safe = (best_schedule(timeline, Room(13 * MIB, costs(speed))) for speed in (4.1 * MIB, 41 * MIB))
    assert (len(risky.sends), len(safe.sends)) == (0, 1)


@functools.cache
def bound_and_best(seed):
    timeline, room = problem(seed)
    extra_seconds = fastest_seconds(timeline, room, lambda *_: room.card_bytes) - timeline.seconds
    return lower_bound(timeline, room).extra_seconds, extra_seconds


@pytest.mark.parametrize("seed", SEEDS)
def test_no_schedule_beats_the_lower_bound(seed):
    bound, best = bound_and_best(seed)
    assert 0 <= bound <= best + 1e-12


@pytest.mark.parametrize(("recompute", "expected"), [(True, 1.0), (False, 8.0)])
def test_the_lower_bound_of_one_waiting_buffer(recompute, expected):
    """It takes a second to make, and four to copy each way."""
    steps = [
        Step(NONE),
        Step(0, makes=(0,), seconds=1.0, repeatable=True),
        Step(1, workspace_bytes=5 * MIB),
        Step(2, reads=(0,), seconds=1.0),
        Step(NONE),
    ]
    timeline, room = Timeline(steps, {0: 4 * MIB}, 0, frozenset({0})), Room(5 * MIB, costs(MIB), recompute)
    roomy = dataclasses.replace(room, card_bytes=9 * MIB)
    assert lower_bound(timeline, roomy) == (0, "compute")
    assert 0 < lower_bound(timeline, room).extra_seconds <= expected
    assert fastest_seconds(timeline, room, lambda *_: room.card_bytes) - timeline.seconds >= expected


def test_fragmentation_that_no_single_repair_cures_costs_some_room_and_not_all(monkeypatch):
    timeline, link = problem(0, layers=40)[0], costs(1e9)
    room = Room(int(Gaps(timeline).usage.max() * 0.8), link, recompute=False)
    limit = 0.7 * room.card_bytes
    monkeypatch.setattr(allocator, "failed_requests", lambda own, *_: {1: 256} if own.usage.max() > limit else {})
    schedule = best_schedule(timeline, room)
    assert limit / 2 < schedule.usage.max() <= limit
    assert len(schedule.sends) < len(leanest_schedule(timeline, link).sends)
