"""Groups the ops that read transients into regions, and chooses the axis along which each is cut.

An op that reads a transient and makes a tensor that is none is an *end*. It joins a region with which it shares
transients, if all that it needs of that region's other ends can be had within the same slice. Attention's backward pass
needs the rest of the network, so it is a region of its own, and makes the scores again. A loss's joins it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mtflms.graph.control_flow import Condition, Conditions, Frame
from mtflms.graph.draft import Draft
from mtflms.graph.nodes import Node, port, producer, reached_from
from mtflms.graph.op_types import is_product
from mtflms.graph.slicing.cuts import DRAW, Cut, Cutting, along, block_of, can_be_cut, cutting

_MOST_TRIED = 3
_MOST_BETWEEN = 48  # Small ops that an end may bring along, to get from the others to itself.
_LEAST_SHARE = 4  # No slice is smaller than this part of what each iteration takes or adds to as a whole.
_HELD_AT_ONCE = 2  # So many transients, by an op that is not sliced.
_LAUNCH_ELEMENTS = 1 << 14

Way = dict[str, Cutting]


class Region(NamedTuple):
    """`way` has its nodes. `ends` are the tensors that the rest of the step reads. A slice is `size` of `length`."""

    way: Way
    ends: list[str]
    length: int
    size: int


@dataclass(eq=False)
class _Group:
    """`ways` are those in which all its ends can be cut. `needs` has a bit for each group that comes before it."""

    bit: int
    condition: Condition
    ways: list[tuple[int, Way]]
    ends: list[Node] = field(default_factory=list)
    transients: set[str] = field(default_factory=set)
    needs: int = 0


def find(draft: Draft, transients: Collection[str], elements: int) -> Iterator[Region]:
    conditions = draft.step.conditions
    for frame in (draft.step.top, *draft.step.top.loops) if transients else ():
        finder = _Finder(draft, transients, elements, conditions)
        for member in frame.members:
            finder.take(member)
        yield from filter(None, map(finder.region_of, finder.groups))


class _Finder:
    """Takes the members of one frame, each after its inputs."""

    def __init__(self, draft: Draft, transients: Collection[str], elements: int, conditions: Conditions) -> None:
        self.draft, self.transients, self.elements, self.conditions = draft, transients, elements, conditions
        self.groups: list[_Group] = []
        self._behind: dict[str, int] = {}  # The groups with an end that a node waits for, or is.
        self._options = functools.cache(self._cuts_of)

    def take(self, member: str | Frame) -> None:
        nodes = self.draft.nodes
        starts, ends = (member.enters, member.exits) if isinstance(member, Frame) else ([member], [member])
        mask = functools.reduce(int.__or__, (self._behind.get(own, 0) for n in starts for own in nodes[n].before), 0)
        if isinstance(member, str) and self._is_an_end(node := nodes[member]) and (group := self._group_for(node)):
            group.ends.append(node)
            group.needs |= mask & ~group.bit
            mask |= group.bit
        self._behind.update(dict.fromkeys(ends, mask))

    def _kept(self, node: Node) -> list[str]:
        draft = self.draft
        is_needed = node.name in draft.awaited
        return [t for t in draft.outputs(node) if t not in self.transients and (is_needed or draft.readers[t])]

    def _large(self, node: Node) -> list[tuple[int, str]]:
        return [own for own in enumerate((*node.inputs, *self.draft.outputs(node))) if own[1] in self.transients]

    def _is_an_end(self, node: Node) -> bool:
        return bool(self._large(node) and self._kept(node))

    def _group_for(self, end: Node) -> _Group | None:
        draft, condition = self.draft, self.conditions.of_node(end.name)
        behind = reached_from(
            [tensor for _, tensor in self._large(end)],
            lambda own: [tensor for tensor in draft.maker(own).inputs if tensor in self.transients],
        )
        place, tensor = self._large(end)[0]
        options = [(cut.length, own) for cut in self._options(tensor) if (own := cutting(draft, end, place, cut))]
        near = [
            own for own in reversed(self.groups) if own.condition == condition and not own.transients.isdisjoint(behind)
        ]
        for group in sorted(near, key=lambda own: -len(own.transients & behind))[:_MOST_TRIED]:
            tried = ((n, self._with(way, end, own, group)) for n, way in group.ways for its, own in options if its == n)
            if ways := [(length, way) for length, way in tried if way]:
                group.ways = ways
                group.transients |= behind
                return group
        ways = [(length, way) for length, own in options if (way := self._with({}, end, own, None))]
        if not ways:
            return None
        enough = min(max(length for length, _ in ways), max(map(draft.elements, behind)) / self.elements)
        ways = [own for own in ways if own[0] >= enough]
        self.groups.append(_Group(1 << len(self.groups), condition, ways, transients=behind))
        return self.groups[-1]

    def _cuts_of(self, tensor: str) -> list[Cut]:
        """Along its own axes, and along those that a reshape on the way to it has merged."""
        draft, node = self.draft, self.draft.maker(tensor)
        shape = draft.shape(tensor)
        given = (
            (at, cut) for at, own in enumerate(node.inputs) if own in self.transients for cut in self._options(own)
        )
        inherited = (own.outputs[port(tensor)] for at, cut in given if (own := cutting(draft, node, at, cut)))
        cuts = [along(shape, axis) for axis, size in enumerate(shape) if size > 1]
        return list(dict.fromkeys([*cuts, *filter(None, inherited)]))

    def _waiting_for(self, group: _Group) -> int:
        """The group's bit, and those of the groups that come after it."""
        mask = group.bit
        while more := sum(own.bit for own in self.groups if own.needs & mask and not own.bit & mask):
            mask |= more
        return mask

    def _with(self, way: Way, end: Node, own: Cutting, group: _Group | None) -> Way | None:
        """The way with this end too, and with all that it needs in each slice."""
        draft, way, stack, between = self.draft, dict(way), [(end, own)], 0
        later = self._waiting_for(group) if group else 0
        while stack:
            node, own = stack.pop()
            if node.name in way:
                if way[node.name] != own:
                    return None
                continue
            way[node.name] = own
            if any(self._behind.get(name, 0) & later for name in node.after):
                return None
            for tensor, cut in zip(node.inputs, own.inputs, strict=True):
                maker = draft.maker(tensor)
                if tensor not in self.transients and maker.name not in way:
                    if not self._behind.get(maker.name, 0) & later:
                        continue
                    between += 1
                    is_light = not (is_product(maker.op) or self._large(maker)) and maker.device == end.device
                    if not (is_light and between <= _MOST_BETWEEN and can_be_cut(draft, maker)):
                        return None
                if not (cut and (its := cutting(draft, maker, len(maker.inputs) + port(tensor), cut))):
                    return None
                stack.append((maker, its))
        return way

    def region_of(self, group: _Group) -> Region | None:
        ends = [tensor for node in group.ends for tensor in self._kept(node)]
        largest = max(map(self.draft.elements, group.transients))
        nodes = (self.draft.nodes[name] for name in group.ways[0][1])
        given = {t for node in nodes for t in node.inputs if producer(t) not in group.ways[0][1]}
        if sum(sorted(map(self.draft.elements, (*given, *ends)))[:-1]) > _HELD_AT_ONCE * largest:
            return None  # A loop holds all that it is given and makes at once, and an op on whole tensors only one.
        choices: list[tuple[int, int, Region]] = []
        for length, way in group.ways:
            wholes, launches = self._overheads(way)
            size = self._size(way, length, largest / max(self.elements, max(wholes, default=0) / _LEAST_SHARE))
            if size < length:
                cost = math.ceil(length / size) * (sum(wholes) + _LAUNCH_ELEMENTS * launches)
                choices.append((cost, len(choices), Region(way, ends, length, size)))
        return min(choices)[-1] if choices else None

    def _overheads(self, way: Way) -> tuple[list[int], int]:
        """The elements of what each iteration reads or adds to as a whole, and its launches."""
        draft, wholes, launches = self.draft, [], 0
        for name, own in way.items():
            node = draft.nodes[name]
            each = zip((*node.inputs, *draft.outputs(node)), own.inputs + own.outputs, strict=True)
            wholes += [draft.elements(tensor) for tensor, cut in each if cut is None]
            launches += 3 * own.outputs[0].outer if node.op == DRAW and own.outputs[0] else 1
        return wholes, launches

    def _size(self, way: Way, length: int, count: float) -> int:
        """One that divides the length if there is one nearby, since what is left over takes nodes of its own."""
        draws = [
            (self.draft.nodes[name], own.outputs[0]) for name, own in way.items() if self.draft.nodes[name].op == DRAW
        ]
        blocks = [(block_of(node.dtype("dtype")), cut.inner) for node, cut in draws if cut]
        unit = math.lcm(*(block // math.gcd(block, inner) for block, inner in blocks))
        most = max(unit, int(length / count) // unit * unit)
        return next((size for size in range(most, most // 2, -unit) if length % size == 0), most)
