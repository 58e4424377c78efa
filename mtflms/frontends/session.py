"""The way in for a plain Session."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.devices import ranks
from mtflms.graph import session_options, sessions
from mtflms.graph.step import Step
from mtflms.report.model import Report
from mtflms.runtime.job import Job


def rewrite(
    fetches: Any,
    swap: SwapConfig | None = None,
    placement: PlacementConfig | None = None,
    session_config: Any = None,
    report_dir: Any = None,
) -> Report:
    """Rewrites the graph so that running `fetches` keeps within the budget. Call it before the session is made.

    Args:
        fetches: What one step runs, such as `[train_op, loss]`.
        swap: Left out, it is built from the Gin bindings.
        placement: Likewise.
        session_config: The ConfigProto that the session will get. With it, the cards are measured. Without it, a budget
            in bytes leaves them unopened and assumes PCIe, and any other opens them as `tf.Session()` would.
        report_dir: Where the report's files go, now and again after the first step.

    Returns:
        The report of the plan. For a graph that has been rewritten already, that of the earlier rewrite.
    """
    step = Step.of(fetches)
    job = Job.of(step.graph)
    if not job.is_prepared:
        ranks.require_local(step)
        job.swaps, job.swap = True, checked(swap, SwapConfig, "swap") or SwapConfig()
        job.placement = checked(placement, PlacementConfig, "placement")
        job.find_step, job.report_dir = lambda: step, None if report_dir is None else str(report_dir)
        if checked(session_config, tf.ConfigProto, "session_config") is None and job.swap._fixed_budget_bytes():
            job.prepare(None)
        else:
            if session_config is None:
                ranks.require_pinned(sessions.default_config())
            job.prepare(("", session_options.with_exact_chunks(session_config or sessions.default_config())))
    return job.report
