"""Says of an op which axes of its inputs and outputs are one and the same index, as an einsum's equation does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mtflms.graph.nodes import Node, Shape
from mtflms.graph.op_types import ELEMENTWISE, REDUCTIONS, names

APART = ""  # The label of an axis that is broadcast, or whose elements are not independent.

Labels = tuple[str, ...]

_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_MATMULS = names("MatMul _FusedMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
_CROSS_ENTROPIES = names("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")


class Axes(NamedTuple):
    """A label for each axis. The result is a plain sum over those that are `summed`."""

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    summed: frozenset[str] = frozenset()


def letters(count: int, first: int = 0) -> Labels:
    return tuple(_LETTERS[first : first + count])


def einsum_terms(node: Node, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """Its equation, with digits in the place of an ellipsis."""
    left, result = node.attrs["equation"].s.decode().split("->")
    terms = left.split(",")
    if "..." not in left:
        return terms, result
    spare, spans = "0123456789", [len(shape) - len(term) + 3 for term, shape in zip(terms, shapes, strict=True)]
    width = max(span for span, term in zip(spans, terms, strict=True) if "." in term)
    terms = [term.replace("...", spare[width - span : width]) for span, term in zip(spans, terms, strict=True)]
    return terms, result.replace("...", spare[:width])


def einsum_orders(terms: Sequence[Sequence[str]], result: Sequence[str]) -> list[list[Labels]]:
    """For each operand, and then for the result, the orders of axes that the kernel takes or makes without a copy."""
    met = list(dict.fromkeys(label for term in terms for label in term))
    shared = [label for label in met if all(label in term for term in terms)]
    batch, contracted = ([label for label in shared if (label in result) == kept] for kept in (True, False))
    frees = [[label for label in met if label in term and label in result and label not in batch] for term in terms]
    operands = [[(*batch, *free, *contracted), (*batch, *contracted, *free)] for free in frees]
    return [*operands, [(*batch, *(label for free in frees for label in free))]]


def axes_of(node: Node, shapes: Sequence[Shape], made: Shape, values: Sequence[Shape | None]) -> Axes | None:
    """`made` is the shape of its first output, and `values` are those of its inputs that are small constants.

    It is None for an op that is not understood, and for a reshape, whose axes need not be those of its input.
    """
    own = letters(len(made))
    apart = [(APART,) * len(shape) for shape in shapes]
    if node.op in ELEMENTWISE:
        is_by_rows = node.op == "Select" and 0 < len(shapes[0]) < len(made)
        return None if is_by_rows else Axes(tuple(_broadcast(shape, made, own) for shape in shapes), (own,))
    if node.op in ("BroadcastTo", "Tile"):
        repeats = any(given not in (1, size) for given, size in zip(shapes[0][::-1], made[::-1], strict=False))
        return None if repeats else Axes((_broadcast(shapes[0], made, own), *apart[1:]), (own,))
    if node.op in ("Fill", "StatelessRandomUniformV2"):
        return Axes(tuple(apart), (own,))
    if node.op in ("BiasAdd", "BiasAddGrad") and not node.is_channels_first:
        whole = letters(len(shapes[0]))
        if node.op == "BiasAdd":
            return Axes((whole, whole[-1:]), (whole,))
        return Axes((whole,), (whole[-1:],), frozenset(whole[:-1]))
    if node.op in ("Softmax", "LogSoftmax"):
        return Axes(((*own[:-1], APART),), ((*own[:-1], APART),))
    if node.op in _CROSS_ENTROPIES and shapes[0][0] == shapes[1][0]:
        return Axes((("a", APART), ("a", APART)[: len(shapes[1])]), (("a",), ("a", APART)))
    if node.op == "OneHot":
        axis, ids = node.attrs["axis"].i % len(made), letters(len(shapes[0]))
        return Axes((ids, *apart[1:]), ((*ids[:axis], APART, *ids[axis:]),))
    if node.op == "UnsortedSegmentSum":
        whole, count = letters(len(shapes[0])), len(shapes[1])
        return Axes((whole, whole[:count], ()), ((APART, *whole[count:]),), frozenset(whole[:count]))
    if node.op == "Einsum":
        return _einsum(node, shapes)
    if node.op in _MATMULS:
        return _matmul(node, shapes, made)
    return _by_value(node, shapes, values[-1]) if values and values[-1] is not None else None


def _broadcast(shape: Shape, made: Shape, labels: Labels) -> Labels:
    skipped = len(made) - len(shape)
    return tuple(labels[skipped + at] if size == made[skipped + at] else APART for at, size in enumerate(shape))


def _by_value(node: Node, shapes: Sequence[Shape], value: Shape) -> Axes | None:
    """An op whose last input names axes."""
    whole, last = letters(len(shapes[0])), (APART,) * len(shapes[-1])
    if node.op == "Transpose":
        return Axes((whole, last), (tuple(whole[axis] for axis in value),))
    if node.op in REDUCTIONS | {"ArgMax", "ArgMin"}:
        gone = frozenset(whole[axis] for axis in value)
        left = (APART if own in gone else own for own in whole if own not in gone or node.attrs["keep_dims"].b)
        return Axes((whole, last), (tuple(left),), gone if node.op == "Sum" else frozenset())
    if node.op == "GatherV2" and not node.attrs["batch_dims"].i:
        axis, ids = value[0] % len(whole), letters(len(shapes[1]), len(whole))
        before, after = whole[:axis], whole[axis + 1 :]
        return Axes(((*before, APART, *after), ids, last), ((*before, *ids, *after),))
    return None


def _einsum(node: Node, shapes: Sequence[Shape]) -> Axes | None:
    terms, result = einsum_terms(node, shapes)
    sizes = {
        (label, n) for term, shape in zip(terms, shapes, strict=True) for label, n in zip(term, shape, strict=True)
    }
    if len(sizes) > len(dict(sizes)) or any(len(set(term)) < len(term) for term in (*terms, result)):
        return None  # It broadcasts, or takes a diagonal.
    return Axes(tuple(map(tuple, terms)), (tuple(result),), frozenset(dict(sizes)) - frozenset(result))


def _matmul(node: Node, shapes: Sequence[Shape], made: Shape) -> Axes | None:
    flags = ("adj_x", "adj_y") if node.op.startswith("Batch") else ("transpose_a", "transpose_b")
    batch = letters(len(made) - 2)
    sides = (own[:: -1 if node.attrs[flag].b else 1] for own, flag in zip(("XZ", "ZY"), flags, strict=True))
    inputs = [(*_broadcast(shape[:-2], made[:-2], batch), *own) for shape, own in zip(shapes, sides, strict=False)]
    if node.op != "_FusedMatMul":
        return Axes(tuple(inputs), ((*batch, "X", "Y"),), frozenset("Z"))
    return Axes((*inputs, ("Y",)), (("X", "Y"),)) if list(shapes[2:]) == [made[1:]] else None
