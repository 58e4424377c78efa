"""Grappler, mixed precision and XLA: what the program asks for is kept, and none of it can undo a plan."""

import collections
import contextlib
import os
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.compiler.xla.jit import experimental_jit_scope

import mtflms
from mtflms.devices.cards import Card
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.pipeline.prepare import Preparation
from tests import processes
from tests.graph import models, runs
from tests.graph.child import Child

child = Child("256MiB")  # Large, so that a plan that is undone still runs.
SWAP = mtflms.SwapConfig(runs.BUDGET_BYTES, offload_state=False)
FORMS = {"exp(x) - 1": lambda x: tf.exp(x) - 1, "log(1 + x)": lambda x: tf.log(1 + x * x), "sums": lambda x: x + x + x}


def _deep(form, scope=contextlib.nullcontext):
    x = models.dense(models.next_points(), models.WIDTH, "first")
    for layer in range(10):
        y = models.dense(x, models.WIDTH, f"layer_{layer}")
        with scope():
            x = 0.5 * form(tf.tanh(y))
    loss = tf.reduce_mean(tf.square(x - 0.5))
    return [models.minimize(loss), loss]


@child.cases([*FORMS, "jit_scope", "global_jit_level", "TF_XLA_FLAGS"])
def rewritten(name):
    config, form, scope = models.on_cards("0"), FORMS.get(name, tf.nn.swish), contextlib.nullcontext
    stock = models.train(lambda: _deep(form), cards="0")
    if name == "global_jit_level":
        config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_2
    scope = experimental_jit_scope if name == "jit_scope" else scope
    with mock.patch.dict(os.environ, {name: "--tf_xla_auto_jit=2"} if name == "TF_XLA_FLAGS" else {}):
        ours = models.train(lambda: _deep(form, scope), SWAP, cards="0", config=config)
    return {"stock": stock, "ours": ours, "asks_for_xla": name not in FORMS}


def test_it_trains_as_stock_does_within_the_budget(rewritten):
    stock, ours = rewritten["stock"], rewritten["ours"]
    assert ours["results"] == pytest.approx(stock["results"], rel=1e-4)
    assert ours["cards"][0]["peak_bytes"] <= runs.BUDGET_BYTES < stock["cards"][0]["peak_bytes"]
    assert runs.alarms(ours["report"]) == []
    assert ("fusions" in [own["name"] for own in ours["report"]["devices"][0]["passes"]]) == rewritten["asks_for_xla"]


def _products_and_losses(swap):
    config = models.on_cards("0")
    config.graph_options.rewrite_options.auto_mixed_precision = RewriterConfig.ON
    with tf.Graph().as_default():
        fetches, metadata = models.mlp(), tf.RunMetadata()
        initializer = tf.global_variables_initializer()
        report = swap and mtflms.rewrite(fetches, swap, session_config=config)
        with tf.Session(config=config) as session:
            session.run(initializer)
            options = tf.RunOptions(output_partition_graphs=True)
            losses = [float(session.run(fetches, None, options, metadata)[1]) for _ in range(3)]
    nodes = (node for graph in metadata.partition_graphs for node in graph.node)
    types = (tf.as_dtype(n.attr["T"].type).name for n in nodes if "MatMul" in n.op and "/again/" not in n.name)
    return {"products": collections.Counter(types), "losses": losses, "action": report and report.action}


@child.case
def mixed():
    swaps = {"stock": None, "rewritten": mtflms.SwapConfig("10MiB"), "left_alone": mtflms.SwapConfig()}
    return {name: _products_and_losses(swap) for name, swap in swaps.items()}


@pytest.mark.parametrize("action", ["rewritten", "left_alone"])
def test_mixed_precision_gives_stocks_products_and_losses(mixed, action):
    stock, ours = mixed["stock"], mixed[action]
    assert ours["action"] == action
    assert ours["products"] == stock["products"] == {"float16": 3 * (models.LAYERS + 2) - 1}
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)


@child.case
def in_the_pipeline():
    """Only Grappler makes exp(x) - 1 anything but 0 for so small an x."""

    def run(swap):
        with tf.Graph().as_default():
            numbers = tf.data.Dataset.from_tensors(np.float32(1e-10)).map(lambda x: tf.exp(x) - 1)
            with tf.device("/cpu:0"):
                first, small = tf.data.make_one_shot_iterator(numbers).get_next(), tf.Variable(1e-10)
            fetches, second = models.mlp(), tf.exp(small) - 1
            if swap:
                mtflms.rewrite(fetches, swap)
            with tf.Session(config=models.on_cards("0")) as session:
                session.run(small.initializer)
                return [float(session.run(first)), float(session.run(second))]

    return run(None), run(SWAP)


def test_an_input_pipeline_and_a_run_with_no_plan_are_optimized_as_in_stock(in_the_pipeline):
    stock, ours = in_the_pipeline
    assert ours == stock
    assert min(stock) > 0


def layouts():
    """In a process with no software card, which has the layout pass switched off."""
    with tf.Graph().as_default() as graph:
        images, weights = tf.random.normal([2, 16, 16, 8]), tf.get_variable("weights", [3, 3, 8, 8])
        loss = tf.reduce_mean(tf.nn.conv2d(tf.nn.conv2d(images, weights, 1, "SAME"), weights, 1, "SAME"))
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    found = []
    for choice in (RewriterConfig.DEFAULT, RewriterConfig.OFF):
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.layout_optimizer = choice
        preparation = Preparation([Card("/job:localhost/replica:0/task:0/device:GPU:0", 1 << 30)], config, "draws")
        step = preparation.for_a_plan(SessionGraph(graph, preparation.names).capture([update], [loss], None), {})
        found.append(sorted({n.attrs["data_format"].s.decode() for n in step.nodes.values() if "Conv2D" in n.op}))
    return found


def test_convolutions_get_the_layout_that_grappler_chooses_for_the_card():
    assert processes.call(layouts) == [["NCHW"], ["NHWC"]]
