"""Builds one Program, for the top level of a step or for a loop's body, and remembers which node each op is."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import anonymous_name

from mtflms.graph.ibm_options import Limits
from mtflms.graph.kernels import gpu_kernel
from mtflms.graph.nodes import Node, Shape, behind, port, producer
from mtflms.graph.op_types import ALIASES, MERGES, has_effect, is_collective, is_pure, written_inputs
from mtflms.graph.placer import card_named
from mtflms.graph.read.calls import MOST_VALUES, Calls
from mtflms.graph.read.convolutions import Backend
from mtflms.graph.read.op_costs import Operand, is_familiar, overwritten_inputs, viewed_input, work_of
from mtflms.graph.read.shapes import OPAQUE_TYPES, Specs
from mtflms.graph.stacks import way_of
from mtflms.graph.step import Step
from mtflms.graph.variables import copied_on_read, variable_of
from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program, Tensor, Work, aligned

_EXCLUDED = "SwapConfig.exclude has"
_NEVER_TWICE = frozenset({"Placeholder", "PlaceholderWithDefault", "LoopCond"})
# These wait for another process. In a chain they would stall the card, and could deadlock with another rank's order.
# And a placeholder that is fed is cut out of the graph, with its edges.
_UNORDERED = ("Horovod", "Collective", "Nccl", "Placeholder")
_GRAPPLERS_SCOPES = re.compile(r"(ArithmeticOptimizer|ConstantFolding\w*)/")


class Site(NamedTuple):
    """Where one op of a Program is among the nodes. A loop is many nodes, and a receive is none.

    Attributes:
        slots: The node and the position that read each input, where those are not `node`'s own.
        entries: What an edge to the op must lead to, and `exits` what an edge from it starts at, if not `node`.
    """

    node: str = ""
    slots: tuple[tuple[str, int], ...] = ()
    entries: tuple[str, ...] = ()
    exits: tuple[str, ...] = ()
    body: Reading | None = None


@dataclass
class Reading:
    """A Program, with the Site of each op and the name in the graph of each tensor."""

    program: Program
    sites: list[Site]
    tensors: list[str]


@dataclass
class Context:
    """What all Programs of one step share. `unsized` collects the tensors on cards that have no shape."""

    step: Step
    specs: Specs
    cards: tuple[str, ...]
    backend: Backend = "unknown"
    exclude: Sequence[str] = ()
    limits: Limits = field(default_factory=Limits)
    is_resized: bool = False  # Whether `specs` have other sizes than the step itself.
    unsized: list[str] = field(default_factory=list)
    copying: frozenset[str] = frozenset()  # Types of op that write over an input elsewhere, but not on these cards.
    calls: Calls = field(default_factory=Calls)

    def card_of(self, node: Node) -> int:
        card = card_named(node.device, self.cards)
        return HOST if card is None else card

    def reason_to_stay(self, node: Node, card: int, is_view: bool) -> str:
        """Why the user lets its outputs be neither swapped nor recomputed, if so."""
        as_made = _GRAPPLERS_SCOPES.sub("", node.name) if self.exclude else ""
        if pattern := next((own for own in self.exclude if re.search(own, as_made)), None):
            return f"{_EXCLUDED} {pattern!r}"
        return self.limits.reason_to_stay(self.step, node, is_view, card, self.cards)

    def lets_change(self, node: Node) -> bool:
        return (card := self.card_of(node)) != HOST and not self.reason_to_stay(node, card, node.op in ALIASES)

    def may_block(self, node: Node) -> bool:
        """Whether it may wait, through no edge, for another rank or another op of the step. See Note [Collectives]."""
        return is_collective(node.op) or self.step.waits_at_a_queue(node)

    @functools.cached_property
    def turns(self) -> dict[str, int]:
        return {name: turn for turn, name in enumerate(self.step.variables)}

    @functools.cached_property
    def stack_of(self) -> dict[str, str]:
        return {member: stack.name for stack in self.step.stacks for member in stack.members}

    def is_a_copy(self, node: Node) -> bool:
        """Whether it reads or assigns a variable that TensorFlow copies for each such op."""
        if node.op not in ("ReadVariableOp", "AssignVariableOp") or not self._copied:
            return False
        variable = variable_of(self.step.nodes, node.inputs[0])
        return variable is not None and variable.name in self._copied

    @functools.cached_property
    def _copied(self) -> set[str]:
        return copied_on_read(self.step.nodes)


class Builder:
    """Takes ops, each after its inputs. No edge may start or end at those that are `unordered`."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.ops: list[Op] = []
        self.tensors: list[Tensor] = []
        self.operands: list[Operand] = []
        self.sites: list[Site] = []
        self.op_index: dict[str, int] = {}
        self.tensor_index: dict[str, int] = {}
        self.unordered: set[str] = set()
        self._received: dict[tuple[int, int], int] = {}

    def owner(self, tensor: int) -> int:
        while self.tensors[tensor].view_of != NONE:
            tensor = self.tensors[tensor].view_of
        return tensor

    def operand(self, tensor: str, card: int) -> Operand:
        context, nodes = self.context, self.context.step.nodes
        dtype, shape, _, _, elements, _ = context.specs[producer(tensor)][port(tensor)]
        if dtype in OPAQUE_TYPES:
            return Operand(shape or (), 0)
        if shape is None:
            context.unsized += [tensor] * (card != HOST)
            return Operand((elements,), elements * dtype.size, is_measured=True)
        values: Shape = ()
        is_small = dtype.is_integer and math.prod(shape) <= MOST_VALUES
        if is_small and (source := nodes[producer(behind(nodes, tensor, "Identity", "Enter"))]).op == "Const":
            values = tuple(tf.make_ndarray(source.attrs["value"].tensor).reshape(-1).tolist())
        return Operand(shape, math.prod(shape) * dtype.size, values)

    def add_tensor(self, name: str, dtype: tf.DType, operand: Operand, card: int, **fields: Any) -> int:
        """Adds an output of the op that is added next."""
        if dtype in (tf.int32, tf.variant):
            fields.setdefault("stays_because", f"{dtype.name} tensors are never moved")
        fields.setdefault("bytes", aligned(operand.bytes))
        self.tensor_index.setdefault(name, len(self.tensors))
        self.tensors.append(Tensor(name, len(self.ops), card, shape=operand.shape, dtype=dtype.name, **fields))
        self.operands.append(operand)
        return len(self.tensors) - 1

    def add_op(self, op: Op, site: Site, *names: str) -> None:
        self.op_index.update(dict.fromkeys(names, len(self.ops)))
        self.ops.append(op)
        self.sites.append(site)

    def on_card(self, tensor: int, card: int) -> int:
        """The tensor as an op on `card` sees it. TensorFlow copies it there once, for all of that card's readers."""
        own = self.tensors[tensor]
        if card in (HOST, own.card) or own.dtype in ("resource", "variant"):
            return tensor
        self.context.unsized += [own.name] * self.operands[tensor].is_measured
        if not self.operands[tensor].bytes:
            return tensor
        if (tensor, card) not in self._received:
            stays = {"stays_because": own.stays_because} if own.stays_because.startswith(_EXCLUDED) else {}
            copy = self.add_tensor(own.name, tf.as_dtype(own.dtype), self.operands[tensor], card, **stays)
            self._received[tensor, card] = copy
            self.add_op(Op(own.name, RECEIVE, card, (tensor,), (copy,), orderable=False, pure=False), Site())
        return self._received[tensor, card]

    def awaited_by(self, *nodes: Node) -> tuple[int, ...]:
        return tuple(sorted({self.op_index[name] for node in nodes for name in node.after}))

    def add_variable(self, node: Node) -> None:
        """A handle stands for the variable's buffer. An anonymous variable lives no longer than its handle."""
        card, dtype = self.context.card_of(node), node.dtype("dtype")
        shape = tuple(max(dim.size, 0) for dim in node.attrs["shape"].shape.dim)
        fields = self._fields(node, card, is_view=False)
        fields["role"] = "value" if node.attrs["shared_name"].s.decode() == anonymous_name() else "variable"
        fields["turn"] = self.context.turns.get(node.name, 0)
        shown = tf.resource if node.op == "VarHandleOp" else dtype
        made = self.add_tensor(node.output(), shown, Operand(shape, math.prod(shape) * dtype.size), card, **fields)
        self.add_op(
            Op(node.name, node.op, card, (), (made,), self.awaited_by(node), pure=False), Site(node.name), node.name
        )

    def add(self, node: Node) -> None:
        context, card = self.context, self.context.card_of(node)
        kernel = gpu_kernel(node) if card != HOST else None
        sources = [self.tensor_index[tensor] for tensor in node.inputs if tensor in self.tensor_index]
        inputs = [
            t if kernel is None or at in kernel.host_inputs else self.on_card(t, card) for at, t in enumerate(sources)
        ]
        specs = context.specs[node.name]
        cards = [HOST if kernel is None or at in kernel.host_outputs else card for at in range(len(specs))]
        operands = [self.operands[tensor] for tensor in inputs]
        outputs = [self.operand(node.output(at), own) for at, own in enumerate(cards)]
        writes = tuple(self.owner(inputs[position]) for position in written_inputs(node.op))
        viewed = None if context.is_a_copy(node) else viewed_input(node, operands, outputs)
        if (writes and outputs and not node.op.startswith("Resource")) or (node.op in MERGES and self._is_one(inputs)):
            viewed = 0
        fields = self._fields(node, card, viewed is not None)
        work, scratch = work_of(node, operands, outputs, context.backend) if viewed is None or writes else (Work(), ())
        if card != HOST and work.kind != "free" and not context.is_resized:
            work = work._replace(call=context.calls.name_of(node, operands, outputs, sum(scratch)))
        scratch += (operands[1].bytes,) if writes and context.is_a_copy(node) else ()
        if viewed is not None and specs[0].dtype in (tf.resource, tf.variant):  # It stands for the same buffer.
            cards, outputs = [self.tensors[inputs[viewed]].card] * len(cards), [operands[viewed]] * len(cards)
        if viewed is not None and cards[0] == self.tensors[inputs[viewed]].card:
            fields["view_of"] = inputs[viewed]
            if "stays_because" in fields:
                owner = self.owner(inputs[viewed])
                self.tensors[owner] = self.tensors[owner]._replace(stays_because=fields["stays_because"])
        made = [
            self.add_tensor(node.output(at), specs[at].dtype, outputs[at], cards[at], **fields)
            for at in range(len(specs))
        ]
        may_block = context.may_block(node)
        op = Op(
            node.name,
            node.op,
            card,
            tuple(inputs),
            tuple(made),
            self.awaited_by(node),
            Work() if is_collective(node.op) else work,  # It takes none of a card's time, and is no work on the CPU.
            tuple(map(aligned, filter(None, scratch))),
            orderable=node.name not in self.unordered and not (node.op.startswith(_UNORDERED) or may_block),
            pure=is_pure(node.op) and node.op not in _NEVER_TWICE and not is_collective(node.op),
            writes=writes,
            has_effect=has_effect(node.op),
            is_collective=may_block,
            stack=context.stack_of.get(node.name, ""),
            stack_way=way_of(node.op) if node.name in context.stack_of else "",
            overwrites=() if node.op in context.copying else overwritten_inputs(node, operands, outputs),
            is_familiar=is_familiar(node.op),
        )
        self.add_op(op, Site(node.name), node.name)

    def _is_one(self, ways: Sequence[int]) -> bool:
        """Whether a Merge has one input so far, as a loop's has, or each branch hands it the same variable."""
        owners = set(map(self.owner, ways))
        return len(ways) == 1 or (len(owners) == 1 and self.tensors[owners.pop()].role == "variable")

    def _fields(self, node: Node, card: int, is_view: bool) -> dict[str, Any]:
        """Those that all of the node's outputs have in common."""
        fields: dict[str, Any] = {"role": "constant"} if node.op == "Const" else {}
        if reason := self.context.reason_to_stay(node, card, is_view):
            fields["stays_because"] = reason
        return fields

    def finish(self, targets: Sequence[str], results: Sequence[str]) -> Reading:
        program = Program(
            self.context.cards,
            tuple(self.ops),
            tuple(self.tensors),
            targets=tuple(dict.fromkeys(self.op_index[name] for name in targets)),
            results=tuple(self.tensor_index[name] for name in results),
        )
        return Reading(program, self.sites, [tensor.name for tensor in self.tensors])
