"""Ranks with plans of their own, judged by the edges of their edited graphs. See Note [Collectives]."""

import random

import pytest

from mtflms.planner import collectives, fit
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import HOST
from mtflms.planner.search import MARGIN_SHARE
from mtflms.units import MIB
from tests.planner import executor, programs
from tests.planner.programs import TINY, Builder


def data_parallel(seed, scale=1, card=0, watches=None, layers=12):
    """A step whose allreduces are made in the order of the variables, as optimizers do.

    The seed picks the sizes, and whether gradients are scaled, and clipped by their norm before or after the allreduce.
    """
    chance, b = random.Random(seed), Builder()
    weights = [b.variable(chance.choice((1, 2, 4, 16)) * MIB // 8) for _ in range(layers)]
    slots = {weight: b.variable(b.tensors[weight].bytes) for weight in weights}
    size, saved, gradients = scale * MIB, [], {}

    def allreduce(tensor, name):
        options = {"orderable": False, "pure": False, "is_collective": True}
        return b.op(tensor, size=b.tensors[tensor].bytes, card=card, name=name, **options)

    def scaled(tensor, *factors):
        return b.op(tensor, *factors, size=b.tensors[tensor].bytes)

    def norm_of(tensors):
        return [b.op(*(b.op(own, size=TINY) for own in tensors), size=TINY)]

    x = b.op(b.batch(TINY), size=size)
    for weight in weights:
        saved.append((weight, x))
        x = b.op(b.op(x, weight, size=size, flops=1e9), size=size)
    loss = b.op(x, size=TINY)
    gradient = b.op(x, loss, size=size)
    for weight, x in reversed(saved):
        inner = b.op(gradient, x, size=size)
        gradient = b.op(inner, weight, size=size, flops=1e9)
        gradients[weight] = b.op(inner, x, size=b.tensors[weight].bytes, flops=1e9)
    before = norm_of(gradients.values()) if seed % 4 == 2 else []
    if seed % 4 > 1:
        gradients = {weight: scaled(gradients[weight], *before) for weight in weights}
    reduced = [allreduce(gradients[weight], f"gradient_{n}") for n, weight in enumerate(weights)]
    allreduce(b.op(size=TINY), "indices")  # Those of a sparse gradient are there from the start.
    if seed % 4 == 3:
        b.op(*gradients.values(), size=TINY)
        reduced = [scaled(own) for own in reduced]
    norm = norm_of(reduced) if seed % 2 else []
    for weight, own in zip(weights, reduced, strict=True):
        step = b.op(own, slots[weight], *norm, size=b.tensors[weight].bytes)
        b.update(slots[weight], step)
        b.update(weight, step)
    summary = [] if watches is None else [b.op(reduced[watches], size=TINY)]
    return b.finish([allreduce(loss, "loss"), *summary])


def waits(fitted):
    """For each collective, by name, those that must have ended before it can start."""
    program, edits = fitted.plan.program, fitted.plan.edits()
    graph = executor.Graph(program, edits)
    names = {index: op.name for index, op in enumerate(program.ops) if op.is_collective}
    return {name: {names[op] for op in graph.needed_by(graph.waits[own]) & names.keys()} for own, name in names.items()}


def rounds(*ranks):
    """What ends together, round by round, if each rank starts all that it can. It stops short at a deadlock."""
    ended, found = set(), []
    while now := {name for name in ranks[0].keys() - ended if all(rank[name] <= ended for rank in ranks)}:
        ended |= now
        found.append(now)
    return found


def planned(program, card_mib, link=12e9, **fields):
    return fit.fit(program, programs.rooms(program, int(card_mib * MIB), link, **fields), offload_state=True)


def layers_in_turn(seed):
    return range(12) if seed % 4 == 2 else range(11, -1, -1)


def test_the_judge_sees_a_deadlock():
    assert rounds({"a": set(), "b": {"a"}}, {"a": {"b"}, "b": set()}) == []


@pytest.mark.parametrize("card", [0, HOST], ids=["on the card", "on the host"])
@pytest.mark.parametrize("seed", range(4))
def test_ranks_with_other_budgets_links_batches_and_summaries_never_wait_for_each_other(seed, card):
    ranks = [
        planned(data_parallel(seed, 1, card), 200),
        planned(data_parallel(seed, 1, card), 18, link=1e9),
        planned(data_parallel(seed, 2, card, watches=0), 60, link=50e9, recompute=False),
        planned(data_parallel(seed, 4, card, watches=5), 50),
    ]
    assert {bool(rank.on_host) for rank in ranks} == {False, True}
    ended = rounds(*map(waits, ranks))
    assert len(ended) > 1
    assert sum(map(len, ended)) == 14
    ops = [[rank.plan.program.ops[index] for index in rank.plan.order.ops] for rank in ranks]
    assert {tuple(op.name for op in own if op.is_collective) for own in ops} == {
        ("indices", "loss", *(f"gradient_{layer}" for layer in layers_in_turn(seed)))
    }


@pytest.mark.parametrize("seed", range(4))
def test_as_many_are_under_way_as_the_window_holds(seed):
    program, turns = data_parallel(seed, scale=8), [f"gradient_{layer}" for layer in layers_in_turn(seed)]
    size = {op.name: program.tensors[op.inputs[0]].bytes for op in program.ops if op.is_collective}
    window_bytes = collectives.window_bytes(128 * MIB * (1 - MARGIN_SHARE))
    behind = waits(planned(program, 128))
    for turn, own in enumerate(turns):
        earlier = turns[:turn][::-1]
        under_way = [name for name in earlier if name not in behind[own]]
        fitting = max(n for n in range(len(earlier) + 1) if sum(map(size.get, earlier[:n])) <= window_bytes)
        assert under_way == earlier[:fitting]
    assert len(behind[turns[-1]]) > 1


@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_however_late_the_other_ranks_are(seed):
    program = data_parallel(seed)
    with pytest.raises(NoRoomError) as refusal:
        fit.fit(program, programs.rooms(program, MIB))
    budget_bytes = refusal.value.needed_bytes + 2 * MIB
    edits = fit.fit(program, programs.rooms(program, budget_bytes)).plan.edits()
    for attempt in range(20):
        run = executor.Graph(program, edits).run(random.Random(attempt))
        assert not run.wrong
        assert run.peaks[0] <= budget_bytes
