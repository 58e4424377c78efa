"""Shows an Estimator's work: a bar while it trains, or a plain line now and then, and the folder of an export."""

from __future__ import annotations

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
from mtflms.runtime import journal
from mtflms.runtime.process import PROCESS
from mtflms.units import format_size

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10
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
    """Shows the step, the loss and the speed. `steps` and `max_steps` are those of `train`."""

    def __init__(self, loss: tf.Tensor, batch_size: int | None, steps: int | None, max_steps: int | None) -> None:
        self._loss, self._batch_size, self._steps, self._last_step = loss, batch_size, steps, max_steps
        self._bar: Progress | None = None
        self._counter: tf.Variable | None = None
        self._losses: list[float] = []
        self._step = self._first_step = 0
        self._shown_at: float | None = None

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._counter = tf.train.get_global_step(session.graph)
        self._step = self._first_step = 0 if self._counter is None else int(session.run(self._counter))
        if self._steps is not None:
            self._last_step = self._step + self._steps

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._loss)  # Estimator fetches it anyway, so the step stays the same.

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        self._step += 1
        self._losses.append(float(np.mean(run_values.results)))
        pause = _BAR_SECONDS if self._bar else _LINE_SECONDS
        if self._shown_at is None or time.monotonic() - self._shown_at >= pause:
            self._show(run_context.session)

    def end(self, session: tf.Session) -> None:
        if self._losses:
            self._show(session)
        self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show(self, session: tf.Session) -> None:
        if self._counter is not None:  # With accumulation it counts updates. A fetch within a step would race with it.
            self._step = int(session.run(self._counter))
        now = time.monotonic()
        figures = self._figures(None if self._shown_at is None else now - self._shown_at)
        self._losses.clear()
        self._shown_at = now
        with contextlib.suppress(OSError, ValueError):  # A reader that went away is no reason to stop training.
            if not self._bar and sys.stderr.isatty():
                self._bar = self._start_bar()
            if self._bar:
                done = self._step - self._first_step
                self._bar.update(self._bar.task_ids[0], completed=done, description=figures, refresh=True)
            else:
                print(figures, file=sys.stderr, flush=True)

    def _figures(self, seconds: float | None) -> str:
        """The loss and the speed are means since the last time. The first step is mostly set-up, and has no speed."""
        report = journal.latest()
        devices = report.devices if report else ()
        of_last = f"/{self._last_step}" if self._last_step else ""
        figures = [f"step {self._step}{of_last}", f"loss {np.mean(self._losses):.4g}"]
        if seconds:
            rate = len(self._losses) * (self._batch_size or 1) / seconds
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
