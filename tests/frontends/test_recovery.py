"""A card that has less room than the plan assumed."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.devices.options import with_exact_chunks
from mtflms.runtime import recovery
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child("40MiB")
CARD_BYTES, BATCHES = 40 << 20, 9


def _open_card():
    """The first to open a card decides whether a full one waits ten seconds before it fails."""
    tf.Session(graph=tf.Graph(), config=with_exact_chunks(models.on_cards("0"))).close()


class Intruder(tf.train.SessionRunHook):
    """Holds a share of the card in a session of its own, from each step that `shares` names. It counts all steps."""

    def __init__(self, shares):
        self.shares, self.steps, self.sessions = shares, 0, []

    def before_run(self, run_context):
        self.steps += 1
        if self.shares.get(self.steps) == 0:
            self.leave()
        elif self.steps in self.shares:
            with tf.Graph().as_default(), tf.device("/gpu:0"):
                block = tf.raw_ops.Empty(shape=[int(self.shares[self.steps] * CARD_BYTES) // 4], dtype=tf.float32)
                take = tf.Variable(block, use_resource=True).initializer
                self.sessions.append(tf.Session(config=models.on_cards("0")))
                self.sessions[-1].run(take)

    def leave(self):
        while self.sessions:
            self.sessions.pop().close()


class Greedy(tf.train.SessionRunHook):
    """Asks for more than the card has, in the steps that it is given. So they fail, and nothing shows why."""

    def __init__(self, steps):
        self.wanted, self.steps, self.attempts = steps, 0, 0

    def begin(self):
        self.attempts += 1
        with tf.device("/gpu:0"):
            self.block = tf.random.uniform([CARD_BYTES])

    def before_run(self, run_context):
        self.steps += 1
        if self.steps in self.wanted:
            run_context.session.run(self.block)


def _epoch():
    points = np.random.default_rng(0).normal(size=(BATCHES, models.BATCH, 8)).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices({"points": points, "number": np.arange(1, BATCHES + 1)})


def _model_fn(features, mode, params):
    """Its activations are a little more than the card holds. The digits of `seen` are the batches that it has had."""
    x = models.dense(features["points"], 64, "first")
    for layer in range(24):
        x += 0.1 * tf.tanh(models.dense(x, 64, f"layer_{layer}"))
    ballast = [
        tf.get_variable(f"ballast_{n}", [1 << 18], initializer=tf.ones_initializer()) for n in range(params["mib"])
    ]
    loss = tf.reduce_mean(tf.square(x)) + 1e-9 * sum(map(tf.reduce_sum, ballast))
    seen = tf.get_variable("seen", [], tf.int64, tf.zeros_initializer(), trainable=False)
    train_op = tf.group(models.minimize(loss), seen.assign(10 * seen + features["number"]))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def _train(folder, shares=None, hooks=(), wrap=mtflms.wrap_estimator, ballast_mib=0):
    _open_card()
    config = models.run_config(folder, "0").replace(save_checkpoints_steps=3)
    estimator = wrap(tf.estimator.Estimator(_model_fn, config=config, params={"mib": ballast_mib}))
    intruder = Intruder(shares or {})
    try:
        estimator.train(_epoch, [intruder, *hooks], max_steps=BATCHES)
    finally:
        intruder.leave()
    report = json.loads(Path(folder, "mtflms", "report.json").read_text())
    values = {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}
    return {
        "seen": int(values.pop("seen")),
        "values": [float(np.abs(own).sum(dtype=np.float64)) for own in values.values()],
        "steps": intruder.steps,
        "findings": {own["code"]: own["message"] for own in report["findings"]},
        "device": {key: report["devices"][0][key] for key in ("budget_bytes", "margin_bytes")},
    }


@child.case
def unbroken():
    return _train("run")


WAYS = {
    "wrapped": lambda: _train("run", {3: 0.3, 6: 0.3}),
    "bare hook": lambda: _train("run", {3: 0.3, 6: 0.3}, [mtflms.SwapHook()], wrap=lambda estimator: estimator),
}


@child.cases(WAYS)
def squeezed(way):
    return WAYS[way]()


def test_memory_that_is_taken_between_steps_costs_no_step(squeezed, unbroken):
    assert (squeezed["seen"], squeezed["steps"]) == (123456789, BATCHES)
    assert squeezed["values"] == pytest.approx(unbroken["values"], rel=1e-6)
    assert list(squeezed["findings"]) == ["room_lost"]


@child.case
def freed():
    return _train("run", {2: 0.5, 5: 0})


def test_a_card_that_is_free_again_is_used_again(freed):
    assert "room_regained" in freed["findings"]
    assert freed["device"]["budget_bytes"] > 0.95 * CARD_BYTES


@child.case
def failed_twice():
    return _train("run", hooks=[Greedy({5, 9})])


def test_after_a_failure_it_goes_on_with_the_batches_that_it_would_have_had(failed_twice, unbroken):
    assert failed_twice["seen"] == unbroken["seen"] == 123456789
    assert failed_twice["values"] == pytest.approx(unbroken["values"], rel=1e-6)
    assert "Steps taken again: 0" in failed_twice["findings"]["oom_recovered"]


@child.case
def crowded_out():
    """What is left has no room for the variables that are on the card."""
    return _train("run", {5: 0.68}, ballast_mib=5)


def test_when_variables_have_to_move_it_saves_first(crowded_out):
    assert crowded_out["seen"] == 123456789
    assert "Steps taken again: 0" in crowded_out["findings"]["oom_recovered"]


@child.case
def stale_margin():
    """An earlier release kept one."""
    Path("run/mtflms").mkdir(parents=True)
    Path("run/mtflms/margin.json").write_text('{"margin_share": 0.5}')
    return _train("run")


def test_a_margin_of_an_earlier_run_holds_nothing_back(stale_margin, unbroken):
    assert stale_margin["device"] == unbroken["device"]


@child.case
def hopeless():
    estimator, greedy = tf.estimator.Estimator(models.model_fn, config=models.run_config("run", "0")), Greedy(range(9))
    error = refusal(mtflms.wrap_estimator(estimator).train, models.batches, [greedy], steps=runs.STEPS)
    return error | {"attempts": greedy.attempts, "step": int(estimator.get_variable_value("global_step"))}


def test_it_gives_up_after_a_few_tries(hopeless):
    assert (hopeless["type"], hopeless["code"]) == ("DoesNotFitError", "device_oom")
    assert (hopeless["attempts"], hopeless["step"]) == (4, 0)


@child.case
def bare_hook():
    with pytest.raises(tf.errors.ResourceExhaustedError) as raised:
        _train("run", hooks=[mtflms.SwapHook(), Greedy({2})], wrap=lambda estimator: estimator)
    return str(raised.value)


def test_a_bare_hook_names_a_budget_to_try(bare_hook):
    assert "SwapConfig.budget='32MiB'" in bare_hook


@pytest.mark.parametrize(
    ("message", "is_full"),
    [
        ("OOM when allocating tensor with shape[8] and type float on /device:GPU:0 by allocator GPU_0_bfc", True),
        ("SameWorkerRecvDone unable to allocate output tensor. Key: /job:localhost", True),
        ("Failed copying input tensor from CPU:0 to GPU:0: Dst tensor is not initialized.", True),
        ("Out of memory while trying to allocate 1024 bytes.", True),
        ("No algorithm worked! RESOURCE_EXHAUSTED: Failed to allocate request for 2GiB", True),
        ("failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("OOM when allocating tensor with shape[8] and type float on /device:CPU:0 by allocator cpu", False),
        ("OOM when allocating tensor with shape[8] and type float on /device:GPU:0 by allocator gpu_host_bfc", False),
        ("model.ckpt-5_temp/part-0; No space left on device", False),
    ],
)
def test_a_full_card_is_known_by_its_words(message, is_full):
    assert recovery.is_card_full(tf.errors.UnknownError(None, None, message)) is is_full
