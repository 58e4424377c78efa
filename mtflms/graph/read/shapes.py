"""Has TensorFlow infer each tensor's type and shape. An open dimension is never guessed: it follows from an input's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import is_loop_merge, is_loop_switch
from mtflms.graph.nodes import Node, Nodes, Shape, behind, identity, port, producer, rewired
from mtflms.graph.op_types import NEXT_ITERATIONS, is_input, names
from mtflms.graph.step import Step

OPAQUE_TYPES = (tf.string, tf.resource, tf.variant)

_ROUNDS = 6
_REGROUPED = names("Add AddV2 Sub Mul Div RealDiv Maximum Minimum")  # Grappler may reuse their names for other shapes.
_BATCH_NORMS = ("FusedBatchNormV3", "_FusedBatchNormEx")
_GATHERS = ("HorovodAllgather", "HorovodGroupedAllgather")


class Spec(NamedTuple):
    """`shape` is None unless all of it is known. `rank` is -1 if not even that is."""

    dtype: tf.DType
    shape: Shape | None
    rank: int


Specs = Mapping[str, tuple[Spec, ...]]  # Those of each node's outputs.


def infer(step: Step, known: Mapping[str, Shape], ranks: int = 1) -> Specs:
    """`known` are the largest shapes of inputs, by tensor. Raises ValueError if they do not fit together.

    Where a size depends on the data, it is the most that it can be. `ranks` is how many processes an allgather joins.
    """
    hints = {name: tf.TensorShape(shape) for name, shape in known.items() if producer(name) in step.nodes}
    inputs = [node for node in step.nodes.values() if is_input(node.op)]
    hints = _as_set_by_the_program(step, inputs) | hints
    # A batch normalization's reserve has no shape, and next to no bytes.
    hints |= {n.output(5): tf.TensorShape([0]) for n in step.nodes.values() if n.op in _BATCH_NORMS}
    specs, has_asked = _specs(step, hints), False
    for _ in range(_ROUNDS):
        unsized = [step.nodes[name] for name, own in specs.items() if any(map(_is_unsized, own))]
        more = {name: tf.TensorShape(shape) for node in unsized for name, shape in _bounds(node, specs, ranks).items()}
        if not has_asked:
            more, has_asked = _as_set_by_the_program(step, unsized) | more, True
        if not (
            more := {
                name: shape for name, shape in more.items() if not (name in hints and hints[name].is_fully_defined())
            }
        ):
            break
        hints |= more
        specs = _specs(step, hints)
    return specs


def partial_shapes(step: Step, tensors: Sequence[str]) -> list[tf.TensorShape]:
    graph, _ = _imported(step, {})
    return [graph.get_tensor_by_name(name).shape for name in tensors]


def _is_unsized(spec: Spec) -> bool:
    return spec.shape is None and spec.dtype not in OPAQUE_TYPES


def _as_set_by_the_program(step: Step, nodes: Sequence[Node]) -> dict[str, tf.TensorShape]:
    """What `set_shape` says is in no NodeDef. It no longer holds for a node that Grappler has changed."""
    is_laid_out = any("-LayoutOptimizer" in name for name in step.nodes)
    found: dict[str, tf.TensorShape] = {}
    for node in nodes:
        op = step.source_op(node.name)
        if op is not None and op.type == node.op and node.op not in _REGROUPED:
            has_own_layout = not is_laid_out or is_input(node.op) or "PyFunc" in node.op
            outputs = (tensor for tensor in op.outputs if has_own_layout or tensor.shape.rank not in (4, 5))
            found |= {tensor.name: tensor.shape for tensor in outputs if tensor.shape.rank is not None}
    return found


def _bounds(node: Node, specs: Specs, ranks: int) -> dict[str, Shape]:
    given = [specs[producer(tensor)][port(tensor)].shape for tensor in node.inputs]
    shapes = [shape for shape in given if shape is not None]
    if not shapes or len(shapes) < len(given):
        return {}
    if node.op in _GATHERS:  # As if every rank gave as much as this one.
        return {node.output(number): (ranks * shape[0], *shape[1:]) for number, shape in enumerate(shapes)}
    most = {"Unique": shapes[0], "Where": (math.prod(shapes[0]), len(shapes[0])), "Merge": max(shapes, key=math.prod)}
    return {node.output(): most[node.op]} if node.op in most else {}


def _specs(step: Step, hints: Mapping[str, tf.TensorShape]) -> Specs:
    graph, widths = _imported(step, hints)
    specs = {}
    for op in graph.get_operations():
        own = []
        for tensor in op.outputs:
            shape = tensor._shape_tuple()
            is_open = shape is None or None in shape
            own.append(Spec(tensor.dtype.base_dtype, None if is_open else shape, -1 if shape is None else len(shape)))
        specs[op.name] = tuple(own) * widths.get(op.name, 1)
    return specs


def _imported(step: Step, hints: Mapping[str, tf.TensorShape]) -> tuple[tf.Graph, dict[str, int]]:
    """Imports one iteration of each loop, with both sides of each branch, and counts each Switch's outputs."""
    nodes = {name: _straightened(step.nodes, node) for name, node in step.nodes.items()}
    switches = [node for node in step.nodes.values() if node.op in ("Switch", "_SwitchN")]
    widths = {node.name: node.attrs["num_outs"].i or 2 for node in switches}
    nodes = rewired(nodes, {f"{name}:{n}": f"{name}:0" for name, width in widths.items() for n in range(1, width)})
    by_node: dict[str, dict[int, tf.TensorShape]] = {}
    for tensor, shape in hints.items():
        by_node.setdefault(producer(tensor), {})[0 if producer(tensor) in widths else port(tensor)] = shape
    for name, shapes in by_node.items():
        op = step.source_op(name)
        count = (
            len(op.outputs) if op is not None and op.type == nodes[name].op else _outputs_at_least(nodes[name], shapes)
        )
        listed = [shapes.get(number, tf.TensorShape(None)).as_proto() for number in range(count)]
        nodes[name] = nodes[name].with_attrs(_output_shapes=tf.AttrValue(list=tf.AttrValue.ListValue(shape=listed)))
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(step.as_graph_def(nodes.values()), name="")
    return graph, widths


def _outputs_at_least(node: Node, shapes: Mapping[int, tf.TensorShape]) -> int:
    listed = [len(node.attrs[attr].list.type) for attr in ("output_types", "component_types")]
    return max(2 * (node.op in ("Merge", "Unique")), max(shapes) + 1, *listed)


def _straightened(nodes: Nodes, node: Node) -> Node:
    """TensorFlow infers less through control flow than is so, and nothing through a loop."""
    node = node.with_attrs(_class=None) if "_class" in node.attrs else node
    if is_loop_merge(nodes, node):
        first = next(tensor for tensor in node.inputs if nodes[producer(tensor)].op not in NEXT_ITERATIONS)
        if node.dtype() not in OPAQUE_TYPES:  # It stays a Merge, or else the first value would be taken for all.
            return Node(node.name, node.op, (first,), attrs=node.attrs).with_attrs(N=1)
        return identity(node.name, first, node.dtype())
    if node.op == "Exit" and node.dtype() == tf.variant:  # Only the body shows what a list holds.
        switch = nodes[producer(behind(nodes, node.inputs[0], "Identity"))]
        if is_loop_switch(nodes, switch) and is_loop_merge(nodes, merge := nodes[producer(switch.inputs[0])]):
            return identity(node.name, merge.inputs[1], tf.variant)
    if node.op in ("Switch", "_SwitchN", "Enter", "Exit", "NextIteration"):
        return identity(node.name, node.inputs[0], node.dtype())
    return node._replace(after=(), device="") if node.after or node.device else node
