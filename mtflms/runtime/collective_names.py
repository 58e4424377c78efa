"""Gives each of Horovod's ops a name that is the same on every rank.

Horovod pairs the ranks' ops by name, and the copy of a step runs under a scope that depends on what else its rank has
run. So these ops take their whole path as their last name, and Horovod is told to ignore the rest.
"""

from __future__ import annotations

from mtflms.graph.kernels import signature
from mtflms.graph.nodes import Node, Nodes, renamed

_FLAG = "ignore_name_scope"


def settled(nodes: Nodes) -> tuple[list[Node], dict[str, str]]:
    """Also returns the new name of each node that has one."""
    names = {name: f"{name}/{name.replace('/', '.')}" for name, node in nodes.items() if _is_named_by_scope(node)}
    flagged = (node.with_attrs(**{_FLAG: True}) if name in names else node for name, node in nodes.items())
    return [renamed(node, names) for node in flagged] if names else list(nodes.values()), names


def _is_named_by_scope(node: Node) -> bool:
    op_def = signature(node.op).op_def if node.op.startswith("Horovod") else None
    return bool(op_def and any(attr.name == _FLAG for attr in op_def.attr) and not node.attrs[_FLAG].b)
