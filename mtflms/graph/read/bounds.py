"""The most that a tensor can be whose size depends on the data, where its op and the shapes of its inputs tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mtflms.graph.nodes import Node, Shape
from mtflms.graph.op_types import names

_GATHERS = ("HorovodAllgather", "HorovodGroupedAllgather")
# Their first output is a part of their first input. So is a top k's second.
_PARTS = names("StridedSlice Slice TopKV2 ListDiff UniqueWithCounts UniqueV2 Unique")
# Their bounds may be far too high. Where bounds do not fit together, the first of these is given up first.
BY_THE_DATA = (
    "StridedSlice",
    "Slice",
    "TopKV2",
    "ListDiff",
    "UniqueWithCounts",
    "DynamicPartition",
    "Where",
    "UniqueV2",
    "Unique",
)
# The inputs that make an op's result smaller as they grow. The most that they can be says nothing of the result.
AGAINST = {
    **dict.fromkeys(names("Sub Div RealDiv FloorDiv Slice StridedSlice"), (1,)),
    **dict.fromkeys(names("Neg Range"), (0,)),
    "FloorMod": (0, 1),
}
_RNN_RESERVE = 6  # cuDNN keeps each gate and each state for the gradient. The size is the library's own to choose.


def most_of(
    node: Node,
    inputs: Sequence[Shape],
    known: Sequence[Sequence[int | None] | None],
    ranks: int,
    value: Callable[[str], float | None],
) -> dict[int, Shape]:
    """By output. `known` is what inference has found of their shapes, and `ranks` how many an allgather joins."""
    first = inputs[0]
    if node.op in _GATHERS:  # As if every rank gave as much as this one.
        return {number: (ranks * shape[0], *shape[1:]) for number, shape in enumerate(inputs)}
    if node.op == "Where":
        return {0: (math.prod(first), len(first))}
    if node.op == "Merge":
        return {0: max(inputs, key=math.prod)}
    if node.op == "DynamicPartition":
        return dict.fromkeys(range(len(known)), (math.prod(inputs[1]), *first[len(inputs[1]) :]))
    if node.op.startswith("NonMaxSuppression"):
        return _within({0: (min(first[0], int(value(node.inputs[2]) or first[0])),)}, known)
    if node.op.startswith("CudnnRNN") and "Backprop" not in node.op and (output := _whole(known[0])):
        return {3: (_RNN_RESERVE * math.prod(output),)} | dict.fromkeys(range(4, len(known)), (0,))
    if node.op in _PARTS:
        wanted = {"TopKV2": (0, 1), "ListDiff": (0, 1), "UniqueWithCounts": (0, 2)}.get(node.op, (0,))
        masks = (node.attrs[name].i for name in ("new_axis_mask", "shrink_axis_mask"))
        return {} if any(masks) else _within(dict.fromkeys(wanted, first), known)
    return {}


def _whole(shape: Sequence[int | None] | None) -> Shape | None:
    return None if shape is None or None in shape else tuple(size or 0 for size in shape)


def _within(most: dict[int, Shape], known: Sequence[Sequence[int | None] | None]) -> dict[int, Shape]:
    """The dimensions that are known stay as they are."""
    return {
        number: tuple(limit if size is None else size for size, limit in zip(own, shape, strict=True))
        for number, shape in most.items()
        if len(own := known[number] or [None] * len(shape)) == len(shape)
    }
