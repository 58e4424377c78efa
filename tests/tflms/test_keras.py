"""Keras and `tf.function` steps, through IBM's classes. A budget stands in for a small card, so that stock fits."""

import contextlib
import gc
import os
from pathlib import Path

import gin
import numpy as np
import pytest

from mtflms import softgpu
from mtflms.units import MIB
from tests.graph import runs
from tests.graph.child import Child, refusal
from tests.tflms import models

child = Child("512MiB")
ROWS = 8192  # An activation of the dense model is 2 MiB.


def lms(mib, **attributes):
    from mtflms.tflms import LMS

    gin.bind_parameter("SwapConfig.link_bandwidth", "4GB/s")  # Measuring it would take longer than the steps.
    made = LMS()
    made.autotune_gpu_mem = mib / 1024 / 0.9
    vars(made).update(attributes)
    return made


@contextlib.contextmanager
def keras_mode(name):
    """Graph mode has its branches as Switch and Merge, or as functions."""
    import tensorflow as tf

    import mtflms.tflms  # noqa: F401 (before any session)

    tf.config.optimizer.set_experimental_options({"remapping": False})  # softgpu lacks the fused batch normalization.
    tf.keras.backend.clear_session()
    (tf.compat.v1.disable_control_flow_v2 if name == "switches" else tf.compat.v1.enable_control_flow_v2)()
    with contextlib.nullcontext() if name == "eager" else tf.Graph().as_default():
        yield
    tf.compat.v1.enable_control_flow_v2()


def fit_residual(mode, callbacks, saves=False):
    import tensorflow as tf

    with keras_mode(mode):
        tf.compat.v1.set_random_seed(0)
        model = models.residual()
        # In eager mode this optimizer compiles its updates, and they must be inlined.
        optimizer = tf.keras.optimizers.SGD if mode == "eager" and callbacks else tf.keras.optimizers.legacy.SGD
        model.compile(optimizer(0.01, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
        data = models.examples(200, 16, 16, 3)  # The last batch is smaller.
        options = {"verbose": 0, "shuffle": False, "validation_data": data}
        history = model.fit(*data, batch_size=128, epochs=2, callbacks=callbacks, **options).history
        if saves and mode == "eager":
            model.save("saved")
        elif saves:
            session = tf.compat.v1.keras.backend.get_session()
            tf.compat.v1.saved_model.simple_save(session, "saved", {"x": model.input}, {"y": model.output})
        return history["loss"], history["val_loss"], *model.get_weights()


@child.cases(["eager", "switches", "functions"])
def residual(mode):
    ours = models.measured(fit_residual, mode, [lms(56)], saves=True)
    return {
        "ours": ours,
        "stock": models.measured(fit_residual, mode, []),
        "saved": Path("saved/saved_model.pb").read_bytes().count(b"mtflms"),
        "reports": sorted(path.name for path in Path("mtflms-report").glob("report*.json")),
    }


def assert_fits_and_agrees(pair, mib):
    ours, stock = pair["ours"], pair["stock"]
    assert ours["results"] == pytest.approx(stock["results"], rel=1e-3, abs=1e-5)
    assert ours["card"]["peak_bytes"] <= mib * MIB < stock["card"]["peak_bytes"]
    report = ours["report"]
    assert (report["action"], report["placement"]["verdict"]) == ("rewritten", "ok")
    assert report["placement"]["basis"] == "step"
    assert report["devices"][0]["budget_bytes"] == pytest.approx(mib * MIB, abs=2)


def test_fit_keeps_to_the_budget_with_the_results_of_stock(residual):
    assert_fits_and_agrees(residual, 56)
    assert runs.alarms(residual["ours"]["report"]) == []


def test_validation_is_checked_too_and_a_model_without_the_callback_is_not(residual):
    assert residual["reports"] == ["report.eval.json"]
    assert residual["stock"]["report"] is None


def test_a_saved_model_holds_nothing_of_mtflms(residual):
    assert residual["saved"] == 0


small_card = Child("40MiB")


@small_card.case
def crowded():
    """Only a card that the plan fills can make an allocation wait."""
    return models.measured(fit_dense, [lms(40)], (2 * ROWS, 2 * ROWS))


def test_on_a_card_that_stock_would_overflow_nothing_waits_for_memory(crowded):
    assert crowded["report"]["devices"][0]["unswapped_peak_bytes"] > crowded["card"]["limit_bytes"]
    assert crowded["card"]["memory_wait_ns"] == 0


def fit_dense(callbacks, sizes=(ROWS, ROWS), mode="eager", **compiling):
    """A generator's batches have no shape at all."""
    import tensorflow as tf

    with keras_mode(mode):
        model = models.dense()
        model.compile(tf.keras.optimizers.legacy.SGD(0.1), "sparse_categorical_crossentropy", **compiling)
        batches = (models.examples(size, 64) for size in sizes)
        if mode != "eager":
            specs = (tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64))
            batches = tf.data.Dataset.from_generator(lambda own=list(batches): own, output_signature=specs)
        history = model.fit(batches, steps_per_epoch=len(sizes), callbacks=callbacks, verbose=0).history
        return history["loss"], model.get_weights()[0]


@child.cases(["eager", "switches"])
def growing(mode):
    sizes = (64, ROWS, ROWS // 2)
    return {
        "ours": models.measured(fit_dense, [lms(12)], sizes, mode),
        "stock": models.measured(fit_dense, [], sizes, mode),
    }


def test_a_larger_batch_is_planned_anew_and_none_is_lost(growing):
    assert_fits_and_agrees(growing, 12)


@child.case
def compiled():
    return {"ours": models.measured(fit_dense, [lms(12)], jit_compile=True), "stock": models.measured(fit_dense, [])}


def test_a_compiled_step_that_does_not_fit_keeps_xla_between_its_products(compiled):
    assert_fits_and_agrees(compiled, 12)
    assert runs.alarms(compiled["ours"]["report"]) == []
    assert compiled["ours"]["report"]["devices"][0]["passes"][-1]["name"] == "fusions"


def fit_attention(callbacks):
    """Two sequences' scores take 16 MiB. The last batch is smaller."""
    import tensorflow as tf

    with keras_mode("eager"):
        tf.keras.utils.set_random_seed(0)
        x = tf.keras.layers.Embedding(600, 16)(tokens := tf.keras.Input([1024], dtype="int32"))
        x += tf.keras.layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)
        model = tf.keras.Model(tokens, tf.keras.layers.Dense(600)(x))
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(tf.keras.optimizers.legacy.SGD(1.0), loss, metrics=["accuracy"])
        data = np.random.default_rng(0).integers(0, 600, (5, 1024))
        history = model.fit(data, data, batch_size=2, epochs=2, callbacks=callbacks, verbose=0, shuffle=False).history
        return history["loss"], history["accuracy"], *model.get_weights()


@child.case
def attending():
    return {"ours": models.measured(fit_attention, [lms(12)]), "stock": models.measured(fit_attention, [])}


def test_attention_that_is_larger_than_the_budget_is_sliced_for_each_size_of_batch(attending):
    ours, stock = attending["ours"], attending["stock"]
    assert ours["results"] == pytest.approx(stock["results"], rel=1e-4, abs=1e-6)
    assert ours["card"]["peak_bytes"] <= 12 * MIB
    assert "slices" in {own["name"] for own in ours["report"]["devices"][0]["passes"]}


def moved(callback, **options):
    from mtflms.report import store

    fit_dense([callback], **options)
    report = store.read("mtflms-report/report.json")
    return {
        "action": report.action,
        "budget": report.devices[0].budget_bytes,
        "needs": report.devices[0].unswapped_peak_bytes,
        "moved": [tensor.name for tensor in report.devices[0].tensors if tensor.action != "kept"],
        "findings": {finding.code: finding.message for finding in report.findings},
    }


@child.case
def limited():
    from mtflms.tflms import LMS, LMSKerasCallback

    os.environ["TF_LMS_SIMULATOR_MEM_RATIO"] = str(1 / 32)
    try:
        return {
            "free": moved(LMS()),
            "excluded": moved(LMSKerasCallback({"nowhere"}, excl_scopes={"dense0", "dense1"}, lb=3, ub=10000)),
            "included": moved(lms(512 * 0.9, incl_output_by_scopes={f"dense{n}" for n in range(2, 8)} | {"typo"})),
            "by type": refusal(moved, lms(512 * 0.9, excl_input_by_types={"TanhGrad"})),
            "off": moved(LMSKerasCallback(n_tensors=0)),
            "announced": moved(lms(512 * 0.9, batch_size=ROWS), sizes=(8,)),
            "no card": refusal(moved, LMS(gpu_device="/gpu:1")),
        }
    finally:
        del os.environ["TF_LMS_SIMULATOR_MEM_RATIO"]


def test_the_ratio_scales_the_budget(limited):
    assert limited["free"]["budget"] == 16 * MIB


def test_exclusions_and_inclusions_are_honoured(limited):
    def layers(case):
        return {name.split("/")[1] for name in limited[case]["moved"]}

    assert layers("free") & {"dense0", "dense1"}
    for case in ("excluded", "included"):
        assert layers(case)
        assert not layers(case) & {"dense0", "dense1"}
    assert limited["by type"]["code"] == "does_not_fit"
    assert "take excl_input_by_types out" in limited["by type"]["fix"]


def test_a_scope_that_matches_nothing_only_warns_and_knobs_get_one_line(limited):
    assert "'nowhere'" in limited["excluded"]["findings"]["lms_no_match"]
    assert "'typo'" in limited["included"]["findings"]["lms_no_match"]
    assert limited["excluded"]["findings"]["lms_knobs_replaced"].endswith("in place of lb.")


def test_no_tensors_means_off_and_batch_size_is_planned_for(limited):
    assert (limited["off"]["action"], limited["off"]["moved"]) == ("disabled", [])
    assert limited["announced"]["needs"] == limited["free"]["needs"]
    assert "Choose from device:GPU:0" in limited["no card"]["fix"]


@child.case
def refused():
    import tensorflow as tf

    from mtflms.tflms import LMS

    def on_the_cpu():
        with tf.device("/cpu:0"):
            fit_dense([LMS()], (8,))

    def in_a_loop():
        model, batches = models.dense(1), iter(tf.data.Dataset.from_tensor_slices(models.examples(8, 64)).batch(3))
        LMS().set_model(model)

        @tf.function
        def steps(batches):
            for _ in tf.range(2):
                tf.print(model(next(batches)[0]))

        steps(batches)

    def central():
        with tf.distribute.experimental.CentralStorageStrategy(["/gpu:0"]).scope():
            model = models.dense(1)
            model.compile("sgd", "sparse_categorical_crossentropy")
        model.fit(*models.examples(8, 64), callbacks=[LMS()])

    return {
        "strategy": refusal(central),
        "cpu": refusal(on_the_cpu),
        "loop": refusal(in_a_loop),
        "arguments": [
            refusal(call)["message"]
            for call in (
                lambda: LMS(n_tensors=3),
                lambda: LMS({"a"}, excl_scopes=3),
                lambda: LMS(gpu_device="/cpu:0"),
                lambda: lms(-1).run(),
                lambda: LMS().run("graph"),
            )
        ],
    }


def test_a_model_on_the_cpu_is_stopped(refused):
    assert (refused["cpu"]["type"], refused["cpu"]["code"]) == ("PlacementError", "op_on_cpu")


def test_a_strategy_that_cannot_be_planned_is_refused(refused):
    assert refused["strategy"]["code"] == "strategy_refused"


def test_a_batch_that_cannot_be_seen_is_refused(refused):
    assert refused["loop"]["code"] == "step_hidden"
    assert "one batch for each call" in refused["loop"]["fix"]


def test_a_wrong_argument_is_named(refused):
    names = ("n_tensors", "excl_scopes", "gpu_device", "autotune_gpu_mem", "'graph'")
    assert [name in message for name, message in zip(names, refused["arguments"], strict=True)] == [True] * 5


def own_loop(is_eager=False):
    import tensorflow as tf

    model, optimizer = models.dense(), tf.keras.optimizers.legacy.Adam()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.keras.losses.sparse_categorical_crossentropy(y, model(x)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
        return {"loss": loss, "nothing": None}

    step = step if is_eager else tf.function(step)
    return [np.array(step(*models.examples(ROWS, 64))["loss"]) for _ in range(3)]


@child.case
def looped():
    """It is the last case, since it switches mtflms on for every function."""
    from mtflms.runtime import journal

    stock = models.measured(own_loop)
    lms(14).run()
    gc.collect()
    earlier_bytes = softgpu.stats(0).bytes_in_use  # Keras keeps earlier models, which are no part of this step.
    ours = models.measured(own_loop)
    ours["card"]["peak_bytes"] -= earlier_bytes
    own_loop(is_eager=True)
    return {"stock": stock, "ours": ours, "said": {f.code: f.fix for f in journal.new_report().findings}}


def test_a_function_step_is_planned_and_eager_code_is_told_the_cure(looped):
    assert_fits_and_agrees(looped, 14)
    assert "eager_not_planned" not in runs.alarms(looped["ours"]["report"])
    assert "@tf.function" in looped["said"]["eager_not_planned"]
