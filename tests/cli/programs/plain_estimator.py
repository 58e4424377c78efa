"""A program that knows nothing of mtflms: a dense or a convolutional Estimator, with batches of unknown size."""

import argparse
import json

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["dense", "conv"])
parser.add_argument("--model_dir")
args = parser.parse_args()
BATCH, SHAPE = (4096, (16,)) if args.kind == "dense" else (64, (48, 48, 3))


def input_fn():
    inputs = np.random.default_rng(0).normal(size=(BATCH * 5 // 2, *SHAPE)).astype("float32")
    labels = (inputs.reshape(len(inputs), -1)[:, 0] > 0).astype("int32")
    return tf.data.Dataset.from_tensor_slices(({"x": inputs}, labels)).shuffle(100).batch(BATCH)


def model_fn(features, labels, mode):
    x, training = features["x"], mode == tf.estimator.ModeKeys.TRAIN
    if args.kind == "dense":
        for _ in range(20):
            x = v1.layers.dense(x, 128, tf.nn.relu, kernel_initializer="he_normal")
            x = v1.layers.dropout(x, 0.05, training=training)
    else:
        for _ in range(20):
            x = v1.layers.conv2d(x, 8, 3, padding="same", use_bias=False)
            x = tf.nn.relu(v1.layers.batch_normalization(x, training=training))
        x = v1.layers.flatten(v1.layers.max_pooling2d(x, 4, 4))
    logits = v1.layers.dense(x, 2)
    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    if not training:
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
        train_op = v1.train.MomentumOptimizer(0.001, 0.9).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


estimator = tf.estimator.Estimator(model_fn, args.model_dir, tf.estimator.RunConfig(tf_random_seed=1))
metrics, _ = tf.estimator.train_and_evaluate(
    estimator, tf.estimator.TrainSpec(input_fn, max_steps=3), tf.estimator.EvalSpec(input_fn, steps=1)
)
print(json.dumps({name: float(value) for name, value in metrics.items()}))
