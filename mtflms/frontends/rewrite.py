"""The way in for a plain Session."""

from __future__ import annotations

import os

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.devices import options, ranks, tasks
from mtflms.devices.cards import Session
from mtflms.errors import ConfigError
from mtflms.frontends import session_runs, sessions
from mtflms.graph.capture.fetches import Fetches
from mtflms.report.model import Report
from mtflms.runtime.job import Job


def rewrite(
    fetches: object,
    swap: SwapConfig | None = None,
    placement: PlacementConfig | None = None,
    session_config: tf.ConfigProto | None = None,
    report_dir: str | os.PathLike[str] | None = None,
) -> Report:
    """Has the graph's sessions run `fetches` within the budget. Call it before the session is made.

    Args:
        fetches: What one step runs, such as `[train_op, loss]`.
        swap: Left out, it is built from the Gin bindings.
        placement: Likewise.
        session_config: The ConfigProto that the session will get. With it, the cards are measured. Without it, a budget
            in bytes leaves them unopened and assumes PCIe, and any other opens them as `tf.Session()` would.
        report_dir: Where the report's files go, now and again after the first step.

    Returns:
        The report of the plan. For a graph that has a plan already, that of the earlier plan.
    """
    step = Fetches.of(fetches)
    sessions.install()
    job = Job.of(step.graph)
    if job.declared is None:
        _require_local(step)
        job.swaps, job.swap = True, checked(swap, SwapConfig, "swap") or SwapConfig()
        job.placement = checked(placement, PlacementConfig, "placement")
        job.find_step, job.report_dir = lambda: step, None if report_dir is None else str(report_dir)
        if checked(session_config, tf.ConfigProto, "session_config") is None and job.swap._fixed_budget_bytes():
            session_runs.declare(job, None)
        else:
            if session_config is None:
                ranks.require_pinned(options.default_config())
            session_runs.declare(job, Session("", options.with_exact_chunks(sessions.as_it_will_run(session_config))))
    assert job.latest is not None
    return job.latest.report.value


def _require_local(step: Fetches) -> None:
    """There is no session yet, so a cluster's address is not known."""
    for task in sorted(map(tasks.task_of, {op.device for op in step.ops()})):
        if task and not task.startswith("/job:localhost/"):
            raise ConfigError(
                f"The step has ops in {task}, and mtflms.rewrite knows only this process's cards.",
                "Pass hooks=[mtflms.SwapHook(swap, fetches)] to MonitoredTrainingSession(master=...) instead.",
            )
