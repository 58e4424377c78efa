"""Goes on from the last checkpoint, with a wider margin, when a card has less room than the plan assumed.

MonitoredSession runs no `end` hook after an error, so the half-updated step is never saved.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator import estimator as estimator_lib

from mtflms.errors import DoesNotFitError
from mtflms.files import write_atomically
from mtflms.findings import Finding, gin_flag
from mtflms.planner.fit import MARGIN_SHARE
from mtflms.report.model import Report
from mtflms.runtime import failures, journal
from mtflms.units import size_to_paste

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


@functools.cache
def install() -> None:
    """Only an error that a wrapper's Job has marked is caught, so other Estimators train as before."""
    stock = estimator_lib.Estimator._train_model

    @functools.wraps(stock)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        while True:
            first_step = estimator_lib._load_global_step_from_checkpoint_dir(self.model_dir)
            try:
                return stock(self, *args, **kwargs)
            except tf.errors.OpError as error:
                job = getattr(error, "mtflms_job", None)
                if job is None or not job.is_wrapped or job.model.mode != "train":
                    raise
                report_dir, finding, reached = job.report_dir, job.report.findings[0], first_step + job.steps_run
                del job, error  # Nothing may keep the failed session's memory.
            _widen(report_dir, finding, reached, estimator_lib._load_global_step_from_checkpoint_dir(self.model_dir))

    estimator_lib.Estimator._train_model = train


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
