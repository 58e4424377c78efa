"""The families of TensorFlow's ops that the stages tell apart, and which ops change state."""

from __future__ import annotations

import functools
import re

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import signature


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VARIABLES = names("Variable VariableV2 VarHandleOp")
PLACEHOLDERS = names("Placeholder PlaceholderWithDefault")
ASSIGNS = names("Assign AssignVariableOp")
SWITCHES = names("Switch RefSwitch _SwitchN")
MERGES = names("Merge RefMerge")
ENTERS = names("Enter RefEnter")
EXITS = names("Exit RefExit")
NEXT_ITERATIONS = names("NextIteration RefNextIteration")
CALLS = names("PartitionedCall StatefulPartitionedCall")
BRANCHES = names("If StatelessIf Case StatelessCase")
WHILES = names("While StatelessWhile")
WRITES_OVER = "ResourceStridedSliceAssign"
STOPS_COPYING = "DisableCopyOnRead"
TAKES_ROOM = "Empty"
COMPILED_CALL, XLA_SCRATCH = (
    "XlaLaunch",
    "_mtflms_scratch_bytes",
)  # Only mtflms puts it in a graph, with that attribute.
TO_HOST, TO_CARD = "_CopyFromGpuToHost", "_CopyFromHostToGpu"
# Their outputs are their first input's memory, under another name or shape. Print and CheckNumerics are not listed,
# since a view is made again on each copy of its buffer.
ALIASES = SWITCHES | names(
    "Identity RefIdentity Reshape ExpandDims Squeeze StopGradient PreventGradient Bitcast EnsureShape "
    "NextIteration RefNextIteration DestroyTemporaryVariable"
)
RESHAPES = names("Reshape ExpandDims Squeeze")
REDUCTIONS = names("Sum Mean Max Min Prod All Any")
COMPARISONS = names("Equal NotEqual Less LessEqual Greater GreaterEqual")
# Each element of their result comes from the same element of each input, or of its broadcast.
ELEMENTWISE = COMPARISONS | names(
    "Identity Snapshot StopGradient PreventGradient Cast ZerosLike OnesLike Abs Neg Sign Floor Ceil Round Exp Expm1 "
    "Log Log1p Sqrt Rsqrt Square Reciprocal Erf Erfc Sin Cos Tanh Sigmoid Relu Relu6 Elu Selu LeakyRelu Softplus "
    "Softsign IsFinite IsNan IsInf LogicalNot LogicalAnd LogicalOr Add AddV2 AddN Sub Mul MulNoNan Div RealDiv "
    "DivNoNan FloorDiv FloorMod Maximum Minimum Pow SquaredDifference Xlogy Xdivy Select SelectV2 TanhGrad "
    "SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad ReluGrad Relu6Grad EluGrad SeluGrad LeakyReluGrad SoftplusGrad "
    "SoftsignGrad"
)

# The rest are the starts of names.
BATCH_SOURCES = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue")
FUSED_COLLECTIVES = tuple(
    f"Horovod{grouped}{name}" for grouped in ("", "Grouped") for name in ("Allgather", "Allreduce", "Reducescatter")
)
_COLLECTIVES = (
    *FUSED_COLLECTIVES,
    "NcclAllReduce",
    *(f"Horovod{name}" for name in ("Broadcast", "Alltoall", "Join")),
    *(f"Collective{name}" for name in ("Reduce", "Gather", "Bcast", "AllToAll")),
)
# These may block until another op has put something into a queue or a staging area, or has taken something out.
GIVERS = ("Stage", "MapStage", "OrderedMapStage", "QueueEnqueue")
TAKERS = ("Unstage", "MapUnstage", "OrderedMapUnstage", "MapPeek", "OrderedMapPeek", "QueueDequeue")
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv", "CudnnRNN")
_RESOURCE_WRITERS = ("Assign", *(f"Resource{n}" for n in ("Apply", "SparseApply", "Scatter", "Strided", "Count")))
_ONLY_PASS_A_REF = SWITCHES | MERGES | ENTERS | EXITS | NEXT_ITERATIONS | {"IsVariableInitialized", "RefIdentity"}


@functools.cache
def unfused(op_type: str) -> str:
    """The op at the heart of one of Grappler's fusions, such as MatMul for _FusedMatMul."""
    return re.sub(r"^_(Mkl)?(Native)?(Fused)?(?=MatMul|BatchMatMul|Conv|Depthwise)", "", op_type)


def is_product(op_type: str) -> bool:
    """Whether it multiplies matrices or convolves, which is what a model spends its time on."""
    return unfused(op_type).startswith(_PRODUCTS)


def is_collective(op_type: str) -> bool:
    return op_type.startswith(_COLLECTIVES)


def is_input(op_type: str) -> bool:
    return op_type in PLACEHOLDERS or op_type.startswith(BATCH_SOURCES)


@functools.cache
def runs_a_function(op_type: str) -> bool:
    """An op may also be named after the function that it calls."""
    return op_type in CALLS | BRANCHES | WHILES or signature(op_type).op_def is None


@functools.cache
def written_inputs(op_type: str) -> tuple[int, ...]:
    """The positions of the variables that an op of this type changes."""
    own = signature(op_type)
    if own.op_def and op_type.startswith(_RESOURCE_WRITERS) and not own.ref_inputs:
        return tuple(at for at, argument in enumerate(own.op_def.input_arg) if argument.type == tf.resource)
    return () if op_type in _ONLY_PASS_A_REF else own.ref_inputs


def has_effect(op_type: str) -> bool:
    """Whether it changes a variable, or the place in the input."""
    return op_type.startswith(BATCH_SOURCES) or bool(written_inputs(op_type))


@functools.cache
def is_pure(op_type: str) -> bool:
    """Whether it may run twice, or not at all, with no difference to anything but its own results."""
    is_stateful = signature(op_type).is_stateful and op_type != COMPILED_CALL
    return not (is_stateful or has_effect(op_type) or op_type == "PyFuncStateless")
