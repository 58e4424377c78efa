"""Turns a product with a one-hot matrix into a lookup, and its gradient into a segment sum."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.axes import APART, Labels
from mtflms.graph.draft import LEAST_ELEMENTS, Draft, NoKernelError
from mtflms.graph.nodes import Node
from mtflms.graph.op_types import RESHAPES
from mtflms.graph.passes.integers import table_and_index

_PRODUCTS = ("Einsum", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")


class OneHot(NamedTuple):
    """A tensor whose last axis has a 1 at each of the `ids`. One that is out of range has none."""

    ids: str
    depth: int


def one_hot(draft: Draft, tensor: str) -> OneHot | None:
    """The ids come in the tensor's own shape, without its last axis."""
    node, shape = draft.maker(draft.source(tensor, "Identity", "Snapshot", "Cast", *RESHAPES)), draft.shape(tensor)
    if node.op != "OneHot" or not draft.may_skip(node) or draft.elements(tensor) < LEAST_ELEMENTS:
        return None
    made, ids = draft.shape(node.output()), node.inputs[0]
    is_last = node.attrs["axis"].i in (-1, len(made) - 1) and made[-1] == shape[-1] > 1
    is_plain = [draft.value(own) for own in node.inputs[2:]] == [1, 0] and draft.spec(tensor).dtype.is_floating
    if not (is_last and is_plain and draft.spec(ids).dtype in (tf.int32, tf.int64)):
        return None
    return OneHot(draft.reshape(ids, shape[:-1]), shape[-1])


def in_range(draft: Draft, hot: OneHot) -> tuple[str, str]:
    """The nearest ids that are in range, and whether each was."""
    least, most = (draft.constant(own, draft.spec(hot.ids).dtype) for own in (0, hot.depth - 1))
    ids = draft.binary("Minimum", draft.binary("Maximum", hot.ids, least), most)
    return ids, draft.binary("Equal", ids, hot.ids, tf.bool)


def to_lookups(draft: Draft) -> None:
    for node in draft.each(*_PRODUCTS):
        for at in (0, 1) if len(node.inputs) == 2 else ():
            with contextlib.suppress(NoKernelError):
                if (hot := one_hot(draft, node.inputs[at])) and (made := _without(draft, node, at, hot)):
                    draft.replace(node.output(), made)
                    break


def _without(draft: Draft, node: Node, at: int, hot: OneHot) -> str | None:
    if not (axes := draft.axes(node)):
        return None
    other, (result,) = node.inputs[1 - at], axes.outputs
    (*own, depth), theirs = axes.inputs[at], axes.inputs[1 - at]
    rows, columns = _long(draft, hot.ids, tuple(own)), _long(draft, other, theirs)
    if depth in columns and depth not in result and {*rows, *columns} - {depth} <= {*result}:
        if set(rows).isdisjoint(columns):
            axis = columns.index(depth)
            ids = hot._replace(ids=draft.arranged(hot.ids, own, rows))
            found = _look_up(draft, draft.arranged(other, theirs, columns), axis, ids)
            return draft.arranged(found, (*columns[:axis], *rows, *columns[axis + 1 :]), result)
    elif depth in result and depth not in columns and set(columns).difference(result) == set(rows):
        rest = [label for label in columns if label not in rows]
        ids = hot._replace(ids=draft.arranged(hot.ids, own, rows))
        total = _add_up(draft, draft.arranged(other, theirs, (*rows, *rest)), ids)
        return draft.arranged(draft.cast(total, draft.spec(node.output()).dtype), (depth, *rest), result)
    return None


def _long(draft: Draft, tensor: str, labels: Labels) -> Labels:
    return tuple(own for own, size in zip(labels, draft.shape(tensor), strict=True) if size != 1 and own != APART)


def _look_up(draft: Draft, table: str, axis: int, hot: OneHot) -> str:
    def gather(source: str, ids: str) -> str:
        shape = draft.shape(source)
        made = (*shape[:axis], *draft.shape(ids), *shape[axis + 1 :])
        return draft.add("GatherV2", [source, ids, draft.constant(axis)], made)

    if few := table_and_index(draft, hot.ids):
        return gather(_look_up(draft, table, axis, hot._replace(ids=few[0])), few[1])
    ids, is_valid = in_range(draft, hot)
    weights = draft.cast(is_valid, draft.spec(table).dtype)
    ones = (1,) * (len(draft.shape(table)) - 1 - axis)
    return draft.binary("Mul", gather(table, ids), draft.reshape(weights, (*draft.shape(ids), *ones)))


def _add_up(draft: Draft, rows: str, hot: OneHot) -> str:
    """A product adds up in float32, whatever its operands are."""
    rows = draft.cast(rows, tf.float32) if draft.spec(rows).dtype.size < tf.float32.size else rows

    def segment_sum(source: str, ids: str, count: int) -> str:
        made = (count, *draft.shape(source)[len(draft.shape(ids)) :])
        return draft.add("UnsortedSegmentSum", [source, ids, draft.constant(count)], made)

    if few := table_and_index(draft, hot.ids):  # A card would queue its additions to so few rows.
        return _add_up(draft, segment_sum(rows, few[1], draft.elements(few[0])), hot._replace(ids=few[0]))
    dtype = draft.spec(hot.ids).dtype
    is_below = draft.cast(draft.binary("Less", hot.ids, draft.constant(hot.depth, dtype), tf.bool), dtype)
    one = draft.constant(1, dtype)  # The kernel leaves out negative ids, so those that are too large become -1.
    ids = draft.binary("Sub", draft.binary("Mul", draft.binary("AddV2", hot.ids, one), is_below), one)
    return segment_sum(rows, ids, hot.depth)
