"""The hooks, for Estimator and MonitoredSession. Each hands its settings to the Job of its graph."""

from __future__ import annotations

import os

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.frontends import sessions
from mtflms.frontends.callers import calling_estimator
from mtflms.graph.capture.fetches import Fetches, find_update
from mtflms.graph.ibm_options import Limits
from mtflms.pipeline.model_facts import ModelFacts
from mtflms.report.scalars import scalars
from mtflms.runtime.job import Job

Folder = str | os.PathLike[str] | None


def step_of(graph: tf.Graph, spec: tf.estimator.EstimatorSpec | None) -> Fetches:
    """What Estimator fetches for a spec. With no Estimator, structure decides."""
    if spec is not None and spec.mode == "infer":
        return Fetches.of(spec.predictions, graph)
    if spec is not None and spec.mode == "train":
        return Fetches.of([spec.train_op, spec.loss], graph)
    # An evaluation's fetches are made after its spec, and its graph may hold a train op that is never run.
    return Fetches.of(calling_estimator().metric_updates or find_update(graph), graph).with_losses()


def plan_graph(graph: tf.Graph, limits: Limits) -> bool:
    """Has the graph's steps planned within `limits`. Returns whether its step is declared, or will be."""
    caller = calling_estimator()
    if caller.is_export:
        return False
    job = Job.of(graph)
    job.swaps, job.limits = True, job.limits.joined(limits)
    if caller.estimator is None and job.find_step is None:
        return False
    if job.find_step is None and caller.spec is None:  # Inside a model_fn.
        job.find_step = lambda: step_of(graph, calling_estimator().spec)
        job.model = ModelFacts({"evaluate": "eval", "predict": "infer"}.get(caller.method, "train"))  # type: ignore[arg-type]
        job.report_dir = caller.report_dir
    return True


class JobHook(tf.train.SessionRunHook):
    """Joins the graph's Job, and writes its figures for TensorBoard after the first step."""

    def __init__(self, report_dir: Folder = None) -> None:
        self._report_dir = None if report_dir is None else str(report_dir)
        sessions.install()

    def begin(self) -> None:
        graph, caller = tf.get_default_graph(), calling_estimator()
        job = self._job = Job.of(graph)
        if job.find_step is None:
            job.find_step = lambda: step_of(graph, caller.spec)
            evaluates = ModelFacts("eval" if caller.method == "evaluate" else "train")
            job.model = ModelFacts.of(caller.spec, caller.features) if caller.spec else evaluates
        job.report_dir = self._report_dir or job.report_dir or caller.report_dir
        writes = caller.estimator is not None and job.model.mode == "train" and caller.estimator.config.is_chief
        self._speaks, job.has_hook = not job.has_hook, True  # Of several hooks, the first speaks for the Job.
        self._summary_dir = caller.estimator.model_dir if caller.estimator and writes and self._speaks else None

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        if self._summary_dir and self._job.steps_run and (plan := self._job.latest):
            values = [tf.Summary.Value(tag=tag, simple_value=own) for tag, own in scalars(plan.report.value).items()]
            writer = tf.summary.FileWriterCache.get(self._summary_dir)
            writer.add_summary(tf.Summary(value=values), run_context.session.run(tf.train.get_global_step()))
            writer.flush()
            self._summary_dir = None


class SwapHook(JobHook):
    """Keeps the step within the budget, and checks where it runs.

    Args:
        swap: The settings. Left out, they are built from the Gin bindings.
        train_op: The step, or a list of what is fetched in it. Left out, it is found by structure.
        report_dir: Where the report goes. Left out, it is `<model_dir>/mtflms` under an Estimator, and else nowhere.
    """

    def __init__(self, swap: SwapConfig | None = None, train_op: object = None, report_dir: Folder = None) -> None:
        super().__init__(report_dir)
        self._swap, self._train_op = checked(swap, SwapConfig, "swap"), train_op

    def begin(self) -> None:
        super().begin()
        job, graph = self._job, tf.get_default_graph()
        job.swaps, job.swap = True, self._swap or job.swap
        if self._train_op is not None:
            job.find_step = lambda: Fetches.of(self._train_op, graph).with_losses()


class PlacementHook(JobHook):
    """Checks where the step will run and where it did run, with or without a SwapHook.

    Args:
        placement: The settings. Left out, they are built from the Gin bindings.
        report_dir: As for SwapHook.
    """

    def __init__(self, placement: PlacementConfig | None = None, report_dir: Folder = None) -> None:
        super().__init__(report_dir)
        self._placement = checked(placement, PlacementConfig, "placement")

    def begin(self) -> None:
        super().begin()
        self._job.placement = self._placement or self._job.placement
