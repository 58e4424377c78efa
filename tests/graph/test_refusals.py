"""A refusal says what is in the way, and what it offers trains. What stock fits is not refused."""

import re

import tensorflow.compat.v1 as tf

import mtflms
from mtflms.units import MIB
from tests.graph import models, runs
from tests.graph.child import Child, refusal
from tests.graph.compared import compared

child = Child(runs.CARDS)


def _attention(batch=16, length=256, dtype=tf.float32, width=32):
    with tf.device("/cpu:0"):
        tokens = tf.data.make_one_shot_iterator(
            tf.data.Dataset.from_tensors(tf.ones([batch, length], tf.int32)).repeat()
        )
    x = tf.gather(tf.get_variable("table", [50, width], dtype), tokens.get_next())
    scores = tf.matmul(x @ tf.get_variable("w", [width, width], dtype), x, transpose_b=True)
    x = tf.nn.softmax(tf.reverse(scores, [2])) @ x  # No slice can be had of what is reversed.
    loss = tf.reduce_mean(x**2)
    return [tf.train.GradientDescentOptimizer(0.1).minimize(loss), loss]


TOO_LARGE = {
    "batch": {"batch": 48},
    "length": {"batch": 2, "length": 2048},
    "format": {"batch": 1, "length": 2, "width": 1536},
}


@child.cases(TOO_LARGE)
def offered(name):
    sizes = TOO_LARGE[name]
    error = refusal(models.train, lambda: _attention(**sizes), mtflms.SwapConfig())
    offer = error["fix"].splitlines()[-1]
    found = {key: re.search(text, offer) for key, text in (("batch", r"(\d+) example"), ("length", r"length of (\d+)"))}
    sizes = sizes | {key: int(own[1]) for key, own in found.items() if own}
    sizes |= {"dtype": tf.float16} if "16 bits" in offer else {}
    trained = models.train(lambda: _attention(**sizes), mtflms.SwapConfig())
    return name, error["message"], offer, trained["cards"][0]


def test_what_a_refusal_offers_trains(offered):
    name, _, offer, card = offered
    assert {"batch": "(now 48)", "length": "(now 2048)", "format": "16 bits"}[name] in offer
    assert (card["memory_wait_ns"], card["kernels"] > 0) == (0, True)


def test_a_refusal_has_the_op_its_shapes_and_the_rest_of_the_smallest_card(offered):
    name, message, _, _ = offered
    shape = {"batch": "[48, 256, 256]", "length": "[2, 2048, 2048]", "format": "[1536, 1536]"}[name]
    assert re.search(
        rf"\(\w+ of .*float32{re.escape(shape)}.*\) needs .* at once\. Beside it are .* of margin", message
    )


@child.case
def in_place():
    """These kernels write over their input, which no plan counts on. So stock holds one tensor, and a plan two."""

    def build():
        x = tf.fill([2560, 1024], tf.reduce_sum(tf.ones([1, 4]) @ tf.get_variable("w", initializer=tf.ones([4, 4]))))
        return [tf.get_variable("total", initializer=0.0).assign_add(tf.reduce_mean(tf.atan(tf.asinh(x))))]

    return compared(build)


def test_a_step_that_only_stock_fits_runs_as_in_stock(in_place):
    assert 8 * MIB < in_place["stock_peak_bytes"] < 12 * MIB
    assert (in_place["report"]["action"], in_place["error"]["total"]) == ("left_alone", 0)
    assert in_place["moved"]["total"] > 0
