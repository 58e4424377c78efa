"""TensorFlow's own rewriters must not undo a plan in silence."""

import os
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import mtflms
from mtflms.graph import session_options, surgery
from mtflms.runtime import journal
from tests.graph import models, runs, transformers
from tests.graph.child import Child, refusal

child = Child("256MiB")  # Large, so that a plan that is undone still runs.
SWAP = mtflms.SwapConfig(runs.BUDGET_BYTES, offload_state=False)


@child.case
def unprotected():
    with mock.patch.object(session_options, "protect", lambda config: config), mock.patch.object(surgery, "protect"):
        graph, _, names = transformers.built(transformers.TINY, 1)
        return refusal(transformers.train, graph, names, "0", SWAP) | {"verdict": journal.latest().placement.verdict}


def test_without_the_protection_the_check_of_what_ran_fails(unprotected):
    assert [unprotected[key] for key in ("type", "code", "verdict")] == ["PlacementError", "plan_altered", "fallback"]


@child.cases(["xla_turned_off", "mixed_precision_turned_off"])
def overruled(code):
    config = models.on_cards("0")
    if code == "xla_turned_off":
        config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_2
    else:
        config.graph_options.rewrite_options.auto_mixed_precision = RewriterConfig.ON
    return {
        "code": code,
        "stock": models.train(models.mlp, cards="0"),
        "ours": models.train(models.mlp, SWAP, config=config),
    }


def test_another_rewriter_is_turned_off_with_a_finding(overruled):
    assert runs.alarms(overruled["ours"]["report"]) == [overruled["code"]]


def test_the_plan_then_holds(overruled):
    assert overruled["ours"]["results"] == pytest.approx(overruled["stock"]["results"], rel=1e-4)
    assert overruled["ours"]["cards"][0]["peak_bytes"] <= runs.BUDGET_BYTES


@child.case
def forced_xla():
    with mock.patch.dict(os.environ, TF_XLA_FLAGS="--tf_xla_auto_jit=2"):
        return refusal(models.train, models.mlp, SWAP)


def test_xla_that_the_environment_forces_is_refused(forced_xla):
    assert (forced_xla["type"], forced_xla["code"]) == ("ConfigError", "xla_refused")
