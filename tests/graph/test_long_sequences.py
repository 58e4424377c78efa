"""Models train, and are evaluated, on a card that is smaller than their largest tensor in stock."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.units import MIB
from tests.graph import models, runs
from tests.graph.child import Child
from tests.graph.transformers import TINY, built, imported, train

child = Child("8MiB,8MiB,512MiB,512MiB")
LENGTH = 1024  # Two heads' scores for one sequence fill the card.
TOKENS = np.random.default_rng(0).integers(0, 50, (5, LENGTH))  # In batches of two, the last is smaller.


def _passes(run):
    return {own["name"] for own in run["report"]["devices"][0]["passes"]}


def _assert_fits_and_agrees(pair):
    assert pair["ours"]["results"] == pytest.approx(pair["stock"]["results"], rel=1e-4)
    assert {(0 < own["peak_bytes"] <= 8 * MIB, own["memory_wait_ns"]) for own in pair["ours"]["cards"]} == {(True, 0)}
    assert "slices" in _passes(pair["ours"])
    assert not runs.alarms(pair["ours"]["report"])


@child.case
def mesh():
    workload = TINY.but(batch=2, microbatches=2, inputs=LENGTH, targets=32, d_ff=64, mesh="model:2")
    graph, graph_def, names = built(workload, 1)
    return {"stock": train(imported(graph_def), names, "2,3"), "ours": train(graph, names, "0,1", mtflms.SwapConfig())}


def test_t5_in_a_microbatch_loop_on_a_mesh(mesh):
    _assert_fits_and_agrees(mesh)
    assert _passes(mesh["ours"]) >= {"integers", "one_hots", "layouts"}


def test_the_report_has_stocks_peak_and_what_slicing_saved(mesh):
    device, peak_bytes = mesh["ours"]["report"]["devices"][0], mesh["stock"]["cards"][0]["peak_bytes"]
    assert device["unswapped_peak_bytes"] == pytest.approx(peak_bytes, rel=0.25)
    (slices,) = (own for own in device["passes"] if own["name"] == "slices")
    assert slices["largest_bytes_after"] < MIB < 8 * MIB <= slices["largest_bytes_before"]


def _model_fn(features, mode):
    table = tf.get_variable("table", [50, 8], initializer=tf.random_normal_initializer(seed=1))
    x = tf.gather(table, features)
    loss = tf.reduce_mean(tf.square(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x))
    return tf.estimator.EstimatorSpec(mode, loss=loss)


@child.case
def evaluated():
    def run(cards, wrap):
        model = wrap(models.estimator(cards, cards, _model_fn))
        return models.measured(
            cards, lambda: [model.evaluate(lambda: tf.data.Dataset.from_tensor_slices(TOKENS).batch(2))["loss"]]
        )

    return {"stock": run("2", lambda model: model), "ours": run("0", mtflms.wrap_estimator)}


def test_an_evaluation_whose_last_batch_is_smaller(evaluated):
    _assert_fits_and_agrees(evaluated)
