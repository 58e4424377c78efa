"""Runs that only give variables new values, beside a step that has a plan: stock's values, within the budget."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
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


def _trained(kind, shapes, make_runs, swap):
    """Two rounds of a step that multiplies by each weight, and of the runs, which are pairs of fetches and feeds."""
    with models.behaviour(1 if kind == "ref" else 2), tf.Graph().as_default():
        weights = [tf.Variable(_values(seed, shape)) for seed, shape in enumerate(shapes)]
        x = tf.ones([16, shapes[0][1]])
        for own in weights:
            x += tf.tanh(x @ own) if own.shape[0] == own.shape[1] else tf.gather(own, np.arange(16))
        train = tf.train.GradientDescentOptimizer(1e-3).minimize(tf.reduce_mean(x**2))
        others, config = make_runs(weights), models.on_cards(runs.SMALL)
        if swap:
            mtflms.rewrite(train, swap, session_config=config)
        with tf.Session(config=config) as session:
            softgpu.reset()
            for fetches, feeds in [(tf.global_variables_initializer(), {}), *[(train, {}), *others] * 2]:
                session.run(fetches, feeds)
            peak_bytes = runs.counters(runs.SMALL)[0]["peak_bytes"]
            return [session.run(own) for own in weights], peak_bytes


def _compared(kind, shapes, make_runs):
    stock, _ = _trained(kind, shapes, make_runs, None)
    ours, peak_bytes = _trained(kind, shapes, make_runs, mtflms.SwapConfig(budget=BUDGET_BYTES))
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


@child.cases(KINDS)
def pruned(kind):
    """The weights take more than half of the budget, and a plan for pruning one finds no room."""

    def prune(own):
        return own.assign(tf.where(tf.abs(own) > 0.01, own, tf.zeros_like(own)))

    return _compared(kind, [(896, 896)] * 2, lambda weights: [(tf.group(*map(prune, weights)), {})])


def test_updates_that_are_refused_a_plan_are_computed_on_the_host_with_a_warning(pruned):
    _holds(pruned)
    assert "update_on_host" in pruned["codes"]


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


_BY_ROWS = {"looked up": _looked_up, "scattered": _scattered, "sliced": _sliced}


@child.cases(_BY_ROWS)
def by_rows(name):
    return _compared("resource", _CROWD, _BY_ROWS[name])


def test_a_step_keeps_its_budget_after_another_run_has_used_rows(by_rows):
    _holds(by_rows)


@child.case
def masked():
    def prune(weights):
        noise = tf.random.uniform(weights[0].shape, seed=1)
        return [(weights[0].assign(weights[0] * tf.cast(noise > 0.3, tf.float32)).op, {}), (noise, {})]

    return _compared("ref", _CROWD, prune)


def test_a_draw_keeps_its_sequence_when_it_is_fetched_without_its_mask(masked):
    _holds(masked)
