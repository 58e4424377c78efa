"""Which variable a tensor stands for, through the branches, loops and updates that pass it on."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import is_loop_merge
from mtflms.graph.kernels import signature
from mtflms.graph.nodes import SCOPE, Node, Nodes, producer
from mtflms.graph.op_types import ALIASES, ASSIGNS, ENTERS, EXITS, MERGES, VARIABLES, WRITES_OVER, written_inputs

BY_ROWS = ("ResourceGather", "ResourceScatter", "ResourceSparseApply", WRITES_OVER)


def variable_of(nodes: Nodes, tensor: str) -> Node | None:
    """The variable whose handle or memory the tensor is. What is read from a resource variable is neither."""
    while (node := nodes[producer(tensor)]).op not in VARIABLES:
        if node.op in MERGES and not is_loop_merge(nodes, node):
            first, *others = (variable_of(nodes, own) for own in node.inputs)
            return first if all(own is first for own in others) else None
        if not shows_its_input(nodes, node):
            return None
        tensor = node.inputs[0]
    return node


def shows_its_input(nodes: Nodes, node: Node) -> bool:
    """Whether its output is the memory or the handle that its first input is, whenever that is a variable's."""
    if node.op in EXITS or is_loop_merge(nodes, node):
        return node.dtype() == tf.resource
    if node.op in MERGES:
        return variable_of(nodes, node.output()) is not None
    return node.op in ALIASES | ENTERS or bool(written_inputs(node.op) and signature(node.op).ref_inputs)


def written_by(nodes: Nodes, writers: Iterable[Node]) -> list[Node]:
    """The variables that these nodes change."""
    found = (variable_of(nodes, node.inputs[at]) for node in writers for at in written_inputs(node.op))
    return list(filter(None, found))


def bytes_of(variable: Node) -> int:
    return (tf.TensorShape(variable.attrs["shape"].shape).num_elements() or 0) * variable.dtype("dtype").size


def copied_on_read(nodes: Nodes) -> set[str]:
    """Once rows of a resource variable have been looked up or changed, TensorFlow copies it for each whole read.

    Where a plan itself writes over a variable, it stops the copying again.
    """
    handles = (
        node.inputs[position]
        for node in nodes.values()
        if node.op.startswith(BY_ROWS) and not (node.op == WRITES_OVER and node.inputs[1].startswith(f"{SCOPE}/"))
        for position in written_inputs(node.op) or (0,)
    )
    return {variable.name for handle in handles if (variable := variable_of(nodes, handle))}


def is_initializer(node: Node) -> bool:
    return node.op in ASSIGNS and node.name == f"{producer(node.inputs[0])}/Assign"
