"""Checks that each variable is read and written in an order that stock allows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from mtflms.graph.check.values import COPIES, Match
from mtflms.graph.control_flow import split_into_frames
from mtflms.graph.nodes import Nodes, forward_inputs, inputs_first, producer
from mtflms.graph.op_types import NEXT_ITERATIONS, VARIABLES, written_inputs
from mtflms.graph.step import Step
from mtflms.graph.variables import shows_its_input
from mtflms.planner.bound_check import BrokenPlanError


class _Order:
    """What surely comes before what, within one iteration of each loop. Only writers can be asked about."""

    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        before = {name: forward_inputs(nodes, name) for name in nodes}
        for loop in split_into_frames(nodes).loops:  # A loop ends after its body.
            for end in loop.exits:
                before[end] += [name for name in loop.names if nodes[name].op in NEXT_ITERATIONS]
        order = inputs_first(nodes, before.__getitem__)
        self._bit = {name: 1 << n for n, name in enumerate(name for name in order if written_inputs(nodes[name].op))}
        self._behind, self._ahead = dict.fromkeys(order, 0), dict.fromkeys(order, 0)
        done: set[str] = set()
        for name in order:
            if not done.issuperset(before[name]):
                raise BrokenPlanError(f"{name} would wait for itself")
            done.add(name)
            for other in before[name]:
                self._behind[name] |= self._behind[other] | self._bit.get(other, 0)
        for name in reversed(order):
            mask = self._ahead[name] | self._bit.get(name, 0)
            for other in before[name]:
                self._ahead[other] |= mask

    def follows(self, name: str, writer: str) -> bool:
        return bool(self._behind[name] & self._bit[writer])

    def precedes(self, name: str, writer: str) -> bool:
        return bool(self._ahead[name] & self._bit[writer])

    def reading(self, name: str, position: int, old: Nodes) -> tuple[str, str, str] | None:
        """The variable whose memory an input comes from, and the nodes between which it is read.

        An op reads what a view shows when it runs itself, and a copy reads it earlier. A read of a resource variable
        is a value of its own.
        """
        first = last = name
        node, tensor = self.nodes[name], self.nodes[name].inputs[position]
        while (source := self.nodes[producer(tensor)]).op not in VARIABLES:
            is_copy = source.name not in old and source.op in (*COPIES, "ReadVariableOp")
            if not (is_copy or shows_its_input(self.nodes, source)):
                return None
            if is_copy:
                first = last = source.name
            elif source.device != node.device:
                first = source.name
            node, tensor = source, source.inputs[0]
        return source.name, first, last


def require_same_order(step: Step, final: Step, found: Match, repeats: Mapping[str, str]) -> None:
    """Raises BrokenPlanError. The edges that the step has between other effects are there still: see `values`."""
    old, new = step.running, final.running
    was, now = _Order(old), _Order(new)
    writers = defaultdict(list)  # Each with the node that now does the writing.
    for name, position in _inputs(old):
        if position in written_inputs(old[name].op) and (read := was.reading(name, position, old)):
            writers[read[0]].append((name, found.stores.get((name, position), name)))

    def side(order: _Order, read: tuple[str, str, str], writer: str) -> str:
        is_after = read[1] == writer or order.follows(read[1], writer)  # A writer's output is copied once it is done.
        return "after" if is_after else "before" if order.precedes(read[2], writer) else ""

    for name, position in _inputs(new):
        original = repeats.get(name, name)
        if original not in old or (shows_its_input(old, old[original]) and not written_inputs(old[original].op)):
            continue
        if not (read := was.reading(original, position, old)):
            continue
        key = (name, position)
        actual = now.reading(*((found.fills[key], 1) if key in found.fills else key), old)
        first = now.reading(original, position, old) if original in new and original != name else None
        for writer, store in (own for own in writers[read[0]] if own[0] != original):
            wanted = side(was, read, writer) or (first and first != actual and (side(now, first, store) or "unknown"))
            if actual is None or (wanted and side(now, actual, store) != wanted):
                raise BrokenPlanError(f"{name} might read {read[0]} on the wrong side of {writer}")
    for key, store in found.stores.items():
        result = producer(new[store].inputs[1])
        while new[result].op in COPIES:
            result = producer(new[result].inputs[0])
        waiting = (name for name, node in old.items() if key[0] in node.before and name in new)
        is_filled = now.follows(key[0], found.fills[key])
        if not (is_filled and now.follows(result, key[0]) and all(now.follows(name, store) for name in waiting)):
            raise BrokenPlanError(f"{key[0]} would not be done, with its result stored, when it counts as done")
    for own in writers.values():
        _require_turns(now, own, found, old)
    for name in found.write_backs:
        read = now.reading(name, 1, old)
        if not (read and all(now.follows(read[1], own) or now.follows(own, name) for _, own in writers[read[0]])):
            raise BrokenPlanError(f"{name} might undo an update")


def _require_turns(now: _Order, writers: list[tuple[str, str]], found: Match, old: Nodes) -> None:
    """Between the load and the store of one writer, what another one wrote would be lost."""
    starts = {
        store: now.reading(found.fills[key], 1, old)
        for key, store in found.stores.items()
        if (key[0], store) in writers
    }
    for (name, store), (other, its_store) in itertools.permutations(writers if starts else (), 2):
        own, its = ((read[1] if (read := starts.get(end)) else end) for end in (store, its_store))
        if store in starts and not (now.follows(own, its_store) or now.follows(its, store)):
            raise BrokenPlanError(f"{name} might undo what {other} writes")


def _inputs(nodes: Nodes) -> Iterator[tuple[str, int]]:
    return ((name, position) for name, node in nodes.items() for position in range(len(node.inputs)))
