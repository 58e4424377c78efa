"""Ops whose results nothing reads are neither planned nor run, and what lies behind them still happens first."""

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from tests.graph import models, runs
from tests.graph.child import Child

child = Child(runs.CARDS)


@child.case
def step():
    """`minimize` waits for the divisor's gradient, which has a Neg."""
    config = models.on_cards(runs.SMALL)
    with tf.Graph().as_default():
        count = tf.get_variable("count", initializer=0.0, trainable=False)

        def middle(x):
            unread = tf.sqrt(tf.abs(x) + count.assign_add(1.0), name="unread")
            x = tf.tuple([x, unread])[0]
            return x / (1 + 0.01 * count.read_value())

        train_op, loss = models.mlp(middle=middle, dropout=0)
        fetches = [train_op, loss]
        before = {op.name for op in tf.get_default_graph().get_operations() if op.type == "Neg"}
        initializer = tf.global_variables_initializer()
        report = mtflms.rewrite(fetches, mtflms.SwapConfig(budget="14MiB"), session_config=config)
        with tf.Session(config=config) as session:
            session.run(initializer)
            metadata = tf.RunMetadata()
            for _ in range(3):
                session.run(fetches, options=tf.RunOptions(output_partition_graphs=True), run_metadata=metadata)
            ran = sorted(node.name for graph in metadata.partition_graphs for node in graph.node)
            return {"action": report.action, "ran": ran, "negs": sorted(before), "count": float(session.run(count))}


def test_an_unused_gradient_does_not_run(step):
    assert step["action"] in ("rewritten", "ordered")
    unused = [name for name in step["negs"] if "truediv" in name]
    assert unused
    assert not {"unread", *unused} & set(step["ran"])


def test_an_effect_behind_an_unread_op_still_happens(step):
    assert step["count"] == pytest.approx(3)


def _grouped(way):
    """18 MiB of weights, whose updates are awaited beside, or through, an op that nothing reads."""
    weights = [tf.get_variable(f"w{n}", [512, 512], initializer=tf.glorot_uniform_initializer(n)) for n in range(18)]
    x = tf.ones([4, 512])
    for weight in weights:
        x += 0.1 * tf.tanh(x @ weight)
    loss = tf.reduce_mean(x**2)
    gradients = tf.gradients(loss, weights)
    with tf.control_dependencies(gradients):
        updates = [
            weight.assign_sub(0.01 * own, read_value=False) for weight, own in zip(weights, gradients, strict=True)
        ]
    with tf.control_dependencies(updates if way == "through" else []):
        unread = tf.sqrt(loss)
    inner = tf.group(unread, *(updates if way == "beside" else []))
    return [tf.group(inner, tf.train.get_or_create_global_step().assign_add(1)), loss]


@child.cases(("beside", "through"))
def on_the_host(way):
    return [models.train(lambda: _grouped(way), swap) for swap in (None, mtflms.SwapConfig())]


def test_weights_on_the_host_are_still_updated(on_the_host):
    stock, ours = on_the_host
    assert ours["report"]["devices"][0]["host_state_bytes"] > 0
    assert stock["results"][-1] < 0.99 * stock["results"][0]
    assert ours["results"] == pytest.approx(stock["results"], rel=1e-4)
