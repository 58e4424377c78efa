import pytest
import tensorflow.compat.v1 as tf

from benchmarks import op_timer


def kernels_of(*ops):
    ops = [getattr(op, "op", op) for op in ops]
    found = op_timer.describe(ops, lambda tensor: tuple(tensor.shape) if tensor.shape.is_fully_defined() else None)
    return [found.get(op) for op in ops]


@pytest.fixture(autouse=True)
def _graph():
    with tf.Graph().as_default():
        yield


def given(dtype=tf.float32, shape=(8, 8)):
    return tf.placeholder(dtype, shape)


def test_ops_that_do_the_same_work_are_one_kernel():
    products = kernels_of(given() @ given(), given() @ given())
    draws = kernels_of(*(tf.raw_ops.RandomUniform(shape=[8, 8], dtype=tf.float32, seed=seed) for seed in (1, 2)))
    assert len(set(products)) == len(set(draws)) == 1


def test_shape_number_format_attributes_and_axes_tell_kernels_apart():
    x, half, wide = given(), given(tf.bfloat16), given(shape=(8, 16))
    kernels = kernels_of(x @ x, half @ half, x @ wide, tf.matmul(x, x, True), tf.reduce_sum(x, 0), tf.reduce_sum(x, 1))
    assert len(set(kernels)) == len(set(map(str, kernels))) == 6


def test_axes_that_the_graph_works_out_are_known_and_those_from_the_data_are_not():
    x = given(shape=(2, 3, 4))
    axes = tf.math.invert_permutation(tf.raw_ops.Shape(input=x) % 3)
    known, unknown, unsized = kernels_of(
        tf.transpose(x, axes), tf.transpose(x, given(tf.int32, [3])), -given(shape=None)
    )
    assert (str(known), unknown, unsized) == ("Transpose float32[2,3,4] int32[3]=[1,2,0]", None, None)


def test_updates_and_lookups_get_inputs_on_which_they_run():
    old, new = (tf.Variable(tf.ones([8, 8]), use_resource=is_new) for is_new in (False, True))
    kernels = kernels_of(
        tf.assign_sub(old, given()),
        tf.raw_ops.AssignSubVariableOp(resource=new.handle, value=given()),
        tf.raw_ops.GatherV2(params=given(shape=(1, 8)), indices=given(tf.int64), axis=0),
        given(tf.int32) // given(tf.int32),
    )
    timer = op_timer.Timer(tf.ConfigProto(device_count={"GPU": 0}), "/cpu:0")
    assert all(timer.op_seconds(kernel) > 0 for kernel in kernels)
