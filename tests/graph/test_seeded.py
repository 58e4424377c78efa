"""Seeded random ops go on with stock's sequence when a step is planned again, or is first left alone."""

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.runtime import journal
from tests.graph import models, runs
from tests.graph.child import Child

child = Child("256MiB")
SMALL, LARGE = 16, models.BATCH
ORDERS = ("snsn", "nsns", "scsc", "cscn")
ROWS = {"small, then large": (SMALL, SMALL, LARGE, SMALL), "growing": (LARGE - 512, LARGE - 512, LARGE, LARGE)}


def _draws(rows):
    """Two draws depend on the batch, so each step skips another distance."""
    shape = [rows // 8, 3]
    in_a_branch = tf.cond(rows > 0, lambda: tf.random.uniform([3], seed=5), lambda: tf.zeros([3]))
    in_a_loop = tf.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x + 1), (0, tf.zeros([rows, 64])))[1]
    return [
        in_a_loop[0, :3],  # Each plan defines its body anew.
        tf.random.uniform(shape, seed=1)[0],
        tf.random.normal(shape, seed=2)[0],
        tf.random.truncated_normal([3], seed=3),
        tf.cast(tf.random.uniform([3], 0, 1 << 20, tf.int64, seed=4), tf.float32),
        in_a_branch,
    ]


def _shuffled(rows):
    return [tf.random.shuffle(tf.range(50.0), seed=1), tf.random.uniform([50], seed=2)]


def _shuffled_in_a_loop(rows):
    return tf.while_loop(lambda n, _: n < 1, lambda n, _: (n + 1, _shuffled(rows)), (0, [tf.zeros([50])] * 2))[1]


def _in_a_session(sizes, draws=_draws):
    """Every second step fetches a summary too."""
    with tf.Graph().as_default():
        points = tf.placeholder(tf.float32, [None, 8])
        fetches = [draws(tf.shape(points)[0]), models.mlp(points)]
        summary = tf.summary.scalar("loss", fetches[1][1])
        with tf.Session(config=models.on_cards("0")) as session:
            session.run(tf.global_variables_initializer())
            feeds = [{points: models.POINTS[0][:size]} for size in sizes]
            return [session.run(fetches + [summary] * (n % 2), own)[0] for n, own in enumerate(feeds)]


def _beside_other_fetches(order):
    """`order` has the step, its noise alone, and the step with a sampler."""
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        noise = tf.random.normal([SMALL, 8], seed=1)
        step = [noise[0], models.mlp(noise)[0]]
        fetches = {"s": step, "n": [noise[0]], "c": [*step, tf.random.categorical(noise, 1, seed=2)]}
        with tf.Session(config=models.on_cards("0")) as session:
            session.run(tf.global_variables_initializer())
            return [session.run(fetches[letter]) for letter in order]


def _in_a_function(sizes):
    weights = [tf.Variable(np.eye(8, 64, dtype="f")), *(tf.Variable(np.eye(64, dtype="f")) for _ in range(16))]

    @tf.function(input_signature=[tf.TensorSpec([None, 8])], autograph=False)
    def step(x):
        for weight in weights:
            x = tf.tanh(x @ weight)
        for weight, gradient in zip(weights, tf.gradients(x, weights), strict=True):
            weight.assign_sub(1e-6 * gradient)
        return _draws(tf.shape(x)[0])

    drawn = [[own.numpy() for own in step(models.POINTS[0][:size])] for size in sizes]
    tf2.random.set_seed(None)  # The sequences start again.
    return [*drawn, [own.numpy() for own in step(models.POINTS[0][: sizes[0]])]]


@child.case
def drawn():
    """All of stock's runs come before `enable`."""
    trials = {
        f"{train.__name__}: {name}": (train, sizes)
        for train in (_in_a_session, _in_a_function)
        for name, sizes in ROWS.items()
    }
    trials |= {f"shuffled: {name}": (_in_a_session, sizes, _shuffled) for name, sizes in ROWS.items()}
    trials["shuffled in a loop"] = (_in_a_session, (SMALL, SMALL, LARGE, LARGE), _shuffled_in_a_loop)
    trials |= {order: (_beside_other_fetches, order) for order in ORDERS}
    found = {name: {"stock": train(*args)} for name, (train, *args) in trials.items()}
    mtflms.enable(mtflms.SwapConfig(budget=runs.BUDGET_BYTES, link_bandwidth="4GB/s"))
    for name, (train, *args) in trials.items():
        found[name] |= {"ours": train(*args), "report": runs.summary(journal.latest())}
    return found


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("way", ["_in_a_session", "_in_a_function"])
def test_every_plan_draws_what_stock_would(drawn, way, rows):
    found = drawn[f"{way}: {rows}"]
    assert found["ours"] == found["stock"]
    assert found["stock"][0] != found["stock"][1]


@pytest.mark.parametrize("order", ORDERS)
def test_other_fetches_share_the_sequences_of_a_step_that_fits(drawn, order):
    assert drawn[order]["ours"] == drawn[order]["stock"]


@pytest.mark.parametrize("rows", ROWS)
def test_a_session_shuffles_as_stock_does_from_plan_to_plan(drawn, rows):
    found = drawn[f"shuffled: {rows}"]
    assert found["ours"] == found["stock"]
    assert not runs.alarms(found["report"])


def test_a_shuffle_in_a_loop_repeats_nothing_in_a_second_plan_and_is_reported(drawn):
    found = drawn["shuffled in a loop"]
    shuffles, uniforms = zip(*found["ours"], strict=True)
    assert len(set(map(tuple, shuffles))) == 4
    assert list(uniforms) == [own for _, own in found["stock"]]
    assert runs.alarms(found["report"]) == ["seed_changed"]
