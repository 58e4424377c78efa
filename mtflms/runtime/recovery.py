"""Goes on from the last checkpoint, with a wider margin, when a card has less room than the plan assumed.

MonitoredSession runs no `end` hook after an error, so the half-updated step is never saved.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator import estimator as estimator_lib

from mtflms import patches
from mtflms.errors import DoesNotFitError
from mtflms.files import write_atomically
from mtflms.findings import Finding, gin_flag
from mtflms.planner.fit import MARGIN_SHARE
from mtflms.report.model import Report
from mtflms.runtime import failures, journal
from mtflms.runtime.job import Job
from mtflms.units import size_to_paste

if TYPE_CHECKING:
    from mtflms.runtime.plan import Plan

_WIDER_MARGINS = (0.18, 0.33, 0.5)
_CARD_FULL = re.compile(r"by allocator GPU_\d|by allocator gpu_async|failed to allocate memory")
_FILE = "margin.json"
_margins: dict[str, float] = {}  # By report folder, which need not be writable.


def margin_share(report_dir: str | None) -> float:
    """The share of the budget to leave free: the usual one, or the one that an earlier run here needed."""
    if report_dir is None:
        return MARGIN_SHARE
    try:
        with (Path(report_dir) / _FILE).open("rb") as file:
            stored = json.loads(file.read(1024))["margin_share"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        stored = None
    is_sound = isinstance(stored, float) and MARGIN_SHARE <= stored <= _WIDER_MARGINS[-1]
    return _margins.get(report_dir) or (stored if is_sound and stored else MARGIN_SHARE)


def remember_margin(report_dir: str | None) -> None:
    """Call it once a step has run. A margin that was only tried is not kept."""
    if report_dir in _margins:
        with contextlib.suppress(OSError):
            write_atomically(Path(report_dir) / _FILE, json.dumps({"margin_share": _margins[report_dir]}))
            del _margins[report_dir]


def budget_to_try(report: Report) -> str:
    """The flag for a run that has found less room than its budget."""
    budget_bytes = min(device.budget_bytes for device in report.devices if device.budget_bytes)
    return gin_flag("SwapConfig.budget", size_to_paste(0.8 * budget_bytes))


def is_card_full(error: Exception) -> bool:
    text = getattr(error, "message", "")
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return bool(_CARD_FULL.search(text))  # A full disk and a full host raise the same class.
    return isinstance(error, tf.errors.InternalError) and "Dst tensor is not initialized" in text


def advise(error: tf.errors.OpError, job: Job, plan: Plan) -> None:
    """If a card is full, the error gains the budget to try. It keeps its type, for programs that catch it."""
    report = plan.report
    if not (plan.swap and plan.swap.enabled and plan.hardware.cards and is_card_full(error)):
        return
    fix, message = budget_to_try(report.value), "The card had less room than the plan's budget."
    finding = Finding("device_oom", "fatal", message, fix)
    report.set(findings=(finding, *report.value.findings))
    report.publish()
    error._message += f"\nmtflms: {message} Try {fix}"
    if job.is_wrapped and job.model.mode == "train":
        error.mtflms_failure = (job.report_dir, finding, job.steps_run)


def install() -> None:
    patches.ESTIMATOR_TRAIN_MODEL.add(_train_until_it_fits)


def _train_until_it_fits(
    stock: Callable[..., object], estimator: tf.estimator.Estimator, *args: Any, **kwargs: Any
) -> object:
    """Only an error that `advise` has marked is caught, so other Estimators train as before."""
    while True:
        first_step = estimator_lib._load_global_step_from_checkpoint_dir(estimator.model_dir)
        try:
            return stock(estimator, *args, **kwargs)
        except tf.errors.OpError as error:  # Nothing may keep it, and with it the failed session's memory.
            if not hasattr(error, "mtflms_failure"):
                raise
            report_dir, finding, steps_run = error.mtflms_failure
        saved_step = estimator_lib._load_global_step_from_checkpoint_dir(estimator.model_dir)
        _widen(report_dir, finding, first_step + steps_run, saved_step)


def _widen(report_dir: str, finding: Finding, reached: int, saved: int) -> None:
    margin = margin_share(report_dir)
    wider = next((share for share in _WIDER_MARGINS if share > margin), None)
    if wider is None:
        _margins.pop(report_dir, None)
        message = f"The card ran out of memory even with {margin:.0%} of the budget left free. Something else fills it."
        error = DoesNotFitError(
            message, f"See what holds the card with `mtflms doctor`, or try {finding.fix}", code="device_oom"
        )
        failures.publish(error, report_dir, "train")
        raise error from None
    _margins[report_dir] = wider
    journal.note(
        Finding(
            "oom_recovered",
            "warning",
            f"The card ran out of memory after step {reached}. Planning again with {wider:.0%} of the budget "
            f"left free, from the checkpoint of step {saved}. Steps lost: {reached - saved}. "
            "The input restarts from its beginning.",
            f"Nothing, unless the card has room again: then delete {Path(report_dir) / _FILE}",
        )
    )
