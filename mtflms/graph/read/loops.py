"""Reads a whole step. A loop becomes one op that holds its body's Program; a branch's ops are read like any others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import Frame, is_loop_merge, is_loop_switch, split_into_frames
from mtflms.graph.nodes import Nodes, behind, forward_inputs, producer, reached_from
from mtflms.graph.op_types import ENTERS, FUSED_COLLECTIVES, NEXT_ITERATIONS, VARIABLES, is_product, runs_a_function
from mtflms.graph.read.op_costs import Operand
from mtflms.graph.read.reader import Builder, Context, Reading, Site
from mtflms.planner.program import HOST, Loop, Op

_GROWING = ("StackPush", "TensorArrayWrite", "TensorListPushBack", "TensorListSetItem")
_SUMS = ("Add", "AddV2", "AddN")
_CARRIED = "the loop carries it from one iteration to the next"


def read_step(context: Context, fusion_buffers: Sequence[int] = ()) -> Reading:
    """`fusion_buffers` are the bytes that Horovod takes for good from each card that it reduces on."""
    step, builder = context.step, Builder(context)
    idle = [node._replace(after=()) for name, node in step.variables.items() if name not in step.running]
    for node in idle:
        builder.add_variable(node)
    _add_members(builder, split_into_frames(step.running))
    reducing = {context.card_of(node) for node in step.running.values() if node.op.startswith(FUSED_COLLECTIVES)}
    buffers = {
        f"Horovod/fusion_{card}_{n}": (card, size)
        for card in reducing - {HOST}
        for n, size in enumerate(fusion_buffers)
    }
    for name, (card, size_bytes) in sorted(buffers.items()):
        made = builder.add_tensor(
            "Horovod/HOROVOD_FUSION_THRESHOLD", tf.uint8, Operand((), size_bytes), card, role="constant"
        )
        builder.add_op(Op(name, "Const", card, (), (made,), orderable=False, pure=False), Site(), name)
    return builder.finish([*step.ends, *(node.name for node in idle), *buffers], step.results)


def _add_members(builder: Builder, frame: Frame) -> None:
    context = builder.context
    for member in frame.members:
        if isinstance(member, Frame):
            _add_loop(builder, member)
        elif (node := context.step.nodes[member]).op in VARIABLES:
            builder.add_variable(node)
        else:
            builder.add(node)
            is_hidden = runs_a_function(node.op) and context.step.holds(node, is_product)
            if is_hidden or (node.op.startswith(_GROWING) and builder.ops[-1].card != HOST):
                context.unbounded.append(member)


def _add_loop(outer: Builder, frame: Frame) -> None:
    context, nodes = outer.context, outer.context.step.nodes
    enters, body = [nodes[name] for name in frame.enters], Builder(context)
    carried = [position for position, enter in enumerate(enters) if not enter.attrs["is_constant"].b]
    inputs = []
    for position, enter in enumerate(enters):
        source = outer.tensor_index[enter.inputs[0]]
        inputs.append(source if enter.dtype() == tf.int32 else outer.on_card(source, context.card_of(enter)))
        _add_argument(body, enter.name, outer, inputs[-1], position in carried)

    own = {name: nodes[name] for name in frame.names}
    nexts = [name for name, node in own.items() if node.op in NEXT_ITERATIONS]
    switches = [name for name, node in own.items() if is_loop_switch(nodes, node)]

    def inside(name: str) -> list[str]:
        return [other for other in forward_inputs(nodes, name) if other in own]

    # The condition also runs once more, when the body is dead, so no edge may lead from the body to it.
    condition = reached_from([name for name, node in own.items() if node.op == "LoopCond"], inside)
    merges = [node for node in own.values() if is_loop_merge(nodes, node)]
    body.unordered = reached_from([*switches, *frame.exits], inside).union(nexts, [node.name for node in merges])
    _add_members(body, frame)
    reading = body.finish(nexts, [f"{name}:0" for name in nexts])
    for merge in merges:  # The body was sized for the first iteration.
        first, second = (body.tensors[body.tensor_index[tensor]] for tensor in merge.inputs[:2])
        if second.card != HOST and math.prod(second.shape) > math.prod(first.shape):
            context.unbounded.append(frame.name)

    made = []
    for end in map(nodes.__getitem__, frame.exits):
        card = body.tensors[body.tensor_index[end.inputs[0]]].card
        made.append(outer.add_tensor(end.output(), end.dtype(), outer.operand(end.output(), card), card))
    arguments = [op.outputs[0] for op in body.ops[: len(enters)]]
    written = [outer.owner(t) for t, own in zip(inputs, arguments, strict=True) if own in reading.program.writer_counts]
    op = Op(
        frame.name,
        "Loop",
        min(reading.program.used_cards, default=HOST),
        tuple(inputs),
        tuple(made),
        outer.awaited_by(*enters),
        orderable=outer.unordered.isdisjoint(frame.exits),
        pure=False,
        writes=tuple(dict.fromkeys(written)),
        has_effect=any(own.has_effect for own in body.ops),
        loop=Loop(reading.program, _trips(nodes, condition), tuple(carried), _accumulators(nodes, frame, nexts)),
        is_collective=any(own.is_collective for own in body.ops),
    )
    starts = [frame.enters[position] for position in carried]
    deciding = {producer(node.inputs[0]) for node in merges if node.name in condition}
    entries = tuple(name for name in starts if name in deciding) or tuple(starts)
    site = Site("", tuple((name, 0) for name in frame.enters), entries, tuple(frame.exits), reading)
    outer.add_op(op, site, *frame.exits)


def _add_argument(body: Builder, enter: str, outer: Builder, source: int, is_carried: bool) -> None:
    """Shows the outer tensor `source` inside a body. Only a carried one is the body's to count."""
    own, name = outer.tensors[source], f"{enter}:0"
    if is_carried:
        made = body.add_tensor(name, tf.as_dtype(own.dtype), outer.operands[source], own.card, stays_because=_CARRIED)
    else:
        role = outer.tensors[outer.owner(source)].role
        made = body.add_tensor(name, tf.as_dtype(own.dtype), outer.operands[source], own.card, bytes=0, role=role)
    body.add_op(Op(enter, "Argument", own.card, (), (made,), orderable=False, pure=False), Site(), enter)


def _accumulators(nodes: Nodes, frame: Frame, nexts: list[str]) -> tuple[tuple[int, int, int], ...]:
    """Each Exit comes from a Switch on a Merge of one Enter and one NextIteration."""
    found = []
    for output, end in enumerate(frame.exits):
        merge = nodes[producer(behind(nodes, nodes[end].inputs[0], "Switch"))]
        if is_loop_merge(nodes, merge):
            enter, following = map(producer, merge.inputs)
            if nodes[producer(behind(nodes, nodes[following].inputs[0], "Identity"))].op in _SUMS:
                found.append((frame.enters.index(enter), nexts.index(following), output))
    return tuple(found)


def _trips(nodes: Nodes, condition: set[str]) -> int:
    """The limit in a condition like `counter < limit`, or 1. It scales predicted times and never the bound."""
    limits = []
    for node in (nodes[name] for name in condition if nodes[name].op == "Less"):
        limit = nodes[producer(behind(nodes, node.inputs[1], "Identity", *ENTERS))]
        if limit.op == "Const" and limit.dtype("dtype").is_integer:
            limits += [own for own in tf.make_ndarray(limit.attrs["value"].tensor).reshape(-1).tolist() if own > 0]
    return min(limits, default=1)
