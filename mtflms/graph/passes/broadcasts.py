"""Leaves to the arithmetic what a graph writes out first: a broadcast, or the mask of a rectifier's gradient."""

from __future__ import annotations

import contextlib

import numpy as np

from mtflms.graph.draft import LEAST_ELEMENTS, Draft, NoKernelError
from mtflms.graph.nodes import Node
from mtflms.graph.op_types import names

_BROADCASTING = names("Add AddV2 Sub Mul RealDiv DivNoNan Maximum Minimum SquaredDifference")
_MOST_RANK = 5  # Of the kernels that broadcast.


def leave_implicit(draft: Draft) -> None:
    for node in draft.each(*_BROADCASTING):
        if draft.elements(node.output()) >= LEAST_ELEMENTS and len(draft.shape(node.output())) <= _MOST_RANK:
            with contextlib.suppress(NoKernelError):
                if made := _rectified(draft, node) or _implicit(draft, node):
                    draft.replace(node.output(), made)


def _unbroadcast(draft: Draft, tensor: str) -> str:
    node = draft.maker(draft.source(tensor, "Identity"))
    is_a_broadcast = node.op in ("BroadcastTo", "Tile") and draft.may_skip(node) and draft.axes(node)
    return node.inputs[0] if is_a_broadcast else tensor


def _implicit(draft: Draft, node: Node) -> str | None:
    """If the result is a broadcast too, it is written out, for its own readers to do without."""
    inputs, shape = [_unbroadcast(draft, tensor) for tensor in node.inputs], draft.shape(node.output())
    if tuple(inputs) == node.inputs:
        return None
    made = draft.like(node, inputs, [np.broadcast_shapes(*map(draft.shape, inputs))]).output()
    if draft.elements(made) == draft.elements(node.output()):
        return made
    return draft.add("BroadcastTo", [made, draft.constant(shape)], shape)


def _rectified(draft: Draft, node: Node) -> str | None:
    """A gradient times whether x > 0. That also shows in max(x, 0), which can then take the place of x."""
    for gradient, mask in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        test = draft.maker(draft.source(mask, "Cast"))
        if test.op != "Greater" or not draft.may_skip(test) or draft.elements(test.inputs[1]) != 1:
            continue
        given = test.inputs[0]
        if draft.value(test.inputs[1]) == 0 and draft.spec(given) == draft.spec(gradient) == draft.spec(node.output()):
            shown = next((own.output() for own in draft.readers[given] if own.op == "Relu" and not own.after), given)
            return draft.add("ReluGrad", [gradient, shown], draft.shape(gradient))
    return None
