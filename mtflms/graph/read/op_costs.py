"""What each type of op does to memory and to the clock: which outputs are views, its work and its temporaries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mtflms.graph.axes import einsum_orders, einsum_terms
from mtflms.graph.nodes import Node, Shape
from mtflms.graph.op_types import ALIASES, COMPILED_CALL, REDUCTIONS, VARIABLES, XLA_SCRATCH, is_product, names, unfused
from mtflms.graph.read.convolutions import Backend, Convolution, product_temporaries, temporaries
from mtflms.graph.read.gpu_temporaries import on_a_real_card
from mtflms.planner.program import Work


class Operand(NamedTuple):
    """An input or an output. `values` are those of a small constant, such as the axes of a sum.

    Of one that `is_measured` only the size is known, and its shape has one dimension.
    """

    shape: Shape
    bytes: int
    values: Shape = ()
    is_measured: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


_ROW_ALIGNMENT = 64
_VIEWS = ALIASES | {"ReadVariableOp"}
_ALIASES_IF_SAME_SIZE = REDUCTIONS | names("Tile BroadcastTo Pad PadV2")
# The inputs that a kernel tries to write its output over, in turn.
_OVERWRITTEN = {
    op_type: positions
    for positions, op_types in {
        (0,): "Abs Neg Exp Log Log1p Expm1 Tanh Sigmoid Sqrt Rsqrt Square Reciprocal Erf Sin Cos Floor Sign Relu Relu6 "
        "Elu Selu LeakyRelu Softplus Softmax LogSoftmax BiasAdd ZerosLike OnesLike Snapshot Ceil Round "
        "Softsign LogicalNot ClipByValue TensorStridedSliceUpdate",
        (
            0,
            1,
        ): "Add AddV2 Sub Mul RealDiv DivNoNan Maximum Minimum Pow SquaredDifference TanhGrad SigmoidGrad SqrtGrad "
        "RsqrtGrad ReluGrad Relu6Grad EluGrad SeluGrad LeakyReluGrad SoftplusGrad Div MulNoNan "
        "FloorDiv FloorMod LogicalAnd LogicalOr",
        (1, 2): "Select SelectV2",
    }.items()
    for op_type in op_types.split()
}
# They touch only a part of their first input. This is where that part is, among their inputs and outputs.
_BY_PARTS = {"Slice": -1, "GatherV2": -1, "TensorStridedSliceUpdate": 4}
_SHAPE_ONLY = names("Shape ShapeN Size Rank NoOp Const Placeholder ControlTrigger Merge RefMerge") | VARIABLES
_KINDS = {
    op_type: kind
    for kind, op_types in {
        "exp": "Exp Log Log1p Expm1 Tanh Sigmoid Erf Pow Softplus Elu Selu Sin Cos",
        "softmax": "Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
        "random": "RandomUniform RandomStandardNormal TruncatedNormal StatelessRandomUniform StatelessRandomUniformV2 "
        "StatelessRandomNormalV2 StatelessTruncatedNormalV2",
        "compare": "Cast Greater GreaterEqual Less LessEqual Equal NotEqual Select SelectV2",
        "one_hot": "OneHot",
        "broadcast": "BroadcastTo Tile",
    }.items()
    for op_type in op_types.split()
}
# Of these it is known whether they write over an input. Any other may or may not.
_FAMILIAR = frozenset(
    {*_OVERWRITTEN, *REDUCTIONS, *_VIEWS, *(own for own, kind in _KINDS.items() if kind != "softmax")}
) | names(
    "AddN MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Transpose Fill ConcatV2 Pack Gather "
    "GatherV2 ResourceGather UnsortedSegmentSum TensorScatterAdd"
)
# For each convolution: which of its inputs, or None for its output, are the images, the weights and
# the result of the forward op.
_CONVOLUTIONS = {
    f"{name}{suffix}": where
    for name, version in (("Conv2D", ""), ("Conv3D", "V2"), ("DepthwiseConv2dNative", ""))
    for suffix, where in (
        ("", (0, 1, None)),
        (f"BackpropInput{version}", (None, 1, 2)),
        (f"BackpropFilter{version}", (0, None, 2)),
    )
}


def viewed_input(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> int | None:
    """The input whose memory the op's outputs share, if there is one."""
    kind = node.op
    if kind in _VIEWS:
        return 0
    if kind == "Cast":
        return 0 if node.attrs["SrcT"].type == node.attrs["DstT"].type else None
    if not inputs or not outputs or not outputs[0].bytes or any(own.is_measured for own in (*inputs, *outputs)):
        return None
    if kind == "Transpose":
        if len([n for n in inputs[0].shape if n != 1]) <= 1:
            return 0
        moved = [axis for axis in inputs[1].values if inputs[0].shape[axis] != 1]
        return 0 if moved and moved == sorted(moved) else None
    if kind in ("Slice", "StridedSlice") and _takes_whole_rows(node, inputs):
        return 0
    if kind in _ALIASES_IF_SAME_SIZE or (kind in ("AddN", "Pack") and len(inputs) == 1):
        return 0 if inputs[0].bytes == outputs[0].bytes else None
    if kind in ("Split", "Unpack"):
        source, axis = (1, inputs[0].values) if kind == "Split" else (0, (node.attrs["axis"].i,))
        return source if axis == (0,) and _has_aligned_rows(inputs[source]) else None
    return None


def _has_aligned_rows(whole: Operand) -> bool:
    """Then pieces of its first axis are cut without a copy, and each keeps all of it alive."""
    return bool(whole.shape) and whole.bytes // whole.shape[0] % _ROW_ALIGNMENT == 0


def _takes_whole_rows(node: Node, inputs: Sequence[Operand]) -> bool:
    """It goes by masks and constants, since a shape may be only the most that the data allows."""
    whole, begin, ends = inputs[0], inputs[1].values, inputs[2].values
    if node.op == "Slice":
        each = zip(whole.shape, ends, begin or [None] * len(ends), strict=False)
        is_whole = [size == length or (size, start) == (-1, 0) for length, size, start in each]
    else:
        is_whole = _whole_axes(node, whole.shape, begin, ends, inputs[3].values)
    return bool(is_whole) and all(is_whole[1:]) and (is_whole[0] or _has_aligned_rows(whole))


def _whole_axes(node: Node, shape: Shape, begin: Shape, end: Shape, strides: Shape) -> list[bool]:
    """Of a StridedSlice's input. There are none unless each stride is 1."""
    if set(strides) != {1}:
        return []

    def has(mask: str, at: int) -> bool:
        return bool(node.attrs[f"{mask}_mask"].i >> at & 1)

    named = [at for at in range(len(strides)) if has("ellipsis", at) or not has("new_axis", at)]
    found: list[bool] = []
    for at in named:
        if has("ellipsis", at):
            found += [True] * (len(shape) - len(named) + 1)
        elif has("shrink_axis", at):
            found.append(shape[len(found)] == 1)
        else:
            reaches_the_end = has("end", at) or (bool(end) and end[at] >= shape[len(found)])
            found.append(reaches_the_end and (has("begin", at) or begin[at : at + 1] == (0,)))
    return found + [True] * (len(shape) - len(found))


def overwritten_inputs(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> tuple[int, ...]:
    """The positions of the inputs that the output can take the place of."""
    positions = range(len(inputs)) if node.op == "AddN" else _OVERWRITTEN.get(node.op, ())
    if not positions or any(own.is_measured for own in (*inputs, *outputs)):
        return ()
    return tuple([at for at in positions if inputs[at].elements == outputs[0].elements])


def is_familiar(op_type: str) -> bool:
    return op_type in _FAMILIAR


def work_of(
    node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand], backend: Backend = "unknown"
) -> tuple[Work, tuple[int, ...]]:
    """Returns the op's work, and the sizes of its kernel's temporaries."""
    work, scratch = _work_of(node, inputs, outputs, backend)
    return work, scratch if backend == "eigen" else max(scratch, on_a_real_card(node, inputs, outputs), key=sum)


def _work_of(
    node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand], backend: Backend
) -> tuple[Work, tuple[int, ...]]:
    node = node._replace(op=unfused(node.op))
    if node.op in _SHAPE_ONLY:
        return Work(), ()
    touched = sum([operand.bytes for operand in (*inputs, *outputs)])
    if any(operand.is_measured for operand in (*inputs, *outputs)):
        largest = max((*inputs, *outputs), key=lambda operand: operand.bytes)
        has_temporaries = node.op in _CONVOLUTIONS or (node.op in _SPECIAL and "MatMul" not in node.op)
        work = Work("matmul", largest.elements, touched) if is_product(node.op) else Work("reduce", 0, touched)
        return work, (largest.bytes,) * has_temporaries
    if node.op == COMPILED_CALL:
        return Work("compiled", 0, touched), (node.attrs[XLA_SCRATCH].i,)
    if node.op in _BY_PARTS:
        part = (*inputs, *outputs)[_BY_PARTS[node.op]]
        return Work("part", part.elements, 2 * part.bytes), ()
    if node.op in _CONVOLUTIONS and all(operand.bytes for operand in (*inputs[:3], *outputs)):
        flops, conv = _convolution(node, inputs, outputs)
        return Work("conv", flops, touched), temporaries(conv, backend)  # See Note [Workspaces].
    if (special := _SPECIAL.get(node.op)) and outputs[0].bytes and all(operand.bytes for operand in inputs[:2]):
        kind, amount, transposed, workspace = special(node, inputs, outputs)
        if special in (_matmul, _einsum) and len(inputs) >= 2:
            workspace += product_temporaries(outputs[0].bytes, backend)
        return Work(kind, amount, touched, transposed), workspace
    sizes = [operand.elements for operand in inputs]
    elements = max([operand.elements for operand in outputs] or sizes, default=0)
    kind = _KINDS.get(node.op, "elementwise")
    if len(inputs) == 2 and kind in ("elementwise", "compare") and any(1 < size < elements for size in sizes):
        kind = "broadcast"
    return Work(kind, max([elements, *sizes]) if kind == "softmax" else elements, touched), ()


_Facts = tuple[str, float, int, tuple[int, ...]]  # Kind, amount, transposed bytes, temporaries.


def _matmul(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> _Facts:
    flag = "transpose_a" if node.op in ("MatMul", "SparseMatMul") else "adj_x"
    depth = inputs[0].shape[-2 if node.attrs[flag].b else -1]
    return "matmul" if math.prod(outputs[0].shape[:-2]) == 1 else "batch_matmul", 2 * outputs[0].elements * depth, 0, ()


def _einsum(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> _Facts:
    """The kernel transposes each operand to [batch, free, contracted] if need be, and its result to the order asked."""
    terms, result = einsum_terms(node, [operand.shape for operand in inputs])
    each = list(zip((*terms, result), (*inputs, *outputs), einsum_orders(terms, result), strict=True))
    size = {label: n for term, operand, _ in each[:-1] for label, n in zip(term, operand.shape, strict=False)}
    # Unlike Transpose, it copies even if only axes of length 1 move.
    copies = [operand.bytes for term, operand, orders in each[:-1] if tuple(term) not in orders]
    for term, operand, orders in each[:-1]:  # What only one operand has is summed first.
        if (summed := math.prod(size[label] for label in set(term) - set(orders[0]))) > 1:
            copies.append(operand.bytes // summed)
    copies += [outputs[0].bytes] * (tuple(result) not in each[-1][2])
    batch = math.prod(size[label] for label in set(result).intersection(*terms))
    kind = "batch_matmul" if batch > 1 else "matmul"
    return kind if len(terms) == 2 else "reduce", len(terms) * math.prod(size.values()), sum(copies), tuple(copies)


def _reduction(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> _Facts:
    """The kernel merges neighbouring axes. With more than three runs left, it transposes its whole input first."""
    shape = inputs[0].shape
    runs = 1
    if len([n for n in shape if n != 1]) > 3:
        axes = {axis % len(shape) for axis in inputs[1].values or range(0, len(shape), 2)}
        runs = len(list(itertools.groupby(axis in axes for axis, n in enumerate(shape) if n != 1)))
    copy = inputs[0].bytes if runs > 3 else 0
    return "reduce", inputs[0].elements, copy, (copy,)


def _transpose(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> _Facts:
    """Moving the last axis scatters single elements, and is several times slower than moving whole rows."""
    shape = inputs[0].shape
    moved = [axis for axis in inputs[1].values if shape[axis] != 1]
    return "transpose" if moved and moved[-1] == max(moved) else "scatter", outputs[0].bytes, 0, ()


def _convolution(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> tuple[int, Convolution]:
    """Returns its FLOPs, and what decides its temporaries."""
    places = _CONVOLUTIONS[node.op]
    images, weights, result = (outputs[0] if where is None else inputs[where] for where in places)
    window, is_depthwise = weights.shape[:-2], node.op.startswith("Depthwise")
    taps = math.prod(window if is_depthwise else weights.shape[:-1])
    is_channels_last = node.attrs["data_format"].s.endswith(b"C")
    spatial = slice(1, -1) if is_channels_last else slice(2, None)
    strides, element_bytes = node.attrs["strides"].list.i[spatial], result.bytes // result.elements
    sides = zip(images.shape[spatial], result.shape[spatial], window, strides, strict=True)
    paddings = [max(0, (made - 1) * stride + width - given) for given, made, width, stride in sides]
    return 2 * result.elements * taps, Convolution(
        ("images", "weights", "result")[places.index(None)],
        images.bytes,
        weights.bytes,
        result.bytes,
        batch=result.shape[0],
        unfolded=math.prod(result.shape[spatial]) * taps * element_bytes,
        dimensions=len(window),
        is_depthwise=is_depthwise,
        is_pointwise=is_channels_last and {*window, *strides} == {1} and weights.shape[-2] == images.shape[-1],
        changes_layout=is_channels_last,
        is_padded_unevenly=node.attrs["padding"].s == b"EXPLICIT" or any(padding % 2 for padding in paddings),
    )


def _solver(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> _Facts:
    """Factorizations are cubic in the side of a matrix, and work on a copy of it."""
    return "batch_matmul", inputs[0].elements * min(inputs[0].shape[-2:]), 0, (inputs[0].bytes,)


def _with_a_copy(node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> _Facts:
    """These kernels keep a scratch tensor, or change the layout, at the size of their largest operand."""
    largest = max((*inputs, *outputs), key=lambda operand: operand.bytes)
    return "softmax", largest.elements, 0, (largest.bytes,)


_SPECIAL: dict[str, Callable[[Node, Sequence[Operand], Sequence[Operand]], _Facts]] = {
    "Einsum": _einsum,
    "Transpose": _transpose,
    **dict.fromkeys(names("MatMul SparseMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3"), _matmul),
    **dict.fromkeys(REDUCTIONS | names("ArgMax ArgMin"), _reduction),
    **dict.fromkeys(
        names(
            "Cholesky Eig Lu MatrixInverse MatrixLogarithm MatrixSolve MatrixSolveLs "
            "MatrixSquareRoot Qr SelfAdjointEigV2 Svd"
        ),
        _solver,
    ),
    **dict.fromkeys(
        names(
            "FusedBatchNormV3 FusedBatchNormGradV3 FusedBatchNorm FusedBatchNormGrad _FusedBatchNormEx "
            "_FusedBatchNormGradEx MaxPoolGrad MaxPool3DGrad TopKV2 CollectiveReduce CollectiveReduceV2"
        ),
        _with_a_copy,
    ),
}
