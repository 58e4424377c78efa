"""Times single ops of a graph on a card, each in a scratch graph with inputs of its own shapes and number formats.

A step has few distinct ops, so `describe` turns them into values that are equal when their kernels do the same work.
This file knows only TensorFlow's public interface.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

Shape = tuple[int, ...]
ShapeOf = Callable[[tf.Tensor], "Shape | None"]

_SMALL_ELEMENTS = 16  # An integer input up to this size holds axes or a shape, so its value decides the work.
_LONG_ENOUGH_SECONDS = 4e-3  # For a chain of repeats, against the 0.1 ms or so that any `Session.run` takes.
_MOST_REPEATS = 64
_SAMPLES = 5
_NO_MATTER = frozenset({"seed", "seed2", "grad_a", "grad_b", "grad_x", "grad_y", "use_locking", "validate_shape"})
_INDICES = ("indices", "segment_ids", "labels")


class Input(NamedTuple):
    """`dtype` ends in `_ref` or `_resource` for a variable that the op may write."""

    dtype: str
    shape: Shape
    value: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.value is None else f"={list(self.value)}")

    @property
    def base_dtype(self) -> tf.DType:
        return tf.as_dtype(self.dtype.removesuffix("_ref").removesuffix("_resource"))


@dataclass(frozen=True)
class Kernel:
    """An op's type, inputs and attributes. Its text is the same for the same work, in any version of TensorFlow."""

    type: str
    inputs: tuple[Input, ...]
    settings: tuple[str, ...] = ()  # Those of `attrs` that matter and that the inputs do not show, as text.
    attrs: Mapping[str, tf.AttrValue] = field(default_factory=dict, compare=False)
    indices: frozenset[int] = field(default=frozenset(), compare=False)  # The inputs that must be within a range.

    def __str__(self) -> str:
        return " ".join([self.type, *map(str, self.inputs), *self.settings]).replace(", ", ",")


def describe(ops: Sequence[tf.Operation], shape_of: ShapeOf) -> dict[tf.Operation, Kernel]:
    """Leaves out an op if the shapes of its inputs, or its axes, depend on the data."""
    values = _small_values([t for op in ops for t in op.inputs if _is_small(t, shape_of)], shape_of)
    kernels = {}
    for op in ops:
        inputs = tuple(_input(tensor, shape_of, values) for tensor in op.inputs)
        if None not in inputs:
            attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
            indices = frozenset(at for at, argument in enumerate(op.op_def.input_arg) if argument.name in _INDICES)
            kernels[op] = Kernel(op.type, inputs, _settings(op, attrs), attrs, indices)
    return kernels


def _input(tensor: tf.Tensor, shape_of: ShapeOf, values: Mapping[object, np.ndarray]) -> Input | None:
    if tensor.dtype == tf.resource and (handle := _source(tensor).op).type == "VarHandleOp":
        shape = tuple(dim.size for dim in handle.get_attr("shape").dim)
        return Input(f"{handle.get_attr('dtype').name}_resource", shape)
    shape = shape_of(tensor)
    if shape is None or tensor.dtype in (tf.resource, tf.variant, tf.string):
        return None
    if not _is_small(tensor, shape_of):
        return Input(tensor.dtype.name, shape)
    value = values.get(tensor.ref())
    return None if value is None else Input(tensor.dtype.name, shape, tuple(value.reshape(-1).tolist()))


def _settings(op: tf.Operation, attrs: Mapping[str, tf.AttrValue]) -> tuple[str, ...]:
    """Defaults are left out, since each version of TensorFlow adds attributes."""
    shown = {name for argument in op.op_def.input_arg for name in (argument.type_attr, argument.number_attr)}
    settings = []
    for attr in op.op_def.attr:
        if attr.name in attrs and attr.name not in shown | _NO_MATTER and attrs[attr.name] != attr.default_value:
            value = op.get_attr(attr.name)
            settings.append(
                f"{attr.name}={value.decode() if isinstance(value, bytes) else getattr(value, 'name', value)}"
            )
    return tuple(sorted(settings))


def _is_small(tensor: tf.Tensor, shape_of: ShapeOf) -> bool:
    shape = shape_of(tensor) if tensor.dtype in (tf.int32, tf.int64) else None
    return shape is not None and math.prod(shape) <= _SMALL_ELEMENTS


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity" or (tensor.op.type == "Enter" and tensor.op.get_attr("is_constant")):
        tensor = tensor.op.inputs[0]
    return tensor


def _small_values(tensors: Sequence[tf.Tensor], shape_of: ShapeOf) -> dict[object, np.ndarray]:
    """Works out, on the host, those that follow from constants and shapes alone, as a gradient's axes do."""
    copies: dict[tf.Operation, tf.Operation | None] = {}

    def copy_of(tensor: tf.Tensor) -> tf.Tensor | None:
        tensor = _source(tensor)
        if (op := tensor.op) not in copies:
            copies[op] = None  # A loop's counter depends on itself.
            inputs = inputs_of(op)
            if all(own is not None for own in inputs) and not op.op_def.is_stateful and "Placeholder" not in op.type:
                attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
                copies[op] = graph.create_op(op.type, inputs, attrs=attrs)
        return copies[op] and copies[op].outputs[tensor.value_index]

    def inputs_of(op: tf.Operation) -> list[tf.Tensor | None]:
        if op.type not in ("Shape", "ShapeN", "Size", "Rank"):
            return [copy_of(tensor) if _is_small(tensor, shape_of) else None for tensor in op.inputs]
        shapes = [shape_of(tensor) for tensor in op.inputs]  # Grappler folds these without making the zeros.
        return [None if s is None else tf.zeros(s, t.dtype.base_dtype) for s, t in zip(shapes, op.inputs, strict=True)]

    with tf.Graph().as_default() as graph:
        wanted = {tensor.ref(): copy for tensor in tensors if (copy := copy_of(tensor)) is not None}
    if not wanted:
        return {}
    with tf.Session(graph=graph, config=tf.ConfigProto(device_count={"GPU": 0})) as session:
        return dict(zip(wanted, map(np.asarray, session.run(list(wanted.values()))), strict=True))


class Timer:
    """Times on one device, which it opens with `config`. It holds one op's inputs and outputs there at a time.

    Each time is that of one more repeat in a chain. On a real card launches overlap kernels, so it is the longer of the
    two. A small input stays in the card's cache between repeats. An op that cannot run raises `tf.errors.OpError`.
    """

    def __init__(self, config: tf.ConfigProto, device: str = "/device:GPU:0") -> None:
        self._device, self._config = device, tf.ConfigProto()
        self._config.CopyFrom(config)
        self._config.allow_soft_placement = self._config.isolate_session_state = True
        self._config.graph_options.Clear()
        self._config.graph_options.rewrite_options.disable_meta_optimizer = True  # It would merge the repeats.
        self._config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        self._config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.OFF

    def op_seconds(self, kernel: Kernel) -> float:
        return self.seconds(
            lambda: [stand_in(own, at in kernel.indices) for at, own in enumerate(kernel.inputs)],
            lambda inputs: tf.get_default_graph().create_op(kernel.type, inputs, attrs=dict(kernel.attrs)),
        )

    def seconds(
        self, make_inputs: Callable[[], list[tf.Tensor]], make_op: Callable[[list[tf.Tensor]], tf.Operation]
    ) -> float:
        """Both are called in a scratch graph, on the device. Making the inputs is no part of the time."""
        with tf.Graph().as_default() as graph, tf.device(self._device), tf.Session("", graph, self._config) as session:
            inputs = make_inputs()
            chain = [make_op(inputs)]
            session.run(tf.global_variables_initializer())

            def run_seconds(op: tf.Operation) -> float:
                start = time.perf_counter()
                session.run(op)
                return time.perf_counter() - start

            run_seconds(chain[0])  # Compiles the kernel, and lets it tune itself.
            repeats = min(math.ceil(_LONG_ENOUGH_SECONDS / run_seconds(chain[0])), _MOST_REPEATS)
            for _ in range(repeats):
                with tf.control_dependencies(chain[-1:]):
                    chain.append(make_op(inputs))
            pairs = [(run_seconds(chain[0]), run_seconds(chain[-1])) for _ in range(1 + _SAMPLES)][1:]
        short, long = map(statistics.median, zip(*pairs, strict=True))
        return max(long - short, long / 8) / repeats  # The noise of a busy machine can swallow a difference.


def stand_in(own: Input, is_index: bool = False) -> tf.Tensor:
    """A tensor that waits on the device between runs. Floats are random, since a card is faster on zeros."""
    dtype = own.base_dtype
    if own.value is not None:
        return tf.constant(own.value, dtype, own.shape)
    if dtype.is_floating:
        value = tf.cast(tf.random.uniform(own.shape, 0.25, 0.75), dtype)
    else:
        value = tf.constant(dtype.as_numpy_dtype(not is_index), dtype, own.shape)
    if own.dtype.endswith("_ref"):
        return tf.Variable(value, use_resource=False).op.outputs[0]
    if own.dtype.endswith("_resource"):
        return tf.Variable(value, use_resource=True).handle
    return tf.Variable(value, use_resource=True).read_value() if dtype.is_floating else value
