"""A bare SwapHook, which is told neither the step nor the session's options."""

import functools
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.report import store
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child(runs.CARDS)
SWAP = mtflms.SwapConfig(offload_state=False)


@functools.cache
def _stock():
    return models.train(models.mlp)


def _monitored(names_the_step):
    def run():
        with tf.Graph().as_default():
            fetches = models.mlp()
            hook = mtflms.SwapHook(SWAP, fetches[0] if names_the_step else None, report_dir=Path("reports"))
            with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
                softgpu.reset()
                return [float(session.run(fetches)[1]) for _ in range(runs.STEPS)]

    result = models.measured(runs.SMALL, run)
    assert store.read(Path("reports/report.json")).action == result["report"]["action"]
    return result


WAYS = {
    "Estimator": lambda: models.fit(models.estimator("run", cards=None), [mtflms.SwapHook(SWAP)]),
    "MonitoredTrainingSession": lambda: _monitored(names_the_step=False),
    "MonitoredTrainingSession, with the train op named": lambda: _monitored(names_the_step=True),
}


@child.cases(WAYS)
def pair(way):
    return {"ours": WAYS[way](), "stock": _stock()}


class TestWithTheDefaultConfigProto(runs.FitsAndAgrees):
    pass


@child.case
def reused():
    """One hook for two trainings, an evaluation and a prediction."""
    folder = Path("run").resolve()  # TensorFlow keeps one summary writer for each name of a folder.
    model, hooks = models.estimator(str(folder), cards=None), [mtflms.SwapHook(SWAP), mtflms.PlacementHook()]
    reports = [models.fit(model, hooks, steps=2)["report"] for _ in range(2)]
    reports.append(models.measured("0", lambda: model.evaluate(models.batches, 1, hooks))["report"])
    predictions = model.predict(lambda: models.batches().take(1), hooks=hooks, yield_single_examples=False)
    reports.append(models.measured("0", lambda: list(predictions))["report"])
    events = [event for path in folder.glob("events.*") for event in tf.train.summary_iterator(str(path))]
    scalars = [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value if v.tag.startswith("mtflms/")]
    return {"reports": reports, "scalars": scalars}


def test_one_hook_serves_every_mode(reused):
    seen = [(report["mode"], report["placement"]["basis"], runs.alarms(report)) for report in reused["reports"]]
    assert seen == [(mode, "step", []) for mode in ("train", "train", "eval", "infer")]


def test_each_training_writes_its_scalars_once(reused):
    peaks = [(step, value) for step, tag, value in reused["scalars"] if tag == "mtflms/gpu_0/measured_peak_mib"]
    measured = [report["devices"][0]["measured_peak_bytes"] / 2**20 for report in reused["reports"][:2]]
    # They are those of the first step, which has a histogram and so a plan of its own.
    assert sorted(peaks) == [(1, pytest.approx(measured[0], rel=0.2)), (3, pytest.approx(measured[1], rel=0.2))]


@child.case
def no_step():
    with tf.Graph().as_default():
        models.network(models.next_points())
        return refusal(tf.train.MonitoredTrainingSession, hooks=[mtflms.SwapHook()])


def test_a_graph_that_trains_nothing_asks_for_the_step(no_step):
    assert "train_op" in no_step["fix"]
