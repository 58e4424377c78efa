"""Takes the arithmetic on grids of int32, such as all pairs of positions, off the host.

A card's int32 kernels run on its host, and a large result then has to cross the link. A comparison is done in int64
instead. A function of the sum of two constants has few arguments, so it is worked out once for each, and looked up.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.graph.draft import LEAST_ELEMENTS, Draft, NoKernelError
from mtflms.graph.nodes import Node, behind
from mtflms.graph.op_types import COMPARISONS, ELEMENTWISE, RESHAPES

TABULATED = "_mtflms_tabulated"  # On a lookup in a vector, none of whose indices is out of range.

_GROWTH = 16
_PARTIAL = ("Div", "RealDiv", "FloorDiv", "FloorMod", "Pow")  # A table also has arguments that never occur.
_FOLDED: dict[str, Callable[..., np.ndarray]] = {
    "Range": np.arange,
    "Neg": np.negative,
    "AddV2": np.add,
    "Sub": np.subtract,
}


def off_the_host(draft: Draft) -> None:
    for node in draft.each("Add", "AddV2", "Sub", *COMPARISONS):
        made = draft.elements(node.output())
        is_a_grid = made >= max(LEAST_ELEMENTS, _GROWTH * max(map(draft.elements, node.inputs)))
        if is_a_grid and node.dtype() == tf.int32 and draft.nodes[node.name] is node:
            with contextlib.suppress(NoKernelError):
                (_compare if node.op in COMPARISONS else _tabulate)(draft, node)
    for node in draft.each("MatrixBandPart"):
        with contextlib.suppress(NoKernelError):
            _band(draft, node)


def _band(draft: Draft, node: Node) -> None:
    """A causal mask that is cut out of a block of ones compares its rows with its columns, and can then be sliced."""
    block, shape = draft.maker(node.inputs[0]), draft.shape(node.output())
    below, above = map(draft.value, node.inputs[1:])
    if block.op != "Fill" or below is None or above is None or not draft.may_skip(block) or max(below, above) < 0:
        return
    rows, columns = np.arange(shape[-2])[:, None], draft.constant(np.arange(shape[-1]), tf.int64)
    limits = [("GreaterEqual", rows - below)] * int(below >= 0) + [("LessEqual", rows + above)] * int(above >= 0)
    tests = (draft.binary(test, columns, draft.constant(limit, tf.int64), tf.bool) for test, limit in limits)
    inside, dtype = functools.reduce(functools.partial(draft.binary, "LogicalAnd"), tests), node.dtype()
    made = draft.add("SelectV2", [inside, block.inputs[1], draft.constant(0, dtype)], shape[-2:], dtype)
    is_one = draft.elements(made) == draft.elements(node.output())
    draft.replace(node.output(), made if is_one else draft.add("BroadcastTo", [made, draft.constant(shape)], shape))


def _compare(draft: Draft, node: Node) -> None:
    first, second = (draft.cast(tensor, tf.int64) for tensor in node.inputs)
    draft.replace(node.output(), draft.binary(node.op, first, second, tf.bool))


def _known(draft: Draft, tensor: str) -> np.ndarray | None:
    """Grappler leaves a long range unfolded."""
    node = draft.maker(behind(draft.nodes, tensor, "Identity", "Snapshot", "Enter", *RESHAPES))
    if node.op not in _FOLDED or draft.spec(node.output()).dtype != tf.int32:
        value = draft.value(node.output())
    else:
        given = [_known(draft, own) for own in node.inputs]
        value = None if any(own is None for own in given) else _FOLDED[node.op](*given)
    return None if value is None else np.reshape(value, draft.shape(tensor))


def _tabulate(draft: Draft, root: Node) -> None:
    first, second = (_known(draft, tensor) for tensor in root.inputs)
    if first is None or second is None:
        return
    terms = first.astype(np.int64), second.astype(np.int64) * (-1 if root.op == "Sub" else 1)
    least, most = sum(own.min() for own in terms), sum(own.max() for own in terms)
    if _GROWTH * (most - least) > draft.elements(root.output()) or max(most, -least) > tf.int32.max:
        return
    index = draft.binary("AddV2", *(draft.constant(own - own.min(), tf.int64) for own in terms))
    tables, axis = {root.output(): draft.constant(np.arange(least, most + 1))}, draft.constant(0)
    shape, found = draft.shape(tables[root.output()]), [root]
    for node in found:  # Each is added when the last of its inputs has a table.
        for reader in draft.readers[node.output()]:
            if reader.output() not in tables and _follows(draft, reader, tables):
                inputs = [tables.get(tensor) or draft.reshape(tensor, ()) for tensor in reader.inputs]
                tables[reader.output()] = draft.like(reader, inputs, [shape]).output()
                found.append(reader)
    inside = {node.name for node in found}
    looked_up = {
        node.output(): draft.add(
            "GatherV2", [tables[node.output()], index, axis], draft.shape(index), **{TABULATED: True}
        )
        for node in found
        if any(reader.name not in inside for reader in draft.readers[node.output()])
    }
    for old, new in looked_up.items():
        draft.replace(old, new)


def _follows(draft: Draft, node: Node, tables: dict[str, str]) -> bool:
    """Whether each of its elements depends on nothing but the same one of the root."""
    may_fail = node.op in _PARTIAL and node.dtype().is_integer and node.inputs[1] in tables
    is_plain = node.op in ELEMENTWISE and draft.may_skip(node) and not may_fail
    return is_plain and all(tensor in tables or draft.elements(tensor) == 1 for tensor in node.inputs)


def table_and_index(draft: Draft, ids: str) -> tuple[str, str] | None:
    """If `ids` are looked up in one of this pass's tables."""
    node = draft.maker(draft.source(ids, "Identity", "Snapshot", *RESHAPES))
    if not node.attrs[TABULATED].b:
        return None
    return node.inputs[0], draft.reshape(node.inputs[1], draft.shape(ids))
