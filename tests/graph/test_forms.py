"""The passes that need shapes, on seeded random sequence models: every form gives stock's results on the CPU."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mtflms.config import SwapConfig
from mtflms.devices import xla_buffers
from mtflms.devices.cards import Card, Session
from mtflms.devices.options import OwnGraph
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.control_flow import Conditions
from mtflms.graph.ibm_options import Limits
from mtflms.graph.nodes import behind, needed_by, producer
from mtflms.graph.op_types import is_product
from mtflms.graph.passes import seeded
from mtflms.graph.read import shapes
from mtflms.pipeline import reading
from mtflms.pipeline.forms import Forms
from mtflms.pipeline.prepare import Preparation
from tests.graph import models, sequence_models
from tests.graph.test_passes import AS_IT_IS

SEEDS = range(10)
CARD = Card("/job:localhost/replica:0/task:0/device:GPU:0", 1 << 30, "emulated by softgpu")


class Case(NamedTuple):
    model: sequence_models.Model
    forms: Forms
    stock: list


def forms_of(graph, results, feeds, swap=None, known=None, config=None):
    preparation = Preparation([CARD], config or tf.ConfigProto(), "draws", shares_ops=False)
    step = preparation.for_a_plan(SessionGraph(graph, preparation.names).capture([], results, feeds), {})
    return Forms(reading.read(step, known or {}, [CARD], swap or SwapConfig(), Limits()), may_slice=True)


def _batches(model):
    """The second takes the other branch, and both draw on from the last."""
    return [model.given, model.given + 1]


@functools.cache
def case(seed):
    with models.behaviour(1), tf.Graph().as_default() as graph:
        model = sequence_models.Model(seed)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            stock = [session.run(model.results, {model.ids: own}) for own in _batches(model)]
            model.values = {
                own.op.name: value for own, value in zip(model.weights, session.run(model.weights), strict=True)
            }
    return Case(model, forms_of(graph, model.results, [model.ids]), stock)


def results_of(step, values, feeds):
    with OwnGraph().as_default() as graph, tf.Session(config=AS_IT_IS) as session:
        tf.import_graph_def(step.as_graph_def(node._replace(device="") for node in step.nodes.values()), name="")
        for name, counter in seeded.counters_of(step).items():
            handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=name)
            session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=np.int64(seeded.first_value(counter))))
        for name in values.keys() & step.nodes.keys():
            variable = graph.get_tensor_by_name(f"{name}:0")
            is_resource = variable.dtype == tf.resource
            value = tf.constant(values[name])
            session.run(
                tf.raw_ops.AssignVariableOp(resource=variable, value=value)
                if is_resource
                else tf.assign(variable, value)
            )
        return [session.run(step.results, own) for own in feeds]


def assert_as_stock(seed, form):
    model, _, stock = case(seed)
    found = results_of(form.context.step, model.values, [{"ids:0": own} for own in _batches(model)])
    tolerance = 1e-10 if model.dtype == tf.float64 else 1e-4
    for ours, theirs in zip(itertools.chain(*found), itertools.chain(*stock), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def largest(form):
    tensors = (own.tensors[t] for own, op, _ in form.program.all_ops() for t in op.outputs)
    return max(math.prod(tensor.shape) for tensor in tensors)


def op_types(form):
    return [node.op for node in form.context.step.running.values()]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_whole_form_gives_stocks_results_and_multiplies_no_one_hot_matrix(seed):
    whole = case(seed).forms.whole
    assert_as_stock(seed, whole)
    step = whole.context.step
    products = (node for node in step.nodes.values() if is_product(node.op))
    factors = {
        step.nodes[producer(behind(step.nodes, t, "Reshape", "Identity"))].op for n in products for t in n.inputs
    }
    assert "OneHot" not in factors
    assert "UnsortedSegmentSum" in op_types(whole)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_leanest_form_gives_stocks_results_and_has_no_large_tensor(seed):
    forms = case(seed).forms
    assert_as_stock(seed, forms.leanest)
    assert largest(forms.leanest) <= max(1 << 15, largest(forms.stock) // 4)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_shapes_that_the_passes_note_are_those_that_tensorflow_infers(seed):
    context = case(seed).forms.leanest.context
    inferred = shapes.infer(context.step, {})
    for name in context.step.nodes:
        for ours, theirs in zip(context.specs[name], inferred[name], strict=True):
            assert (ours.dtype, ours.shape, ours.trips) == (theirs.dtype, theirs.shape or ours.shape, theirs.trips), (
                name
            )


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_the_compiled_form_gives_stocks_results_with_few_plain_elementwise_ops(seed):
    forms = case(seed).forms
    scratch_of = xla_buffers.scratch_sizes([CARD], Session("", tf.ConfigProto()))
    compiled = forms.compiled(forms.leanest if seed else forms.whole, 1 << 30, scratch_of)
    assert_as_stock(seed, compiled)
    assert op_types(compiled).count("Mul") < op_types(forms.leanest if seed else forms.whole).count("Mul") / 2


def test_every_pass_and_every_way_to_slice_is_reached():
    leanest = [case(seed).forms.leanest for seed in SEEDS]
    names = {stage.name for form in leanest for stage in form.stages}
    assert names == {"integers", "one_hots", "broadcasts", "layouts", "slices", "labels"}
    sliced = {n.op for form in leanest for n in form.context.step.running.values() if "/mtflms_" in n.name}
    assert sliced >= {"StatelessRandomUniformV2", "TensorScatterAdd", "ReluGrad", "Softmax", "TensorStridedSliceUpdate"}


def _attention(length, rows=1):
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [rows, length, 8], "x")
        y = tf.nn.softmax(tf.matmul(x @ tf.get_variable("w", [8, 8]), x, transpose_b=True), name="weights") @ x
        return graph, tf.gradients(tf.reduce_sum(tf.square(y)), tf.trainable_variables()), [x]


def test_memory_grows_with_the_length_and_the_graph_does_not():
    short, long = (forms_of(*_attention(length)).leanest for length in (1 << 13, 1 << 16))
    assert largest(long) == 8 * largest(short) == 8 << 16
    assert len(long.context.step.nodes) <= len(short.context.step.nodes)


def test_what_the_user_excludes_stays_whole():
    assert largest(forms_of(*_attention(512), SwapConfig(exclude=["weights"])).leanest) == 512 * 512


def test_nothing_is_made_for_one_size_of_a_batch_that_may_have_others():
    forms = forms_of(*_attention(512, None), known={"x:0": (2, 512, 8)})
    assert forms.leanest is forms.stock


def test_a_ref_variable_that_changes_between_the_two_passes_is_not_read_again():
    with models.behaviour(1), tf.Graph().as_default() as graph:
        x, keys = tf.placeholder(tf.float32, [512, 4], "x"), tf.get_variable("keys", [4, 384])
        weights = tf.nn.softmax(x @ keys)
        with tf.control_dependencies([keys.assign_add(tf.ones([4, 384]) * tf.range(384.0) * tf.reduce_max(weights))]):
            scale = tf.identity(tf.reduce_sum(x))
        results = [tf.reduce_sum(tf.square(weights * scale), 1)]
    forms, numbers = forms_of(graph, results, [x]), np.random.default_rng(0)
    given = {"keys": np.float32(numbers.normal(size=(4, 384)))}, [{"x:0": numbers.normal(size=(512, 4))}]
    stock, ours = (results_of(form.context.step, *given) for form in (forms.stock, forms.leanest))
    np.testing.assert_allclose(ours, stock, rtol=1e-5)


def _given(*shape):
    return tf.Variable(np.float32(np.random.default_rng(shape).normal(size=shape)))


def _grid(size=512):
    return tf.range(size)[:, None] - tf.range(size)[None, :]


def _masks_in_branches():
    masks = (lambda: tf.cast(_grid() >= 0, tf.float32)), (lambda: tf.cast(tf.abs(_grid()), tf.float32))
    return tf.cond(_given() > 9, *masks) @ _given(512, 4)


def _a_bias_from_another_loop():
    keys, first, outer = _given(2, 64, 4, 8), _given(1, 64, 64, 4), tf.sin(_given(2, 64, 64, 4))

    def body(n, x):
        bias = tf.while_loop(lambda n, _: n < 2, lambda n, own: (n + 1, tf.tanh(own)), (0, first + 1))[1]
        return n + 1, tf.einsum(
            "bqkh,bkhd->bqhd", tf.sigmoid(tf.einsum("bqhd,bkhd->bqkh", x, keys) + bias + outer), keys
        )

    return tf.while_loop(lambda n, _: n < 2, body, (0, keys / 8))[1]


def _a_sum_that_is_rounded():
    first, second = (tf.matmul(own, own, transpose_b=True) for own in (_given(512, 4), _given(512, 5)))
    return tf.reduce_sum(tf.cast(first + second, tf.int64), 1)


def _a_divisor_that_is_never_zero():
    return tf.cast(1000 // (tf.range(1, 4096, 2)[:, None] - tf.range(0, 4096, 2)[None, :]), tf.float32) @ _given(
        2048, 4
    )


def _dropout_at_an_odd_length():
    x = _given(3, 331, 4)
    return tf.nn.dropout(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)), rate=0.5, seed=1) @ x


def _a_bias_by_distance_in_a_loop():
    table, positions = _given(32, 2), np.arange(256, dtype=np.int32)

    def body(n, total):
        distances = tf.abs(tf.constant(positions[:, None]) - tf.constant(positions[None, :]))
        with tf.control_dependencies([zero := tf.constant(0)]):  # As Grappler leaves `distances + 0`.
            distances = tf.raw_ops.Snapshot(input=distances)
        buckets = tf.minimum(tf.maximum(distances, zero), 31)
        return n + 1, tf.tanh(total + tf.einsum("qkb,bh->qkh", tf.one_hot(buckets, 32), table))

    return tf.while_loop(lambda n, _: n < 2, body, (0, tf.zeros([256, 256, 2])))[1]


def test_a_constant_that_grappler_folds_away_in_a_loop_keeps_no_grid_on_the_host():
    with models.behaviour(1), tf.Graph().as_default() as graph:
        result = _a_bias_by_distance_in_a_loop()
    forms = forms_of(graph, [result], [], config=AS_IT_IS)

    def grids(form):
        tensors = (own.tensors[t] for own, op, _ in form.program.all_ops() for t in op.outputs)
        return [own.name for own in tensors if own.dtype == "int32" and math.prod(own.shape) >= 256 * 256]

    assert grids(forms.stock) and not grids(forms.whole)


@pytest.mark.parametrize(
    "build",
    [
        _a_bias_by_distance_in_a_loop,
        _dropout_at_an_odd_length,
        _masks_in_branches,
        _a_bias_from_another_loop,
        _a_sum_that_is_rounded,
        _a_divisor_that_is_never_zero,
    ],
)
def test_a_corner_gives_stocks_results_and_each_result_keeps_its_condition(build):
    with models.behaviour(1), tf.Graph().as_default() as graph:
        result = build()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            stock, values = session.run((result, {own.op.name: own for own in tf.global_variables()}))
    forms = forms_of(graph, [result], [])
    for form in (forms.whole, forms.leanest):
        step = form.context.step
        np.testing.assert_allclose(results_of(step, values, [{}])[0][0], stock, atol=1e-5 * np.abs(stock).max())
        conditions, merges = Conditions(step.nodes), (node for node in step.nodes.values() if node.op == "Merge")
        assert all(conditions.of_tensor(node.inputs[-1]) for node in merges)
    assert forms.leanest.stages
    assert largest(forms.leanest) <= 1 << 18


def test_an_empty_batch_is_not_taken_for_the_only_size():
    with tf.Graph().as_default() as graph:
        memory = tf.placeholder(tf.float32, [None, 128], "x")
        y = tf.concat([memory, _given(256, 128)], 0)
        result = tf.tanh(tf.broadcast_to(_given(128), tf.shape(y)) * y)
    assert not forms_of(graph, [result], [memory], known={"x:0": (0, 128)}).whole.stages


def test_two_batches_are_taken_in_the_order_that_an_edge_gives_them():
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:0"):
            batches = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(tf.ones([256, 128])).repeat())
        y = batches.get_next("first") @ _given(128, 128)
        with tf.control_dependencies([y]):
            result = batches.get_next("second") + tf.one_hot(tf.argmax(y, 1), 128) @ _given(128, 128)
    whole = forms_of(graph, [result], []).whole
    assert whole.stages
    assert "first" in needed_by(whole.context.step.nodes, ["second"])


_WITH_CONSTANTS = {
    "axes": lambda x, ids: tf.transpose(x),
    "depth": lambda x, ids: tf.one_hot(ids, 256) @ x,
    "multiples": lambda x, ids: tf.tile(x[:1], [256, 1]) * x,
}


@pytest.mark.parametrize("use", _WITH_CONSTANTS.values(), ids=_WITH_CONSTANTS)
def test_an_op_still_follows_the_update_that_its_constants_wait_for(use):
    with models.behaviour(1), tf.Graph().as_default() as graph:
        x, ids = tf.placeholder(tf.float32, [256, 256]), tf.placeholder(tf.int32, [256])
        scale = tf.get_variable("scale", [])
        update = scale.assign_add(1.0, name="update")
        with tf.control_dependencies([update]):
            late = use(x, ids)
        result = tf.multiply(late, scale, name="result")
    step = forms_of(graph, [result, update], [x, ids]).whole.context.step
    assert any(step.nodes[name].op == "AssignAdd" for name in needed_by(step.nodes, ["result"]))
