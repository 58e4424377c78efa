"""What an op needs of its inputs to make a slice of its output."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.axes import APART
from mtflms.graph.draft import Draft
from mtflms.graph.nodes import Node, Shape
from mtflms.graph.op_types import RESHAPES

DRAW = "StatelessRandomUniformV2"
MOST_RUNS = 256  # A slice of a draw takes an op for each run of neighbouring numbers.

_PHILOX = (1, 3)  # It is also what TensorFlow chooses by itself.


class Cut(NamedTuple):
    """A tensor as one of the shape [outer, length, inner], whose slices are ranges of the middle axis.

    So a reshape leaves a Cut as it is, also one that merges the batch with the tokens.
    """

    outer: int
    length: int
    inner: int

    def axis_of(self, shape: Shape) -> int | None:
        """The one that holds all of the middle axis."""
        fits = (
            axis
            for axis in range(len(shape))
            if self.outer % math.prod(shape[:axis]) == 0 and self.inner % math.prod(shape[axis + 1 :]) == 0
        )
        return next(fits, None)

    def sliced(self, shape: Shape, size: int) -> Shape:
        axis = self.axis_of(shape)
        return tuple(own // self.length * size if at == axis else own for at, own in enumerate(shape))


class Cutting(NamedTuple):
    """An input with no Cut is read whole. An output with none is the sum of what the slices give."""

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | None, ...]


def along(shape: Shape, axis: int) -> Cut:
    return Cut(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def can_be_cut(draft: Draft, node: Node) -> bool:
    if not (draft.may_change(node) and (node.op in RESHAPES or draft.axes(node))):
        return False
    return node.op != DRAW or draft.value(node.inputs[3]) in _PHILOX


def block_of(dtype: tf.DType) -> int:
    """How many uniform numbers Philox makes for one value of its counter."""
    return 2 if dtype == tf.float64 else 4


def cutting(draft: Draft, node: Node, place: int, cut: Cut) -> Cutting | None:
    """In which the tensor at `place`, among its inputs and then its outputs, has this Cut. None if there is none."""
    shapes = [draft.shape(tensor) for tensor in (*node.inputs, *draft.outputs(node))]
    count, axis = len(node.inputs), cut.axis_of(shapes[place])
    if node.op in RESHAPES:
        is_kept = cut.axis_of(shapes[0]) is not None and cut.axis_of(shapes[-1]) is not None
        return Cutting((cut, *[None] * (count - 1)), (cut,)) if is_kept else None
    axes = draft.axes(node)
    assert axes is not None
    terms = (*axes.inputs, *axes.outputs)
    if axis is None or (label := terms[place][axis]) == APART:
        return None
    if label not in axes.summed and any(label not in term for term in axes.outputs):
        return None
    if node.op == DRAW and cut.outer > MOST_RUNS:
        return None
    own = along(shapes[place], axis)
    wholes = [
        along(shape, term.index(label)) if label in term else None for shape, term in zip(shapes, terms, strict=True)
    ]
    cuts = [
        whole and Cut(whole.outer * cut.outer // own.outer, cut.length, whole.inner * cut.inner // own.inner)
        for whole in wholes
    ]
    return Cutting(tuple(cuts[:count]), tuple(cuts[count:]))
