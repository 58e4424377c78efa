"""A card that has less room than the plan assumed."""

import json
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms.devices.options import with_exact_chunks
from mtflms.runtime import recovery
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child("40MiB")
CARD_BYTES, LAST_STEP, SAVED_STEP, LOST_AFTER = 40 << 20, 6, 2, 3


def _open_card():
    """The first to open a card decides whether a full one waits ten seconds before it fails."""
    tf.Session(graph=tf.Graph(), config=with_exact_chunks(models.on_cards("0"))).close()


class Intruder(tf.train.SessionRunHook):
    """Takes a share of the card, in a session of its own, once so many steps have run."""

    def __init__(self, share, after_steps):
        self.steps_left = after_steps
        with tf.Graph().as_default(), tf.device("/gpu:0"):
            block = tf.raw_ops.Empty(shape=[int(share * CARD_BYTES) // 4], dtype=tf.float32)
            self.take = tf.Variable(block, use_resource=True).initializer
            self.session = tf.Session(config=models.on_cards("0"))

    def before_run(self, run_context):
        self.steps_left -= 1
        if self.steps_left == -1:
            self.session.run(self.take)


def _model_fn(features, mode):
    """Its activations are a little more than the card holds, so the plan fills the card."""
    x = models.dense(features["points"], 64, "first")
    for layer in range(24):
        x += 0.1 * tf.tanh(models.dense(x, 64, f"layer_{layer}"))
    loss = tf.reduce_mean(tf.square(x))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=models.minimize(loss))


def _estimator(folder):
    _open_card()
    config = models.run_config(folder, "0").replace(save_checkpoints_steps=SAVED_STEP)
    return tf.estimator.Estimator(_model_fn, config=config)


def _train(estimator, share, hooks=()):
    intruder = Intruder(share, LOST_AFTER)
    with intruder.session:
        estimator.train(models.batches, [intruder, *hooks], steps=LAST_STEP)
    return json.loads(Path(estimator.model_dir, "mtflms", "report.json").read_text())


@child.case
def recovered():
    estimator = mtflms.wrap_estimator(_estimator("run"))
    report = _train(estimator, 0.3)
    step = int(estimator.get_variable_value("global_step"))
    return {"report": report, "step": step, "next margin": recovery.margin_share("run/mtflms")}


def test_it_trains_to_the_last_step(recovered):
    assert recovered["step"] == LAST_STEP


def test_it_says_what_was_lost(recovered):
    (message,) = [
        finding["message"] for finding in recovered["report"]["findings"] if finding["code"] == "oom_recovered"
    ]
    assert f"Steps lost: {LOST_AFTER - SAVED_STEP}" in message
    assert "input restarts" in message


def test_the_margin_that_worked_is_remembered(recovered):
    device = recovered["report"]["devices"][0]
    assert recovered["next margin"] * device["budget_bytes"] == pytest.approx(device["margin_bytes"], abs=1)
    assert recovered["next margin"] >= 0.15


@child.case
def squeezed():
    """What is taken lies outside the budget, so the plan's own room is whole."""
    estimator = mtflms.wrap_estimator(_estimator("run"), mtflms.SwapConfig(budget="60%"))
    return {"report": _train(estimator, 0.15), "step": int(estimator.get_variable_value("global_step"))}


def test_a_card_that_loses_a_little_room_trains_on_with_a_finding(squeezed):
    assert squeezed["step"] == LAST_STEP
    assert runs.alarms(squeezed["report"]) == ["room_lost"]


@child.case
def hopeless():
    """Every attempt fails, as if something took all of the room anew each time."""

    class Greedy(tf.train.SessionRunHook):
        attempts = 0

        def begin(self):
            self.attempts += 1
            with tf.device("/gpu:0"):
                self.block = tf.random.uniform([CARD_BYTES])

        def before_run(self, run_context):
            run_context.session.run(self.block)

    estimator, greedy = tf.estimator.Estimator(models.model_fn, config=models.run_config("run", "0")), Greedy()
    error = refusal(mtflms.wrap_estimator(estimator).train, models.batches, [greedy], steps=LAST_STEP)
    return error | {"attempts": greedy.attempts, "step": int(estimator.get_variable_value("global_step"))}


def test_it_gives_up_after_a_few_tries(hopeless):
    assert (hopeless["type"], hopeless["code"]) == ("DoesNotFitError", "device_oom")
    assert (hopeless["attempts"], hopeless["step"]) == (4, 0)


@child.case
def bare_hook():
    with pytest.raises(tf.errors.ResourceExhaustedError) as raised:
        _train(_estimator("run"), 0.3, [mtflms.SwapHook()])
    return str(raised.value)


def test_a_bare_hook_names_a_budget_to_try(bare_hook):
    assert "SwapConfig.budget='32MiB'" in bare_hook


@pytest.mark.parametrize("text", ["", "{", "[]", '{"margin_share": "wide"}', '{"margin_share": 7.0}', "\0" * 9])
def test_a_damaged_margin_file_is_ignored(tmp_path, text):
    (tmp_path / "margin.json").write_text(text)
    assert recovery.margin_share(str(tmp_path)) == recovery.margin_share(None)
