"""Stops a loop from carrying what nothing reads, as a session does.

Grappler's inlining has a body wait for all of its arguments, which keeps each one alive. Among them can be a list of
every tensor in the body: a Keras layer in a Session's graph keeps those, in case a gradient should want them later.
"""

from __future__ import annotations

from mtflms.graph.control_flow import is_loop_merge, is_loop_switch
from mtflms.graph.nodes import Node, reached_from
from mtflms.graph.op_types import has_effect
from mtflms.graph.step import Step


def drop(step: Step) -> Step:
    nodes = step.nodes

    def is_carried(name: str) -> bool:
        return is_loop_merge(nodes, nodes[name]) or is_loop_switch(nodes, nodes[name])

    def is_a_gate(node: Node) -> bool:
        return node.op == "NoOp" and node.name.startswith("Func/") and any(map(is_carried, node.after))

    # A gate keeps its first edge, which ties it to its loop.
    needs = {
        node.name: [next(filter(is_carried, node.after)), *(name for name in node.after if not is_carried(name))]
        for node in filter(is_a_gate, nodes.values())
    }
    if not needs:
        return step
    used = reached_from(step.fetched, lambda name: needs.get(name) or nodes[name].before)
    if any(has_effect(node.op) for name, node in nodes.items() if name not in used):
        return step
    gates = {name: nodes[name]._replace(after=tuple(own for own in nodes[name].after if own in used)) for name in needs}
    return step.with_nodes({**nodes, **gates})
