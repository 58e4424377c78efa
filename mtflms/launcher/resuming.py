"""Makes sure that a training run can resume, however it ends."""

from __future__ import annotations

import contextlib
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms import patches
from mtflms.patches import Stock
from mtflms.runtime.process import PROCESS


@contextlib.contextmanager
def kept_resumable() -> Iterator[None]:
    """Within this block Ctrl-C saves before it stops training, and a good checkpoint is never written over."""
    interruption = _Interruption()

    def train(stock: Stock, *args: Any, **kwargs: Any) -> tf.estimator.Estimator:
        try:
            result = stock(*args, **kwargs)
        finally:
            interruption.stop_listening()
        if interruption.is_asked:
            raise KeyboardInterrupt
        return result

    with (
        patches.SAVER_SAVE.added(_save_unless_saved),
        patches.ESTIMATOR_TRAIN.added(train),
        PROCESS.with_training_hook(lambda spec, batch_size: interruption),
    ):
        yield


def _save_unless_saved(stock: Stock, hook: tf.train.CheckpointSaverHook, session: tf.Session, step: int) -> bool:
    """Stock saves the step that it has just restored again, in place. A kill then leaves no checkpoint to read."""
    latest = tf.train.latest_checkpoint(hook._checkpoint_dir)
    if not latest or latest.rpartition("/")[2] != f"{hook._save_path.rpartition('/')[2]}-{step}":
        return stock(hook, session, step)
    _remove_unfinished_saves(hook._checkpoint_dir)
    for listener in hook._listeners:  # They count on this call: Estimator's evaluation skips its first.
        listener.before_save(session, step)
    return any([listener.after_save(session, step) for listener in hook._listeners])  # noqa: C419 (calls all)


def _remove_unfinished_saves(folder: str) -> None:
    """Mesh TF would take what a killed save left behind for a checkpoint, and try to evaluate it."""
    for name in tf.io.gfile.listdir(folder):
        if re.fullmatch(r"model\.ckpt-\d+_temp(_[0-9a-f]+)?/?", name):
            tf.io.gfile.rmtree(tf.io.gfile.join(folder, name))


class _Interruption(tf.train.SessionRunHook):
    """Turns the first Ctrl-C into a request to stop, which lets the saver's `end` run. The second one is Python's."""

    def __init__(self) -> None:
        self.is_asked = False

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        if self.is_asked:
            run_context.request_stop()

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        if (
            not self.is_asked
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, self._on_interrupt)

    def stop_listening(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_interrupt(self, number: int, frame: object) -> None:
        self.is_asked = True
        self.stop_listening()
        with contextlib.suppress(OSError, RuntimeError):  # The signal may come in the middle of another write.
            print("mtflms: saving a checkpoint, then stopping. Ctrl-C again stops at once.", file=sys.stderr)
