"""Which loop each node is in, and under which conditions it runs.

Once its functions are inlined, a step has TensorFlow's plain form of control flow only. A loop is a frame, entered by
Enter and left by Exit. A Switch passes its input to one of its outputs, and marks the others *dead*; so is every op
that has a dead input, of either kind, up to a Merge.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mtflms.graph.nodes import Node, Nodes, behind, forward_inputs, inputs_first, port, producer
from mtflms.graph.op_types import ENTERS, EXITS, MERGES, NEXT_ITERATIONS, SWITCHES

Condition = frozenset[tuple[str, int]]  # For each tensor that decides a Switch, the output that it must choose.

_ALWAYS: Condition = frozenset()


@dataclass(eq=False)
class Frame:
    """The top level of a graph, or a loop. `members` are its nodes and inner Frames, each after its inputs."""

    name: str = ""
    outer: Frame | None = None
    members: list[str | Frame] = field(default_factory=list)
    enters: list[str] = field(default_factory=list)
    exits: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [member for member in self.members if isinstance(member, str)]

    @property
    def loops(self) -> list[Frame]:
        """All that lie in it, at any depth."""
        return [own for member in self.members if isinstance(member, Frame) for own in (member, *member.loops)]


def split_into_frames(nodes: Nodes) -> Frame:
    """Returns the top level."""
    top = Frame()
    if not any(node.op in ENTERS for node in nodes.values()):
        top.members = list(nodes)
        return top
    loops: dict[tuple[Frame, bytes], Frame] = {}
    output_frame: dict[str, Frame] = {}
    loop_of_exit: dict[str, Frame] = {}
    befores: dict[str, list[str]] = {}
    for name, node in nodes.items():
        before = befores[name] = forward_inputs(nodes, name)
        frame = output_frame[name] = output_frame[before[0]] if before else top
        if node.op in ENTERS:
            key = (frame, node.attrs["frame_name"].s)
            if key not in loops:
                loops[key] = Frame(key[1].decode(), frame)
                frame.members.append(loops[key])
            loops[key].enters.append(name)
            output_frame[name] = loops[key]
        elif node.op in EXITS and frame.outer:
            frame.exits.append(name)
            output_frame[name], loop_of_exit[name] = frame.outer, frame
        else:
            frame.members.append(name)

    for frame in (top, *loops.values()):
        own = set(frame.members)

        def inputs(member: str | Frame, own: set[str | Frame] = own) -> list[str | Frame]:
            starts = member.enters if isinstance(member, Frame) else [member]
            return [it for start in starts for other in befores[start] if (it := loop_of_exit.get(other, other)) in own]

        frame.members = inputs_first(frame.members, inputs)
    return top


def masks_behind(nodes: Nodes, top: Frame, marked: Sequence[str]) -> dict[str, int]:
    """For each node, a bit for each of the `marked` that it waits for or is. An Exit waits for its whole loop."""
    masks = {name: 1 << number for number, name in enumerate(marked)}

    def join(name: str, others: Iterable[str]) -> None:
        masks[name] = functools.reduce(int.__or__, (masks.get(other, 0) for other in others), masks.get(name, 0))

    def walk(frame: Frame) -> None:
        for member in frame.members:
            for name in member.enters if isinstance(member, Frame) else [member]:
                join(name, forward_inputs(nodes, name))
            if isinstance(member, Frame):
                walk(member)
                join(member.name, member.names)
                for name in member.exits:
                    join(name, [member.name, *nodes[name].before])

    walk(top)
    return masks


def is_a_pivot(nodes: Nodes, node: Node) -> bool:
    """Whether an edge from it puts a node in a branch or in a loop's body."""
    return node.op == "Identity" and nodes[producer(node.inputs[0])].op in SWITCHES


def is_loop_switch(nodes: Nodes, node: Node) -> bool:
    return node.op in SWITCHES and nodes[producer(node.inputs[1])].op == "LoopCond"


def is_loop_merge(nodes: Nodes, node: Node) -> bool:
    return node.op in MERGES and any(nodes[producer(tensor)].op in NEXT_ITERATIONS for tensor in node.inputs)


class Conditions:
    """When each node runs. In a loop, that its body runs once more is a condition too."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._of: dict[str, Condition] = {}
        self._ways: dict[str, int] = {}
        if any(node.op in SWITCHES for node in nodes.values()):
            shared: dict[Condition, Condition] = {}
            for node in nodes.values():
                self._of[node.name] = shared.setdefault(own := self._follows(node), own)

    def of_node(self, name: str) -> Condition:
        return self._of.get(name, _ALWAYS)

    def of_tensor(self, tensor: str) -> Condition:
        node = self._nodes[producer(tensor)]
        own = self.of_node(node.name)
        return own | {(self.decider(node), port(tensor))} if node.op in SWITCHES else own

    def decider(self, switch: Node) -> str:
        decider = behind(self._nodes, switch.inputs[1], "Identity", *SWITCHES)
        self._ways[decider] = switch.attrs["num_outs"].i or 2
        return decider

    def _follows(self, node: Node) -> Condition:
        if node.op == "ControlTrigger":
            return _ALWAYS
        if node.op in MERGES:
            ways = [self.of_tensor(tensor) for tensor in node.inputs if producer(tensor) in self._of]
            common = frozenset.intersection(*ways)
            rest = {way - common for way in ways}
            is_whole = _ALWAYS in rest or any(
                all(frozenset([(decider, number)]) in rest for number in range(self._ways.get(decider, 2)))
                for way in rest
                for decider, _ in way
            )
            return common if is_whole else common | {(node.output(), 0)}
        own = _ALWAYS.union(*map(self.of_tensor, node.inputs), *map(self.of_node, node.after))
        if node.op in EXITS:
            switch = self._nodes[producer(behind(self._nodes, node.inputs[0], "Identity"))]
            return own - {(self.decider(switch), 0)} if switch.op in SWITCHES else own
        return own
