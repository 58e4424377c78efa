"""A long run, and a run that is killed again and again. Run as a program, it is the small Estimator that both train."""

from __future__ import annotations

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.runtime import journal
from mtflms.units import MIB

CARD_MIB = 32
_WIDTH, _LAYERS, _KILLS, _STEPS = 512, 16, 20, 200


def _model_fn(features: Any, mode: str) -> Any:
    """Weights and slots take 48 MiB. `copy` follows the global step, so a checkpoint of half a step would show."""
    x = features
    for layer in range(_LAYERS):
        x += 0.1 * tf.tanh(x @ tf.get_variable(f"w{layer}", [_WIDTH, _WIDTH]))
    loss = tf.reduce_mean(x**2)
    update = tf.train.AdamOptimizer(1e-4).minimize(loss, tf.train.get_global_step())
    count = tf.get_variable("copy", [_WIDTH, _WIDTH], initializer=tf.zeros_initializer(), trainable=False)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=tf.group(update, count.assign_add(tf.ones_like(count))))


def _input_fn() -> Any:
    return tf.data.Dataset.from_tensors(np.random.default_rng(0).normal(size=(256, _WIDTH)).astype("f")).repeat()


def long_run(config: Any, card: int) -> list[list[str]]:
    samples = []

    class Sampler(tf.train.SessionRunHook):
        def before_run(self, run_context: Any) -> None:
            softgpu.reset()
            self.start = time.perf_counter()

        def after_run(self, run_context: Any, run_values: Any) -> None:
            seconds, stats = time.perf_counter() - self.start, softgpu.stats(card)
            resident_bytes = psutil.Process().memory_info().rss
            samples.append((stats.pinned_host_peak_bytes, resident_bytes, stats.peak_bytes, seconds))

    with tempfile.TemporaryDirectory() as folder:
        estimator = tf.estimator.Estimator(_model_fn, config=tf.estimator.RunConfig(folder, session_config=config))
        mtflms.wrap_estimator(estimator).train(_input_fn, [Sampler()], _STEPS)
    early, late = np.median(samples[5:25], axis=0), np.median(samples[-20:], axis=0)
    names = ("pinned host memory", "the process's resident memory", "the card's peak")
    rows = [[name, f"{early[n] / MIB:.1f}", f"{late[n] / MIB:.1f}"] for n, name in enumerate(names)]
    planned_bytes = journal.latest().devices[0].host_peak_bytes
    return [
        ["", "steps 6 to 25", "steps 181 to 200"],
        *rows,
        ["pinned memory / the plan's", f"{early[0] / planned_bytes:.2f}", f"{late[0] / planned_bytes:.2f}"],
        ["a step, ms", f"{early[3] * 1e3:.0f}", f"{late[3] * 1e3:.0f}"],
    ]


def kills() -> list[list[str]]:
    """Each run saves after every step. It is killed at a random moment, or every other time in the save after that."""
    chance, whole, during_save, step = random.Random(0), 0, 0, 0
    # The last run's sidecar may still be writing its report.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for number in range(_KILLS):
            command = [sys.executable, "-m", "mtflms", f"--softgpu={CARD_MIB}MiB", "run", __file__, folder]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while _saved_step(folder) <= step and process.poll() is None:
                    time.sleep(0.05)
                time.sleep(chance.uniform(0, 0.6))
                while number % 2 and not any(Path(folder).glob("*_temp")) and process.poll() is None:
                    time.sleep(0.001)
                has_resumed = process.poll() is None
                process.kill()
            during_save += any(Path(folder).glob("*_temp*"))
            step = _saved_step(folder)
            reader = tf.train.load_checkpoint(folder)
            values = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
            whole += has_resumed and values["global_step"] == step and bool((values["copy"] == step).all())
    return [
        ["kills", "during a save", "resumed, and left a whole checkpoint"],
        [str(_KILLS), str(during_save), str(whole)],
    ]


def _saved_step(folder: str) -> int:
    found = re.search(r"-(\d+)$", tf.train.latest_checkpoint(folder) or "")
    return int(found[1]) if found else 0


if __name__ == "__main__":
    tf.estimator.Estimator(_model_fn, config=tf.estimator.RunConfig(sys.argv[1], save_checkpoints_steps=1)).train(
        _input_fn
    )
