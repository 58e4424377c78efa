"""Trains ResNet50 or a 3D U-Net as a user of IBM's Large Model Support would. benchmarks/vision.py runs it.

Arguments: the model, the interface, and for stock the size of the software card in MiB.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

from mtflms import softgpu
from mtflms.graph.read.convolutions import level_3_cache_bytes
from mtflms.units import MIB

STEPS = 2
RATE = 1e-3


def resnet50(keras: Any) -> tuple[Any, tuple[int, ...]]:
    return keras.applications.ResNet50(weights=None, classes=15), (20,)


def unet(keras: Any) -> tuple[Any, tuple[int, ...]]:
    """Three levels on volumes of 32 voxels a side. Each skip connection waits for the whole way down and up."""
    layers = keras.layers

    def block(x: Any, channels: int) -> Any:
        for _ in range(3):
            x = layers.LeakyReLU()(layers.BatchNormalization()(layers.Conv3D(channels, 3, padding="same")(x)))
        return x

    x = volumes = keras.Input((32, 32, 32, 1))
    skips = []
    for channels in (4, 8, 16):
        skips.append(block(x, channels))
        x = layers.MaxPooling3D()(skips[-1])
    x = block(x, 32)
    for channels in (16, 8, 4):
        x = block(layers.Concatenate()([layers.Conv3DTranspose(channels, 2, 2)(x), skips.pop()]), channels)
    # A software card's workspace is the size of this cache at any batch, and must not be most of the step.
    batch = max(4, level_3_cache_bytes() // MIB)
    return keras.Model(volumes, layers.Conv3D(2, 1, activation="softmax")(x)), (batch, 32, 32, 32)


def in_a_session(tf: Any, model: Any, batch: Any, weights: list[Any], interface: str) -> list[float]:
    images, labels = tf.placeholder(tf.float32, model.input_shape), tf.placeholder(tf.int64, [None])
    loss = tf.reduce_mean(tf.keras.losses.sparse_categorical_crossentropy(labels, model(images, training=True)))
    with tf.name_scope("optimizer"):
        train_op = tf.train.GradientDescentOptimizer(RATE).minimize(loss, var_list=model.trainable_weights)
    hooks = []
    if interface != "stock_session":
        from tensorflow_large_model_support import LMS, LMSSessionRunHook

        if interface == "hook":
            hooks.append(LMSSessionRunHook({"optimizer"}))
        else:
            LMS({"optimizer"}).run(tf.get_default_graph())
    with tf.train.SingularMonitoredSession(hooks) as session:
        loads = [variable.initializer for variable in model.weights]
        session.raw_session().run(loads, dict(zip((load.inputs[1] for load in loads), weights, strict=True)))
        return [session.run([loss, train_op], {images: batch[0], labels: batch[1]})[0] for _ in range(STEPS)]


def train(name: str, interface: str) -> list[float]:
    import tensorflow as tf

    callbacks = []
    if interface in ("stock_graph", "stock_session"):
        tf.compat.v1.disable_v2_behavior()
    elif interface == "switch":
        tf.config.experimental.set_lms_enabled(True)
    elif interface in ("callback_1", "callback_2"):
        from tensorflow_large_model_support import LMS, LMSKerasCallback

        callbacks.append(LMSKerasCallback() if interface == "callback_1" else LMS())
    model, label_shape = {"resnet50": resnet50, "unet": unet}[name](tf.keras)
    random = np.random.default_rng(0)
    weights = [_initial(variable, random) for variable in model.weights]
    images = random.standard_normal((label_shape[0], *model.input_shape[1:]), np.float32)
    batch = images, random.integers(0, model.output_shape[-1], label_shape)
    if interface in ("hook", "run", "stock_session"):
        return in_a_session(tf.compat.v1, model, batch, weights, interface)
    model.set_weights(weights)
    model.compile(tf.keras.optimizers.legacy.SGD(RATE), "sparse_categorical_crossentropy")
    batches = (batch for _ in range(STEPS + 1))
    return model.fit_generator(batches, 1, STEPS, verbose=0, callbacks=callbacks).history["loss"]


def _initial(variable: Any, random: Any) -> Any:
    """The same in every mode, which Keras's own initializers are not."""
    shape = variable.shape.as_list()
    if len(shape) > 1:
        return random.standard_normal(shape, np.float32) * np.float32(np.prod(shape[:-1]) ** -0.5)
    return np.full(shape, "gamma" in variable.name or "variance" in variable.name, np.float32)


if __name__ == "__main__":
    if sys.argv[2].startswith("stock"):
        softgpu.install([float(sys.argv[3])])
    losses = [float(loss) for loss in train(sys.argv[1], sys.argv[2])]
    stats = softgpu.stats()
    assert stats is not None
    print(json.dumps({"losses": losses, **stats._asdict()}))
