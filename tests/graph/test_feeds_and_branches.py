"""Steps whose values come from outside the graph, or whose updates may not run."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from tests.graph import models, runs
from tests.graph.child import Child

child = Child(runs.CARDS)


@child.case
def conditional_update():
    """Gradients are summed, and every second step applies them inside `tf.cond`, where no edge can follow a writer."""

    def build():
        loss, _ = models.network(models.next_points(), dropout=0)
        weights, step = tf.trainable_variables(), tf.train.get_or_create_global_step()
        pairs = list(zip(weights, tf.gradients(loss, weights), strict=True))
        update = tf.cond(
            tf.equal(step % 2, 0), lambda: tf.group([tf.assign_sub(w, 0.1 * g) for w, g in pairs]), tf.no_op
        )
        with tf.control_dependencies([update]):
            return [tf.assign_add(step, 1).op, loss]

    with models.behaviour(1):
        return [models.train(build, swap)["results"] for swap in (None, mtflms.SwapConfig())]


def test_an_update_inside_a_branch_waits_for_the_readers(conditional_update):
    stock, ours = conditional_update
    assert ours == pytest.approx(stock, rel=1e-4)
    assert ours[0] != ours[3]


@child.case
def fed():
    def build():
        points = tf.placeholder(tf.float32, [models.BATCH, 8], "points")
        scale = tf.placeholder_with_default(
            tf.ones([models.BATCH, models.WIDTH]), [models.BATCH, models.WIDTH], "scale"
        )
        return models.mlp(points, middle=lambda x: x * scale)

    feeds = {"points:0": models.POINTS[0], "scale:0": np.full([models.BATCH, models.WIDTH], 0.5, np.float32)}
    return [models.train(build, swap, feeds=feeds) for swap in (None, mtflms.SwapConfig(link_bandwidth="10MB/s"))]


def test_what_is_fed_reaches_every_reader(fed):
    stock, ours = fed
    assert ours["results"] == pytest.approx(stock["results"], rel=1e-4)
    assert ours["report"]["devices"][0]["recomputed_bytes"] > 0
    assert runs.alarms(ours["report"]) == []
