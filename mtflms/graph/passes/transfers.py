"""Moves to the host those ops of initializing, restoring, broadcasting and saving that would crowd a card.

Mesh TF casts, cuts and joins its variables on the card as it copies them between masters and slices, all at once. That
needs up to twice their size, and scatters them over the card's memory. Those ops only move data, so they go to the
host. So does all that serves a variable on the host, or else all of that state would cross the card at once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import shared_inputs
from mtflms.graph.nodes import Node, Nodes, producer, reached_from
from mtflms.graph.op_types import ASSIGNS, VARIABLES, is_collective, written_inputs
from mtflms.graph.placer import host_of
from mtflms.graph.read.unplanned import made_bytes
from mtflms.graph.step import Step
from mtflms.graph.variables import bytes_of, is_initializer, written_by
from mtflms.planner.state import LEAST_BYTES

BROADCAST = "HorovodBroadcast"
ADOPTS_ITS_INPUT = "_grappler_relax_allocator_constraints"

_FEW_ELEMENTS = 256
_MOVERS = frozenset({"Cast", "Split", "SplitV", "Slice", "ConcatV2", "Pack", "Unpack", "Reshape", "Transpose"})
_READS = frozenset({"Identity", "ReadVariableOp"})


def broadcast_on_host(step: Step) -> Step:
    """On the card, Horovod's broadcast of the first values would hold all variables twice.

    Horovod refuses a collective that is on one rank's card and on another's host, so this must not depend on a plan.
    """
    return _moved(step, [name for name, node in step.nodes.items() if node.op == BROADCAST])


def keep_off_the_cards(step: Step, host_state: Collection[str], room_bytes: int) -> Step:
    """`host_state` names the variables that the plan keeps on the host. `room_bytes` is the smallest card's."""
    nodes = step.nodes
    users = [node for node in nodes.values() if any(producer(tensor) in host_state for tensor in node.inputs)]
    moved = {node.name for node in users} | _making(nodes, [node for node in users if written_inputs(node.op)])
    moved.update(name for path in _transfers(nodes) for name in path if nodes[name].op in _MOVERS)
    # Where first values fit the card all at once they are made there, since the host may round them differently.
    starts = [node for node in nodes.values() if is_initializer(node) and nodes[producer(node.inputs[0])].is_on_host]
    made = [nodes[producer(node.inputs[0])] for node in starts if not nodes[producer(node.inputs[1])].is_on_host]
    return _on_host(step, moved | _making(nodes, starts) if 2 * sum(map(bytes_of, made)) > room_bytes else moved)


def first_values_on_host(step: Step, room_bytes: int) -> Step:
    """Those for whose temporaries the card has no room: `room_bytes` is what its variables leave."""
    starts = [node for node in step.nodes.values() if is_initializer(node)]
    made, moved = made_bytes(step) if starts else {}, set[str]()
    for start in starts:
        making, own_bytes = _making(step.nodes, [start]), bytes_of(step.nodes[producer(start.inputs[0])])
        sizes = (made[name] for name in making)
        if sum(own_bytes if size is None else size for size in sizes) >= max(LEAST_BYTES, room_bytes):
            moved |= making - {start.name}
    return _on_host(step, moved)


def updates_on_host(step: Step, room_bytes: int) -> Step:
    """Likewise the later values of variables. Not all of these take turns, so they need the room all at once."""
    writers = [node for node in step.nodes.values() if written_inputs(node.op) and not is_initializer(node)]
    making = _making(step.nodes, writers) - {node.name for node in writers}
    on_cards = [name for name in making if not step.nodes[name].is_on_host]
    made = made_bytes(step) if on_cards else {}
    largest = max(map(bytes_of, written_by(step.nodes, writers)), default=0)
    need_bytes = sum(largest if size is None else size for size in map(made.__getitem__, on_cards))
    return _on_host(step, on_cards) if need_bytes >= max(LEAST_BYTES, room_bytes) else step


def constants_on_host(step: Step) -> Step:
    """A constant keeps its memory while its session lasts, and first values may be as large as all variables."""
    constants = (node for node in step.nodes.values() if node.op == "Const")
    shapes = {node.name: tf.TensorShape(node.attrs["value"].tensor.tensor_shape) for node in constants}
    return _on_host(step, [name for name, shape in shapes.items() if shape.num_elements() > _FEW_ELEMENTS])


def pin_state(step: Step) -> Step:
    """Keeps ref variables on the host in pinned memory, which a card reads by itself while its kernels run.

    A ref variable keeps for life the buffer of its first assignment, and Grappler lets a restore hand over its
    pageable one. Each load from that would first be copied by the thread that launches the kernels.
    """
    assigns = (node for node in step.nodes.values() if node.op == "Assign" and node.is_on_host)
    pinned = {node.name: node.with_attrs(**{ADOPTS_ITS_INPUT: None}) for node in assigns}
    return dataclasses.replace(step, nodes={**step.nodes, **pinned})


def _transfers(nodes: Nodes) -> Iterator[set[str]]:
    """The nodes on the way of each value that is only moved to be assigned or saved, from or to the host."""

    def sources(name: str) -> list[str]:
        return list(map(producer, nodes[name].inputs)) if nodes[name].op in _MOVERS | _READS else []

    for end in (node for node in nodes.values() if node.op in ASSIGNS or node.op == "SaveV2"):
        path = reached_from(map(producer, end.inputs[3:] if end.op == "SaveV2" else end.inputs[1:]), sources)
        ends = [nodes[name] for name in path if nodes[name].op not in _MOVERS | _READS | {"Const"}]
        is_moved = all(node.op in VARIABLES or node.is_on_host for node in ends)
        if end.op == "SaveV2" or (is_moved and any(node.is_on_host for node in (end, *ends))):
            yield path


def _making(nodes: Nodes, assigns: Iterable[Node]) -> set[str]:
    """The nodes that compute what is assigned, short of any variable that they read."""

    def sources(name: str) -> list[str]:
        before = (nodes[producer(tensor)] for tensor in nodes[name].inputs)
        return [node.name for node in before if node.op not in VARIABLES and not shared_inputs(node)]

    return reached_from([node.name for node in assigns], sources)


def _on_host(step: Step, names: Collection[str]) -> Step:
    return _moved(step, [name for name in names if _may_move(step.nodes[name])])


def _may_move(node: Node) -> bool:
    """Ranks differ in their room, and must agree on a collective's place. The host's kernels refuse channels first."""
    return not (is_collective(node.op) or node.is_channels_first)


def _moved(step: Step, names: Collection[str]) -> Step:
    moved = {name: step.nodes[name]._replace(device=host_of(step.nodes[name].device)) for name in names}
    return dataclasses.replace(step, nodes={**step.nodes, **moved})
