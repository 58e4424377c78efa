"""Copies the Step out of a `tf.function` that is called eagerly."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from mtflms.graph.capture.session_graph import feed_name, placeholder
from mtflms.graph.nodes import Node, rewired
from mtflms.graph.step import Step, library_of

MEANT_FOR = "_mtflms_meant_for"  # On the handle of a variable on the host. See Note [Variables in their card's place].
PULLS = ("IteratorGetNext", "IteratorGetNextAsOptional")


def batches_taken_first(graph: FuncGraph) -> list[tf.Operation]:
    """The ops that begin the function by taking a batch. Only the batch shows its size, so it is taken beforehand."""
    arguments = {tensor.op for tensor in graph.inputs}
    pulls: list[tf.Operation] = []
    for op in graph.get_operations():
        if op.type in PULLS and op.inputs[0].op in arguments and set(op.control_inputs) <= set(pulls):
            pulls.append(op)
    return pulls


def capture(graph: FuncGraph, arguments: Sequence[tf.Tensor], device: str, variables_on: str = "") -> Step:
    """The feeds are the arguments, and then the outputs of `batches_taken_first`. It is called on `device`."""
    pulls = batches_taken_first(graph)
    batches = {tensor.name: placeholder(feed_name(tensor), tensor) for op in pulls for tensor in op.outputs}
    feeds = [_argument(*pair, variables_on) for pair in zip(graph.inputs, arguments, strict=True)]
    as_made = [node for _, node in sorted(zip(arguments, feeds, strict=True), key=lambda pair: pair[0]._id)]
    feeds += batches.values()
    nodes = {node.name: node for node in feeds} | {op.name: Node(op.name, "NoOp") for op in pulls}
    for op in graph.get_operations():
        if op.name not in nodes:
            nodes[op.name] = Node.of(op.node_def)._replace(device=op.device or device)
    return Step(
        {},
        library_of(graph),
        graph,
        tuple(node.name for node in feeds),
        tuple(tensor.name for tensor in graph.outputs),
        tuple(op.name for op in graph.control_outputs),
        variables={node.name: node for node in as_made if node.op == "VarHandleOp"},
        has_static_feeds=True,
    ).with_nodes(rewired(nodes, {name: node.output() for name, node in batches.items()}))


def _argument(tensor: tf.Tensor, value: tf.Tensor, variables_on: str) -> Node:
    """A value counts as fed from the host. One that is on a card already is then counted twice, which is safe."""
    if tensor.dtype != tf.resource:
        return placeholder(tensor.op.name, tensor)
    held = get_eager_safe_handle_data(value) or get_eager_safe_handle_data(tensor)
    if not (held and held.is_set and held.shape_and_type):
        return placeholder(tensor.op.name, tensor)._replace(device=value.device)
    dtype, shape = tf.as_dtype(held.shape_and_type[0].dtype), tf.TensorShape(held.shape_and_type[0].shape)
    variable = Node(tensor.op.name, "VarHandleOp", device=getattr(value, MEANT_FOR, variables_on or value.device))
    return variable.with_attrs(dtype=dtype, shape=shape, shared_name=tensor.op.name)
