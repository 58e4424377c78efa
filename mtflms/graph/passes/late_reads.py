"""Lets an op that has been parted from a ref variable still see the writes that come before it.

On one device, what is read from such a variable is its own memory, so an op finds the value of the moment that it runs.
Another device would be sent a copy as soon as the run starts. So the copy is made to wait for all that the op does.
"""

from __future__ import annotations

from mtflms.graph.kernels import input_types
from mtflms.graph.nodes import SCOPE, Node, following, identity, producer
from mtflms.graph.op_types import MERGES, SWITCHES
from mtflms.graph.step import Step
from mtflms.graph.variables import variable_of, written_by


def keep(stock: Step, moved: Step) -> Step:
    """`moved` is `stock` once some of its ops and variables have gone to the host, and it has been placed."""
    nodes = dict(moved.nodes)
    on_cards = [name for name, node in stock.nodes.items() if not node.is_on_host]
    refs = {n: [own.name for own in written_by(nodes, [nodes[n]]) if own.op != "VarHandleOp"] for n in on_cards}
    written = {name for names in refs.values() for name in names if not stock.nodes[name].is_on_host}
    if not written:
        return moved
    shown = {name: variable_of(nodes, f"{name}:0") for name in on_cards}
    views = {name: variable for name, variable in shown.items() if variable and variable.name in written}
    nodes |= {name: nodes[name]._replace(device=variable.device) for name, variable in views.items()}
    later = following(nodes, [name for name in on_cards if refs[name]])
    for node in [nodes[name] for name in on_cards if name in later and nodes[name].op not in MERGES]:
        inputs = list(node.inputs)
        for at, (tensor, dtype) in enumerate(zip(node.inputs, input_types(node), strict=False)):
            if (variable := views.get(producer(tensor))) and variable.is_on_host != node.is_on_host:
                others = [_sign_of(nodes, node, other) for other in range(len(inputs)) if other != at]
                waits = [name for name in (*others, *node.after) if name != producer(tensor)]
                read = identity(f"{SCOPE}/late/{node.name}/{at}", tensor, dtype, variable.device, waits)
                nodes[read.name], inputs[at] = read, read.output()
        nodes[node.name] = node._replace(inputs=tuple(inputs))
    return moved.with_nodes(nodes)


def _sign_of(nodes: dict[str, Node], reader: Node, at: int) -> str:
    """A node that has run once this input exists. No control edge may leave a Switch, so one is added behind it."""
    source = nodes[producer(reader.inputs[at])]
    if source.op not in SWITCHES:
        return source.name
    sign = identity(f"{SCOPE}/late/{reader.name}/after_{at}", reader.inputs[at], source.dtype(), source.device)
    return nodes.setdefault(sign.name, sign).name
