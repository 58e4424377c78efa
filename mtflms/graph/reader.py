"""Reads a step into a Program, and remembers where each of its ops and tensors is in the tf.Graph.

Note [Duplicates]: Grappler merges equal ops, like the attention mask that every layer builds anew, but not once they
have different control edges. So they are merged here, and the rewrite points their readers at the first of them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph import walk
from mtflms.graph.convolutions import Backend
from mtflms.graph.ibm_options import Limits
from mtflms.graph.kernels import gpu_kernel, signature
from mtflms.graph.op_facts import MERGES, SWITCHES, VARIABLES, Operand, Shape, viewed_input, work_of
from mtflms.graph.placer import Placer
from mtflms.graph.shapes import static_shape
from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program, Tensor, Work

_EXCLUDED = "SwapConfig.exclude has"
_ALIGNMENT = 256  # The allocator rounds every request up to this.
_OPAQUE_TYPES = ("string", "resource", "variant")
_NEVER_TWICE = frozenset({"Placeholder", "PlaceholderWithDefault", "PyFuncStateless", "LoopCond"})
# These wait for another process. In a chain they would stall the card, and could deadlock with another rank's order.
# And a placeholder that is fed is cut out of the graph, with its edges.
_UNORDERED = ("Horovod", "Collective", "Nccl", "Placeholder")


class Site(NamedTuple):
    """Where one op of a Program is in the graph. A loop is many ops, and a receive is none."""

    op: Any = None
    slots: tuple[tuple[Any, int], ...] = ()  # For a loop of Enter ops: the op and position of each input.
    entries: tuple[Any, ...] = ()
    exits: tuple[Any, ...] = ()
    body: Reading | None = None

    @property
    def body_prefix(self) -> str:
        """What the names of a body's ops start with once it is inlined. A loop of frames needs no inlining."""
        return f"{self.op.name}/body/" if self.op else ""


@dataclass
class Reading:
    """A Program, and the graph behind it.

    Attributes:
        merged: For each (op, position), the tensor to read in place of its duplicate. See Note [Duplicates].
        pins: Ops that ask for no device, and that go to their input's card and not to the first one.
        controls: For some NoOps, the control inputs to have in place of their own. See Note [Unread ops].
    """

    graph: Any
    program: Program
    sites: list[Site]
    tensors: list[Any]
    merged: dict[tuple[Any, int], Any]
    pins: dict[Any, int]
    controls: dict[Any, list[Any]]

    @property
    def has_pins(self) -> bool:
        return bool(self.pins) or any(site.body.has_pins for site in self.sites if site.body)


@dataclass
class Context:
    """What all Programs of one step share. `unsized` and `unbounded` collect what could not be counted."""

    placer: Placer
    exclude: Sequence[re.Pattern[str]] = ()
    shapes: dict[Any, Shape] = field(default_factory=dict)
    wrapped_bytes: dict[Any, int] = field(default_factory=dict)  # What a variant holds, by `tensor.ref()`.
    matched: set[str] = field(default_factory=set)
    shared: list[Any] = field(default_factory=list)  # Tensors that were merged. See Note [Duplicates].
    unsized: list[Any] = field(default_factory=list)
    unbounded: list[Any] = field(default_factory=list)
    resize: Callable[[Shape], Shape] | None = None  # Reads the graph as if it had other sizes.
    limits: Limits = field(default_factory=Limits)
    backend: Backend = "unknown"


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT) * _ALIGNMENT


def _is_batch_norm_reserve(tensor: Any) -> bool:
    """It has no shape, and next to no bytes. In a function it is known only by the gradient that reads it."""
    return (tensor.op.type, tensor.value_index) == ("FusedBatchNormV3", 5) or any(
        op.type == "FusedBatchNormGradV3" and op.inputs[5] is tensor for op in tensor.consumers()
    )


class Builder:
    """Adds ops, each after its inputs, to one Program: the top level of a step, or a loop's body."""

    def __init__(self, graph: Any, context: Context, kept: set[Any], default_card: int = 0) -> None:
        """Ops in `kept` are never merged, since something outside the Program's data edges refers to them."""
        self.graph, self.context, self.kept, self.default_card = graph, context, kept, default_card
        self.ops: list[Op] = []
        self.tensors: list[Tensor] = []
        self.sites: list[Site] = []
        self.tf_tensors: list[Any] = []
        self.op_index: dict[Any, int] = {}
        self.unordered: set[Any] = set()
        self.branch_depth: dict[int, int] = {}  # For ops inside `tf.cond`, how many deep.
        self.merged: dict[tuple[Any, int], Any] = {}
        self.pins: dict[Any, int] = {}
        self.controls: dict[Any, list[Any]] = {}
        self._index: dict[int, int] = {}
        self.operands: list[Operand] = []
        self._received: dict[tuple[int, int], int] = {}
        self._first_of: dict[tuple[Any, ...], Any] = {}
        self._group_card: dict[Any, int] = {}

    def index(self, tensor: Any) -> int:
        return self._index[id(tensor)]

    def owner(self, tensor: int) -> int:
        while self.tensors[tensor].view_of != NONE:
            tensor = self.tensors[tensor].view_of
        return tensor

    def operand(self, tensor: Any, card: int) -> Operand:
        shape = static_shape(tensor)
        if shape is None:
            shape = self.context.shapes.get(tensor.ref())
        if shape and self.context.resize:
            shape = self.context.resize(shape)
        if tensor.dtype.name in _OPAQUE_TYPES:
            return Operand(shape or (), self.context.wrapped_bytes.get(tensor.ref(), 0))
        if shape is None:
            if card != HOST and not _is_batch_norm_reserve(tensor):
                self.context.unsized.append(tensor)
            return Operand((), 0)
        return Operand(shape, math.prod(shape) * tensor.dtype.size)

    def add_tensor(self, tensor: Any, operand: Operand, card: int, **fields: Any) -> int:
        """Adds an output of the op that is added next."""
        index = self._index[id(tensor)] = len(self.tensors)
        dtype = tensor.dtype.base_dtype.name
        if dtype in ("int32", "variant"):
            fields.setdefault("stays_because", f"{dtype} tensors are never moved")
        fields.setdefault("bytes", aligned(operand.bytes))
        self.tensors.append(Tensor(tensor.name, len(self.ops), card, shape=operand.shape, dtype=dtype, **fields))
        self.tf_tensors.append(tensor)
        self.operands.append(operand)
        return index

    def add_alias(self, tensor: Any, same_as: int) -> int:
        """Lets readers of `tensor` read `same_as` instead."""
        self._index[id(tensor)] = same_as
        return same_as

    def add_op(self, op: Op, site: Site, *tf_ops: Any) -> None:
        self.op_index.update(dict.fromkeys(tf_ops, len(self.ops)))
        self.ops.append(op)
        self.sites.append(site)

    def on_card(self, tensor: int, card: int) -> int:
        """The tensor as an op on `card` sees it. TensorFlow copies it there once, for all of that card's readers."""
        own = self.tensors[tensor]
        if card in (HOST, own.card) or not self.operands[tensor].bytes or own.dtype in _OPAQUE_TYPES:
            return tensor
        if (tensor, card) not in self._received:
            source = self.tf_tensors[tensor]
            stays = {"stays_because": own.stays_because} if own.stays_because.startswith(_EXCLUDED) else {}
            copy = self._received[tensor, card] = self.add_tensor(source, self.operands[tensor], card, **stays)
            self.add_alias(source, tensor)
            if own.op in self.branch_depth:
                self.branch_depth[len(self.ops)] = self.branch_depth[own.op]
            self.add_op(Op(own.name, RECEIVE, card, (tensor,), (copy,), orderable=False, pure=False), Site())
        return self._received[tensor, card]

    def read_input(self, op: Any, position: int, tensor: Any) -> int:
        index = self._index[id(tensor)]
        if self.tf_tensors[index] is not tensor and self.tensors[index].role != "constant":
            self.merged[op, position] = self.tf_tensors[index]
        return index

    def card_of(self, op: Any, inputs: Sequence[int]) -> int:
        placer = self.context.placer
        if op in placer.card:
            return placer.card[op]
        group = placer.group.get(op, op)
        if group not in self._group_card:
            held = [self.tensors[tensor] for tensor in inputs if self.tensors[tensor].card != HOST]
            largest = max(held, key=lambda tensor: math.prod(tensor.shape), default=None)
            follows = largest is not None and math.prod(largest.shape) > 1
            self._group_card[group] = largest.card if largest and follows else self.default_card
        card = self._group_card[group]
        if card != self.default_card:
            self.pins[op] = card
        return card

    def add(self, op: Any) -> None:
        node = self.context.placer.nodes[op]
        sources = [self.read_input(op, at, tensor) for at, tensor in enumerate(op.inputs) if id(tensor) in self._index]
        after = tuple(sorted({self.op_index[before] for before in self._awaited_by(op) if before in self.op_index}))
        card = self.card_of(op, sources)
        depth = self._depth(node.op, sources, after)
        pure = not signature(node.op).is_stateful and node.op not in _NEVER_TWICE and not walk.has_effect(op)
        orderable = not (depth or op in self.unordered or node.op in MERGES or node.op.startswith(_UNORDERED))
        excluded = [pattern.pattern for pattern in self.context.exclude if pattern.search(node.name)]
        self.context.matched.update(excluded)
        may_merge = pure and orderable and not excluded and not self.context.limits.excludes(op)
        # A loop's gradient adds empty lists to the loop's inputs, and TensorFlow lets no such input be replaced.
        may_merge = may_merge and node.op != "EmptyTensorList"
        if may_merge and self._merge_with_duplicate(op, node, (card, after, *sources)):
            return
        kernel = gpu_kernel(node) if card != HOST else None
        inputs = [
            t if kernel is None or at in kernel.host_inputs else self.on_card(t, card) for at, t in enumerate(sources)
        ]
        cards = [HOST if kernel is None or at in kernel.host_outputs else card for at in range(len(op.outputs))]
        outputs = [self.operand(tensor, own) for tensor, own in zip(op.outputs, cards, strict=True)]
        fields: dict[str, Any] = {}
        if node.op == "VarHandleOp":  # The handle stands for the variable's buffer.
            shape = tuple(max(dim.size, 0) for dim in node.attr["shape"].shape.dim)
            outputs, cards = [Operand(shape, math.prod(shape) * tf.as_dtype(node.attr["dtype"].type).size)], [card]
        if node.op in VARIABLES or node.op == "Const":
            fields["role"] = "constant" if node.op == "Const" else "variable"
        if excluded:
            fields["stays_because"] = f"{_EXCLUDED} {excluded[0]!r}"

        operands = [self.operands[tensor] for tensor in inputs]
        writes = tuple(self.owner(inputs[position]) for position in walk.written_inputs(op))
        viewed = viewed_input(op, node, operands, outputs)
        if (writes and op.outputs and op.outputs[0].dtype._is_ref_dtype) or (node.op in MERGES and len(inputs) == 1):
            viewed = 0
        if reason := self.context.limits.reason_to_stay(op, viewed is not None, card, self.context.placer.cards):
            fields.setdefault("stays_because", reason)
        work, scratch = (
            work_of(op, node, operands, outputs, self.context.backend) if viewed is None or writes else (Work(), ())
        )
        if viewed is not None and op.outputs[0].dtype == tf.resource:  # It still stands for the variable's buffer.
            cards = [self.tensors[inputs[viewed]].card] * len(cards)
        if viewed is not None and cards[0] == self.tensors[inputs[viewed]].card:
            fields["view_of"] = inputs[viewed]
            self._keep_with_view(inputs[viewed], fields.get("stays_because"))
        made = tuple([self.add_tensor(*output, **fields) for output in zip(op.outputs, outputs, cards, strict=True)])
        if depth - (node.op in MERGES) > 0:
            self.branch_depth[len(self.ops)] = depth - (node.op in MERGES)
        effect = walk.has_effect(op)
        own = Op(
            node.name,
            node.op,
            card,
            tuple(inputs),
            made,
            after,
            work,
            tuple(map(aligned, filter(None, scratch))),
            orderable,
            pure,
            writes,
            effect,
        )
        self.add_op(own, Site(op), op)

    def _awaited_by(self, op: Any) -> list[Any]:
        if op not in self.controls:
            return op.control_inputs
        firsts = (o if o in self.op_index else self.tf_tensors[self.index(o.outputs[0])].op for o in self.controls[op])
        self.controls[op] = list(dict.fromkeys(firsts))  # See Note [Duplicates].
        return self.controls[op]

    def _keep_with_view(self, source: int, reason: str | None) -> None:
        if reason:
            owner = self.owner(source)
            self.tensors[owner] = self.tensors[owner]._replace(stays_because=reason)

    def depth_behind(self, inputs: Sequence[int], after: Sequence[int]) -> int:
        depths = self.branch_depth
        return max([0, *(depths.get(op, 0) for op in (*after, *(self.tensors[t].op for t in inputs)))]) if depths else 0

    def _depth(self, op_type: str, inputs: Sequence[int], after: Sequence[int]) -> int:
        """An op inside `tf.cond` may not run, and a control edge from it would then stop all that follows."""
        starts_branch = op_type in SWITCHES and self.ops[self.tensors[inputs[1]].op].type != "LoopCond"
        return self.depth_behind(inputs, after) + starts_branch

    def _merge_with_duplicate(self, op: Any, node: Any, key: tuple[Any, ...]) -> bool:
        attr = node.attr
        key = (node.op, *key, *[attr[name].SerializeToString() for name in sorted(attr) if name[0] != "_"])
        first = self._first_of.get(key)
        if first is None:
            self._first_of[key] = op
            return False
        if op in self.kept or not op.outputs:
            return False
        for tensor, twin in zip(op.outputs, first.outputs, strict=True):
            self.add_alias(tensor, self.index(twin))
            self.context.shared += (tensor, twin)
        return True

    def finish(self, targets: Sequence[Any], results: Sequence[Any], watched: Sequence[Any] = ()) -> Reading:
        program = Program(
            self.context.placer.cards,
            tuple(self.ops),
            tuple(self.tensors),
            targets=tuple(dict.fromkeys(self.op_index[op] for op in targets)),
            results=tuple(self.index(tensor) for tensor in results),
            watched=tuple(dict.fromkeys(self.op_index[op] for op in watched if op in self.op_index)),
        )
        return Reading(self.graph, program, self.sites, self.tf_tensors, self.merged, self.pins, self.controls)
