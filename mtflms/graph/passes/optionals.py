"""Lets a branch's gradient read the branch's activations directly.

An `If` hands them over in optionals, which hide their sizes and keep them on the card. The gradient runs under the
same condition as the branch, so the tensor itself is alive whenever it is read.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import Condition, Conditions, is_loop_merge, is_loop_switch
from mtflms.graph.nodes import SCOPE, Node, identity, port, producer
from mtflms.graph.step import Step


def unwrap(step: Step) -> Step:
    # The condition of a nested branch comes out of an optional too, so each round reaches one level deeper.
    while any(node.op == "OptionalGetValue" for node in step.nodes.values()):
        conditions, nodes = step.conditions, dict(step.nodes)
        for node in step.nodes.values():
            if node.op == "OptionalGetValue" and len(node.attrs["output_types"].list.type) == 1:
                nodes |= {own.name: own for own in _direct_read(step, node, conditions)}
        if all(nodes[name] is node for name, node in step.nodes.items()):
            break
        step = step.with_nodes(nodes)
    return step


def _direct_read(step: Step, read: Node, conditions: Conditions) -> list[Node]:
    """The nodes that take the place of `read`, or none if its optional cannot be traced to one value."""
    holds: Condition = conditions.of_node(read.name)
    tensor, switches = read.inputs[0], []
    while (node := step.nodes[producer(tensor)]).op != "OptionalFromValue":
        if node.op == "Merge" and not is_loop_merge(step.nodes, node):
            ways = [own for own in node.inputs if conditions.of_tensor(own) - conditions.of_node(node.name) <= holds]
        elif node.op == "Switch" and is_loop_switch(step.nodes, node):
            ways = []
        else:
            ways = list(node.inputs[:1]) if node.op in ("Identity", "Switch", "_SwitchN") else []
        if len(ways) != 1:
            return []
        if node.op in ("Switch", "_SwitchN"):
            switches.append((node, port(tensor)))
        tensor = ways[0]
    dtype = tf.as_dtype(read.attrs["output_types"].list.type[0])
    if list(node.attrs["Toutput_types"].list.type) != [dtype.as_datatype_enum]:
        return []
    tensor, added = node.inputs[0], []
    for number, (switch, taken) in enumerate(reversed(switches)):
        name = f"{SCOPE}/unwrapped/{read.name}/{number}"
        added.append(switch._replace(name=name, inputs=(tensor, switch.inputs[1])).with_attrs(T=dtype, _class=None))
        tensor = added[-1].output(taken)
    return [*added, identity(read.name, tensor, dtype, read.device, read.after)]
