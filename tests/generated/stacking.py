"""Random models whose loops stack up entries between wide layers, which then need their memory in large pieces."""

import random

import tensorflow.compat.v1 as tf


def _scan(x, chance):
    inner = (width := int(x.shape[-1])) * chance.choice([1, 2, 5, 9])
    up, down = tf.get_variable("up", [width, inner]), tf.get_variable("down", [inner, width])
    return tf.scan(lambda state, own: tf.tanh(tf.tanh((state + own) @ up) @ down), x)


def _attention(x, chance):
    weight = tf.get_variable("weight", [int(x.shape[-1])] * 2)
    return tf.map_fn(lambda own: tf.nn.softmax(tf.matmul(own @ weight, own, transpose_b=True)) @ own, x)


def _lstm(x, chance):
    cell = tf.keras.layers.LSTMCell(int(x.shape[-1]))
    return tf.keras.layers.RNN(cell, return_sequences=True, time_major=True)(x)


def build(seed):
    """Returns the update and the loss."""
    chance, dense = random.Random(seed), tf.keras.layers.Dense
    trips, rows, width = (chance.choice(own) for own in ([6, 10, 17, 40, 70], [64, 150, 300], [32, 48, 96]))
    x = tf.random.stateless_normal([trips, max(32, rows // 3) if trips > 20 else rows, width], [1, 2])

    def widened(x):
        return dense(width * chance.choice([3, 8, 14, 25, 40]), activation="tanh")(x)

    for number in range(chance.choice([1, 1, 2])):
        for _ in range(chance.choice([0, 1, 1, 2])):
            x = dense(width)(widened(x))
        with tf.variable_scope(f"loop_{number}"):
            x = chance.choice([_scan, _attention, _lstm])(x, chance)
    narrows = chance.choice([False, False, True])
    x = dense(width, activation="tanh")(widened(x)) if narrows else widened(x)
    loss = tf.reduce_mean(x * x)
    return [tf.train.AdamOptimizer().minimize(loss), loss]
