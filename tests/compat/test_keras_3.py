"""Keras 3, which is `tf.keras` from TensorFlow 2.16 on, unless a program asks for Keras 2."""

import pytest

from tests import processes
from tests.compat.test_removed import HAS_ESTIMATOR


def _fit():
    import numpy as np
    import tensorflow as tf

    import mtflms
    from mtflms.runtime import journal

    def losses():
        tf.keras.utils.set_random_seed(0)
        model = tf.keras.Sequential([tf.keras.Input((64,)), *(tf.keras.layers.Dense(64, "tanh") for _ in range(12))])
        model.compile("adam", "mse")
        rows = np.random.default_rng(0).normal(size=(8192, 64)).astype("f")
        return model.fit(rows, rows, batch_size=len(rows), epochs=3, shuffle=False, verbose=0).history["loss"]

    with tf.device("/cpu:0"):
        stock = losses()
    mtflms.enable(mtflms.SwapConfig())
    return tf.keras.Model.__module__, stock, losses(), journal.latest().action


@pytest.mark.skipif(HAS_ESTIMATOR, reason="this TensorFlow has Keras 2")
def test_fit_is_planned_and_has_the_losses_of_stock(tmp_path):
    module, stock, ours, action = processes.call(_fit, cards="20MiB", cwd=tmp_path, env={"TF_USE_LEGACY_KERAS": "0"})
    assert (module.partition(".")[0], action) == ("keras", "rewritten")
    assert ours == pytest.approx(stock, rel=1e-4)
