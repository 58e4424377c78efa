"""Reads a whole step. A loop becomes one op that holds its body's Program; a branch's ops are read like any others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import Frame, is_loop_merge, is_loop_switch
from mtflms.graph.nodes import Node, Nodes, behind, forward_inputs, producer, reached_from
from mtflms.graph.op_types import FUSED_COLLECTIVES, NEXT_ITERATIONS, VARIABLES
from mtflms.graph.read.op_costs import Operand
from mtflms.graph.read.reader import Builder, Context, Reading, Site
from mtflms.graph.stacks import Stack
from mtflms.graph.variables import variable_of
from mtflms.planner.program import HOST, NONE, Loop, Op, Path, aligned

_NOTABLE_BYTES = 4 << 10  # The margin has room for what is less than this in each iteration.
_SUMS = ("Add", "AddV2", "AddN")
_CARRIED = "the loop carries it from one iteration to the next"


def read_step(context: Context, fusion_buffers: Sequence[int] = ()) -> Reading:
    """`fusion_buffers` are the bytes that Horovod takes for good from each card that it reduces on."""
    step, builder = context.step, Builder(context)
    idle = [node._replace(after=()) for name, node in step.variables.items() if name not in step.running]
    for node in idle:
        builder.add_variable(node)
    _add_members(builder, step.top)
    times = times_run(context, step.top, 1) if step.stacks else {}
    for stack in step.stacks:
        _add_stack(builder, stack, times)
    stacks = [op.name for op in builder.ops if op.type == "Stack"]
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
    return builder.finish([*step.ends, *(node.name for node in idle), *stacks, *buffers], step.results)


def _add_members(builder: Builder, frame: Frame) -> None:
    context = builder.context
    for member in frame.members:
        if isinstance(member, Frame):
            _add_loop(builder, member)
        elif (node := context.step.nodes[member]).op in VARIABLES:
            builder.add_variable(node)
        else:
            builder.add(node)


def _add_loop(outer: Builder, frame: Frame) -> None:
    context, nodes = outer.context, outer.context.step.nodes
    enters, body = [nodes[name] for name in frame.enters], Builder(context)
    carried = [position for position, enter in enumerate(enters) if not enter.attrs["is_constant"].b]
    own = {name: nodes[name] for name in frame.names}
    merges = {producer(node.inputs[0]): node for node in own.values() if is_loop_merge(nodes, node)}
    inputs = []
    for position, enter in enumerate(enters):
        source = outer.tensor_index[enter.inputs[0]]
        inputs.append(source if enter.dtype() == tf.int32 else outer.on_card(source, context.card_of(enter)))
        _add_argument(body, enter.name, outer, inputs[-1], position in carried, merges.get(enter.name))

    nexts = [name for name, node in own.items() if node.op in NEXT_ITERATIONS]
    switches = [name for name, node in own.items() if is_loop_switch(nodes, node)]

    def inside(name: str) -> list[str]:
        return [other for other in forward_inputs(nodes, name) if other in own]

    # The condition also runs once more, when the body is dead, so no edge may lead from the body to it.
    condition = reached_from([name for name, node in own.items() if node.op == "LoopCond"], inside)
    body.unordered = reached_from([*switches, *frame.exits], inside).union(nexts, [n.name for n in merges.values()])
    _add_members(body, frame)
    paths = _paths(nodes, frame, merges, nexts)
    for path in paths:  # It may carry a few rows, and with them all that they are cut from.
        (argument,), shown = (
            body.ops[path.input].outputs,
            body.tensors[body.owner(body.tensor_index[f"{nexts[path.result]}:0"])],
        )
        if shown.role == "value" and shown.card == (own_tensor := body.tensors[argument]).card:
            body.tensors[argument] = own_tensor._replace(bytes=max(own_tensor.bytes, shown.bytes))
    reading = body.finish(nexts, [f"{name}:0" for name in nexts])

    made = []
    for end in map(nodes.__getitem__, frame.exits):
        card = body.tensors[last := body.tensor_index[end.inputs[0]]].card
        operand, held = outer.operand(end.output(), card), body.tensors[body.owner(last)]
        size_bytes = max(aligned(operand.bytes), held.bytes if operand.bytes and held.role == "value" else 0)
        made.append(outer.add_tensor(end.output(), end.dtype(), operand, card, bytes=size_bytes))
    arguments = [op.outputs[0] for op in body.ops[: len(enters)]]
    written = [outer.owner(t) for t, own in zip(inputs, arguments, strict=True) if own in reading.program.writers]
    trips, at_once = _trips(context, frame), enters[0].attrs["parallel_iterations"].i
    sums = tuple(path for path in paths if path.output != NONE and _is_a_sum(nodes, nexts[path.result]))
    stacks = tuple(dict.fromkeys(context.stack_of[name] for name in frame.enters if name in context.stack_of))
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
        loop=Loop(reading.program, trips or 1, tuple(carried), sums, min(at_once, trips or at_once), paths, stacks),
        is_collective=any(own.is_collective for own in body.ops),
    )
    starts = [frame.enters[position] for position in carried]
    deciding = {enter for enter, node in merges.items() if node.name in condition}
    entries = tuple(name for name in starts if name in deciding) or tuple(starts)
    site = Site("", tuple((name, 0) for name in frame.enters), entries, tuple(frame.exits), reading)
    outer.add_op(op, site, *frame.exits)


def _add_argument(body: Builder, enter: str, outer: Builder, source: int, is_carried: bool, merge: Node | None) -> None:
    """Shows the outer tensor `source` inside a body. Only a carried one is the body's to count."""
    own, name = outer.tensors[source], f"{enter}:0"
    if is_carried:
        most = max(
            outer.operands[source], body.operand(merge.output() if merge else name, own.card), key=lambda o: o.bytes
        )
        made = body.add_tensor(name, tf.as_dtype(own.dtype), most, own.card, stays_because=_CARRIED)
    else:
        role = outer.tensors[outer.owner(source)].role
        made = body.add_tensor(name, tf.as_dtype(own.dtype), outer.operands[source], own.card, bytes=0, role=role)
    body.add_op(Op(enter, "Argument", own.card, (), (made,), orderable=False, pure=False), Site(), enter)


def _paths(nodes: Nodes, frame: Frame, merges: Mapping[str, Node], nexts: list[str]) -> tuple[Path, ...]:
    """Each Exit comes from a Switch on a Merge of one Enter and one NextIteration. `merges` are by their Enter."""
    outputs = {producer(behind(nodes, nodes[end].inputs[0], "Switch")): at for at, end in enumerate(frame.exits)}
    return tuple(
        Path(at, nexts.index(producer(merge.inputs[1])), outputs.get(merge.name, NONE))
        for at, enter in enumerate(frame.enters)
        if (merge := merges.get(enter))
    )


def _is_a_sum(nodes: Nodes, following: str) -> bool:
    return nodes[producer(behind(nodes, nodes[following].inputs[0], "Identity"))].op in _SUMS


def _trips(context: Context, frame: Frame) -> int | None:
    nodes = context.step.nodes
    return next((context.specs[name][0].trips for name in frame.names if nodes[name].op == "LoopCond"), None)


def _add_stack(builder: Builder, stack: Stack, times: Mapping[str, int | None]) -> None:
    """`times` is how often each node runs. A stack that holds only reads of one variable is a view of it."""
    context, nodes = builder.context, builder.context.step.nodes
    puts = [put for put in stack.puts if put.node in times]
    card = max(cards := {context.card_of(nodes[name]) for name in stack.members})
    sizes = [(aligned(builder.operand(put.tensor, card).bytes), times[put.node]) for put in puts]
    size_bytes = (1 + stack.copies) * sum(size * (1 if count is None else count) for size, count in sizes)
    is_open = any(count is None and size >= _NOTABLE_BYTES for size, count in sizes)
    fields: dict[str, Any] = {"role": "open stack" if is_open and stack.is_movable else "stack"}
    fields["stays_because"] = "" if stack.is_movable else "an op that cannot move to the host uses it"  # Of any type.
    inputs = tuple({_variable_read(builder, put.tensor) for put in puts})
    if len(inputs) == 1 and inputs[0] != NONE and {builder.tensors[inputs[0]].card} == cards:
        fields, size_bytes = {"view_of": inputs[0]}, 0
    else:
        inputs = ()
    name = f"{stack.name}/contents"
    made = builder.add_tensor(name, stack.puts[0].dtype, Operand((), size_bytes), card, **fields)
    builder.add_op(
        Op(name, "Stack", card, inputs, (made,), orderable=False, pure=False, stack=stack.name), Site(), name
    )


def _variable_read(builder: Builder, tensor: str) -> int:
    """The variable whose own buffer the tensor is in every iteration, or NONE."""
    nodes = builder.context.step.nodes
    read = nodes[producer(behind(nodes, tensor, "Identity", "Switch", "Enter"))]
    if (
        read.op != "ReadVariableOp"
        or builder.context.is_a_copy(read)
        or not (own := variable_of(nodes, read.inputs[0]))
    ):
        return NONE
    variable = builder.tensor_index.get(own.output(), NONE)
    return NONE if any(op.loop and variable in op.writes for op in builder.ops) else variable


def times_run(context: Context, frame: Frame, outer: int | None) -> dict[str, int | None]:
    times: dict[str, int | None] = dict.fromkeys(frame.names, outer)
    for inner in (member for member in frame.members if isinstance(member, Frame)):
        trips = _trips(context, inner)
        times |= times_run(context, inner, None if outer is None or trips is None else outer * trips)
    return times
