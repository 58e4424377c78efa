"""Splits each IdentityN, which needs all of its inputs at once. Keras sends all gradients through one."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import SCOPE, Node, identity, producer, rewired
from mtflms.graph.op_types import is_pure
from mtflms.graph.step import Step


def split(step: Step) -> Step:
    returned = set(map(producer, (*step.results, *step.extras)))
    nodes, instead = dict(step.nodes), dict[str, str]()
    for node in step.nodes.values():
        if node.op != "IdentityN" or node.name in returned:
            continue
        if len(set(map(step.conditions.of_tensor, node.inputs))) > 1:
            continue
        pieces = [
            identity(f"{SCOPE}/{node.name}/{number}", tensor, tf.as_dtype(dtype), node.device, node.after)
            for number, (tensor, dtype) in enumerate(zip(node.inputs, node.attrs["T"].list.type, strict=True))
        ]
        nodes |= {piece.name: piece for piece in pieces}
        nodes[node.name] = Node(node.name, "NoOp", (), tuple(piece.name for piece in pieces), node.device)
        instead |= {node.output(number): piece.output() for number, piece in enumerate(pieces)}
    if not instead:
        return step
    result = step.with_nodes(rewired(nodes, instead))
    # An input whose output nothing reads may be there for the effects behind it.
    lost = (node for name, node in step.nodes.items() if name not in result.nodes)
    return result if all(is_pure(node.op) or node.op in ("ReadVariableOp", "VarHandleOp") for node in lost) else step
