"""Runs that only give variables new values, beside a step that has a plan: stock's values, within the budget."""

import functools
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.frontends import sessions
from mtflms.runtime import journal, runner
from mtflms.units import MIB
from tests.graph import models, runs
from tests.graph.child import Child

child = Child("256MiB")
KINDS = ("ref", "resource")
SEEDS = range(10, 15)
BUDGET_BYTES = 12 * MIB


def _values(seed, shape):
    return np.random.default_rng(seed).normal(size=shape, scale=0.02).astype(np.float32)


def _trained(kind, shapes, make_runs, swap, is_late, **options):
    """Two rounds of a step that multiplies by each weight, and of the runs, which are pairs of fetches and feeds.

    With `is_late`, their ops are made once the step has its plan.
    """
    with models.behaviour(1 if kind == "ref" else 2), tf.Graph().as_default():
        weights = [tf.Variable(_values(seed, shape)) for seed, shape in enumerate(shapes)]
        x = tf.ones([16, shapes[0][1]])
        for own in weights:
            x += tf.tanh(x @ own) if own.shape[0] == own.shape[1] else tf.gather(own, np.arange(16))
        train = tf.train.GradientDescentOptimizer(1e-3).minimize(tf.reduce_mean(x**2))
        others, config = [] if is_late else make_runs(weights), models.on_cards(runs.SMALL, **options)
        if swap:
            mtflms.rewrite(train, swap, session_config=config)
        others = others or make_runs(weights)
        with tf.Session(config=config) as session:
            softgpu.reset()
            for fetches, feeds in [(tf.global_variables_initializer(), {}), *[(train, {}), *others] * 2]:
                session.run(fetches, feeds)
            peak_bytes = runs.counters(runs.SMALL)[0]["peak_bytes"]
            return [session.run(own) for own in weights], peak_bytes


def _compared(kind, shapes, make_runs, is_late=False, **options):
    stock, _ = _trained(kind, shapes, make_runs, None, is_late, **options)
    ours, peak_bytes = _trained(kind, shapes, make_runs, mtflms.SwapConfig(budget=BUDGET_BYTES), is_late, **options)
    return {
        "difference": max(float(np.abs(own - other).max()) for own, other in zip(ours, stock, strict=True)),
        "peak_bytes": peak_bytes,
        "codes": [finding.code for finding in journal.new_report().findings],
    }


def _holds(result):
    assert result["difference"] <= 1e-7
    assert result["peak_bytes"] <= BUDGET_BYTES


def _chain(seed, weights):
    """Each update waits for the last, so it finds what those before it have written."""
    chance, feeds, last = random.Random(seed), {}, []
    shape = weights[0].shape.as_list()
    is_open, resets = chance.choice([(False, False), (True, False), (False, True)])
    for number in range(20):
        own, other = chance.choice(weights), chance.choice(weights)
        fed = tf.placeholder(tf.float32, None if is_open else shape)
        feeds[fed] = _values(number, shape)
        with tf.control_dependencies(last):
            value = chance.choice([other * 0.5 + own * 0.25, tf.transpose(other), fed, fed * 0.5 - other])
            last = [chance.choice([own.assign, own.assign_add, own.assign_sub])(value).op]
    return [([last, [tf.Variable(0).initializer] * resets], feeds)]


@child.cases([f"{kind}, {seed}" for kind in KINDS for seed in SEEDS])
def chained(name):
    """Some of the weights are on the host."""
    kind, seed = name.split(", ")
    return _compared(kind, [(384, 384)] * 24, lambda weights: _chain(int(seed), weights))


def test_an_update_finds_the_values_of_those_before_it(chained):
    _holds(chained)


def _in_order(weights):
    last = []
    for own, other in zip(weights[1:], weights, strict=False):
        with tf.control_dependencies(last):
            last = [own.assign(other * 0.5 + 0.01).op]
    return [([last, tf.Variable(0).initializer], {})]


def _fed_gradients(weights):
    feeds = {tf.placeholder(tf.float32, own.shape): _values(0, own.shape) for own in weights}
    return [(tf.train.GradientDescentOptimizer(0.1).apply_gradients(zip(feeds, weights, strict=True)), feeds)]


def _transposed(weights):
    feeds = {tf.placeholder(tf.float32, own.shape): _values(0, own.shape) for own in weights}
    return [(tf.group(*(own.assign(tf.transpose(fed)) for own, fed in zip(weights, feeds, strict=True))), feeds)]


def _with_an_initializer(weights):
    return [(tf.group(*(own.assign_add(own * 0.1 + own * own) for own in weights), tf.Variable(0).initializer), {})]


def _padded(weights):
    table, *_ = weights
    fed = tf.placeholder(tf.float32, [table.shape[0] - 1, table.shape[1]])
    return [(table.assign(tf.concat([tf.zeros([1, table.shape[1]]), fed * 0.5], 0)).op, {fed: _values(0, fed.shape)})]


def _from_python(weights):
    table, *_ = weights
    return [(table.assign(0.5 * tf.py_func(lambda: _values(0, table.shape), [], tf.float32)).op, {})]


def _in_a_branch(weights):
    (table, *_), flag = weights, tf.placeholder(tf.bool, [])
    return [(tf.cond(flag, lambda: tf.group(table.assign(table * 0.5)), tf.no_op), {flag: True})]


def _written_before_a_branch(weights):
    """Only the branch's other input waits for the write. Its result is too small to get a turn."""
    flag, ends, later = tf.placeholder(tf.bool, []), [], []
    for own, other in zip(weights[::2], weights[1::2], strict=False):
        scale, most = tf.reduce_max(own.assign(tf.abs(other) * 0.5 + 0.25)), tf.Variable(0.0)
        chosen = tf.cond(flag, lambda: own * scale, lambda: other * scale)  # noqa: B023
        ends.append(most.assign_add(tf.reduce_max(chosen)).op)
        later.append(own.assign(tf.fill(own.shape, most / 64)).op)
    return [([ends, tf.Variable(0).initializer], {flag: True}), (later, {})]


_CROWD, _TABLE = [(384, 384)] * 13, [(16384, 256), (256, 256)]
_RUNS = {
    "in order": ([(384, 384)] * 24, _in_order),
    "fed gradients": (_CROWD, _fed_gradients),
    "decayed": (_CROWD, lambda weights: [(tf.group(*(own.assign(own * 0.9) for own in weights)), {})]),
    "transposed": (_CROWD, _transposed),
    "with an initializer": (_CROWD, _with_an_initializer),
    "a table that is padded": (_TABLE, _padded),
    "a table from Python": (_TABLE, _from_python),
    "a table in a branch": (_TABLE, _in_a_branch),
}


@child.cases([f"{kind}, {name}" for kind in KINDS for name in _RUNS])
def updated(name):
    kind, name = name.split(", ")
    return _compared(kind, *_RUNS[name])


def test_updates_give_stocks_values_within_the_budget(updated):
    _holds(updated)
    assert "update_on_host" not in updated["codes"]


@child.case
def branched():
    return _compared("ref", _CROWD, _written_before_a_branch)


def test_a_branch_finds_the_write_that_its_other_input_follows(branched):
    _holds(branched)


def _prune(own, least=0.01):
    return own.assign(tf.where(tf.abs(own) > least, own, tf.zeros_like(own)))


@child.cases(KINDS)
def pruned(kind):
    """The weights take more than half of the budget, and a plan for pruning one finds no room."""
    return _compared(kind, [(896, 896)] * 2, lambda weights: [(tf.group(*map(_prune, weights)), {})])


def test_updates_that_are_refused_a_plan_are_computed_on_the_host_with_a_warning(pruned):
    _holds(pruned)
    assert "update_on_host" in pruned["codes"]


@child.cases([f"{kind}, {how}, {side}" for kind in KINDS for how in ("constant", "fed") for side in (384, 896)])
def summarized(name):
    """A summary hangs on an update that is never fetched. The smaller weights' own update has a plan."""
    kind, how, side = name.split(", ")

    def make_runs(weights):
        first, *others = weights
        least = tf.placeholder(tf.float32, []) if how == "fed" else 0.01
        tf.summary.scalar("mean", tf.reduce_mean(_prune(first, least)))
        return [(tf.group(*map(_prune, others)), {})]

    result = _compared(kind, _CROWD if side == "384" else [(896, 896)] * 2, make_runs, is_late=True)
    return result | {"has_a_plan": side == "384"}


def test_an_update_that_is_not_fetched_does_not_run(summarized):
    _holds(summarized)
    assert ("update_on_host" in summarized["codes"]) != summarized["has_a_plan"]


@child.case
def scaled_one_by_one():
    with pytest.MonkeyPatch.context() as patch:
        asked, make_plan = [], runner.make_plan
        patch.setattr(runner, "_MOST_PLANS", 2)
        patch.setattr(runner, "make_plan", lambda question: asked.append(question.step.targets) or make_plan(question))
        result = _compared(
            "ref",
            _CROWD,
            lambda weights: [(own.assign(tf.add_n([own / n for n in range(5, 15)])).op, {}) for own in weights[:4]],
        )
    return result | {"plans": len(asked), "runs": len(set(asked))}


def test_a_run_for_each_variable_drops_no_other_plan(scaled_one_by_one):
    _holds(scaled_one_by_one)
    assert scaled_one_by_one["plans"] == scaled_one_by_one["runs"] == 4


def _looked_up(weights):
    return [([tf.gather(own, [0, 1]) for own in weights], {})]


def _scattered(weights):
    return [(tf.group(*(tf.scatter_add(own, [0], tf.ones([1, own.shape[1]])) for own in weights)), {})]


def _sliced(weights):
    return [(tf.group(*(own[:2].assign(tf.ones([2, own.shape[1]])) for own in weights)), {})]


def _in_a_function(weights):
    return [(tf.function(lambda: _looked_up(weights)[0][0], autograph=False)(), {})]


def _in_a_loop(weights):
    def add_rows(row, total):
        return row + 1, total + sum(tf.gather(own, row) for own in weights)

    return [(tf.while_loop(lambda row, _: row < 3, add_rows, (0, tf.zeros(weights[0].shape[1]))), {})]


_BY_ROWS = {"looked up": _looked_up, "scattered": _scattered, "sliced": _sliced}
_BY_ROWS |= {"in a function": _in_a_function, "in a loop": _in_a_loop}


@child.cases(_BY_ROWS)
def by_rows(name):
    return _compared("resource", _CROWD, _BY_ROWS[name])


def test_a_step_keeps_its_budget_after_another_run_has_used_rows(by_rows):
    _holds(by_rows)


@child.case
def graph_sizes():
    """After each round, in which some of the weights are looked up. The first has all."""
    chance, sizes = random.Random(0), []
    with models.behaviour(2), tf.Graph().as_default():
        weights = [tf.Variable(_values(seed, shape)) for seed, shape in enumerate(_CROWD)]
        loss = tf.reduce_mean(functools.reduce(lambda x, own: tf.tanh(x @ own), weights, tf.ones([16, 384])))
        train, lookups = tf.train.GradientDescentOptimizer(1e-3).minimize(loss), _looked_up(weights)[0][0]
        config = models.on_cards(runs.SMALL)
        mtflms.rewrite(train, mtflms.SwapConfig(budget=BUDGET_BYTES), session_config=config)
        with tf.Session(config=config) as session, pytest.MonkeyPatch.context() as patch:
            patch.setenv("MTFLMS_REPLAN", "0")
            session.run(tf.global_variables_initializer())
            for some in [lookups, *(chance.sample(lookups, 6) for _ in range(10))]:
                for fetch in (*some, train):
                    session.run(fetch)
                sizes.append(len(sessions._runs_of(session).own.graph.get_operations()))
    return sizes


def test_the_graph_does_not_grow_with_each_new_mix_of_lookups(graph_sizes):
    assert len(set(graph_sizes)) == 1


@child.case
def masked():
    def prune(weights):
        noise = tf.random.uniform(weights[0].shape, seed=1)
        return [(weights[0].assign(weights[0] * tf.cast(noise > 0.3, tf.float32)).op, {}), (noise, {})]

    return _compared("ref", _CROWD, prune)


def test_a_draw_keeps_its_sequence_when_it_is_fetched_without_its_mask(masked):
    _holds(masked)


def _drawn_before_and_after_a_mask_is_built(swap):
    with tf.Graph().as_default():
        weights, noise = tf.Variable(_values(0, (384, 384))), tf.random.uniform([384, 384], seed=1)
        train, config = tf.train.GradientDescentOptimizer(1e-3).minimize(weights @ weights), models.on_cards(runs.SMALL)
        if swap:
            mtflms.rewrite(train, swap, session_config=config)
        with tf.Session(config=config) as session:
            first, mask = session.run(noise), noise > 0.3
            return [first, session.run([noise, tf.constant(0)])[0], session.run(mask)]


@child.case
def masked_later():
    both = map(_drawn_before_and_after_a_mask_is_built, (None, mtflms.SwapConfig(budget=BUDGET_BYTES)))
    return [np.array_equal(stock, ours) for stock, ours in zip(*both, strict=True)]


def test_a_draw_keeps_its_sequence_when_a_mask_is_made_of_it_later(masked_later):
    assert masked_later == [True] * 3
