"""What it costs to reach the first step. Run as a program, it is one such start: `stock` or `mtflms`."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from mtflms import softgpu

TABLES = ("first_step",)

_CARD_MIB = {"stock": 2000, "mtflms": 160}
_PAIRS = 5


def first_step() -> list[list[str]]:
    """The medians of starts that are taken in turn."""

    def start(how: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", __name__, how, folder]
            return list(map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))

    pairs = [(start("stock"), start("mtflms")) for _ in range(_PAIRS)]
    rows = [["CPU seconds", "stock", "mtflms", "ratio"]]
    for at, name in enumerate(("the whole process", "after the imports")):
        stock, ours = (statistics.median(own[at] for own in side) for side in zip(*pairs, strict=True))
        ratio = statistics.median(second[at] / first[at] for first, second in pairs)
        rows.append([name, f"{stock:.1f}", f"{ours:.1f}", f"{ratio:.2f}"])
    return rows


def _start(how: str, folder: str) -> None:
    softgpu.install([_CARD_MIB[how]])
    import tensorflow.compat.v1 as tf

    import mtflms
    from benchmarks import workloads

    class Stop(tf.train.SessionRunHook):
        def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
            print(time.process_time(), time.process_time() - imported, flush=True)
            os._exit(0)

    tf.disable_v2_behavior()
    imported = time.process_time()
    estimator = tf.estimator.Estimator(workloads.model_fn(workloads.MINI, folder), folder)
    estimator = estimator if how == "stock" else mtflms.wrap_estimator(estimator)
    estimator.train(workloads.input_fn(workloads.MINI), [Stop()])


if __name__ == "__main__":
    _start(*sys.argv[1:])
