"""Writes a Region as a loop over its slices. What the size of a slice leaves over is computed after it."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.graph.draft import Draft, fixed
from mtflms.graph.nodes import Node, port, producer
from mtflms.graph.op_types import RESHAPES
from mtflms.graph.slicing.cuts import DRAW, Cut, block_of
from mtflms.graph.slicing.regions import Region

_SHAPE_INPUTS = {"BroadcastTo": 1, "Fill": 0}


def write_loop(draft: Draft, region: Region) -> None:
    last = draft.step.nodes[producer(region.ends[-1])]
    draft.at(last._replace(after=()))
    trips, rest = divmod(region.length, region.size)
    loop = _Loop(draft, region)
    totals = loop.run(trips)
    if rest:
        totals = _Slice(draft, region, draft.constant(trips * region.size), rest).added_to(totals)
    results = [draft.cast(total, draft.spec(end).dtype) for end, total in zip(region.ends, totals, strict=True)]
    for end, result in zip(region.ends, results, strict=True):
        draft.replace(end, result)


def _cut_of(region: Region, tensor: str) -> Cut | None:
    return region.way[producer(tensor)].outputs[port(tensor)]


class _Slice:
    """The nodes for the slice that begins at `start`."""

    def __init__(self, draft: Draft, region: Region, start: str, size: int, loop: _Loop | None = None) -> None:
        self.draft, self.region, self.start, self.size, self.loop = draft, region, start, size, loop
        self._made: dict[str, str] = {}
        self._piece = functools.cache(self._piece_of)

    def added_to(self, totals: list[str]) -> list[str]:
        """What the ends are with this slice too."""
        draft, totals = self.draft, list(totals)
        for name in draft.in_order(self.region.way):
            node = draft.step.nodes[name]
            self._made |= zip(draft.outputs(node), self._compute(node), strict=True)
            for at, end in enumerate(self.region.ends):
                totals[at] = self._with(totals[at], end) if producer(end) == name else totals[at]
        return totals

    def _with(self, total: str, end: str) -> str:
        draft, piece = self.draft, self._made[end]
        if (cut := _cut_of(self.region, end)) is None:
            return draft.binary("AddV2", total, draft.cast(piece, draft.spec(total).dtype))
        shape = (cut.outer, self.size, cut.inner)
        bounds = [self._begin, draft.binary("AddV2", self._begin, draft.constant(shape)), draft.constant([1, 1, 1])]
        return draft.add("TensorStridedSliceUpdate", [total, *bounds, draft.reshape(piece, shape)], cut)

    @functools.cached_property
    def _begin(self) -> str:
        return self.draft.binary("Mul", self.start, self.draft.constant([0, 1, 0]))

    def _piece_of(self, tensor: str, cut: Cut | None) -> str:
        draft = self.draft
        if tensor in self._made:
            return self._made[tensor]
        whole = self.loop.given(tensor, cut) if self.loop else draft.reshape(tensor, cut or draft.shape(tensor))
        if cut is None:
            return whole
        shape = (cut.outer, self.size, cut.inner)
        piece = draft.add("Slice", [whole, self._begin, draft.constant(shape)], shape)
        return draft.reshape(piece, cut.sliced(draft.shape(tensor), self.size))

    def _compute(self, node: Node) -> list[str]:
        draft, own = self.draft, self.region.way[node.name]
        each = zip(map(draft.shape, draft.outputs(node)), own.outputs, strict=True)
        shapes = [cut.sliced(shape, self.size) if cut else shape for shape, cut in each]
        if node.op in RESHAPES:
            return [draft.reshape(self._piece(node.inputs[0], own.inputs[0]), shapes[0])]
        if node.op == "Tile":
            return [
                draft.add(
                    "BroadcastTo", [self._piece(node.inputs[0], own.inputs[0]), draft.constant(shapes[0])], shapes[0]
                )
            ]
        if node.op == DRAW and own.outputs[0]:
            return [draft.reshape(self._drawn(node, own.outputs[0]), shapes[0])]
        inputs = [
            draft.constant(shapes[0], draft.spec(tensor).dtype)
            if at == _SHAPE_INPUTS.get(node.op)
            else self._piece(tensor, cut)
            for at, (tensor, cut) in enumerate(zip(node.inputs, own.inputs, strict=True))
        ]
        return draft.outputs(draft.like(node, inputs, shapes))

    def _drawn(self, node: Node, cut: Cut) -> str:
        """Philox makes each block of numbers from its place alone, so a draw can begin anywhere in the whole."""
        draft, block = self.draft, block_of(node.dtype("dtype"))
        _, key, counter, algorithm = (self._piece(tensor, None) for tensor in node.inputs)
        step = int(np.gcd(block, cut.inner))  # The start is a multiple of what is left of the block.
        blocks = draft.binary("FloorDiv", self.start, draft.constant(block // step))
        skipped = draft.binary("Mul", draft.cast(blocks, tf.int64), draft.constant([cut.inner // step, 0], tf.int64))
        signed = draft.add("Bitcast", [counter], draft.shape(counter), tf.int64, type=tf.int64)
        first = draft.binary(
            "AddV2", draft.add("Slice", [signed, draft.constant([0]), draft.constant([2])], (2,)), skipped
        )
        count, runs = self.size * cut.inner, []
        for run in range(cut.outer):
            before, lead = divmod(run * cut.length * cut.inner, block)  # A run may begin inside a block.
            place = draft.binary("AddV2", first, draft.constant([before, 0], tf.int64))
            shape = draft.constant([lead + count], node.dtype("Tshape"))
            inputs = [shape, key, draft.add("Bitcast", [place], (2,), tf.uint64, type=tf.uint64), algorithm]
            drawn = draft.like(node, inputs, [(lead + count,)]).output()
            runs.append(
                draft.add("Slice", [drawn, draft.constant([lead]), draft.constant([count])], (count,))
                if lead
                else drawn
            )
        return draft.add("Pack", runs, (cut.outer, count)) if runs[1:] else runs[0]


class _Loop:
    def __init__(self, draft: Draft, region: Region) -> None:
        self.draft, self.region = draft, region
        self._name = f"{producer(region.ends[-1])}/slices"
        self._awaited = [name for member in region.way for name in draft.step.nodes[member].after]
        self._awaited += draft.pivot  # A loop must be dead as a whole, or not at all.
        self._outside: tuple[str, ...] = ()
        self._entered = functools.cache(functools.partial(self._enter, is_constant=True))

    def given(self, tensor: str, cut: Cut | None) -> str:
        """A tensor from outside, in the shape of its Cut."""
        inside = self.draft.within(self._outside)
        whole = self.draft.reshape(tensor, cut or self.draft.shape(tensor))
        self.draft.within(inside)
        return self._entered(whole)

    def _enter(self, tensor: str, is_constant: bool) -> str:
        node = self._node("Enter", tensor).waiting_for(*self._awaited)
        node = node.with_attrs(frame_name=self._name, is_constant=is_constant, parallel_iterations=1)
        return self.draft.put(node, self.draft.spec(tensor)).output()

    def _node(self, op_type: str, *inputs: str) -> Node:
        return Node("", op_type, inputs).with_attrs(T=self.draft.spec(inputs[0]).dtype)

    def _zeros(self, end: str) -> str:
        """A sum is kept in float32 at least."""
        draft, cut, dtype = self.draft, _cut_of(self.region, end), self.draft.spec(end).dtype
        dtype = tf.float32 if cut is None and dtype.is_floating and dtype.size < tf.float32.size else dtype
        shape = cut or draft.shape(end)
        node = Node("", "Fill", (draft.constant(shape), draft.constant(0, dtype)))
        return draft.put(node.with_attrs(T=dtype, index_type=tf.int32), fixed(dtype, shape)).output()

    def run(self, trips: int) -> list[str]:
        """Returns what the ends are after so many slices."""
        draft, size = self.draft, self.region.size
        firsts = [self._enter(own, False) for own in (draft.constant(0), *map(self._zeros, self.region.ends))]
        merges = [
            draft.put(self._node("Merge", own).with_attrs(N=2), draft.spec(own), fixed(tf.int32, ())) for own in firsts
        ]
        self._outside = draft.within([merges[0].name])
        goes_on = draft.binary("Less", merges[0].output(), draft.constant(trips * size), tf.bool)
        condition = draft.put(Node("", "LoopCond", (goes_on,)), fixed(tf.bool, ())._replace(trips=trips))
        switches = [
            draft.put(self._node("Switch", own.output(), condition.output()), *[draft.spec(own.output())] * 2)
            for own in merges
        ]
        start = draft.add("Identity", [switches[0].output(1)], ())
        draft.within([producer(start)])
        totals = _Slice(draft, self.region, start, size, self).added_to([own.output(1) for own in switches[1:]])
        for merge, value in zip(merges, [draft.binary("AddV2", start, draft.constant(size)), *totals], strict=True):
            following = draft.put(self._node("NextIteration", value), draft.spec(value))
            draft.nodes[merge.name] = merge._replace(inputs=(*merge.inputs, following.output()))
        draft.within(self._outside)
        return [
            draft.put(self._node("Exit", own.output(0)), draft.spec(own.output(0))).output() for own in switches[1:]
        ]
