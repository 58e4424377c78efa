"""Schedules whose times are worked out by hand. A byte takes a second to go out, and half of one to come back."""

import random

import numpy as np
import pytest

from mtflms.planner.costs import Costs, Link, Roofline
from mtflms.planner.program import NONE, Work
from mtflms.planner.simulate import host_peak_bytes, simulate
from mtflms.planner.swaps import Load, Schedule, Send
from mtflms.planner.timeline import Step, Timeline

LINK = Link(1.0, 2.0, "assumed")
COSTS = Costs(Roofline(0.0, {"stream": 0.0}), LINK)


def schedule(sends=(), loads=()):
    """Steps 1 to 10 take a second each. Buffer 0 has two bytes, and buffer 1 has four."""
    steps = [Step(NONE), *(Step(op, seconds=1.0) for op in range(10)), Step(NONE)]
    return Schedule(Timeline(steps, {0: 2, 1: 4}, 0, frozenset({0, 1})), tuple(sends), tuple(loads), np.zeros(12))


@pytest.mark.parametrize(
    ("sends", "loads", "seconds"),
    [
        pytest.param([], [], 10, id="no copies"),
        pytest.param([Send(0, 1, 4)], [Load(0, 8, 9)], 10, id="both hidden"),
        pytest.param([Send(1, 1, 3)], [], 13, id="a fence stalls"),
        pytest.param([], [Load(1, 9, 9)], 12, id="a load stalls"),
        pytest.param([Send(0, 1, 4), Send(1, 2, 7)], [], 11, id="sends queue"),
        pytest.param([], [Load(1, 5, 7), Load(0, 5, 7)], 11, id="loads queue"),
        pytest.param([Send(1, 1, 6)], [Load(0, 2, 3)], 10, id="the two ways do not queue"),
        pytest.param([Send(1, 9, NONE)], [], 13, id="the last send outlasts the step"),
    ],
)
def test_the_time_of_a_step(sends, loads, seconds):
    assert simulate(schedule(sends, loads), COSTS).seconds == seconds


def test_a_load_waits_for_the_fence_of_its_step():
    simulation = simulate(schedule([Send(1, 1, 3)], [Load(0, 3, 3)]), COSTS)
    assert (simulation.sends, simulation.loads, simulation.steps[3]) == ([(1, 5)], [(5, 6)], (6, 7))


def test_a_hidden_copy_still_costs_its_launch_and_its_memory_traffic():
    costs = Costs(Roofline(0.125, {"stream": 0.25}), LINK)
    assert simulate(schedule([Send(0, 1, 8)]), costs).seconds == 10 + 3 * 0.125 + 2 * 0.25


def two_clocks(times, loads=()):
    """Each of `times` is an op's on the host, and on the card."""
    steps = [
        Step(op, seconds=max(h, c), host_idle=max(0, c - h), card_idle=max(0, h - c)) for op, (h, c) in enumerate(times)
    ]
    return Schedule(
        Timeline([Step(NONE), *steps, Step(NONE)], {0: 2}, 0, frozenset({0})), (), tuple(loads), np.zeros(1)
    )


@pytest.mark.parametrize(
    ("times", "loads", "seconds"),
    [
        pytest.param([(1, 9), (4, 1), (4, 1)], [], 11, id="launches hide behind an earlier kernel"),
        pytest.param([(4, 1), (4, 1), (1, 9)], [], 17, id="but not behind a later one"),
        pytest.param(
            [(1, 9), (4, 1), (4, 1)], [Load(0, 2, 2)], 18, id="a load waits for the card, and the host for it"
        ),
        pytest.param([(1, 9), (4, 1), (4, 1)], [Load(0, 1, 2)], 11, id="unless it starts first"),
    ],
)
def test_a_real_card_works_while_the_host_launches(times, loads, seconds):
    assert simulate(two_clocks(times, loads), COSTS).seconds == seconds


@pytest.mark.parametrize("seed", range(20))
def test_an_op_may_be_launched_as_late_as_it_is_due_and_no_later(seed):
    chance = random.Random(seed)
    times = [(chance.randint(1, 9), chance.randint(1, 9)) for _ in range(8)]
    timeline, at = two_clocks(times).timeline, chance.randrange(8)
    assert simulate(two_clocks(times), COSTS).seconds == timeline.seconds
    spare = timeline.due[1 + at] - sum(host for host, _ in times[:at])
    on_time, late = (two_clocks([*times[:at], (spare + more, 0), *times[at:]]).timeline.seconds for more in (0, 1))
    assert (on_time, late) == (timeline.seconds, timeline.seconds + 1)


@pytest.mark.parametrize(
    ("work", "seconds"),
    [(Work(), 0.2), (Work("matmul", 10, 1), 21), (Work("matmul", 1, 10), 31), (Work("elementwise", 9, 1, 2), 14)],
)
def test_an_op_takes_the_longer_of_its_arithmetic_and_its_traffic(work, seconds):
    assert Roofline(1.0, {"matmul": 2.0, "stream": 3.0, "transpose": 5.0}).seconds(work) == seconds


@pytest.mark.parametrize(
    ("sends", "loads", "peak_bytes"),
    [
        pytest.param([], [], 0, id="no copies"),
        pytest.param([Send(0, 1, 3), Send(1, 2, 4)], [Load(1, 6, 7), Load(0, 8, 9)], 6, id="nested"),
        pytest.param([Send(0, 1, 2), Send(1, 5, 6)], [Load(0, 3, 4), Load(1, 8, 9)], 4, id="in turn"),
        pytest.param([Send(0, 1, 2), Send(1, 5, 6)], [Load(0, 3, 4), Load(1, 7, 7), Load(0, 9, 9)], 6, id="twice"),
        pytest.param([Send(0, 1, NONE), Send(1, 8, NONE)], [], 6, id="for the host's own ops"),
        pytest.param([], [Load(1, 2, 3)], 0, id="what was on the host anyway"),
    ],
)
def test_the_bytes_that_wait_on_the_host(sends, loads, peak_bytes):
    assert host_peak_bytes(schedule(sends, loads)) == peak_bytes
