"""Fills in the dimensions that a graph leaves open. None is guessed: each comes from the input pipeline or the user."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.graph import input_pipelines, walk
from mtflms.graph.op_facts import Shape

_PASSES = 3


def static_shape(tensor: Any) -> Shape | None:
    shape = tensor._shape_tuple()
    return None if shape is None or None in shape else shape


def is_input(op: Any) -> bool:
    return op.type in ("Placeholder", "PlaceholderWithDefault") or op.type.startswith(walk.BATCH_SOURCES)


def input_shapes(ops: Sequence[Any], given: Mapping[str, Sequence[int]], names: Mapping[str, Any]) -> dict[Any, Shape]:
    """Each input's largest shape, by `tensor.ref()`, where the user or the pipeline says it. `names` are features."""
    inputs = [tensor for op in ops if is_input(op) for tensor in op.outputs]
    known = {}
    for op in dict.fromkeys(tensor.op for tensor in inputs if static_shape(tensor) is None):
        for tensor, largest in zip(op.outputs, input_pipelines.largest_batch(op), strict=True):
            if static_shape(tensor) is None and largest.is_fully_defined():
                known[tensor.ref()] = tuple(largest.as_list())
    by_name = {tensor.name: tensor for tensor in inputs} | {t.op.name: t for t in inputs if len(t.op.outputs) == 1}
    by_name |= names
    for name, shape in given.items():
        if name not in by_name:
            raise ConfigError(
                f"SwapConfig.shapes names {name!r}, which is no input.", f"Choose from {sorted(by_name)}."
            )
        if not by_name[name].shape.is_compatible_with(shape):
            raise ConfigError(
                f"SwapConfig.shapes gives {name!r} the shape {list(shape)}, but the graph says {by_name[name].shape}.",
                "Give the whole shape, with the largest value in each open place.",
            )
        known[by_name[name].ref()] = tuple(shape)
    return known


def batches_of(size: int, ops: Sequence[Any]) -> dict[Any, Shape]:
    """The shapes of the inputs that leave only their first dimension open."""
    inputs = [tensor for op in ops if is_input(op) for tensor in op.outputs if tensor.shape.rank]
    return {
        tensor.ref(): (size, *tensor.shape.as_list()[1:])
        for tensor in inputs
        if static_shape(tensor) is None and tensor.shape[1:].is_fully_defined()
    }


def infer_shapes(graph: Any, ops: Sequence[Any], known: Mapping[Any, Shape]) -> dict[Any, Shape]:
    """Returns the open shapes among `ops` that follow from `known`, by inferring them again in a scratch graph."""
    shapes = dict(known)
    shapes.update(_data_dependent_bounds(ops, shapes))
    for _ in range(_PASSES if any(static_shape(key.deref()) != shape for key, shape in shapes.items()) else 0):
        scratch = _import_with_shapes(graph, ops, shapes)
        for op in ops:
            for tensor, twin in zip(op.outputs, scratch.get_operation_by_name(op.name).outputs, strict=True):
                if static_shape(tensor) is None and (shape := static_shape(twin)) is not None:
                    shapes[tensor.ref()] = shape
        bounds = _data_dependent_bounds(ops, shapes)
        if not bounds:
            break
        shapes.update(bounds)
    return shapes


def _data_dependent_bounds(ops: Sequence[Any], shapes: Mapping[Any, Shape]) -> dict[Any, Shape]:
    """The most that an op can give whose size depends on the data."""
    bounds = {}
    for op in ops:
        if op.type in ("Unique", "Where") and op.outputs[0].ref() not in shapes:
            shape = shapes.get(op.inputs[0].ref()) or static_shape(op.inputs[0])
            if shape is not None:
                bounds[op.outputs[0].ref()] = shape if op.type == "Unique" else (math.prod(shape), len(shape))
    return bounds


def _import_with_shapes(graph: Any, ops: Sequence[Any], shapes: Mapping[Any, Shape]) -> Any:
    graph_def = tf.GraphDef(versions=graph.graph_def_versions)
    outermost = graph
    while outermost is not None:
        defined = {function.signature.name for function in graph_def.library.function}
        graph_def.library.function.extend(
            f.cached_definition for n, f in outermost._functions.items() if n not in defined
        )
        outermost = getattr(outermost, "outer_graph", None) if outermost.building_function else None
    for op in ops:
        node = graph_def.node.add()
        node.CopyFrom(op.node_def)
        for attr in ("_class", "_output_shapes"):
            if attr in node.attr:
                del node.attr[attr]
        if op.outputs:
            outputs = [tf.TensorShape(shapes.get(tensor.ref(), tensor.shape)).as_proto() for tensor in op.outputs]
            node.attr["_output_shapes"].list.shape.extend(outputs)
    scratch = tf.Graph()
    try:
        with scratch.as_default():
            tf.import_graph_def(graph_def, name="")
    except ValueError as error:
        raise ConfigError(
            f"The inputs' largest shapes do not fit together: {str(error).splitlines()[0]}",
            "Give every input that shares a dimension the same value for it in SwapConfig.shapes.",
        ) from None
    return scratch
