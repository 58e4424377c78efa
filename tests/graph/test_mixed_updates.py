"""Generated runs whose updates follow one another through branches, loops and functions, by control or by data."""

import random

import numpy as np
import tensorflow.compat.v1 as tf

from tests.graph.child import Child
from tests.graph.test_update_runs import KINDS, _compared, _holds

child = Child("256MiB")
SEEDS = range(4)


def _looped(own, other, scale):
    body = lambda n, y: (n + 1, y * 0.5 + other * scale)  # noqa: E731
    return tf.while_loop(lambda n, _: n < 2, body, (0, own * scale), parallel_iterations=1)[1]


def _values_from(flag, seed):
    """Each reads its variables only in an op that needs `scale`, so none has a race."""
    return [
        lambda own, other, scale: tf.cond(flag, lambda: own * scale, lambda: other * scale),
        _looped,
        lambda own, other, scale: tf.function(tf.multiply, autograph=False)(own * scale, scale),
        lambda own, other, scale: own * scale * tf.cast(tf.random.uniform(own.shape, seed=seed) > 0.3, tf.float32),
        lambda own, other, scale: tf.gather(own * scale, np.arange(own.shape[0])[::-1]),
        lambda own, other, scale: other * scale - own * scale * 0.5,
        lambda own, other, scale: tf.transpose(own * scale),
    ]


def _mixed(seed, weights):
    chance, flag, total = random.Random(seed), tf.placeholder(tf.bool, []), tf.Variable(0.0)
    values, written, scale = chance.sample(_values_from(flag, seed + 1), chance.randint(1, 3)), weights[0], 0.5
    if chance.random() < 0.3:  # That makes it a model's step.
        scale += tf.reduce_max(tf.ones([1, written.shape[0]]) @ written) / 64
    last = [tf.identity(scale).op]
    for number in range(10):
        is_by_data = written.dtype._is_ref_dtype and chance.random() < 0.5
        with tf.control_dependencies([] if is_by_data else last):
            new = chance.choice(values)(chance.choice([written, chance.choice(weights)]), chance.choice(weights), scale)
            written, how = chance.choice(weights), chance.choice(["total", "rows", "assign", "assign_add"])
            if how == "total":
                done = total.assign_add(tf.reduce_max(new))
            else:
                done = tf.scatter_add(written, [0, 3], new[:2]) if how == "rows" else getattr(written, how)(new)
        if chance.random() < 0.2:
            tf.summary.scalar(f"never_fetched_{number}", tf.reduce_mean(chance.choice(weights).assign(new * 0)))
        last, scale = [done.op], 0.5 + tf.reduce_max(done) / 4
    resets = [tf.Variable(0).initializer] * (chance.random() < 0.3)
    shows_total = weights[0].assign_add(tf.fill(weights[0].shape, total / 64))
    return [([last, scale, resets], {flag: chance.random() < 0.5}), (shows_total.op, {})]


def _never_hanging(*args, **options):
    return _compared(*args, **options, operation_timeout_in_ms=120_000)


@child.cases([f"{kind}, {seed}" for kind in KINDS for seed in SEEDS])
def mixed(name):
    """Of 24 weights, some are on the host."""
    kind, seed = name.split(", ")
    chance = random.Random(seed)
    shapes, is_late = [(384, 384)] * chance.choice([13, 24]), chance.random() < 0.5
    return _never_hanging(kind, shapes, lambda weights: _mixed(int(seed), weights), is_late=is_late)


def test_mixed_updates_give_stocks_values_within_the_budget(mixed):
    _holds(mixed)


@child.cases(["a step", "an update", "with no plan"])
def followed(name):
    """Each loop has nothing to do with the variable whose update it follows."""

    def make_runs(weights):
        value = tf.ones([384, 384]) @ weights[0] if name == "a step" else weights[0] * 0.5
        for own in weights[1:]:
            with tf.control_dependencies([own.assign(value).op]):
                value = tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, y * 0.9), (0, value))[1]
        last = [weights[0].assign(value).op, *[tf.Variable(0).initializer] * (name == "with no plan")]
        return [(last, {})]

    return _never_hanging("ref", [(384, 384)] * 24, make_runs)


def test_a_loop_that_follows_an_update_on_another_device_ends(followed):
    _holds(followed)
