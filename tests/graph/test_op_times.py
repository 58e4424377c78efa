"""The names of kernels' calls, their timing on a card, and the temporaries of a real card's kernels."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import config as determinism

from benchmarks import card_steps
from mtflms import DoesNotFitError, SwapConfig, softgpu
from mtflms.devices import calibration, cards, op_times, step_costs
from mtflms.graph.nodes import Node
from mtflms.graph.read.op_costs import Operand, work_of
from mtflms.planner.costs import ASSUMED_ROOFLINE, Cost
from mtflms.units import MIB
from tests.graph import models
from tests.graph.child import Child

child = Child("64MiB")
PLAIN = dataclasses.replace(ASSUMED_ROOFLINE, overlaps=False)


def read(make):
    def given(shape=(64, 64), dtype=tf.float32):
        return tf.placeholder(dtype, shape)

    with tf.Graph().as_default():
        return card_steps.read(card_steps.Training(list(make(given)), [], 1), "softgpu")


def calls_of(make):
    return sorted(op.work.call for op in read(make).reading.program.ops if op.work.call)


def timed(step, room_bytes=64 * MIB, roofline=PLAIN, **options):
    config = models.on_cards("0")
    arguments = (cards.open_cards("", config), [roofline], cards.Session("", config), room_bytes)
    with mock.patch.object(calibration, "cache_dir", Path.cwd), mock.patch.object(step_costs, "_LEFT_OUT_SHARE", -1):
        return step_costs.rooflines(step.reading.program, step.context.calls, *arguments, **options)[0]


@child.case
def names():
    def products(given):
        return [given() @ given(), given() @ given(), tf.matmul(given(), given(), True), given() @ given((64, 8))]

    return calls_of(lambda given: [*products(given), tf.reduce_sum(given(dtype=tf.float16), 1)])


def test_ops_share_a_name_only_if_they_do_the_same_work(names):
    assert names == [
        *["MatMul float32[64,64] float32[64,64]"] * 2,
        "MatMul float32[64,64] float32[64,64] transpose_a=True",
        "MatMul float32[64,64] float32[64,8]",
        "Sum float16[64,64] int32[]=[1]",
    ]


@child.cases(("one clock", "two clocks"))
def kinds(clocks):
    def make(given):
        variable = tf.Variable(tf.ones([64, 64]), use_resource=False)
        yield from (tf.assign_sub(variable, given()), tf.random.uniform([64, 64]), tf.exp(given()))
        yield tf.raw_ops.GatherV2(params=given((1, 64)), indices=given((99,), tf.int64), axis=0)
        yield tf.raw_ops.FloorDiv(x=given(dtype=tf.int64), y=given(dtype=tf.int64))
        yield tf.transpose(given(), given((2,), tf.int32))
        yield tf.pad(given((1, 8, 8, 8, 1)), [[0, 0], [1, 1], [0, 0], [0, 0], [0, 0]])
        yield tf.linalg.cholesky(given()) + tf.raw_ops.MatrixInverse(input=given())  # All ones have no inverse.

    step, is_real = read(lambda given: tf.set_random_seed(0) or make(given)), clocks == "two clocks"
    determinism.enable_op_determinism()
    try:
        roofline = timed(step, roofline=dataclasses.replace(PLAIN, overlaps=is_real))
    finally:
        determinism.disable_op_determinism()
    return {name.split()[0]: min(cost) for name, cost in roofline.timed.items()}


def test_what_changes_nothing_and_runs_on_stand_ins_is_timed(kinds):
    assert kinds.keys() >= {"RandomUniform", "Exp", "GatherV2", "FloorDiv"} and min(kinds.values()) > 0
    assert not kinds.keys() & {"AssignSub", "Transpose", "Pad"}


@child.case
def within_room():
    step = read(lambda given: [tf.exp(given((rows, 1024))) for rows in (64, 512, 768, 4096)])
    softgpu.reset()
    roofline = timed(step, 8 * MIB)
    return softgpu.stats().peak_bytes, len(roofline.timed), list(roofline.scaled)


def test_timing_stays_within_the_room_and_a_larger_op_is_estimated_from_its_like(within_room):
    peak_bytes, count, scaled = within_room
    assert 3 * MIB <= peak_bytes <= 8 * MIB and (count, scaled) == (3, ["Exp float32[4096,1024]"])


@child.case
def cached():
    """The seconds of the slightest of eight ops, each time that a card which takes so many is asked."""
    step = read(lambda given: [tf.exp(given((rows, 4096))) for rows in range(100, 108)])

    def taking(seconds, calls, *others):
        return dict.fromkeys(calls, Cost(seconds, seconds))

    found = []
    for seconds, afresh in (
        (4.0, False),
        (3.5, False),
        (9.0, False),
        (1.0, False),
        (9.0, True),
        (1e300, True),
        (9.0, False),
    ):
        with mock.patch.object(op_times, "measure", functools.partial(taking, seconds)):
            found.append(timed(step, afresh=afresh).timed["Exp float32[100,4096]"].card_seconds)
    return found


def test_times_are_kept_unless_the_card_was_busy_then_or_they_are_asked_for_afresh(cached):
    assert cached == [4.0, 4.0, 4.0, 1.0, 9.0, 1e300, 9.0]


@child.cases(("brief", "long"))
def traced_runs(kernels):
    with (
        mock.patch.object(op_times, "_AMPLE_SECONDS", 1e9 if kernels == "brief" else -1),
        mock.patch.object(op_times, "_traced", wraps=op_times._traced) as traced,
    ):
        return kernels, len(timed(read(lambda given: [tf.exp(given())])).timed), traced.call_count


def test_kernels_that_take_long_are_timed_once_after_their_warm_up(traced_runs):
    assert traced_runs in (["brief", 1, 4], ["long", 1, 2])


@child.cases(("1MiB", "16MiB"))
def refused(budget):
    with (
        mock.patch.object(op_times, "measure", wraps=op_times.measure) as measure,
        contextlib.suppress(DoesNotFitError),
    ):
        models.train(models.mlp, SwapConfig(budget))
        return budget, "trained", measure.called
    return budget, "refused", measure.called


def test_a_step_with_an_op_that_cannot_fit_is_refused_without_timing_any(refused):
    assert refused in (["1MiB", "refused", False], ["16MiB", "trained", True])


def operand(*shape, size=4):
    return Operand(shape, size * functools.reduce(int.__mul__, shape))


ROWS, HALF_ROWS, IMAGES = operand(32768, 512), operand(32768, 512, size=2), operand(32, 64, 64, 128)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "mib"),
    [
        ("Softmax", [ROWS], [ROWS], 128),
        ("LogSoftmax", [HALF_ROWS], [HALF_ROWS], 96),
        ("SoftmaxCrossEntropyWithLogits", [ROWS, ROWS], [operand(32768), ROWS], 64),
        ("TopKV2", [ROWS, operand(1)], [operand(32768, 8)] * 2, 320),
        ("TopKV2", [HALF_ROWS, operand(1)], [HALF_ROWS, ROWS], 160),
        ("AvgPoolGrad", [operand(4), operand(32, 32, 32, 128)], [IMAGES], 80),
        ("FusedBatchNormV3", [IMAGES, operand(128)], [IMAGES], 128),
        ("FusedBatchNormGradV3", [IMAGES, IMAGES, operand(128)], [IMAGES], 192),
    ],
)
def test_a_real_card_gets_room_for_the_temporaries_of_its_own_kernels(op_type, inputs, outputs, mib):
    real, software = (sum(work_of(Node("", op_type), inputs, outputs, own)[1]) for own in ("cudnn", "eigen"))
    assert software < real == mib * MIB
