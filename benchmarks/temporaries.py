"""What kernels take of the first card beside their inputs and outputs, against what the planner counts for them.

It prints each op for which the planner counts too little, and exits with 1 if there is one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.devices import probes
from mtflms.devices.cards import Card, PeakMeter, open_cards
from mtflms.devices.options import with_exact_chunks
from mtflms.graph.nodes import Node
from mtflms.graph.read.op_costs import Operand, work_of
from mtflms.units import MIB

_SHAPE = (16, 8, 256, 512)
_NOTABLE_SHARE = 0.02  # Of the input.
_FORMATS = (tf.float32, tf.float16, tf.bfloat16)


def _forms(given: Callable[..., tf.Tensor]) -> dict[str, Callable[[], Any]]:
    raw, rows, flat, images = tf.raw_ops, (32768, 512), (1 << 24,), (32, 64, 64, 128)

    def ids(count: int, most: int) -> tf.Tensor:
        return given((count,), tf.int64, most)

    def pooled(op: Callable[..., Any], **inputs: Any) -> Any:
        return op(ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID", **inputs)

    def normed(op: Callable[..., Any], *names: str, **inputs: Any) -> Any:
        return op(x=given(images), **{name: given((128,), tf.float32) for name in names}, **inputs)

    half = (32, 32, 32, 128)
    return {
        **{op.__name__: lambda op=op: op(given()) for op in (tf.nn.softmax, tf.nn.log_softmax, tf.erf, tf.nn.relu)},
        **{
            f"sum {axes}": lambda axes=axes: tf.reduce_sum(given(), axes)
            for axes in (None, 0, 1, 3, [0, 2], [1, 3], [0, 3])
        },
        **{f"max {axes}": lambda axes=axes: tf.reduce_max(given(), axes) for axes in (0, 3)},
        **{f"mean {axes}": lambda axes=axes: tf.reduce_mean(given(), axes) for axes in (0, 3)},
        **{f"argmax {axis}": lambda axis=axis: tf.argmax(given(), axis) for axis in (0, 3)},
        **{f"cumsum {axis}": lambda axis=axis: tf.cumsum(given(), axis) for axis in (0, 3)},
        **{f"transpose {to}": lambda to=to: tf.transpose(given(), to) for to in ([0, 2, 1, 3], [3, 1, 2, 0])},
        "cross entropy": lambda: raw.SoftmaxCrossEntropyWithLogits(features=given(rows), labels=given(rows)),
        "sparse cross entropy": lambda: raw.SparseSoftmaxCrossEntropyWithLogits(
            features=given(rows), labels=ids(32768, 512)
        ),
        "bias": lambda: tf.nn.bias_add(given(), given((512,))),
        "bias gradient": lambda: raw.BiasAddGrad(out_backprop=given()),
        "broadcast": lambda: given() * given((16, 1, 256, 1)),
        "select": lambda: tf.where_v2(given(_SHAPE, tf.bool), given(), given()),
        "sum of five": lambda: tf.add_n([given() for _ in range(5)]),
        "concat": lambda: tf.concat([given(), given()], 3),
        "split": lambda: tf.split(given(), 2, 3),
        "pad": lambda: tf.pad(given(), [[0, 0], [0, 0], [1, 1], [0, 0]]),
        "tile": lambda: tf.tile(given(), [1, 2, 1, 1]),
        "l2": lambda: tf.nn.l2_loss(given()),
        "top 8": lambda: tf.nn.top_k(given(rows), 8),
        "sort": lambda: tf.nn.top_k(given(rows), 512),
        "gather": lambda: raw.GatherV2(params=given(rows), indices=ids(32768, 32768), axis=0),
        "segment sum": lambda: tf.unsorted_segment_sum(given(rows), ids(32768, 32768), 32768),
        "scatter": lambda: tf.scatter_nd(given((32768, 1), tf.int64, 32768), given(rows), rows),
        "checked": lambda: tf.check_numerics(given(flat), ""),
        "product": lambda: given(rows) @ given((512, 512)),
        "long product": lambda: tf.matmul(given(rows), given(rows), transpose_a=True),
        "batched product": lambda: tf.matmul(given(), given(), transpose_b=True),
        "broadcast product": lambda: raw.BatchMatMulV2(x=given(), y=given((1, 8, 512, 512))),
        "einsum": lambda: tf.einsum("abcd,abed->acbe", given(), given()),
        "einsum with a sum": lambda: tf.einsum("abcd,de->ace", given(), given((512, 64))),
        "resize": lambda: raw.ResizeBilinear(images=given(images), size=[96, 96]),
        "max pool": lambda: pooled(raw.MaxPool, input=given(images)),
        "max pool gradient": lambda: pooled(
            raw.MaxPoolGrad, orig_input=given(images), orig_output=given(half), grad=given(half)
        ),
        "mean pool": lambda: pooled(raw.AvgPool, value=given(images)),
        "mean pool gradient": lambda: pooled(raw.AvgPoolGrad, orig_input_shape=images, grad=given(half)),
        "batch norm": lambda: normed(raw.FusedBatchNormV3, "scale", "offset", "mean", "variance"),
        "batch norm gradient": lambda: normed(
            raw.FusedBatchNormGradV3, "scale", *(f"reserve_space_{n}" for n in "123"), y_backprop=given(images)
        ),
        "convolution": lambda: tf.nn.conv2d(given(images), given((3, 3, 128, 128)), 1, "SAME"),
        "convolution, to images": lambda: raw.Conv2DBackpropInput(
            input_sizes=images,
            filter=given((3, 3, 128, 128)),
            out_backprop=given(images),
            strides=[1] * 4,
            padding="SAME",
        ),
        "convolution, to weights": lambda: raw.Conv2DBackpropFilter(
            input=given(images),
            filter_sizes=(3, 3, 128, 128),
            out_backprop=given(images),
            strides=[1] * 4,
            padding="SAME",
        ),
    }


def _operand(tensor: tf.Tensor) -> Operand:
    shape, value = tuple(size or 0 for size in tensor.shape or ()), tf.get_static_value(tensor)
    values = () if value is None else tuple(np.ravel(value).tolist())
    return Operand(shape, int(np.prod(shape)) * tensor.dtype.size, values)


def _taken_and_counted(name: str, dtype: tf.DType, card: Card, config: tf.ConfigProto) -> tuple[str, int, int, int]:
    """The op's type, the bytes of its largest input, and those of its temporaries."""

    def given(shape: tuple[int, ...] = _SHAPE, own: tf.DType = dtype, most: int = 1) -> tf.Tensor:
        return tf.Variable(tf.cast(tf.random.uniform(shape, 0, most), own), use_resource=True).read_value()

    with probes.scratch_session("", config) as session, tf.device(card.name):
        op, meter = tf.nest.flatten(_forms(given)[name]())[0].op, PeakMeter(config)
        session.run(tf.global_variables_initializer())
        session.run(op)  # A kernel that tunes itself takes what there is, and does with less.
        meter.reset(card)
        before = meter.in_use_bytes(card)
        session.run(op)
        inputs, outputs = list(map(_operand, op.inputs)), list(map(_operand, op.outputs))
        taken = meter.peak_bytes(card) - before - sum(own.bytes for own in outputs)
    counted = work_of(Node.of(op.node_def), inputs, outputs, "eigen" if card.is_emulated else "cudnn")[1]
    return op.type, max(own.bytes for own in inputs), taken, sum(counted)


def main() -> int:
    tf.disable_eager_execution()
    config = with_exact_chunks(tf.ConfigProto(gpu_options={"allow_growth": True, "visible_device_list": "0"}))
    config.gpu_options.experimental.internal_fragmentation_fraction = 1e-6
    card, tried, short = open_cards("", config)[0], 0, 0
    for name, dtype in ((name, dtype) for name in _forms(tf.zeros) for dtype in _FORMATS):
        try:
            op_type, size, taken, counted = _taken_and_counted(name, dtype, card, config)
        except (tf.errors.OpError, TypeError) as error:
            print(f"{name}, {dtype.name}: does not run: {str(error).strip()[:80]!r}", flush=True)
            continue
        tried += 1
        if taken > counted + _NOTABLE_SHARE * size:
            short += 1
            figures = f"takes {taken / MIB:.1f} MiB, not {counted / MIB:.1f}, for an input of {size / MIB:.0f}"
            print(f"{name}, {dtype.name}: {op_type} {figures}", flush=True)
    print(f"The planner counts enough for {tried - short} of {tried} on {card.description}.")
    return int(short > 0)


if __name__ == "__main__":
    sys.exit(main())
