"""Does without Mesh TF's masters: the second copy of each variable, on the host, that only checkpoints use.

Note [Masters]: they stay in the program's graph, and so in its checkpoints, but get no memory. A run that reads one
reads its slices, through Mesh TF's own ops for copying them. A run that assigns one assigns the slices, in the same
way. And the runs that copy between the two do nothing. Any other use of a master needs the real one.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from mtflms.graph.nodes import Node, Nodes, identity, producer, reached_from
from mtflms.graph.op_types import ASSIGNS, written_inputs
from mtflms.graph.step import Step
from mtflms.graph.variables import variable_of

_ASKS = ("IsVariableInitialized", "VarIsInitializedOp")
_NEED_A_VARIABLE = ("Ref", "Resource", "DisableCopyOnRead", "VariableShape")


class Mirror(NamedTuple):
    """One variable of the mesh. It has several masters if Mesh TF has stacked it from several.

    Attributes:
        down: The nodes that assign its slices from the masters.
        up: For each master, the node that assigns it from the slices.
    """

    down: tuple[str, ...]
    up: Mapping[str, str]


def mirror_of(copies: Nodes, down: str, up: str) -> Mirror | None:
    """`down` and `up` are the ops that copy one variable, or group those that do. None if its slice is its master."""

    def assigns(name: str) -> list[str]:
        grouped = reached_from([name], lambda own: copies[own].before if copies[own].op == "NoOp" else [])
        return sorted(own for own in grouped if copies[own].op in ASSIGNS)

    masters = {own.name: name for name in assigns(up) if (own := variable_of(copies, copies[name].inputs[0]))}
    return Mirror(tuple(assigns(down)), masters) if masters and assigns(down) else None


def needed(step: Step, copies: Nodes, mirrors: Iterable[Mirror], may_assign: bool) -> list[Mirror]:
    """Those whose masters the step cannot do without. `may_assign` is whether the slices still equal them."""
    found = []
    for mirror in (own for own in mirrors if not step.nodes.keys().isdisjoint(own.up)):
        users = [node for master in mirror.up for node in step.readers[master] if node.name not in mirror.up.values()]
        assigns = [node for node in users if node.op in ASSIGNS and producer(node.inputs[0]) in mirror.up]
        others = [node for node in users if node not in assigns]
        reads = [
            node for node in others if node.name not in copies or step.readers[node.name] or node.name in step.fetched
        ]
        is_whole = sorted(producer(node.inputs[0]) for node in assigns) == sorted(mirror.up)
        if (
            (assigns and not (may_assign and is_whole and not reads))
            or any(node.op.startswith(_NEED_A_VARIABLE) or node.op.endswith("Call") for node in others)
            or any(producer(node.inputs[at]) in mirror.up for node in others for at in written_inputs(node.op))
            or any(step.readers[name] or f"{name}:0" in step.results for name in (*mirror.down, *mirror.up.values()))
        ):
            found.append(mirror)
    return found


def without(step: Step, copies: Nodes, mirrors: Sequence[Mirror]) -> Step:
    """None of the `mirrors` may be `needed`. `copies` has the nodes that they name, with all that those need."""
    if not any(name in step.nodes for mirror in mirrors for name in mirror.up):
        return step
    nodes, users = {**step.nodes, **copies}, defaultdict(list)
    for node in nodes.values():
        users[producer(node.inputs[0]) if node.inputs else ""].append(node)
    for mirror in mirrors:
        nodes |= _folded(nodes, mirror, [node for master in mirror.up for node in users[master]])
    variables = {name: node for name, node in step.variables.items() if name not in nodes or nodes[name].op == node.op}
    return dataclasses.replace(step, variables=variables).with_nodes(nodes)


def _folded(nodes: Nodes, mirror: Mirror, users: Collection[Node]) -> dict[str, Node]:
    given = {producer(n.inputs[0]): n for n in users if n.op in ASSIGNS and n.name not in mirror.up.values()}
    idle = (*mirror.up.values(), *(() if given else mirror.down))
    changed = {name: Node(name, "NoOp", after=nodes[name].after, device=nodes[name].device) for name in idle}
    for name, up in mirror.up.items():
        master, source = nodes[name], given.get(name, nodes[up])
        changed[name] = identity(name, source.inputs[1], master.dtype("dtype"), master.device, source.after)
    own_slice = variable_of(nodes, nodes[mirror.down[0]].inputs[0])
    assert own_slice is not None
    for node in users:
        dtype = nodes[producer(node.inputs[0])].dtype("dtype")
        if node.op in _ASKS:
            types = {"dtype": own_slice.dtype("dtype")} if "dtype" in node.attrs else {}
            changed[node.name] = node._replace(inputs=(own_slice.output(),), device=own_slice.device).with_attrs(
                **types
            )
        elif node.op == "ReadVariableOp":
            changed[node.name] = identity(node.name, node.inputs[0], dtype, node.device, node.after)
        elif node in given.values():
            changed[node.name] = identity(node.name, node.inputs[0], dtype, node.device, mirror.down)
    return changed
