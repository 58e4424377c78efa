"""Checkpoints pass between stock and mtflms, and a run that cannot start says what to change."""

import functools
import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from benchmarks import workloads
from mtflms.report import store
from mtflms.units import parse_size
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child(runs.CARDS)
SWAP = mtflms.SwapConfig(offload_state=False)
# Adam, since Adafactor's decay races with the global step in stock.
MESH = workloads.Workload(1, 32, 256, d_kv=8, vocabulary=256, inputs=96, targets=96, dropout=0.0, adam=True)


def _leg(kind, folder, ours, skip, steps):
    cards = runs.SMALL if ours else runs.LARGE
    if kind == "plain":
        model, input_fn = models.estimator(folder, cards, dropout=0.0), functools.partial(models.batches, skip)
    else:
        model = models.estimator(folder, cards, workloads.model_fn(MESH, folder))
        input_fn = workloads.input_fn(MESH, skip)
    losses = models.Losses()
    (mtflms.wrap_estimator(model, SWAP) if ours else model).train(input_fn, [losses], steps)
    return losses.values


@child.cases(["plain", "mesh"])
def relay(kind):
    """Ours, then stock, then ours again, two steps each."""
    with models.behaviour(1):
        unbroken = _leg(kind, "unbroken", False, 0, 6)
        legs = [_leg(kind, "relay", ours, 2 * number, 2) for number, ours in enumerate((True, False, True))]
    return {
        "losses": [unbroken, [loss for leg in legs for loss in leg]],
        "variables": [tf.train.list_variables(folder) for folder in ("unbroken", "relay")],
        "step": tf.train.load_variable("relay", "global_step"),
        "action": store.read(Path("relay/mtflms/report.json")).action,
    }


def test_each_resumes_from_the_other_with_the_losses_of_an_unbroken_run(relay):
    assert relay["action"] == "rewritten"
    assert relay["losses"][1] == pytest.approx(relay["losses"][0], rel=1e-4)


def test_a_checkpoint_holds_what_stocks_does(relay):
    assert relay["variables"][0] == relay["variables"][1]


def test_each_step_updates_once(relay):
    assert relay["step"] == 6


def _refused(budget):
    model = mtflms.wrap_estimator(models.estimator("run"), mtflms.SwapConfig(budget, offload_state=False))
    error = refusal(models.fit, model)
    codes = [finding.code for finding in store.read(Path("run/mtflms/report.json")).findings]
    return error | {"reported": codes, "checkpoint": tf.train.latest_checkpoint("run")}


@child.case
def above_the_card():
    return _refused("17MiB")


def test_a_budget_above_the_card_is_bad_input(above_the_card):
    assert (above_the_card["type"], above_the_card["reported"]) == ("ConfigError", ["budget_above_card"])
    assert "17MiB" in above_the_card["message"]


@child.case
def too_small():
    error = _refused("2MiB")
    smallest = re.search(r"SwapConfig.budget='([^']+)'", error["fix"])[1]
    run = models.fit(mtflms.wrap_estimator(models.estimator("run"), mtflms.SwapConfig(smallest, offload_state=False)))
    return {"error": error, "smallest_bytes": parse_size(smallest, "budget"), "run": run}


def test_a_budget_that_cannot_be_met_stops_before_any_step(too_small):
    error = too_small["error"]
    assert (error["type"], error["reported"], error["checkpoint"]) == ("DoesNotFitError", ["does_not_fit"], None)


def test_the_smallest_budget_that_it_names_then_trains(too_small):
    assert too_small["run"]["cards"][0]["peak_bytes"] <= too_small["smallest_bytes"] < runs.BUDGET_BYTES
    assert runs.alarms(too_small["run"]["report"]) == []
