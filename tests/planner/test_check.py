"""The checker must reject what is broken, and whatever it accepts must be safe to run."""

import copy
import dataclasses
import itertools
import random

import pytest

from mtflms.planner.check import BrokenPlanError, check
from mtflms.planner.edits import Edits, NewOp
from mtflms.planner.fit import fit
from mtflms.planner.program import HOST
from mtflms.units import MIB
from tests.planner.executor import Graph
from tests.planner.programs import TINY, Builder, perceptron, rooms
from tests.planner.test_fit import SEEDS, case

ANY_SIZE = {0: 1 << 60}


@pytest.fixture(scope="module")
def swapping():
    """A Program, edits that swap, and the very bytes that they need."""
    program = perceptron()
    edits = fit(program, rooms(program, 40 * MIB, recompute=False)).edits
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
    links = [link for link in itertools.pairwise(chain) if link[0] not in needs[link[1]]]
    assert links
    for link in links:
        with pytest.raises(BrokenPlanError, match="nothing makes"):
            check(program, with_edges(edits, (edge for edge in edits.edges if edge != link)), ANY_SIZE)


def test_a_cycle_is_refused(swapping):
    program, edits, _ = swapping
    with pytest.raises(BrokenPlanError, match="wait for itself"):
        check(program, with_edges(edits, [*edits.edges, (edits.chains[0][-1], edits.chains[0][3])]), ANY_SIZE)


def test_another_buffers_copy_as_input_is_refused(swapping):
    program, edits, _ = swapping
    first, last = min(edits.inputs), max(edits.inputs)
    with pytest.raises(BrokenPlanError, match="another value"):
        check(program, dataclasses.replace(edits, inputs=edits.inputs | {first: edits.inputs[last]}), ANY_SIZE)


class Small:
    """`late` reads `made`, which reads a variable that `update` changes. `again` edits `late` to read a repeat."""

    def __init__(self, **fields):
        b = Builder()
        variable = b.variable()
        self.tensor = b.op(b.view(variable), b.op(b.batch(), size=TINY), **fields)
        loss = b.op(self.tensor, size=TINY)
        self.update, self.made, self.loss = b[b.update(variable, loss)], b[self.tensor], b[loss]
        self.late, self.pull = b[b.op(self.tensor, loss)], b[b.batch()]
        self.program = b.finish([loss])
        self.new, self.new_tensor = len(self.program.ops), len(self.program.tensors)

    def again(self, *edges):
        repeat = NewOp("repeat", 0, self.program.ops[self.made].inputs, (self.new_tensor,), self.made)
        return Edits([repeat], {(self.late, 0): self.new_tensor}, list(edges))


def test_a_repeat_must_come_before_the_update():
    s = Small()
    assert check(s.program, s.again((s.new, s.update)), ANY_SIZE)
    assert Graph(s.program, s.again((s.update, s.new))).run(random.Random(0)).wrong
    for edges in ([(s.update, s.new)], []):
        with pytest.raises(BrokenPlanError, match="updated variable"):
            check(s.program, s.again(*edges), ANY_SIZE)


def test_a_repeat_of_an_impure_op_is_refused():
    s = Small(pure=False)
    assert Graph(s.program, s.again((s.new, s.update))).run(random.Random(0)).wrong
    with pytest.raises(BrokenPlanError, match="runs again"):
        check(s.program, s.again((s.new, s.update)), ANY_SIZE)


def test_a_copy_of_a_tensor_that_must_stay_is_refused():
    s = Small(stays="excluded")
    with pytest.raises(BrokenPlanError, match="cannot be copied"):
        check(s.program, Edits([NewOp("to_host", 0, (s.tensor,), (s.new_tensor,))]), ANY_SIZE)


def test_a_card_op_may_not_read_the_copy_on_the_host():
    s = Small()
    edits = Edits([NewOp("to_host", 0, (s.tensor,), (s.new_tensor,))], {(s.late, 0): s.new_tensor})
    with pytest.raises(BrokenPlanError, match="another device"):
        check(s.program, edits, ANY_SIZE)


def test_an_edge_at_an_unorderable_op_is_refused():
    s = Small(orderable=False)
    with pytest.raises(BrokenPlanError, match="no edge can run"):
        check(s.program, Edits(edges=[(s.made, s.pull)]), ANY_SIZE)


@pytest.mark.parametrize("effect", ["update", "batch"])
def test_an_edge_that_gives_the_loss_an_effect_is_refused(effect):
    b = Builder()
    other = b.update(b.variable(TINY)) if effect == "update" else b.batch()
    loss = b.op(b.batch(), size=TINY)
    program = b.finish([loss])
    assert check(program, Edits(edges=[(b[loss], b[other])]), ANY_SIZE)
    with pytest.raises(BrokenPlanError, match="alone would run"):
        check(program, Edits(edges=[(b[other], b[loss])]), ANY_SIZE)


def test_a_variable_on_the_host_may_not_be_loaded_for_a_repeat_after_its_update():
    b = Builder()
    variable = b.variable(card=HOST)
    shown = b.view(variable)
    made = b.op(shown)
    writer, late = b[b.update(variable, made)], b[b.op(made)]
    program = b.finish()
    load, loaded = len(program.ops), len(program.tensors)
    new_ops = [NewOp("to_card", 0, (shown,), (loaded,)), NewOp("repeat", 0, (loaded,), (loaded + 1,), b[made])]
    inputs = {(late, 0): loaded + 1}
    assert check(program, Edits(new_ops, inputs, [(b[made], load), (late, writer)]), ANY_SIZE)
    broken = Edits(new_ops, inputs, [(writer, load)])
    assert Graph(program, broken).run(random.Random(0)).wrong
    with pytest.raises(BrokenPlanError, match="updated variable"):
        check(program, broken, ANY_SIZE)


def test_a_loop_without_edits_is_refused():
    program, _, fitted = case(2)
    assert fitted.edits.bodies
    with pytest.raises(BrokenPlanError, match="may overlap"):
        check(program, dataclasses.replace(fitted.edits, bodies={}), ANY_SIZE)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_any_bound_that_it_gives_for_damaged_edits_holds(seed):
    program, budgets, fitted = case(seed)
    chance = random.Random(seed)
    for _ in range(3):
        edits = copy.deepcopy(fitted.edits)
        own = chance.choice([edits, *edits.bodies.values()])
        links = {link for chain in own.chains.values() for link in itertools.pairwise(chain)}
        own.edges = [edge for edge in own.edges if edge in links or chance.random() < 0.6]
        try:
            bounds = check(program, edits, dict.fromkeys(budgets, 1 << 60))
        except BrokenPlanError as error:
            assert "updated variable" in str(error)
            continue
        graph = Graph(program, edits)
        for run in (graph.run(chance), graph.run(chance)):
            assert all(run.peaks[card] <= bound for card, bound in bounds.items())
