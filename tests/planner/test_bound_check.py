"""The checker must reject what is broken, and whatever it accepts must be safe to run."""

import copy
import dataclasses
import itertools
import random

import pytest

from mtflms.planner.bound_check import BrokenPlanError
from mtflms.planner.fit import fit
from mtflms.units import MIB
from tests.planner.edited import check
from tests.planner.executor import Graph
from tests.planner.programs import perceptron, rooms
from tests.planner.test_fit import SEEDS, case

ANY_SIZE = {0: 1 << 60}


@pytest.fixture(scope="module")
def swapping():
    """A Program, edits that swap, and the very bytes that they need."""
    program = perceptron()
    edits = fit(program, rooms(program, 40 * MIB, recompute=False)).plan.edits()
    return program, edits, check(program, edits, ANY_SIZE)


def indices(program, edits, kind):
    return {index for index, op in enumerate(edits.new_ops, start=len(program.ops)) if op.kind == kind}


def with_edges(edits, edges):
    return dataclasses.replace(edits, edges=list(edges))


def test_the_bound_is_reached_and_a_byte_less_is_refused(swapping):
    program, edits, peaks = swapping
    graph, chance = Graph(program, edits), random.Random(0)
    assert max(graph.run(chance).peaks[0] for _ in range(20)) == peaks[0]
    assert check(program, edits, peaks) == peaks
    with pytest.raises(BrokenPlanError, match="may hold"):
        check(program, edits, {0: peaks[0] - 1})


@pytest.mark.parametrize(("kind", "end"), [("to_host", 0), ("to_card", 1)], ids=["fences", "gates"])
def test_dropped_fences_and_gates_overflow_and_are_refused(swapping, kind, end):
    program, edits, peaks = swapping
    copies = indices(program, edits, kind)
    broken = with_edges(edits, (edge for edge in edits.edges if edge[end] not in copies))
    graph, chance = Graph(program, broken), random.Random(0)
    assert max(graph.run(chance).peaks[0] for _ in range(20)) > peaks[0]
    with pytest.raises(BrokenPlanError, match="may hold"):
        check(program, broken, peaks)


def test_a_dropped_link_of_the_chain_is_refused(swapping):
    program, edits, _ = swapping
    chain, needs = edits.chains[0], Graph(program, with_edges(edits, [])).waits
    graph = Graph(program, edits)
    is_the_only_way = lambda first, then: first not in graph.needed_by(graph.waits[then] - {first})  # noqa: E731
    links = [
        link for link in itertools.pairwise(chain[1:-1]) if link[0] not in needs[link[1]] and is_the_only_way(*link)
    ]
    links = [link for link in links if link[0] < len(program.ops)]  # Nothing else asks for a link of the plan's own.
    assert links
    for link in links:
        with pytest.raises(BrokenPlanError, match="nothing makes"):
            check(program, with_edges(edits, (edge for edge in edits.edges if edge != link)), ANY_SIZE)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_any_bound_that_it_gives_for_damaged_edits_holds(seed):
    program, budgets, fitted = case(seed)
    chance = random.Random(seed)
    for _ in range(3):
        edits = copy.deepcopy(fitted.plan.edits())
        own = chance.choice([edits, *edits.bodies.values()])
        links = {link for chain in own.chains.values() for link in itertools.pairwise(chain)}
        own.edges = [edge for edge in own.edges if edge in links or chance.random() < 0.6]
        bounds = check(program, edits, dict.fromkeys(budgets, 1 << 60))
        graph = Graph(program, edits)
        for run in (graph.run(chance), graph.run(chance)):
            assert all(run.peaks[card] <= bound for card, bound in bounds.items())
