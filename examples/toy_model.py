"""The model that most examples train: a deep stack of dense layers, whose activations outweigh its weights."""

import tensorflow.compat.v1 as tf

LAYERS, WIDTH, BATCH = 16, 64, 8192


def batch():
    """Random points, and a function of them to learn."""
    points = tf.random.normal([BATCH, WIDTH], seed=1)
    return points, tf.sin(points[:, :1])


def input_fn():
    return tf.data.Dataset.from_tensors(0).repeat().map(lambda _: batch())


def build(features, labels):
    """Returns the loss and the train op."""
    hidden = features
    for layer in range(LAYERS):
        weights = tf.get_variable(
            f"layer_{layer}", [WIDTH, WIDTH], initializer=tf.random_normal_initializer(0, 0.03, layer)
        )
        hidden += tf.tanh(tf.matmul(hidden, weights))
    loss = tf.losses.mean_squared_error(labels, tf.reduce_mean(hidden, axis=1, keepdims=True))
    return loss, tf.train.AdamOptimizer(0.003).minimize(loss, tf.train.get_or_create_global_step())


def model_fn(features, labels, mode):
    loss, train_op = build(features, labels)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
