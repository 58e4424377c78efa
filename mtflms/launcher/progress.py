"""Shows an Estimator's work: a bar while it trains, or a plain line now and then, and the folder of an export."""

from __future__ import annotations

import collections
import contextlib
import inspect
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from mtflms import patches
from mtflms.patches import Stock
from mtflms.report import history
from mtflms.report.model import ProgressPoint
from mtflms.runtime import journal
from mtflms.runtime.process import PROCESS
from mtflms.units import format_size

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10
_REPORT_SECONDS = 300  # Writing a large model's report can take a second.
_EXPORTED = "SavedModel written to: %s"


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Within this block, every Estimator that mtflms wraps shows its training and its exports."""
    arguments: dict[str, Any] = {}

    def train(stock: Stock, *args: Any, **kwargs: Any) -> tf.estimator.Estimator:
        nonlocal arguments
        arguments = inspect.signature(patches.ESTIMATOR_TRAIN.stock).bind(*args, **kwargs).arguments
        return stock(*args, **kwargs)

    def make_hook(spec: tf.estimator.EstimatorSpec, batch_size: int | None) -> ProgressHook:
        hook = ProgressHook(spec.loss, batch_size, arguments.get("steps"), arguments.get("max_steps"))
        cleanup.callback(hook.close)  # Estimator does not end the hooks of a run that raises.
        return hook

    with (
        contextlib.ExitStack() as cleanup,
        patches.ESTIMATOR_TRAIN.added(train),
        patches.ESTIMATOR_EXPORT_ALL.added(_export_and_log_folder),
        PROCESS.with_training_hook(make_hook),
    ):
        yield


def _export_and_log_folder(stock: Stock, *args: Any, **kwargs: Any) -> bytes:
    """Estimator logs the temporary folder that it exports to, and then renames that folder."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.msg != _EXPORTED

    logger = tf.get_logger()
    logger.addFilter(is_kept)
    try:
        folder = stock(*args, **kwargs)
    finally:
        logger.removeFilter(is_kept)
    logger.info(_EXPORTED, os.fsdecode(folder))
    return folder


class ProgressHook(tf.train.SessionRunHook):
    """Shows the step, the loss and the speed, and adds them to the report. `steps` and `max_steps` are `train`'s."""

    def __init__(self, loss: tf.Tensor, batch_size: int | None, steps: int | None, max_steps: int | None) -> None:
        self._loss, self._batch_size, self._steps, self._last_step = loss, batch_size, steps, max_steps
        self._bar: Progress | None = None
        self._counter: tf.Variable | None = None
        self._recent_losses: collections.deque[float] = collections.deque(maxlen=history.RECENT_BATCHES)
        self._unshown: list[tuple[float, float | None]] = []  # Each batch's loss and rate.
        self._unreported: list[ProgressPoint] = []
        self._step = self._first_step = self._reported_step = 0
        self._shown_at: float | None = None
        self._batch_ended_at: float | None = None
        self._reported_at = time.monotonic()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._report()
        self._counter = tf.train.get_global_step(session.graph)
        self._step = 0 if self._counter is None else int(session.run(self._counter))
        self._first_step = self._reported_step = self._step
        if self._steps is not None:
            self._last_step = self._step + self._steps

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._loss)  # Estimator fetches it anyway, so the step stays the same.

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        now, loss = time.monotonic(), float(np.mean(run_values.results))
        self._unshown.append(
            (loss, None if self._batch_ended_at is None else 1 / max(now - self._batch_ended_at, 1e-9))
        )
        self._recent_losses.append(loss)
        self._batch_ended_at = now
        pause = _BAR_SECONDS if self._bar else _LINE_SECONDS
        if self._shown_at is None or now - self._shown_at >= pause:
            self._show(run_context.session)
            if now - self._reported_at >= _REPORT_SECONDS:
                self._report()

    def end(self, session: tf.Session) -> None:
        if self._unshown:
            self._show(session)
        self.close()

    def close(self) -> None:
        self._take_points(self._step + len(self._unshown))  # After an error, the session cannot be asked.
        self._report()
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show(self, session: tf.Session) -> None:
        batches = len(self._unshown)
        # With accumulation the counter counts updates. A fetch within a step would race with it.
        self._take_points(self._step + batches if self._counter is None else int(session.run(self._counter)))
        now = self._batch_ended_at or 0.0  # The last line comes after the last save, which is no part of a step.
        figures = self._figures(batches, None if self._shown_at is None else now - self._shown_at)
        self._shown_at = now
        with contextlib.suppress(OSError, ValueError):  # A reader that went away is no reason to stop training.
            if not self._bar and sys.stderr.isatty():
                self._bar = self._start_bar()
            if self._bar:
                done = self._step - self._first_step
                self._bar.update(self._bar.task_ids[0], completed=done, description=figures, refresh=True)
            else:
                print(figures, file=sys.stderr, flush=True)

    def _take_points(self, step: int) -> None:
        """Spreads the batches since the last time over the steps up to this one."""
        for number, (loss, rate) in enumerate(self._unshown, 1):
            at = self._step + (step - self._step) * number // len(self._unshown)
            self._unreported.append(ProgressPoint(at, 1, loss, rate))
        self._unshown.clear()
        self._step = step

    def _report(self) -> None:
        if self._unreported:
            journal.add_progress(self._unreported, self._reported_step, self._batch_size)
        self._unreported, self._reported_step, self._reported_at = [], self._step, time.monotonic()

    def _figures(self, batches: int, seconds: float | None) -> str:
        """The speed is the mean since the last time. The first step is mostly set-up, and has none."""
        report = journal.latest_training()
        devices = report.devices if report else ()
        of_last = f"/{self._last_step}" if self._last_step else ""
        figures = [
            f"step {self._step}{of_last}",
            f"loss {history.loss_text(sum(self._recent_losses) / len(self._recent_losses))}",
        ]
        if seconds:
            rate = batches * (self._batch_size or 1) / seconds
            unit = "examples/s" if self._batch_size else "steps/s"
            label = " (emulated)" if any(device.emulated for device in devices) else ""
            figures.append(f"{rate:.{0 if rate >= 100 else 1 if rate >= 1 else 3}f} {unit}{label}")
        if peaks := [format_size(d.measured_peak_bytes) for d in devices if d.measured_peak_bytes is not None]:
            figures.append(f"peak {' + '.join(peaks)}")
        return "  ".join(figures)

    def _start_bar(self) -> Progress:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
        console = Console(file=sys.stderr, soft_wrap=True)
        bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, speed_estimate_period=600)
        bar.add_task("", total=self._last_step and max(self._last_step - self._first_step, 1))
        bar.start()
        console.show_cursor()  # Else a killed run would leave the shell without one.
        return bar
