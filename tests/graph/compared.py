"""Trains a graph with stock on the large card and with a plan on the small one, and compares every variable."""

import gc

import numpy as np
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.runtime import journal
from tests.graph import models, runs


def _changes(build, swap, steps):
    config = models.on_cards(runs.SMALL if swap else runs.LARGE)
    with tf.Graph().as_default():
        fetches, variables = build(), {variable.op.name: variable for variable in tf.global_variables()}
        initializer = tf.global_variables_initializer()
        if swap:
            mtflms.rewrite(fetches, swap, session_config=config)
        gc.collect()
        softgpu.reset()
        with tf.Session(config=config) as session:
            session.run(initializer)
            first = {name: np.array(value) for name, value in session.run(variables).items()}
            for _ in range(steps):
                session.run(fetches)
            return {name: value - first[name] for name, value in session.run(variables).items()}


def compared(build, swap=None, steps=3):
    stock, stock_peak = _changes(build, None, steps), softgpu.stats(int(runs.LARGE)).peak_bytes
    ours = _changes(build, swap or mtflms.SwapConfig(), steps)
    return {
        "report": runs.summary(journal.latest()),
        "stock_peak_bytes": stock_peak,
        "card": softgpu.stats(int(runs.SMALL))._asdict(),
        "moved": {name: float(np.abs(own).max()) for name, own in stock.items()},
        "error": {name: float(np.abs(ours[name] - own).max()) for name, own in stock.items()},
    }


def assert_all_move_as_in_stock(found):
    assert found["report"]["action"] == "rewritten"
    assert min(found["moved"].values()) > 0
    assert not {name for name, error in found["error"].items() if not error <= 1e-4 * found["moved"][name] + 1e-7}
