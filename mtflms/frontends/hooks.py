"""The hooks, for Estimator and MonitoredSession. Each hands its settings to the Job of its graph."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.frontends import rank_cards
from mtflms.frontends.callers import calling_estimator
from mtflms.frontends.model_facts import ModelFacts
from mtflms.graph import sessions
from mtflms.graph.ibm_options import Limits, set_limits
from mtflms.graph.session_options import ask_for_exact_chunks_early
from mtflms.graph.step import Step, find_update
from mtflms.report.scalars import scalars
from mtflms.runtime.job import Job


def step_of(graph: Any, spec: Any) -> Step:
    """What Estimator fetches for a spec. With no Estimator, structure decides."""
    if spec is not None and spec.mode == "infer":
        return Step.of(spec.predictions, graph)
    if spec is not None and spec.mode == "train":
        return Step.of([spec.train_op, spec.loss], graph)
    # An evaluation's fetches are made after its spec, and its graph may hold a train op that is never run.
    return Step.of(calling_estimator().metric_updates or find_update(graph), graph).with_losses()


def plan_graph(graph: Any, limits: Limits) -> bool:
    """Has the graph's steps planned within `limits`. Returns whether one Job does so, before the session is made."""
    caller = calling_estimator()
    if caller.is_export:
        return False
    set_limits(graph, limits)
    if caller.estimator is None and sessions.supervisor_of(graph) is None:
        return False
    job = Job.of(graph)
    if job.find_step is None and caller.spec is None:  # Inside a model_fn.
        job.find_step = lambda: step_of(graph, calling_estimator().spec)
        job.model = ModelFacts({"evaluate": "eval", "predict": "infer"}.get(caller.method, "train"))  # type: ignore[arg-type]
        job.report_dir = caller.report_dir
    return True


class JobHook(tf.train.SessionRunHook):
    """Joins the graph's Job, and writes its figures for TensorBoard after the first step."""

    def __init__(self, report_dir: Any = None) -> None:
        self._report_dir = None if report_dir is None else str(report_dir)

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
        self._summary_dir = caller.estimator.model_dir if writes and self._speaks else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._summary_dir and self._job.is_verified:
            values = [tf.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(self._job.report).items()]
            writer = tf.summary.FileWriterCache.get(self._summary_dir)
            writer.add_summary(tf.Summary(value=values), run_context.session.run(tf.train.get_global_step()))
            writer.flush()
            self._summary_dir = None

    def end(self, session: Any) -> None:
        if self._speaks and self._job.model.mode == "train":
            self._job.check_room()


class SwapHook(JobHook):
    """Keeps the step within the budget, and checks where it runs.

    Args:
        swap: The settings. Left out, they are built from the Gin bindings.
        train_op: The step, or a list of what is fetched in it. Left out, it is found by structure.
        report_dir: Where the report goes. Left out, it is `<model_dir>/mtflms` under an Estimator, and else nowhere.
    """

    def __init__(self, swap: SwapConfig | None = None, train_op: Any = None, report_dir: Any = None) -> None:
        super().__init__(report_dir)
        self._swap, self._train_op = checked(swap, SwapConfig, "swap"), train_op
        ask_for_exact_chunks_early()
        rank_cards.install()

    def begin(self) -> None:
        super().begin()
        job, graph = self._job, tf.get_default_graph()
        job.swaps, job.swap = True, self._swap or job.swap
        if self._train_op is not None:
            job.find_step = lambda: Step.of(self._train_op, graph).with_losses()


class PlacementHook(JobHook):
    """Checks where the step will run and where it did run, with or without a SwapHook.

    Args:
        placement: The settings. Left out, they are built from the Gin bindings.
        report_dir: As for SwapHook.
    """

    def __init__(self, placement: PlacementConfig | None = None, report_dir: Any = None) -> None:
        super().__init__(report_dir)
        self._placement = checked(placement, PlacementConfig, "placement")

    def begin(self) -> None:
        super().begin()
        self._job.placement = self._placement or self._job.placement
