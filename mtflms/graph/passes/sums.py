"""Adds up large tensors two at a time, and leaves out the zeros that stand for the gradient of an untaken branch.

Grappler gathers a chain of sums into one AddN, which needs all of its terms on the card at once.
"""

from __future__ import annotations

import dataclasses

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import is_loop_switch
from mtflms.graph.nodes import SCOPE, Node, Nodes, behind, identity, needed_by, producer
from mtflms.graph.op_types import is_pure
from mtflms.graph.read.shapes import Specs
from mtflms.graph.step import Step


def in_pairs(step: Step, specs: Specs) -> tuple[Step, Specs]:
    """Also returns the Specs with those of the new nodes. Scalars and vectors are not worth the launches."""
    sums = [n for n in step.nodes.values() if n.op == "AddN" and n.dtype().is_floating and specs[n.name][0].rank > 1]
    if not sums:
        return step, specs
    made = {name: number for number, name in enumerate(step.nodes)}
    conditions, specs = step.conditions, dict(specs)
    nodes = dict(step.nodes)
    partial: dict[str, list[Node]] = {}  # Each sum so far is made right after its last term.
    for node in sums:
        terms = sorted(node.inputs, key=lambda tensor: made[producer(tensor)])
        others = [tensor for tensor in terms if not _is_zeros(step.nodes, tensor)]
        if others and any(conditions.of_tensor(tensor) == conditions.of_node(node.name) for tensor in others):
            terms = others
        if len(terms) == len(node.inputs) < 3:
            continue
        total = terms[0]
        for number, term in enumerate(terms[1:], start=2):
            name, after = (node.name, node.after) if number == len(terms) else (f"{SCOPE}/sum/{node.name}/{number}", ())
            pair = Node(name, "AddV2", (total, term), after, node.device).with_attrs(T=node.dtype())
            specs[name], total = specs[node.name], pair.output()
            partial.setdefault(producer(term) if name != node.name else name, []).append(pair)
        if len(terms) == 1:
            nodes[node.name] = identity(node.name, total, node.dtype(), node.device, node.after)
    ordered = {own.name: own for name, node in nodes.items() for own in (node, *partial.get(name, ()))}
    lost = step.nodes.keys() - needed_by(ordered, step.fetched)
    return (step.with_nodes(ordered) if all(is_pure(step.nodes[name].op) for name in lost) else step), specs


def carried_first(step: Step) -> Step:
    """A sum takes the place of its first term. So what a loop adds to comes first, and stays where it lies."""
    nodes, sums = dict(step.nodes), set[str]()

    def is_carried(tensor: str) -> bool:
        source = nodes[producer(behind(nodes, tensor, "Identity"))]
        return source.name in sums or is_loop_switch(nodes, source)

    for node in step.nodes.values():
        is_a_pair = node.op in ("Add", "AddV2", "AddN") and len(node.inputs) == 2 and node.dtype().is_floating
        if is_a_pair and any(map(is_carried, node.inputs)):
            sums.add(node.name)
            nodes[node.name] = node if is_carried(node.inputs[0]) else node._replace(inputs=node.inputs[::-1])
    return dataclasses.replace(step, nodes=nodes)


def _is_zeros(nodes: Nodes, tensor: str) -> bool:
    node = nodes[producer(behind(nodes, tensor, "Identity"))]
    if node.op == "Fill":
        node = nodes[producer(behind(nodes, node.inputs[1], "Identity"))]
    return node.op == "ZerosLike" or (node.op == "Const" and not tf.make_ndarray(node.attrs["value"].tensor).any())
