"""The room that is kept for a convolution, against what its kernel takes on a software card. See Note [Workspaces]."""

import numpy as np
import pytest

import mtflms
from mtflms import softgpu
from mtflms.graph.nodes import Node
from mtflms.graph.read.convolutions import Convolution, temporaries
from mtflms.graph.read.op_costs import Operand, work_of
from mtflms.units import MIB
from tests.graph import runs
from tests.graph.child import Child, refusal

child = Child("2048MiB")
KERNELS = {
    "small images": ((8, 16, 16, 16), (3, 3, 16, 16), 1),
    "large images": ((2, 112, 112, 16), (3, 3, 16, 16), 1),
    "strided": ((4, 64, 64, 3), (7, 7, 3, 16), 2),
    "pointwise": ((8, 28, 28, 32), (1, 1, 32, 64), 1),
    "one volume": ((1, 16, 16, 16, 8), (3, 3, 3, 8, 8), 1),
    "one large volume": ((1, 48, 48, 48, 4), (3, 3, 1, 4, 4), 1),
    "small volumes": ((2, 8, 8, 8, 4), (3, 3, 3, 4, 4), 1),
    "large volumes": ((8, 32, 32, 32, 8), (2, 2, 2, 8, 8), 2),
}


@child.cases(KERNELS)
def kernels(name):
    """For the op and its two gradients: the bytes that are reserved, and those that are taken."""
    import tensorflow as tf

    images, weights, stride = KERNELS[name]
    with tf.Graph().as_default() as graph:
        x, w = tf.zeros(images), tf.zeros(weights)
        tf.gradients(tf.nn.convolution(x, w, stride, "SAME"), [x, w])
    sizes = []
    for op in (op for op in graph.get_operations() if op.type.startswith("Conv")):
        inputs, outputs = (
            [Operand(tuple(t.shape), 4 * t.shape.num_elements()) for t in ts] for ts in (op.inputs, op.outputs)
        )
        reserved = sum(work_of(Node.of(op.node_def), inputs, outputs, "eigen")[1])
        values = [tf.constant(op.outputs[0].shape) if t.dtype == tf.int32 else tf.ones(t.shape) for t in op.inputs]
        named = dict(zip((argument.name for argument in op.op_def.input_arg), values, strict=True))
        softgpu.reset()
        before = softgpu.stats().bytes_in_use
        getattr(tf.raw_ops, op.type)(**named, strides=op.get_attr("strides"), padding="SAME")
        sizes.append((reserved, softgpu.stats().peak_bytes - before - outputs[0].bytes))
    return sizes


def test_each_kernel_gets_its_room_and_little_more(kernels):
    assert len(kernels) == 3
    for reserved, taken in kernels:
        assert taken <= 1.02 * reserved + MIB
    assert max(reserved for reserved, _ in kernels) <= 1.3 * max(taken for _, taken in kernels) + 32 * MIB


def test_the_room_depends_on_the_kernel_and_the_back_end(monkeypatch):
    volume = Convolution("weights", 100 * MIB, MIB, 100 * MIB, 1, 2700 * MIB, 3, False, False, True, False)
    cudnn = sum(temporaries(volume, "cudnn"))
    assert cudnn == (1 + 100 + 100 + 17 + 116) * MIB
    assert sum(temporaries(volume._replace(changes_layout=False), "cudnn")) == cudnn - 200 * MIB
    assert sum(temporaries(volume._replace(is_padded_unevenly=True), "cudnn")) == cudnn + 100 * MIB
    assert temporaries(volume._replace(is_pointwise=True), "cudnn") == (MIB,)
    assert max(temporaries(volume, "miopen")) == volume.unfolded
    assert sum(temporaries(volume, "unknown")) == sum(temporaries(volume, "eigen")) > cudnn
    monkeypatch.setenv("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", "10")
    assert sum(temporaries(volume, "cudnn")) == cudnn - 90 * MIB


def train_unet(swap):
    import tensorflow.compat.v1 as tf

    random = np.random.RandomState(0)

    def convolve(x, times):
        for _ in range(times):
            weights = random.normal(0, 0.15, (3, 3, 1, x.shape[-1], 4)).astype("float32")
            x = tf.nn.elu(tf.nn.conv3d(x, tf.Variable(weights), [1] * 5, "SAME"))
        return x

    with tf.Graph().as_default():
        volumes = tf.random.stateless_normal([1, 48, 48, 48, 1], [0, 0])
        skip = tf.identity(convolve(volumes, 4), "skip")
        below = convolve(tf.nn.max_pool3d(skip, 2, 2, "VALID"), 2)
        up = tf.nn.conv3d_transpose(below, tf.Variable(tf.ones([2, 2, 2, 4, 4]) / 4), skip.shape, 2)
        loss = tf.reduce_mean(tf.square(convolve(convolve(up, 4) + skip, 2) - volumes))
        fetches = [loss, tf.train.GradientDescentOptimizer(0.01).minimize(loss)]
        report = swap and mtflms.rewrite(fetches, swap, session_config=tf.ConfigProto())
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            softgpu.reset()
            losses = [session.run(fetches)[0] for _ in range(2)]
            moved = report and {row.name: row.action for row in report.devices[0].tensors}[skip.op.inputs[0].name]
            return {"losses": losses, "card": runs.counters("0")[0], "skip": moved}


@child.case
def unet():
    fix = refusal(train_unet, mtflms.SwapConfig(budget="2MiB"))["fix"]
    smallest = fix.partition("budget='")[2].partition("'")[0]
    return {"mib": smallest, "ours": train_unet(mtflms.SwapConfig(budget=smallest)), "stock": train_unet(None)}


def test_a_3d_unet_trains_in_the_smallest_budget_with_its_skip_connection_away(unet):
    ours, stock = unet["ours"], unet["stock"]
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)
    assert ours["card"]["peak_bytes"] <= int(unet["mib"].removesuffix("MiB")) * MIB < stock["card"]["peak_bytes"]
    assert ours["skip"] in ("swapped", "recomputed")


@pytest.mark.parametrize(
    ("settings", "backend", "rows", "mib"),
    [
        ({}, "cudnn", 1024, 0),
        ({"TF_USE_CUBLASLT": "1"}, "cudnn", 1024, 32),
        ({"TF_USE_CUBLASLT": "True"}, "unknown", 16384, 64),
        ({"TF_USE_CUBLASLT": "1", "TF_CUBLAS_WORKSPACE_LIMIT_IN_MB": "4"}, "cudnn", 1024, 4),
        ({"TF_USE_CUBLASLT": "1"}, "eigen", 1024, 0),
    ],
)
def test_cublaslt_gets_room_beside_each_product(monkeypatch, settings, backend, rows, mib):
    import tensorflow as tf

    monkeypatch.delenv("TF_USE_CUBLASLT", raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with tf.Graph().as_default():
        left, right = (tf.compat.v1.placeholder(tf.float32, [size, 1024]) for size in (rows, 1024))
        for op in (tf.matmul(left, right).op, tf.einsum("ab,bc->ac", left, right).op):
            sizes = [Operand(tuple(t.shape), 4 * t.shape.num_elements()) for t in (*op.inputs, *op.outputs)]
            assert sum(work_of(Node.of(op.node_def), sizes[:2], sizes[2:], backend)[1]) == mib * MIB
