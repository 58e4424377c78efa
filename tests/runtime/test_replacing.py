"""A plan can be replaced between two steps with no trace in the results, and old plans are freed."""

import gc
import itertools

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

import mtflms
from mtflms import softgpu
from mtflms.runtime.plan import Plan
from mtflms.runtime.process import PROCESS
from tests.graph import models
from tests.graph.child import Child

child = Child("256MiB")
STEPS = 12
# A plan that recomputes, one that swaps, and none.
SWAPS = [
    mtflms.SwapConfig("12MiB", link_bandwidth="20MB/s"),
    mtflms.SwapConfig("9MiB", recompute=False),
    mtflms.SwapConfig(),
]


def _in_a_session(before_step):
    with tf.Graph().as_default():
        fetches = models.mlp()
        with tf.Session(config=models.on_cards("0")) as session:
            session.run(tf.global_variables_initializer())
            losses = [before_step() or float(session.run(fetches)[1]) for _ in range(STEPS)]
            return losses + [float(value.sum()) for value in session.run(tf.global_variables())]


def _in_a_function(before_step):
    tf2.random.set_seed(1)
    weights = [tf2.Variable(np.eye(8, 64, dtype="f")), *(tf2.Variable(np.eye(64, dtype="f")) for _ in range(8))]

    @tf2.function(autograph=False)
    def step(batches):
        x = next(batches)["points"]
        for weight in weights:
            x = tf.nn.dropout(tf.tanh(x @ weight), rate=0.1)
        loss = tf.reduce_mean(tf.square(x - 1))
        for weight, gradient in zip(weights, tf.gradients(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return loss

    batches = iter(models.batches())
    losses = [before_step() or float(step(batches)) for _ in range(STEPS)]
    return losses + [float(weight.numpy().sum()) for weight in weights]


def _held():
    """Plans, functions in the runtime, and bytes on the card."""
    gc.collect()
    plans = sum(isinstance(thing, Plan) for thing in gc.get_objects())
    return plans, len(context.context().list_function_names()), softgpu.stats().bytes_in_use


@child.case
def replaced():
    found = {train.__name__: {"stock": train(lambda: None)} for train in (_in_a_session, _in_a_function)}
    mtflms.enable()
    for train in (_in_a_session, _in_a_function):
        swaps, held, planned = itertools.cycle(SWAPS), [], []

        def replace(swaps=swaps, held=held):
            held.append(_held())
            mtflms.enable(next(swaps))

        with PROCESS.announcing_to(lambda question, planned=planned: planned.append(1)):
            found[train.__name__] |= {"ours": train(replace), "held": held, "plans": len(planned)}
    return found


@pytest.mark.parametrize("way", ["_in_a_session", "_in_a_function"])
def test_with_a_new_plan_in_every_step_the_losses_and_weights_are_stocks(replaced, way):
    assert replaced[way]["plans"] == STEPS
    assert replaced[way]["ours"] == pytest.approx(replaced[way]["stock"], rel=1e-4)


@pytest.mark.parametrize("way", ["_in_a_session", "_in_a_function"])
def test_nothing_piles_up(replaced, way):
    held = replaced[way]["held"]
    assert held[-len(SWAPS) :] == held[len(SWAPS) : 2 * len(SWAPS)]


@child.case
def many_shapes():
    """Batches of about one number of tokens, at ever greater lengths. Then one that is far larger."""
    mtflms.enable(mtflms.SwapConfig("12MiB"))
    planned, peaks = [], []
    with tf.Graph().as_default(), PROCESS.announcing_to(lambda question: planned.append(len(peaks))):
        points = tf.placeholder(tf.float32, [None, None, 8])
        fetches = models.mlp(tf.reshape(points, [-1, 8]))
        with tf.Session(config=models.on_cards("0")) as session:
            session.run(tf.global_variables_initializer())
            for rows, length in [*((models.BATCH // length, length) for length in range(20, 30)), (200, 30)]:
                softgpu.reset()
                session.run(fetches, {points: np.ones([rows, length, 8], "f")})
                peaks.append(softgpu.stats().peak_bytes)
    return planned, peaks


def test_a_plan_serves_each_shape_for_which_its_proof_holds(many_shapes):
    planned, peaks = many_shapes
    assert planned == [0, 10]
    assert max(peaks) <= 12 << 20


@child.cases(("12MiB", "200MiB"))
def taking_turns(budget):
    """Two plans, each with 4 MiB of constants. The second also returns a large tensor."""

    def train():
        gc.collect()
        with tf.Graph().as_default():
            table = tf.constant(np.random.default_rng(0).normal(size=(4, models.BATCH, models.WIDTH)), tf.float32)
            loss, outputs = models.network(models.next_points(), middle=lambda x: x + table[tf.argmax(x[0, :4])])
            fetches = itertools.cycle(
                [[update := models.minimize(loss), loss], [update, loss, tf.tile(outputs, [1, 8])]]
            )
            with tf.Session(config=models.on_cards("0")) as session:
                session.run(tf.global_variables_initializer())
                softgpu.reset()
                losses = [float(session.run(next(fetches))[1]) for _ in range(6)]
                return losses, softgpu.stats().peak_bytes, softgpu.stats().bytes_in_use

    mtflms.enable(mtflms.SwapConfig(enabled=False))
    stock, planned = train()[0], []
    mtflms.enable(mtflms.SwapConfig(budget))
    with PROCESS.announcing_to(planned.append):
        return budget, stock, *train(), len(planned)


def test_another_plans_constants_stay_on_the_card_only_if_the_budget_has_room(taking_turns):
    budget, stock, losses, peak_bytes, held_bytes, plans = taking_turns
    assert (losses, plans) == (pytest.approx(stock, rel=1e-4), 2)
    assert peak_bytes <= int(budget.removesuffix("MiB")) << 20
    assert held_bytes >> 22 == {"12MiB": 1, "200MiB": 2}[budget]
