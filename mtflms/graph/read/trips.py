"""Works out from its condition how often a loop's body can run at most."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from mtflms.graph.control_flow import is_loop_merge, is_loop_switch
from mtflms.graph.nodes import Node, behind, producer
from mtflms.graph.op_types import ENTERS, MERGES
from mtflms.graph.step import Step

_SAME = ("Identity", "Cast", "Squeeze", "StopGradient", "Switch", "_SwitchN", *ENTERS)
# Whether the first input is the lower one, and whether the two may be equal.
_COMPARISONS = {
    "Less": (True, False),
    "LessEqual": (True, True),
    "Greater": (False, False),
    "GreaterEqual": (False, True),
}


class _Counter(NamedTuple):
    start: str
    stride: float


class Trips:
    """`value` gives the number that a tensor is, if that follows from constants and shapes alone.

    For what comes from the nodes that are `loose`, it is only the most that it can be.
    """

    def __init__(self, step: Step, value: Callable[[str], float | None], loose: Collection[str]) -> None:
        self._nodes, self._value, self._loose = step.nodes, value, loose
        self._mirrors = {get.tensor: own.puts[0].tensor for own in step.stacks if own.is_mirror for get in own.gets}
        self._known: dict[str, int | None] = {}

    def of(self, loop_cond: Node) -> int | None:
        if loop_cond.name not in self._known:
            self._known[loop_cond.name] = None  # For a limit that comes out of the loop itself.
            self._known[loop_cond.name] = min(self._limits(loop_cond.inputs[0]), default=None)
        return self._known[loop_cond.name]

    def samples(self) -> dict[str, list[float]]:
        """The first, the middle and the last value of each counter, by its Merge."""
        found = {}
        for switch in (node for node in self._nodes.values() if is_loop_switch(self._nodes, node)):
            counter, trips = self._counter(switch.inputs[0]), self.of(self._nodes[producer(switch.inputs[1])])
            if counter and trips and (start := self._exact(counter.start)) is not None:
                found[producer(switch.inputs[0])] = [start + n * counter.stride for n in (0, trips // 2, trips - 1)]
        return found

    def _exact(self, tensor: str) -> float | None:
        return None if producer(tensor) in self._loose else self._value(tensor)

    def _source(self, tensor: str) -> Node:
        return self._nodes[producer(behind(self._nodes, tensor, *_SAME))]

    def _limits(self, condition: str) -> Iterator[int]:
        node = self._source(condition)
        if node.op == "LogicalAnd":
            yield from (limit for tensor in node.inputs for limit in self._limits(tensor))
        elif node.op in _COMPARISONS:
            is_rising, may_be_equal = _COMPARISONS[node.op]
            low, high = node.inputs if is_rising else reversed(node.inputs)
            if (up := self._counter(low)) and up.stride > 0:
                low, stride = up
            elif (down := self._counter(high)) and down.stride < 0:
                high, stride = down.start, -down.stride
            else:
                return
            if (least := self._exact(low)) is not None and (most := self._most(high)) is not None:
                steps = (most - least) / stride
                yield max(0, math.floor(steps) + 1 if may_be_equal else math.ceil(steps))

    def _counter(self, tensor: str) -> _Counter | None:
        """An outer loop's counter, which comes in through an Enter, is none of this loop's."""
        merge = self._nodes[producer(behind(self._nodes, tensor, "Identity", "Cast", "Switch"))]
        if not is_loop_merge(self._nodes, merge):
            return None
        following = self._source(self._nodes[producer(merge.inputs[1])].inputs[0])
        signs = {"Add": (1, 1), "AddV2": (1, 1), "Sub": (-1, 0)}.get(following.op, ())
        for own, other, sign in zip(following.inputs, reversed(following.inputs), signs, strict=False):
            if sign and self._source(own) is merge and (stride := self._exact(other)):
                return _Counter(merge.inputs[0], sign * stride)
        return None

    def _most(self, tensor: str) -> float | None:
        if (value := self._value(tensor)) is not None:
            return value
        tensor = behind(self._nodes, tensor, *_SAME)
        node = self._nodes[producer(tensor)]
        if tensor in self._mirrors:
            return self._most(self._mirrors[tensor])
        if node.op == "Exit" and (counter := self._counter(node.inputs[0])) and counter.stride > 0:
            switch = self._nodes[producer(behind(self._nodes, node.inputs[0], "Identity"))]
            start, trips = self._most(counter.start), self.of(self._nodes[producer(switch.inputs[1])])
            return None if start is None or trips is None else start + trips * counter.stride
        if node.op in ("Minimum", "Maximum", "Add", "AddV2", *MERGES) and not is_loop_merge(self._nodes, node):
            known = [own for own in map(self._most, node.inputs) if own is not None]
            if node.op == "Minimum":
                return min(known, default=None)
            if len(known) == len(node.inputs):
                return sum(known) if node.op.startswith("Add") else max(known)
        return None
