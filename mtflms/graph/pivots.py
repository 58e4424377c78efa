"""Finds what a new constant has to wait for, to be in the same loop and the same branch as a node of the step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from mtflms.graph.control_flow import Condition, Frame, is_loop_switch
from mtflms.graph.nodes import forward_inputs, producer
from mtflms.graph.op_types import SWITCHES
from mtflms.graph.step import Step


class Pivots:
    """Each is the smallest output of a Switch that is alive just when the node is.

    A later branch on the same predicate, such as the gradient's, has such outputs too. They may need the node's result,
    so one is taken only if it is the first.
    """

    def __init__(self, step: Step, outputs: Callable[[str], list[str]], size: Callable[[str], float]) -> None:
        nodes, top, self._conditions = step.running, step.top, step.conditions
        self._frames: dict[str, Frame] = {}  # That of each node's outputs.
        self._alive: dict[Frame, Condition] = {top: frozenset()}
        self._found: dict[tuple[Frame, Condition], str] = {(top, frozenset()): ""}
        late = _behind_their_like(step)
        for frame in (top, *top.loops):
            inner = (name for own in frame.members if isinstance(own, Frame) for name in own.exits)
            self._frames |= dict.fromkeys((*frame.enters, *frame.names, *inner), frame)
            switches = [nodes[name] for name in frame.names if nodes[name].op in SWITCHES]
            ways = [t for own in switches for t in outputs(own.name)[is_loop_switch(nodes, own) :]]
            for tensor in sorted(ways, key=lambda way: math.inf if producer(way) in late else size(way)):
                self._found.setdefault((frame, self._conditions.of_tensor(tensor)), tensor)
                if is_loop_switch(nodes, nodes[producer(tensor)]):
                    self._alive.setdefault(frame, self._conditions.of_tensor(tensor))

    def of(self, name: str) -> str | None:
        """It is empty at the top level, and None if no one Switch has the node's condition."""
        frame = self._frames[name]
        return self._found.get((frame, self._conditions.of_node(name) | self._alive[frame]))

    def of_its_loop(self, name: str) -> str:
        frame = self._frames[name]
        return self._found[frame, self._alive[frame]]


def _behind_their_like(step: Step) -> set[str]:
    """The Switches that wait for another on the same predicate."""
    nodes, bits, late = step.running, dict[str, int](), set[str]()
    branching = {name for name, node in nodes.items() if node.op in SWITCHES and not is_loop_switch(nodes, node)}
    passed: dict[str, int] = {}
    for name in nodes if branching else ():
        passed[name] = functools.reduce(int.__or__, map(passed.__getitem__, forward_inputs(nodes, name)), 0)
        if name in branching:
            bit = bits.setdefault(step.conditions.decider(nodes[name]), 1 << len(bits))
            if passed[name] & bit:
                late.add(name)
            passed[name] |= bit
    return late
