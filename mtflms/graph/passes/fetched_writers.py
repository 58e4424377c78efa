"""Puts a node behind each update that a run asks for by name. A store on the host may have to come between."""

from __future__ import annotations

from mtflms.graph.kernels import output_types
from mtflms.graph.nodes import SCOPE, Node, identity, renamed
from mtflms.graph.op_types import written_inputs
from mtflms.graph.step import Step


def cover(step: Step) -> Step:
    writers = [node for node in map(step.nodes.__getitem__, step.fetched) if written_inputs(node.op)]
    names = {node.name: f"{node.name}/{SCOPE}" for node in writers if len(output_types(node)) <= 1}
    if not names:
        return step
    nodes = {own.name: own for own in (renamed(node, names) for node in step.nodes.values())}
    for name, new in names.items():
        writer = nodes[new]
        nodes[name] = Node(name, "NoOp", (), (new,), writer.device)
        for dtype in output_types(writer):
            nodes[name] = identity(name, writer.output(), dtype, writer.device)
    return step.with_nodes(nodes)
