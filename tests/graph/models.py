"""Small plain TensorFlow models whose steps need about twice the budget, and two ways to train them."""

import contextlib
import gc

import numpy as np
import tensorflow.compat.v1 as tf

import mtflms
from mtflms import softgpu
from mtflms.runtime import journal
from tests.graph.runs import LARGE, SMALL, STEPS, counters, summary

BATCH, WIDTH, LAYERS = 4096, 64, 8  # An activation takes 1 MiB.
POINTS = np.random.default_rng(0).normal(size=(3, BATCH, 8)).astype(np.float32)


@contextlib.contextmanager
def behaviour(version):
    """Version 1 has ref variables and loops made of frames; version 2 has resource variables and functional loops."""
    if version == 1:
        tf.disable_resource_variables()
        tf.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.enable_resource_variables()
        tf.enable_control_flow_v2()


def on_cards(cards, **options):
    config = tf.ConfigProto(allow_soft_placement=True, **options)
    config.gpu_options.visible_device_list = cards
    config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    return config


def batches(skip=0):
    return tf.data.Dataset.from_tensor_slices({"points": POINTS}).repeat().skip(skip)


def next_points(dataset=None):
    with tf.device("/cpu:0"):
        return tf.data.make_one_shot_iterator(batches() if dataset is None else dataset).get_next()["points"]


def dense(x, width, name):
    initializer = tf.glorot_uniform_initializer(seed=sum(name.encode()))
    with tf.variable_scope(name):
        return tf.matmul(x, tf.get_variable("kernel", [int(x.shape[-1]), width], initializer=initializer))


def network(points, dropout=0.1, middle=lambda x: x):
    """Returns the loss and the outputs. `middle` is put between two layers."""
    x = dense(points, WIDTH, "first")
    for layer in range(LAYERS):
        with tf.name_scope(f"block_{layer}"):
            y = tf.tanh(dense(x, WIDTH, f"layer_{layer}"))
            x = x + 0.5 * (tf.nn.dropout(y, rate=dropout, seed=layer + 1) if dropout else y)
        if layer == LAYERS // 2:
            x = middle(x)
    outputs = dense(x, 8, "last")
    return tf.reduce_mean(tf.square(outputs - tf.sin(points))), outputs


def minimize(loss):
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return tf.train.MomentumOptimizer(0.01, 0.9).minimize(loss, tf.train.get_or_create_global_step())


def mlp(points=None, **options):
    loss, _ = network(next_points() if points is None else points, **options)
    return [minimize(loss), loss]


def measured(cards, run):
    """Calls `run`, which returns the results, with the cards' counters at zero."""
    gc.collect()  # A session that nothing has closed keeps its variables on the card.
    softgpu.reset()
    earlier = journal.latest()
    results = run()
    report = journal.latest()
    return {"results": results, "cards": counters(cards), "report": None if report is earlier else summary(report)}


def train(build, swap=None, placement=None, cards=None, feeds=None, config=None):
    """Trains `build()`, a train op and a loss, in a plain Session. With no `swap` the graph is stock's."""
    cards = cards or (SMALL if swap else LARGE)
    config = config or on_cards(cards)

    def run():
        with tf.Graph().as_default():
            fetches, initializer = build(), tf.global_variables_initializer()
            if swap:
                mtflms.rewrite(fetches, swap, placement, config)
            with tf.Session(config=config) as session:
                session.run(initializer)
                softgpu.reset()
                return [float(session.run(fetches, feeds)[1]) for _ in range(STEPS)]

    return measured(cards, run)


def model_fn(features, mode, params):
    training = mode == "train"
    loss, outputs = network(
        features["points"], params.get("dropout", 0.1) * training, params.get("middle", tf.identity)
    )
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"outputs": outputs})
    tf.summary.histogram("outputs", outputs)
    metrics = {"size": tf.metrics.mean(tf.abs(outputs))}
    return tf.estimator.EstimatorSpec(mode, None, loss, minimize(loss) if training else None, metrics)


def run_config(folder, cards):
    """With no `cards`, sessions get Estimator's default ConfigProto."""
    return tf.estimator.RunConfig(folder, session_config=on_cards(cards) if cards else None)


def estimator(folder, cards=SMALL, function=model_fn, **params):
    return tf.estimator.Estimator(function, config=run_config(folder, cards), params=params or None)


class Losses(tf.train.SessionRunHook):
    def __init__(self):
        self.values = []

    def after_create_session(self, session, coord):
        softgpu.reset()

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(run_context.original_args.fetches[1])

    def after_run(self, run_context, run_values):
        self.values.append(float(run_values.results))


def fit(model, hooks=(), cards=SMALL, steps=STEPS, skip=0):
    """Trains an Estimator."""

    def run():
        losses = Losses()
        model.train(lambda params=None: batches(skip), [losses, *hooks], steps)
        return losses.values

    return measured(cards, run)
