"""Plain TensorFlow graphs: variables of both kinds, branches, batch norm, and shapes that the graph leaves open."""

import functools

import tensorflow.compat.v1 as tf

import mtflms
from tests.graph import models, runs
from tests.graph.child import Child, refusal

child = Child(runs.CARDS)


def _branches(x):
    def on_even_steps():
        return tf.tanh(tf.matmul(x, kernel))

    kernel = tf.get_variable("branch", [models.WIDTH] * 2, initializer=tf.glorot_uniform_initializer(seed=1))
    return tf.cond(tf.equal(tf.train.get_or_create_global_step() % 2, 0), on_even_steps, lambda: 0.5 * x)


def _batch_norm(x, training=True):
    images = tf.layers.batch_normalization(tf.reshape(x, [-1, 8, 8, models.WIDTH]), training=training, momentum=0.5)
    return tf.reshape(images, x.shape)


def _switched_batch_norm(x):
    """Two steps in three train the statistics, and the third reads them."""
    return _batch_norm(x, tf.train.get_or_create_global_step() % 3 < 2)


def _rebatched():
    return models.mlp(models.next_points(models.batches().unbatch().batch(models.BATCH).prefetch(1)))


def _generated():
    points = tf.data.Dataset.from_generator(
        lambda: ({"points": batch} for batch in models.POINTS), {"points": tf.float32}, {"points": [None, 8]}
    )
    return models.mlp(models.next_points(points.repeat()))


def _fed():
    return models.mlp(tf.placeholder(tf.float32, [None, 8], "points"))


FEEDS = {"points:0": models.POINTS[0]}
# What builds the step, the version of TensorFlow's behaviour, and the settings.
MODELS = {
    "ref variables": (models.mlp, 1, {}),
    "resource variables": (models.mlp, 2, {}),
    "swaps alone": (models.mlp, 2, {"recompute": False}),
    "cond of switches": (functools.partial(models.mlp, middle=_branches), 1, {}),
    "functional cond": (functools.partial(models.mlp, middle=_branches), 2, {}),
    "batch norm": (functools.partial(models.mlp, middle=_batch_norm), 1, {}),
    "batch norm in a cond of switches": (functools.partial(models.mlp, middle=_switched_batch_norm), 1, {}),
    "batch norm in a functional cond": (functools.partial(models.mlp, middle=_switched_batch_norm), 2, {}),
    "batch size from the pipeline": (_rebatched, 2, {}),
    "batch size of a generator": (_generated, 1, {"shapes": {"IteratorGetNext": [models.BATCH, 8]}}),
    "batch size of a placeholder": (_fed, 2, {"shapes": {"points": [models.BATCH, 8]}}),
}


@child.cases(MODELS)
def pair(name):
    build, version, settings = MODELS[name]
    feeds = FEEDS if build is _fed else None
    with models.behaviour(version):
        swap = mtflms.SwapConfig(offload_state=False, **settings)
        return {"stock": models.train(build, feeds=feeds), "ours": models.train(build, swap, feeds=feeds)}


class TestEachModel(runs.FitsAndAgrees):
    pass


@child.cases(["sizes are numbers", "sizes are Dimensions"])
def open_shape(form):
    if form.endswith("Dimensions"):
        tf.disable_v2_tensorshape()
    try:
        return refusal(models.train, _fed, mtflms.SwapConfig(), feeds=FEEDS)
    finally:
        tf.enable_v2_tensorshape()


def test_a_dimension_that_nothing_gives_is_asked_for(open_shape):
    assert (open_shape["type"], open_shape["code"]) == ("ConfigError", "unknown_shape")
    assert "SwapConfig.shapes={'points:0': [N, 8]}" in open_shape["fix"]


WRONG_SHAPES = {"no input": {"pints": [4, 8]}, "but the graph says": {"points": [4, 9]}}


@child.cases(WRONG_SHAPES)
def wrong_shape(words):
    return words, refusal(models.train, _fed, mtflms.SwapConfig(shapes=WRONG_SHAPES[words]), feeds=FEEDS)


def test_a_wrong_shape_is_bad_input(wrong_shape):
    words, error = wrong_shape
    assert error["type"] == "ConfigError"
    assert words in error["message"]
