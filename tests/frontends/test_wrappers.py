"""wrap_estimator, wrap_model_fn, enable and the Gin switch."""

import contextlib
import functools
import inspect
from pathlib import Path

import gin
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.util.function_utils import fn_args

import mtflms
from benchmarks import workloads
from mtflms.report import store
from mtflms.runtime.process import PROCESS
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child(runs.CARDS)
SWAP = mtflms.SwapConfig(offload_state=False)


@functools.cache
def _stock():
    return models.fit(models.estimator("stock", runs.LARGE), cards=runs.LARGE)


@contextlib.contextmanager
def _bound(bindings):
    gin.parse_config(bindings)
    try:
        yield
    finally:
        gin.clear_config()


def _tpu_estimator():
    def model_fn(features, mode, params):
        spec = models.model_fn(features, mode, params)
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=spec.loss, train_op=spec.train_op)

    config = tf.estimator.tpu.RunConfig(model_dir="run", session_config=models.on_cards(runs.SMALL))
    return tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=models.BATCH)


class _Model:
    def method(self, features, mode, params):
        return models.model_fn(features, mode, params)

    def __call__(self, features, mode, config=None):
        return models.model_fn(features, mode, {})


def _with_extras(unused, features, mode, dropout):
    return models.model_fn(features, mode, {"dropout": dropout})


MODEL_FNS = {
    "function": models.model_fn,
    "partial": functools.partial(_with_extras, None, dropout=0.1),
    "method": _Model().method,
    "object": _Model(),
}


def _from_model_fn(kind):
    return tf.estimator.Estimator(mtflms.wrap_model_fn(MODEL_FNS[kind], SWAP), config=models.run_config("run", "0"))


WAYS = {
    "Estimator": lambda: mtflms.wrap_estimator(models.estimator("run"), SWAP),
    "TPUEstimator": lambda: mtflms.wrap_estimator(_tpu_estimator(), SWAP),
    "model_fn": lambda: _from_model_fn("function"),
    "partial": lambda: _from_model_fn("partial"),
}


@child.cases(WAYS)
def pair(way):
    return {"stock": _stock(), "ours": models.fit(WAYS[way]())}


class TestEachWay(runs.FitsAndAgrees):
    pass


@child.cases(MODEL_FNS)
def arguments(kind):
    wrapped = mtflms.wrap_model_fn(MODEL_FNS[kind])
    return fn_args(MODEL_FNS[kind]), fn_args(wrapped), list(inspect.signature(wrapped).parameters)


def test_a_wrapped_model_fn_shows_estimator_the_same_arguments(arguments):
    assert arguments[0] == arguments[1] == arguments[2]


@child.case
def original():
    model = models.estimator("run", runs.LARGE)
    mtflms.wrap_estimator(model, mtflms.SwapConfig("16MiB"))
    return models.fit(model, cards=runs.LARGE, steps=1) | {"reported": Path("run/mtflms").exists()}


def test_the_original_estimator_stays_stock(original):
    assert (original["report"], original["reported"]) == (None, False)
    assert original["cards"][0]["peak_bytes"] > runs.BUDGET_BYTES


def _fit_and_note(model, hooks=()):
    """Adds the nodes of each step that was planned. The plans themselves depend on how long ops took."""
    steps = {}
    with PROCESS.announcing_to(lambda question: steps.setdefault(id(question.step), question.step)):
        run = models.fit(model, hooks, steps=1)
    return run | {"planned": [sorted(step.nodes) for step in steps.values()]}


@child.case
def twice():
    inner, outer = (mtflms.SwapConfig(size, offload_state=False) for size in ("15MiB", "16MiB"))
    once = _fit_and_note(mtflms.wrap_estimator(models.estimator("once"), outer))
    model = models.estimator("twice", function=mtflms.wrap_model_fn(models.model_fn, inner))
    layered = mtflms.wrap_estimator(mtflms.wrap_estimator(model, outer))
    return _fit_and_note(layered, [mtflms.SwapHook()]) | {"once": once}


def test_wrapping_twice_rewrites_once(twice):
    assert twice["planned"] == twice["once"]["planned"] != []
    assert twice["report"]["action"] == "rewritten"
    assert twice["results"] == pytest.approx(twice["once"]["results"], rel=1e-4)


def test_the_outer_wrappers_config_counts(twice):
    assert twice["report"]["devices"][0]["budget_bytes"] == pytest.approx(16 << 20, rel=0.01)


def _evaluate(model, cards):
    def run():
        metrics = model.evaluate(models.batches, steps=3)
        return [metrics["loss"], metrics["size"]]

    return models.measured(cards, run)


def _predict(model, cards):
    def run():
        outputs = model.predict(lambda: models.batches().take(2), yield_single_examples=False)
        return [np.abs(batch["outputs"]).mean() for batch in outputs]

    return models.measured(cards, run)


def _wide(x):
    """Many large tensors that could all be alive at once, even with no backward pass."""
    return x + sum(tf.reduce_mean(tf.tanh(tf.tile(x, [1, 2]) * (n + 2.0)), 1, True) for n in range(8))


def _always_trains(features, mode, params):
    spec = models.model_fn(features, mode, params)
    return spec._replace(train_op=models.minimize(spec.loss)) if mode == "eval" else spec


@child.cases(["eval", "infer"])
def other_mode(mode):
    use = _evaluate if mode == "eval" else _predict
    stock = models.estimator("run", runs.LARGE, _always_trains, middle=_wide)
    models.fit(stock, cards=runs.LARGE, steps=1)
    ours = mtflms.wrap_estimator(models.estimator("run", runs.SMALL, _always_trains, middle=_wide), SWAP)
    result = {"mode": mode, "stock": use(stock, runs.LARGE), "ours": use(ours, runs.SMALL)}
    return result | {"saved": store.read(store.report_path(Path("run/mtflms"), mode)).mode}


def test_other_modes_give_the_results_of_stock(other_mode):
    assert other_mode["ours"]["results"] == pytest.approx(other_mode["stock"]["results"], rel=1e-4)


def test_other_modes_are_planned_and_checked(other_mode):
    report, (card,) = other_mode["ours"]["report"], other_mode["ours"]["cards"]
    assert report["action"] in ("ordered", "rewritten")
    assert (report["placement"]["basis"], runs.alarms(report), card["memory_wait_ns"]) == ("step", [], 0)


def test_other_modes_have_reports_of_their_own(other_mode):
    assert other_mode["saved"] == other_mode["mode"]


@child.case
def exported():
    def operations(model):
        receiver = tf.estimator.export.build_raw_serving_input_receiver_fn({"points": example}, models.BATCH)
        folder = Path(model.export_saved_model(f"export-{id(model)}", receiver).decode())
        graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
        return [[node.name, node.op, *node.input] for node in graph.node]

    with tf.Graph().as_default():
        example = tf.placeholder(tf.float32, [None, 8], "points")
    stock = models.estimator("run", middle=_wide)
    ours = mtflms.wrap_estimator(stock, SWAP)
    models.fit(ours, steps=1)
    return operations(stock), operations(ours)


def test_an_export_gets_the_stock_graph(exported):
    assert exported[0] == exported[1] != []


@child.case
def from_gin():
    model = mtflms.wrap_estimator(models.estimator("run"))
    with _bound(["SwapConfig.budget = '15MiB'", "SwapConfig.recompute = False"]):
        return models.fit(model, steps=1)["report"]["devices"][0]


def test_configs_that_are_left_out_come_from_gin(from_gin):
    assert (from_gin["budget_bytes"], from_gin["recomputed_bytes"]) == (15 << 20, 0)


MISTAKES = {
    "a model_fn for an Estimator": lambda: mtflms.wrap_estimator(models.model_fn),
    "an Estimator for a model_fn": lambda: mtflms.wrap_model_fn(models.estimator("run")),
    "a size for a config": lambda: mtflms.wrap_model_fn(models.model_fn, "12GiB"),
    "the configs swapped": lambda: mtflms.wrap_model_fn(models.model_fn, mtflms.PlacementConfig(), SWAP),
}


@child.cases(MISTAKES)
def mistake(name):
    return refusal(MISTAKES[name])


def test_a_wrong_argument_is_bad_input(mistake):
    assert mistake["type"] == "ConfigError"


@child.case
def gin_switch():
    workload = workloads.Workload(layers=1, d_model=32, d_ff=256, d_kv=8, vocabulary=256, inputs=96, targets=96)
    model_fn = workloads.model_fn(workload, "run")

    class Vocabulary:
        vocab_size = workload.vocabulary

    def examples(sequence_length, vocabulary, dataset_split):
        return workloads.input_fn(workload)().unbatch()

    config = tf.estimator.tpu.RunConfig(model_dir="run", session_config=models.on_cards(runs.SMALL))
    model = tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=workload.batch)
    with _bound("import mesh_tensorflow.transformer.utils\nrun.train_model_fn = @mtflms.train_model"):
        train_model = gin.get_bindings("run")["train_model_fn"]
        run = models.measured(
            runs.SMALL, lambda: train_model(model, Vocabulary(), {}, workload.batch, examples, 2, None)
        )
    return run | {"step": tf.train.load_variable("run", "global_step")}


def test_gin_alone_switches_it_on(gin_switch):
    report = gin_switch["report"]
    assert (report["action"], runs.alarms(report), gin_switch["step"]) == ("rewritten", [], 2)


@child.case
def enabled():
    """It must stay the last case, since nothing undoes it."""
    stock = _stock()
    mtflms.enable(mtflms.SwapConfig("14MiB"))
    mtflms.enable(mtflms.SwapConfig("15MiB", offload_state=False))
    own = mtflms.wrap_model_fn(models.model_fn, SWAP)
    return {
        "stock": stock,
        "plain": models.fit(models.estimator("plain")),
        "own": models.fit(models.estimator("own", function=own), steps=1),
    }


def test_enable_wraps_every_later_estimator(enabled):
    assert enabled["plain"]["results"] == pytest.approx(enabled["stock"]["results"], rel=1e-4)
    assert (
        enabled["plain"]["cards"][0]["peak_bytes"]
        <= enabled["plain"]["report"]["devices"][0]["budget_bytes"]
        == 15 << 20
    )


def test_enable_leaves_a_wrappers_own_config_in_force(enabled):
    assert enabled["own"]["report"]["devices"][0]["budget_bytes"] == pytest.approx(runs.BUDGET_BYTES, rel=0.01)
