"""Takes the one-hot matrix out of a loss that is written out: it picks each label's logit, and adds to its gradient."""

from __future__ import annotations

import contextlib
import functools

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.graph.draft import Draft, NoKernelError
from mtflms.graph.nodes import Node
from mtflms.graph.passes.one_hots import OneHot, in_range, one_hot

_SUMS = ("Add", "AddV2", "AddN")


def by_index(draft: Draft) -> None:
    if not any(node.op == "OneHot" for node in draft.step.running.values()):
        return
    for node in draft.each("Sum", *_SUMS):
        with contextlib.suppress(NoKernelError):
            if made := (_row_sums if node.op == "Sum" else _added)(draft, node):
                draft.replace(node.output(), made)


def _masked(draft: Draft, tensor: str) -> tuple[OneHot, list[str]] | None:
    """A one-hot matrix, and all that it is multiplied with to give the tensor."""
    if hot := one_hot(draft, tensor):
        return hot, []
    node = draft.maker(tensor)
    if node.op == "Mul" and draft.may_skip(node):
        for first, second in (node.inputs, node.inputs[::-1]):
            is_whole = draft.shape(first) == draft.shape(tensor)
            if is_whole and draft.maker(first).op != "Mul" and (hot := one_hot(draft, first)):
                return hot, [second]
    return None


def _values(draft: Draft, hot: OneHot, factors: list[str]) -> str | None:
    """The one number in each row that is not zero."""
    whole = (*draft.shape(hot.ids), hot.depth)
    if any(draft.shape(own)[-1:] not in ((), (1,)) and draft.shape(own) != whole for own in factors):
        return None
    ids, is_valid = in_range(draft, hot)

    def picked(tensor: str) -> str:
        node, shape = draft.maker(tensor), draft.shape(tensor)
        if shape != whole:
            return draft.reshape(tensor, shape[:-1])
        sides = [draft.shape(own) == whole or draft.shape(own)[-1:] in ((), (1,)) for own in node.inputs]
        if (
            node.op in ("AddV2", "Sub", "Neg")
            and all(sides)
            and draft.may_skip(node)
            and len(draft.readers[tensor]) == 1
        ):
            return draft.like(node, [*map(picked, node.inputs)], [whole[:-1]]).output()
        places = _places(draft, ids, hot.depth)
        flat = draft.reshape(tensor, (draft.elements(tensor),))
        return draft.add("GatherV2", [flat, places, draft.constant(0)], whole[:-1])

    dtype = draft.spec(factors[0]).dtype
    return functools.reduce(functools.partial(draft.binary, "Mul"), map(picked, factors), draft.cast(is_valid, dtype))


def _places(draft: Draft, ids: str, depth: int) -> str:
    """Where the ones are, in the matrix as one vector."""
    starts = depth * np.arange(draft.elements(ids)).reshape(draft.shape(ids))
    return draft.binary("AddV2", draft.cast(ids, tf.int64), draft.constant(starts, tf.int64))


def _row_sums(draft: Draft, node: Node) -> str | None:
    axes, found = draft.axes(node), _masked(draft, node.inputs[0])
    if not (axes and found and found[1] and axes.inputs[0][-1] in axes.summed and (rows := _values(draft, *found))):
        return None
    others = [at for at, label in enumerate(axes.inputs[0][:-1]) if label in axes.summed]
    left = tuple(size for at, size in enumerate(draft.shape(rows)) if at not in others)
    return draft.add("Sum", [rows, draft.constant(others)], left) if others else rows


def _added(draft: Draft, node: Node) -> str | None:
    shape = draft.shape(node.output())
    for at, term in enumerate(node.inputs if all(draft.shape(own) == shape for own in node.inputs) else ()):
        rest = node.inputs[:at] + node.inputs[at + 1 :]
        if rest and (found := _masked(draft, term)) and found[1] and (values := _values(draft, *found)):
            hot, count = found[0], draft.elements(values)
            places = draft.reshape(_places(draft, in_range(draft, hot)[0], hot.depth), (count, 1))
            total = draft.reshape(draft.add("AddN", rest, shape) if rest[1:] else rest[0], (count * hot.depth,))
            return draft.add("TensorScatterAdd", [total, places, draft.reshape(values, (count,))], draft.shape(total))
    return None
