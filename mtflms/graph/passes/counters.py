"""Settles the race between a step counter's increment and a conditional update that reads the counter.

Recipes for accumulation leave the two unordered. Where the update waits for costly work that the increment does not,
it sees the new count in stock. Some rely on that: LAMB divides by zero otherwise. Every other reader that the graph
leaves unordered goes first. See Note [Updates in place].
"""

from __future__ import annotations

import functools

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import Condition, Conditions, split_into_frames
from mtflms.graph.nodes import Node, needed_by
from mtflms.graph.op_types import BRANCHES, VARIABLES, is_product, written_inputs
from mtflms.graph.step import Step
from mtflms.graph.variables import shows_its_input, variable_of, written_by


def count_first(step: Step) -> Step:
    nodes = dict(step.nodes)
    for increment, reader in (edges := races(step)):
        nodes[reader] = nodes[reader].waiting_for(increment)
    return step.with_nodes(nodes) if edges else step


def races(step: Step) -> list[tuple[str, str]]:
    """Each increment, with each op that is to wait for it."""
    nodes = step.running
    counters = {name for name, node in nodes.items() if node.op in VARIABLES and node.dtype("dtype").is_integer}
    counters = {name for name in counters if _is_scalar(nodes[name])}
    if not counters or not any(node.op in BRANCHES or node.op == "Switch" for node in nodes.values()):
        return []
    conditions, outside_loops = Conditions(nodes), [nodes[name] for name in split_into_frames(nodes).names]

    def counter_of(tensors: tuple[str, ...]) -> set[str]:
        return counters.intersection(own.name for tensor in tensors if (own := variable_of(nodes, tensor)))

    def is_costly(name: str) -> bool:
        return step.holds(nodes[name], is_product) or not all(map(_is_scalar, written_by(nodes, [nodes[name]])))

    @functools.cache
    def work_before(branch: Condition | str) -> set[str]:
        """For an op that holds a branch, or for the updates that run under a part of this condition."""
        if isinstance(branch, str):
            return set(filter(is_costly, needed_by(nodes, nodes[branch].before)))
        updates = [own.name for own in writers if conditions.of_node(own.name) & branch]
        return {name for name in needed_by(nodes, updates) if not conditions.of_node(name) & branch and is_costly(name)}

    writers = [node for node in outside_loops if written_inputs(node.op)]
    readers = [node for node in outside_loops if not (written_inputs(node.op) or shows_its_input(nodes, node))]
    branches = {
        node.name: node.name if node.op in BRANCHES else conditions.of_node(node.name)
        for node in readers
        if (step.holds(node, written_inputs) if node.op in BRANCHES else conditions.of_node(node.name))
    }
    found = []
    for increment in (own for own in writers if counter_of(own.inputs[:1]) and not conditions.of_node(own.name)):
        counter, needed = counter_of(increment.inputs[:1]), needed_by(nodes, [increment.name])
        costly = set(filter(is_costly, needed))
        for name, branch in branches.items():
            is_open = counter & counter_of(nodes[name].inputs) and name not in needed
            if is_open and costly < work_before(branch) and increment.name not in needed_by(nodes, [name]):
                found.append((increment.name, name))
    return found


def _is_scalar(variable: Node) -> bool:
    return tf.TensorShape(variable.attrs["shape"].shape).rank == 0
