"""Ops that wait for each other through no edge: a plan's order must not make them wait for ever."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.ops.data_flow_ops import StagingArea

import mtflms
from tests.graph import models
from tests.graph.child import Child

child = Child("256MiB")
SHAPE = [models.BATCH, 8]
PATIENT = tf.RunOptions(timeout_in_ms=120_000)


def full_staging_area(points):
    with tf.device("/gpu:0"):
        area = StagingArea([tf.float32], [SHAPE], capacity=1)
        put = area.put([points])
        return put, [*models.mlp(tf.nest.flatten(area.get())[0]), put]


def empty_queue(points):
    queue = tf.FIFOQueue(1, tf.float32, [SHAPE])
    fetches = models.mlp(queue.dequeue())
    return [], [*fetches, queue.enqueue(points @ tf.eye(8))]


def critical_sections(points):
    section = tf.CriticalSection()

    def locked(x):
        return section.execute(lambda: tf.tanh(x @ tf.eye(64)), exclusive_resource_access=False)

    return [], models.mlp(points, middle=lambda x: locked(x) + locked(2 * x))


PROGRAMS = {own.__name__: own for own in (full_staging_area, empty_queue, critical_sections)}


def _losses(name, swap):
    config = models.on_cards("0", inter_op_parallelism_threads=8)
    with models.behaviour(1), tf.Graph().as_default():
        points = tf.placeholder(tf.float32, SHAPE)
        first, fetches = PROGRAMS[name](points)
        if swap:
            assert mtflms.rewrite(fetches, swap, session_config=config).action == "rewritten"
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            session.run(first, {points: np.ones(SHAPE)})
            return [session.run(fetches, {points: batch}, PATIENT)[1] for batch in models.POINTS]


@child.cases(PROGRAMS)
def trained(name):
    return _losses(name, None), _losses(name, mtflms.SwapConfig("12MiB"))


def test_it_ends_with_stocks_losses(trained):
    stock, ours = trained
    assert ours == pytest.approx(stock, rel=1e-4)
