"""Updates that lie in a branch, a loop or a call, and that the train op reaches only through groups."""

import numpy as np
import tensorflow.compat.v1 as tf

import mtflms
from tests.graph import models, runs
from tests.graph.child import Child

child = Child(runs.CARDS)


def _changes(build, swap):
    """How far each variable moves in three steps."""
    config = models.on_cards(runs.SMALL if swap else runs.LARGE)
    with tf.Graph().as_default():
        fetches, variables = build(), {variable.op.name: variable for variable in tf.global_variables()}
        initializer = tf.global_variables_initializer()
        report = swap and mtflms.rewrite(fetches, swap, session_config=config)
        with tf.Session(config=config) as session:
            session.run(initializer)
            first = {name: np.array(value) for name, value in session.run(variables).items()}
            for _ in range(3):
                session.run(fetches)
            moved = {name: value - first[name] for name, value in session.run(variables).items()}
    return moved, report


def _compared(build):
    (stock, _), (ours, report) = (_changes(build, swap) for swap in (None, mtflms.SwapConfig()))
    return {
        "report": runs.summary(report),
        "moved": {name: float(np.abs(own).max()) for name, own in stock.items()},
        "error": {name: float(np.abs(ours[name] - own).max()) for name, own in stock.items()},
    }


def _assert_all_move_as_in_stock(found):
    assert found["report"]["action"] == "rewritten"
    assert min(found["moved"].values()) > 0
    assert not {name for name, error in found["error"].items() if not error <= 1e-4 * found["moved"][name] + 1e-7}


def _counted(count):
    with tf.control_dependencies([count.assign_add(1.0)]):
        return tf.constant(1)


HOLDERS = {
    "cond": lambda count, step: tf.cond(step >= 0, lambda: _counted(count), lambda: 0),
    "switch_case": lambda count, step: tf.switch_case(tf.minimum(step, 0), [lambda: _counted(count), lambda: step]),
    "while_loop": lambda count, step: tf.while_loop(lambda n: n < 2, lambda n: n + _counted(count), [0]),
}


@child.cases(HOLDERS)
def grouped(holder):
    def build():
        count = tf.get_variable("count", initializer=0.0, trainable=False)
        step = tf.cast(tf.train.get_or_create_global_step(), tf.int32)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.group(tf.group(HOLDERS[holder](count, step))))
        return models.mlp()

    return _compared(build)


def test_an_update_that_only_a_nested_group_waits_for_runs(grouped):
    _assert_all_move_as_in_stock(grouped)


@child.case
def batch_norm():
    def middle(x):
        training = tf.placeholder_with_default(True, [])
        return x + tf.layers.batch_normalization(x[:64], training=training, momentum=0.5)[:1]

    def build():
        loss, _ = models.network(models.next_points(), middle=middle)
        with tf.control_dependencies([tf.group(tf.get_collection(tf.GraphKeys.UPDATE_OPS))]):
            return [tf.train.GradientDescentOptimizer(0.02).minimize(loss), loss]

    return _compared(build)


def test_batch_normalization_keeps_its_statistics(batch_norm):
    assert "batch_normalization/moving_mean" in batch_norm["moved"]
    _assert_all_move_as_in_stock(batch_norm)


def _wide(layer):
    """Its 12 MiB of weights and their state do not fit the card."""
    x = tf.ones([4, 512])
    for n in range(12):
        x = layer(x, tf.get_variable(f"w{n}", [512, 512], initializer=tf.glorot_uniform_initializer(n)))
    return tf.reduce_mean(x**2)


def _dense(x, weight):
    return x + 0.1 * tf.tanh(x @ weight)


@child.case
def averaged():
    def build():
        loss = _wide(_dense)
        with tf.control_dependencies([tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)]):
            return [tf.train.ExponentialMovingAverage(0.5).apply(tf.trainable_variables()[::3]), loss]

    with models.behaviour(1):
        return _compared(build)


def test_a_moving_average_sees_the_updated_weights(averaged):
    assert averaged["report"]["devices"][0]["host_state_bytes"] > 12 << 20
    _assert_all_move_as_in_stock(averaged)


@child.case
def differentiated_loop():
    """Its weights are all that the loop has on the host, whose part of it must still run in each iteration."""

    def layer(x, weight):
        return tf.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, _dense(x, weight)), (0, x))[1]

    def build():
        loss = _wide(layer)
        return [tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss), loss]

    with models.behaviour(1):
        return _compared(build)


def test_a_loop_with_a_gradient_trains_with_its_state_on_the_host(differentiated_loop):
    assert differentiated_loop["report"]["devices"][0]["host_state_bytes"] > 0
    _assert_all_move_as_in_stock(differentiated_loop)
