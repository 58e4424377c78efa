"""What must hold for every Program, tried on random ones."""

import functools
import random

import pytest

from mtflms.config import SwapConfig
from mtflms.devices.cards import Card
from mtflms.pipeline.planning import Hardware, decide
from mtflms.planner.estimates import stock_profile, worst_order_bytes
from mtflms.planner.fit import fit
from mtflms.planner.planner import NoRoomError
from mtflms.units import MIB
from tests.planner.edited import check
from tests.planner.executor import Graph
from tests.planner.programs import ROOFLINE, Builder, costs, perceptron, random_program, renamed, rooms

SEEDS = range(120)


@functools.cache
def case(seed):
    """A Program, and a budget between too little and what it needs as it is."""
    program, chance = random_program(seed), random.Random(seed)
    stock_bytes = max(stock_profile(program, card, ROOFLINE).peak_bytes for card in range(len(program.cards)))
    share, link = chance.choice([0.3, 0.6, 0.75, 0.9, 1.1]), chance.choice([1e8, 12e9, 3e11])
    try:
        budgets = rooms(program, int(share * stock_bytes) + 1, link)
        return program, budgets, fit(program, budgets)
    except NoRoomError as error:
        assert error.needed_bytes > budgets[0].card_bytes
        budgets = rooms(program, error.needed_bytes, link)
    return program, budgets, fit(program, budgets)


def new_ops(edits, kind):
    return [op for op in edits.new_ops if op.kind == kind] + [
        op for body in edits.bodies.values() for op in new_ops(body, kind)
    ]


def repeats(plan):
    own = sum(step.again for card in plan.cards.values() for step in card.schedule.timeline.steps)
    return own + sum(map(repeats, plan.loops.values()))


def assert_safe(program, budgets, edits, runs=6):
    bounds = check(program, edits, {card: room.card_bytes for card, room in budgets.items()})
    graph, chance = Graph(program, edits), random.Random(0)
    for _ in range(runs):
        run = graph.run(chance)
        assert not run.wrong
        assert all(run.peaks[card] <= bound for card, bound in bounds.items()), (run.peaks, bounds)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_keeps_its_bound_and_its_values_in_any_run(seed):
    program, budgets, fitted = case(seed)
    assert_safe(program, budgets, fitted.plan.edits())


def test_the_random_cases_use_every_technique():
    fits = [case(seed)[2] for seed in SEEDS]
    for kind in ("to_host", "to_card", "receive", "repeat", "release", "await", "barrier"):
        assert sum(bool(new_ops(own.plan.edits(), kind)) for own in fits) >= 10
    assert sum(any(body.new_ops for body in own.plan.edits().bodies.values()) for own in fits) >= 5
    assert sum(bool(repeats(own.plan)) for own in fits) >= 10


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_the_same_program_under_other_names_gets_the_same_edits(seed):
    program, budgets, fitted = case(seed)
    assert fit(renamed(program), budgets).plan.edits() == fitted.plan.edits()


@pytest.mark.parametrize("seed", SEEDS[1::3])
def test_without_recompute_nothing_is_computed_twice(seed):
    program, budgets, _ = case(seed)
    budgets = rooms(program, budgets[0].card_bytes, 1e8, recompute=False)
    try:
        fitted = fit(program, budgets)
    except NoRoomError as error:
        budgets = rooms(program, error.needed_bytes, 1e8, recompute=False)
        fitted = fit(program, budgets)
    assert not repeats(fitted.plan)
    assert_safe(program, budgets, fitted.plan.edits(), runs=2)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_the_smallest_budget_with_state_on_the_host_fits_and_is_safe(seed):
    program = random_program(seed)
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, 1), offload_state=True)
    budgets = rooms(program, refusal.value.needed_bytes)
    fitted = fit(program, budgets, offload_state=True)
    assert_safe(fitted.plan.program, budgets, fitted.plan.edits(), runs=3)


def swapped(plan):
    """Sends that no host op asked for."""
    schedules = [card.schedule for card in plan.cards.values()]
    own = [send for s in schedules for send in s.sends if send.buffer not in s.timeline.steps[send.made].stores]
    return own + [send for body in plan.loops.values() for send in swapped(body)]


@pytest.mark.parametrize("seed", SEEDS[2::3])
def test_a_roomy_budget_swaps_and_repeats_nothing(seed):
    program = random_program(seed)
    budgets = rooms(program, MIB + 4 * max(worst_order_bytes(program, card) for card in range(len(program.cards))))
    fitted = fit(program, budgets)
    assert not swapped(fitted.plan)
    assert not repeats(fitted.plan)
    assert_safe(program, budgets, fitted.plan.edits(), runs=2)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_order_holds_more_than_the_worst(seed):
    program, chance = random_program(seed), random.Random(seed)
    graph = Graph(program)
    for run in [graph.run(chance, one_at_a_time=bool(turn % 2)) for turn in range(4)]:
        assert all(run.peaks[card] <= worst_order_bytes(program, card) for card in range(len(program.cards)))


def test_a_slow_link_is_met_by_repeats_and_a_fast_one_by_copies():
    program = perceptron()
    slow, fast = (fit(program, rooms(program, 48 * MIB, link)) for link in (1e8, 3e11))
    assert repeats(slow.plan)
    assert len(swapped(slow.plan)) < len(swapped(fast.plan))


def test_a_refusal_names_the_op_that_sets_the_budget():
    program = perceptron()
    with pytest.raises(NoRoomError) as refusal:
        fit(program, rooms(program, 4 * MIB))
    assert refusal.value.op in {op.name for op in program.ops if len(op.inputs) == 2}
    assert 12 * MIB <= refusal.value.op_bytes < refusal.value.needed_bytes < 30 * MIB


def test_even_a_little_state_moves_when_its_room_mends_a_very_slow_plan():
    program = perceptron()
    budgets = rooms(program, 21 * MIB, 1e9)
    kept, moved = (fit(program, budgets, offload_state=may).plan.cards[0].simulation.seconds for may in (False, True))
    assert program.resident_bytes(0) < 0.1 * budgets[0].card_bytes
    assert moved < 0.7 * kept


def test_a_step_is_left_alone_with_its_largest_tensor_to_spare_or_where_no_plan_has_room():
    builder = Builder()
    program = builder.finish(results=[builder.op(builder.op(size=10 * MIB), size=10 * MIB, flops=1e9)])

    def action(mib):
        hardware = Hardware({0: Card("GPU:0", int(mib * MIB))}, lambda: [costs()], lambda card: 1e12)
        return decide(program, hardware, SwapConfig(), None).action

    assert list(map(action, (20.1, 31, 40))) == ["left_alone", "ordered", "left_alone"]
