"""Plain Session loops, a MonitoredSession and an Estimator, through IBM's classes."""

from pathlib import Path

import numpy as np
import pytest

from mtflms.units import MIB
from tests.graph import runs
from tests.graph.child import Child, refusal
from tests.tflms import models
from tests.tflms.test_keras import ROWS, assert_fits_and_agrees, lms

child = Child("256MiB")


def network(x, labels, keep=1.0):
    """Ref variables, seeded dropout and a fed scalar, as in the tutorials of TensorFlow 1."""
    import tensorflow.compat.v1 as tf

    random = np.random.RandomState(0)
    for layer in range(8):
        with tf.name_scope(f"layer{layer}"):
            weights = tf.Variable(random.normal(0, 0.125, (64, 64)).astype("float32"), use_resource=False)
            x = tf.tanh(x @ weights)
    logits = tf.nn.dropout(x, rate=1 - keep, seed=1)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
    with tf.name_scope("optimizer"):
        return loss, tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_or_create_global_step())


def fed_graph():
    import tensorflow.compat.v1 as tf

    x, labels, keep = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.int64, [None]), tf.placeholder("float")
    return *network(x, labels, keep), lambda rows: dict(
        zip((x, labels, keep), (*models.examples(rows, 64), 0.9), strict=True)
    )


@child.case
def too_early():
    """It comes first, before anything has imported mtflms.tflms."""
    import tensorflow.compat.v1 as tf

    def train(session):
        with session:
            session.run(tf.global_variables_initializer())
            lms(12).run()
            session.run(train_op, feed(ROWS))

    with tf.Graph().as_default():
        _, train_op, feed = fed_graph()
        return refusal(train, tf.Session())["code"]


def test_a_session_that_was_made_before_mtflms_was_on_is_refused(too_early):
    assert too_early == "session_too_early"


def loop(way):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        loss, train_op, feed = fed_graph()
        if way == "run":
            lms(16).run(graph)
        with tf.train.MonitoredTrainingSession(hooks=[lms(16)] * (way == "hook"), checkpoint_dir=way) as session:
            losses = [session.run({"loss": loss, "op": train_op}, feed(rows))["loss"] for rows in (ROWS, ROWS, 100)]
            return losses, session.run(tf.train.get_global_step()), session.run(tf.trainable_variables()[0])


@child.cases(["run", "hook"])
def fed(way):
    pair = {"ours": models.measured(loop, way), "stock": models.measured(loop, "stock")}
    return pair | {"exported": [path.read_bytes().count(b"mtflms") for path in Path(way).glob("*.meta")]}


def test_a_fed_loop_keeps_to_the_budget_with_the_results_of_stock(fed):
    assert_fits_and_agrees(fed, 16)
    assert runs.alarms(fed["ours"]["report"]) == []


def test_its_meta_graphs_hold_nothing_of_mtflms(fed):
    assert fed["exported"] == [0, 0]


def piped(is_on):
    """The loss alone must train nothing, and the step must take one batch, also from a callable."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        data = tf.data.Dataset.from_tensor_slices(models.examples(4 * ROWS, 64)).batch(ROWS)
        loss, train_op = network(*tf.data.make_one_shot_iterator(data).get_next())
        if is_on:
            lms(16).run()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            step = session.make_callable([loss, train_op])
            results = [step()[0], loss.eval(), step()[0], step()[0], session.run(tf.train.get_global_step())]
            with pytest.raises(tf.errors.OutOfRangeError):
                step()
            return results


@child.case
def pipeline():
    return {"ours": models.measured(piped, True), "stock": models.measured(piped, False)}


def test_a_pipeline_is_shared_with_other_fetches(pipeline):
    assert_fits_and_agrees(pipeline, 16)
    assert pipeline["ours"]["results"][-1] == 3


@child.cases(["hook", "model_fn"])
def estimator(way):
    import tensorflow.compat.v1 as tf

    from mtflms.report import store

    def model_fn(features, labels, mode):
        loss, train_op = network(features, labels)
        if way == "model_fn":
            lms(16, batch_size=ROWS).run()
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def input_fn():
        specs = (tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64))
        return tf.data.Dataset.from_generator(lambda: [models.examples(ROWS, 64)] * 2, output_signature=specs)

    tf.estimator.Estimator(model_fn, "model").train(input_fn, hooks=[lms(16, batch_size=ROWS)] * (way == "hook"))
    return runs.summary(store.read("model/mtflms/report.json"))


def test_an_estimator_is_planned_for_the_batch_size_that_it_is_told(estimator):
    assert (estimator["action"], estimator["placement"]["basis"], runs.alarms(estimator)) == ("rewritten", "step", [])
    assert 8 * MIB < estimator["devices"][0]["measured_peak_bytes"] <= 16 * MIB
