"""Keras 3, which is `tf.keras` from TensorFlow 2.16 on, unless a program asks for Keras 2."""

import pytest

from tests import processes
from tests.compat.test_removed import HAS_ESTIMATOR


def _fit():
    import numpy as np
    import tensorflow as tf

    import mtflms
    from mtflms.runtime import journal

    def losses(width=64, rows=8192, **options):
        tf.keras.utils.set_random_seed(0)
        layers = (tf.keras.layers.Dense(width, "tanh") for _ in range(12))
        model = tf.keras.Sequential([tf.keras.Input((width,)), *layers])
        model.compile("adam", "mse", **options)
        data = np.random.default_rng(0).normal(size=(3 * rows - 1, width)).astype("f")
        return model.fit(data, data, batch_size=rows, epochs=2, shuffle=False, verbose=0).history["loss"]

    def both():
        """The second has 36 MiB of state."""
        return losses() + losses(512, 16, steps_per_execution=2)

    with tf.device("/cpu:0"):
        stock = both()
    mtflms.enable(mtflms.SwapConfig())
    return tf.keras.Model.__module__, stock, both(), journal.latest().action


@pytest.mark.skipif(HAS_ESTIMATOR, reason="this TensorFlow has Keras 2")
def test_fit_is_planned_and_has_the_losses_of_stock(tmp_path):
    module, stock, ours, action = processes.call(_fit, cards="20MiB", cwd=tmp_path, env={"TF_USE_LEGACY_KERAS": "0"})
    assert (module.partition(".")[0], action) == ("keras", "rewritten")
    assert ours == pytest.approx(stock, rel=1e-4)
