"""Settles the race between a step counter's increment and a conditional update that reads the counter.

Recipes for accumulation leave the two unordered. The increment needs next to nothing and the branch waits for its
condition among thousands of ops, so in stock the update sees the new count. Some rely on it: LAMB divides by zero
otherwise. Every other reader that the graph leaves unordered goes first. See Note [Updates in place].
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import Conditions, split_into_frames
from mtflms.graph.nodes import Node, needed_by
from mtflms.graph.op_types import BRANCHES, VARIABLES, written_inputs
from mtflms.graph.step import Step
from mtflms.graph.variables import shows_its_input, variable_of


def count_first(step: Step) -> Step:
    nodes = dict(step.nodes)
    for increment, reader in (edges := races(step)):
        nodes[reader] = nodes[reader].waiting_for(increment)
    return step.with_nodes(nodes) if edges else step


def races(step: Step) -> list[tuple[str, str]]:
    """Each increment, with each op that is to wait for it."""
    nodes = step.running
    counters = {name for name, node in nodes.items() if node.op in VARIABLES and _is_a_count(node)}
    if not counters or not any(node.op in BRANCHES or node.op == "Switch" for node in nodes.values()):
        return []
    conditions, outside_loops = Conditions(nodes), [nodes[name] for name in split_into_frames(nodes).names]

    def counter_of(tensors: tuple[str, ...]) -> set[str]:
        return counters.intersection(own.name for tensor in tensors if (own := variable_of(nodes, tensor)))

    writers = [node for node in outside_loops if written_inputs(node.op)]
    updates = frozenset().union(*(conditions.of_node(own.name) for own in writers if not counter_of(own.inputs[:1])))
    readers = [
        node
        for node in outside_loops
        if (node.op in BRANCHES and step.holds(node, written_inputs)) or conditions.of_node(node.name) & updates
        if not (written_inputs(node.op) or shows_its_input(nodes, node)) and counter_of(node.inputs)
    ]
    found = []
    for increment in (own for own in writers if counter_of(own.inputs[:1]) and not conditions.of_node(own.name)):
        counter, needed = counter_of(increment.inputs[:1]), needed_by(nodes, [increment.name])
        own = (node.name for node in readers if counter & counter_of(node.inputs) and node.name not in needed)
        found += [(increment.name, name) for name in own if increment.name not in needed_by(nodes, [name])]
    return found


def _is_a_count(variable: Node) -> bool:
    return variable.dtype("dtype").is_integer and tf.TensorShape(variable.attrs["shape"].shape).rank == 0
