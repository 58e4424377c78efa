"""Finds a step's stacks: the TensorArrays, lists, stacks and optionals in which tensors outlive their iteration.

One may hold another, as a loop's list holds a branch's optionals. All that handles and variants join counts as one.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import input_types, output_types
from mtflms.graph.nodes import Node, Nodes, port, producer, reached_from
from mtflms.graph.op_types import ALIASES, ENTERS, EXITS, MERGES, names
from mtflms.planner.program import StackWay

_FAMILIES = ("Stack", "TensorArray", "TensorList", "EmptyTensorList", "Optional")
_WHOLESALE = names("AddN ZerosLike")  # Each makes one more of all that its input holds.
_PASSING = ALIASES | ENTERS | EXITS | MERGES | _WHOLESALE
_LAST_IN_FIRST_OUT = names("StackPushV2 TensorListPushBack OptionalFromValue")
# The position of what each op puts in, and whether that is several elements along its first axis.
_PUTS = {
    **dict.fromkeys(names("StackPushV2 TensorListPushBack"), (1, False)),
    **dict.fromkeys(names("TensorArrayWriteV3 TensorListSetItem"), (2, False)),
    **dict.fromkeys(names("TensorListFromTensor TensorListScatter TensorListScatterV2 TensorListSplit"), (0, True)),
    **dict.fromkeys(names("TensorListScatterIntoExistingList TensorListPushBackBatch TensorArraySplitV3"), (1, True)),
    "TensorArrayScatterV3": (2, True),
}
_GETS = {
    **dict.fromkeys(names("StackPopV2 TensorArrayReadV3 TensorListGetItem OptionalGetValue"), (0, False)),
    **dict.fromkeys(names("TensorListStack TensorListGather TensorArrayGatherV3"), (0, True)),
    "TensorListPopBack": (1, False),
}


class Access(NamedTuple):
    """A tensor that the op `node` puts into a stack, or takes out of it."""

    node: str
    tensor: str
    dtype: tf.DType
    is_many: bool


class Stack(NamedTuple):
    """`members` are the nodes that must share a device, in the step's order. `copies` is how many of them double it."""

    name: str
    members: tuple[str, ...]
    puts: tuple[Access, ...]
    gets: tuple[Access, ...]
    copies: int
    is_movable: bool
    is_mirror: bool  # Whether each tensor that comes out is what its one put was given in the matching iteration.


def stacks_of(nodes: Nodes) -> list[Stack]:
    if not any(node.op.startswith(_FAMILIES) for node in nodes.values()):
        return []
    joined = _joined(nodes)
    place, seen, stacks = {name: at for at, name in enumerate(nodes)}, set[str](), []
    for name, node in nodes.items():
        if node.op.startswith(_FAMILIES) and name not in seen:
            seen |= (own := reached_from([name], joined.__getitem__))
            members = [nodes[member] for member in sorted(own, key=place.__getitem__)]
            if puts := tuple(access for member in members for access in _puts(member)):
                stacks.append(
                    Stack(
                        puts[0].node,
                        tuple(member.name for member in members),
                        puts,
                        tuple(access for member in members for access in _gets(member)),
                        sum(member.op in _WHOLESALE for member in members),
                        all(member.op.startswith(_FAMILIES) or member.op in _PASSING | {"Const"} for member in members),
                        len(puts) == 1 and nodes[puts[0].node].op in _LAST_IN_FIRST_OUT,
                    )
                )
    return stacks


def way_of(op_type: str) -> StackWay:
    """What an op does to the entries. One that takes out several copies them, and does nothing."""
    if op_type in _PUTS or op_type in _LAST_IN_FIRST_OUT:
        return "cut" if op_type in _PUTS and _PUTS[op_type][1] else "put"
    if op_type in _GETS and not _GETS[op_type][1]:
        return "pop" if "Pop" in op_type else "get"
    return "copy" if op_type in _WHOLESALE else ""


def _joined(nodes: Nodes) -> dict[str, list[str]]:
    """For each node, those with which it shares a variant, or the handle of a stack.

    An empty variant joins nothing, since Grappler lets all stacks start from one. An Enter must stay with its readers.
    """
    readers, handles, pairs = defaultdict[str, list[str]](list), set[str](), list[tuple[str, str]]()
    for node in nodes.values():
        for tensor, dtype in zip(node.inputs, input_types(node), strict=False):
            source = nodes[producer(tensor)]
            if dtype == tf.variant:
                readers[source.name].append(node.name)
            elif dtype == tf.resource and (source.op.startswith(_FAMILIES) or source.name in handles):
                pairs.append((source.name, node.name))
                handles |= {node.name} if node.op in _PASSING else set()
    filled = reached_from([name for name, node in nodes.items() if _puts(node)], readers.__getitem__)
    for name, own in list(readers.items()):
        pairs += [(name, reader) for reader in own if name in filled or nodes[name].op in ENTERS]
    joined = defaultdict(list)
    for one, other in pairs:
        joined[one].append(other)
        joined[other].append(one)
    return joined


def _puts(node: Node) -> list[Access]:
    if node.op == "OptionalFromValue":
        places = [(position, False) for position in range(len(node.inputs))]
    else:
        places = [_PUTS[node.op]] if node.op in _PUTS else []
    found = (Access(node.name, node.inputs[at], input_types(node)[at], is_many) for at, is_many in places)
    return [access for access in found if access.dtype not in (tf.variant, tf.resource)]


def _gets(node: Node) -> list[Access]:
    if node.op not in _GETS:
        return []
    tensor, is_many = node.output(_GETS[node.op][0]), _GETS[node.op][1]
    dtype = output_types(node)[port(tensor)]
    return [] if dtype in (tf.variant, tf.resource) else [Access(node.name, tensor, dtype, is_many)]
