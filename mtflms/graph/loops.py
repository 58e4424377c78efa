"""Reads a whole step: its plain ops, its loops in both of TensorFlow's forms, and its calls of functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from mtflms.graph import collective_names, collectives, unread, walk
from mtflms.graph.op_facts import (
    BRANCHES,
    CALLS,
    CASES,
    MERGES,
    RUNS_A_FUNCTION,
    SWITCHES,
    VARIABLES,
    WHILES,
    Operand,
    Shape,
)
from mtflms.graph.reader import Builder, Context, Reading, Site
from mtflms.graph.shapes import infer_shapes, static_shape
from mtflms.graph.step import Step
from mtflms.planner.estimates import worst_order_bytes
from mtflms.planner.program import HOST, NONE, Loop, Op, Program, Tensor, Work

_GROWING = ("StackPush", "TensorArrayWrite", "TensorListPushBack", "TensorListSetItem")
_SUMS = ("Add", "AddV2")
_CARRIED = "the loop carries it from one iteration to the next"


def read_step(step: Step, context: Context) -> Reading:
    """Variables that the step does not use are read too, since they take up room all the same."""
    collective_names.settle(step.graph, step.ops)
    ops = step.graph.get_operations()
    context.placer.place(ops, {})
    used = set(step.ops)
    idle = [op for op in ops if op.type in VARIABLES and op not in used and not op.control_inputs]
    watched = step.watched()
    builder = Builder(step.graph, context, _awaited(step.ops).union(step.targets, watched))
    if gathered := collectives.gathered_shapes(step.ops, context.shapes, _first_branch):
        context.shapes.update(infer_shapes(step.graph, step.ops, context.shapes | gathered))
    top = walk.split_into_frames(idle + step.ops)
    spare = unread.among([op for op in top.members if not isinstance(op, walk.Frame)], used, {*step.targets, *watched})
    top.members, builder.controls = [member for member in top.members if member not in spare.ops], spare.controls
    _add_members(builder, top)
    running = (op for op in context.placer.nodes if op in used or op.graph is not step.graph)
    buffers = [_add_fusion_buffer(builder, *own) for own in collectives.fusion_buffers(running, context.placer)]
    return builder.finish([*step.targets, *idle, *buffers], step.results, watched)


def _add_fusion_buffer(builder: Builder, card: int, size_bytes: int) -> object:
    """It is no part of the graph, and counts as a constant. Returns what stands for its op."""
    name, key, made = f"Horovod/{collectives.FUSION_SETTING}", object(), len(builder.tensors)
    builder.tensors.append(Tensor(name, len(builder.ops), card, size_bytes, role="constant", dtype="uint8"))
    builder.tf_tensors.append(None)
    builder.operands.append(Operand((), size_bytes))
    builder.add_op(Op(name, "Const", card, (), (made,), orderable=False, pure=False), Site(), key)
    return key


def _first_branch(op: Any) -> Any:
    return _function(op, "then_branch", "", op.inputs[1:]) if op.type in BRANCHES else None


def _awaited(ops: Sequence[Any]) -> set[Any]:
    return {before for op in ops for before in op.control_inputs}


def _add_members(builder: Builder, frame: walk.Frame) -> None:
    for member in frame.members:
        if isinstance(member, walk.Frame):
            _add_frame(builder, member)
        elif member.type in WHILES:
            _add_while(builder, member)
        elif member.type in RUNS_A_FUNCTION:
            _add_call(builder, member)
        else:
            builder.add(member)
            if collectives.is_collective(member.type):  # It takes none of a card's time, and is no work on the CPU.
                builder.ops[-1] = builder.ops[-1]._replace(is_collective=True, pure=False, work=Work())
            if member.type.startswith(_GROWING) and builder.ops[-1].card != HOST:
                builder.context.unbounded.append(member)


def _add_argument(body: Builder, tensor: Any, outer: Builder, source: int, carried: bool) -> None:
    """Shows the outer graph's tensor `source` inside a body. Only a carried one is the body's to count."""
    own, owner = outer.tensors[source], outer.tensors[outer.owner(source)]
    fields: dict[str, Any] = {"stays_because": _CARRIED} if carried else {"bytes": 0, "role": owner.role}
    operand = body.operand(tensor, own.card) if carried else outer.operands[source]
    made = body.add_tensor(tensor, operand, own.card, **fields)
    body.add_op(Op(tensor.op.name, "Argument", own.card, (), (made,), orderable=False, pure=False), Site(), tensor.op)


def _add_frame(builder: Builder, frame: walk.Frame) -> None:
    body = Builder(builder.graph, builder.context, builder.kept)
    carried = [position for position, enter in enumerate(frame.enters) if not enter.get_attr("is_constant")]
    inputs = []
    for position, enter in enumerate(frame.enters):
        source = builder.read_input(enter, 0, enter.inputs[0])
        card = builder.card_of(enter, [source])
        inputs.append(source if enter.outputs[0].dtype.base_dtype == tf.int32 else builder.on_card(source, card))
        _add_argument(body, enter.outputs[0], builder, inputs[-1], position in carried)
    ops = [member for member in frame.members if not isinstance(member, walk.Frame)]
    inside = set(ops)
    # The condition also runs once more, when the body is dead, so no edge may lead from the body to it.
    body.unordered = walk.needed_by(
        [op for op in ops if op.type == "LoopCond"],
        lambda op: [
            before for before in walk.inputs_of(op) if before in inside and before.type not in walk.NEXT_ITERATIONS
        ],
    )
    nexts = [op for op in ops if op.type in walk.NEXT_ITERATIONS]
    body.unordered.update(nexts, [op for op in ops if op.type in SWITCHES])
    _add_members(body, frame)
    reading = body.finish(nexts, [op.outputs[0] for op in nexts])
    cards = [body.tensors[body.index(op.inputs[0])].card for op in frame.exits]
    starts = [frame.enters[position] for position in carried]
    conditions = {tensor.op for op in body.unordered if op.type in MERGES for tensor in op.inputs}
    entries = tuple(enter for enter in starts if enter in conditions) or tuple(starts)
    site = Site(None, tuple((enter, 0) for enter in frame.enters), entries, tuple(frame.exits), reading)
    loop = Loop(reading.program, _trips(body.unordered), tuple(carried), _frame_accumulators(frame, nexts))
    outputs = [(op.outputs[0], card, NONE) for op, card in zip(frame.exits, cards, strict=True)]
    _add_loop(builder, frame.name, frame.enters, inputs, outputs, loop, site)


def _frame_accumulators(frame: walk.Frame, nexts: list[Any]) -> tuple[tuple[int, int, int], ...]:
    """Each Exit comes from a Switch on a Merge of one Enter and one NextIteration."""
    found = []
    for output, exit_op in enumerate(frame.exits):
        enter, next_op = (tensor.op for tensor in exit_op.inputs[0].op.inputs[0].op.inputs)
        if _behind_identities(next_op.inputs[0]).op.type in _SUMS:
            found.append((frame.enters.index(enter), nexts.index(next_op), output))
    return tuple(found)


def _add_while(builder: Builder, op: Any) -> None:
    inputs = [builder.read_input(op, position, tensor) for position, tensor in enumerate(op.inputs)]
    function = _function(op, "body", "_body_graph", op.inputs)
    carried = [
        at for at, result in enumerate(function.outputs) if _behind_identities(result) is not function.inputs[at]
    ]
    reading = _read_function(builder, op, function, inputs, carried)
    for at in carried:  # The body was sized for the first iteration.
        first, second = builder.tensors[inputs[at]], reading.program.tensors[reading.program.results[at]]
        if second.card != HOST and math.prod(second.shape) > math.prod(first.shape):
            builder.context.unbounded.append(op)
    outputs = [
        (tensor, builder.tensors[source].card, NONE if position in carried else source)
        for position, (tensor, source) in enumerate(zip(op.outputs, inputs, strict=True))
    ]
    condition = _function(op, "cond", "_cond_graph", op.inputs)
    trips = _trips(
        condition.get_operations(), {own.op: given for own, given in zip(condition.inputs, op.inputs, strict=True)}
    )
    sums = [at for at in carried if _behind_identities(function.outputs[at]).op.type in _SUMS]
    loop = Loop(
        reading.program,
        trips,
        tuple(carried),
        tuple((at, at, output) for output, at in enumerate(carried) if at in sums),
    )
    _add_loop(builder, op.name, [op], inputs, outputs, loop, Site(op, body=reading))


def _add_call(builder: Builder, op: Any) -> None:
    """A function's ops run in any order, so it counts as one op that needs the most that they could."""
    inputs = [builder.read_input(op, position, tensor) for position, tensor in enumerate(op.inputs)]
    first = int(op.type not in CALLS)  # The input that chooses the branch.
    shapes = [tensor.shape for tensor in op.inputs[first:]]
    readings = [
        _read_function(builder, op, get_func_graph(op, shapes, name), inputs[first:], ()) for name in _called_by(op)
    ]
    card = builder.card_of(op, inputs)
    largest = max(readings, key=lambda reading: worst_order_bytes(reading.program, max(card, 0)))
    for position, tensor in enumerate(op.outputs):
        given = [reading.program.tensors[reading.program.results[position]].shape for reading in readings]
        builder.context.shapes.setdefault(tensor.ref(), max(given, key=math.prod))
    cards = [largest.program.tensors[result].card for result in largest.program.results]
    for reading in readings:
        for position, result in enumerate(reading.program.results):
            if size_bytes := _wrapped_bytes(reading.program, result):
                builder.context.wrapped_bytes[op.outputs[position].ref()] = size_bytes
                cards[position] = reading.program.tensors[result].card
    outputs = [(tensor, own, NONE) for tensor, own in zip(op.outputs, cards, strict=True)]
    bodies = [reading.program for reading in readings]
    _add_loop(builder, op.name, [op], inputs, outputs, Loop(largest.program, 1, ()), Site(op), bodies, first)
    if (call := builder.ops[-1]).is_collective:
        # Horovod puts each allreduce in a `tf.cond`. A call that does little else is left to run beside the chain.
        builder.ops[-1] = call._replace(orderable=call.orderable and (call.has_effect or call.work.is_heavy))


def _called_by(op: Any) -> list[str]:
    if op.type in CASES:
        return [function.name for function in op.get_attr("branches")]
    return [op.get_attr(attr).name for attr in (("f",) if op.type in CALLS else ("then_branch", "else_branch"))]


def _with_effects(builder: Builder, op: Op, bodies: Sequence[Program], arguments: Sequence[int]) -> Op:
    """Gives a loop or a call all that any of its bodies may do."""
    writes: dict[int, None] = {}
    for body in bodies:
        inside = [own.outputs[0] for own in body.ops if own.type == "Argument"]
        writes |= {
            builder.owner(t): None for t, own in zip(arguments, inside, strict=True) if own in body.writer_counts
        }
    ops = [own for body in bodies for own in body.ops]
    has_effect, is_collective = any(own.has_effect for own in ops), any(own.is_collective for own in ops)
    return op._replace(writes=tuple(writes), has_effect=has_effect, is_collective=is_collective)


def _wrapped_bytes(program: Program, result: int) -> int:
    """A branch hands its activations to its gradient in optionals, which keep them on the card until then."""
    op = program.ops[program.tensors[program.buffer_of[result]].op]
    held = [program.tensors[program.buffer_of[tensor]] for tensor in op.inputs if op.type == "OptionalFromValue"]
    return sum(tensor.bytes for tensor in held if tensor.card != HOST)


def _function(op: Any, attr: str, cached_as: str, arguments: Sequence[Any]) -> Any:
    return getattr(op, cached_as, None) or get_func_graph(op, [t.shape for t in arguments], op.get_attr(attr).name)


def _behind_identities(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _read_function(
    builder: Builder, call: Any, function: Any, inputs: Sequence[int], carried: Sequence[int]
) -> Reading:
    context = builder.context
    arguments = list(zip(function.inputs, inputs, strict=True))
    context.placer.place(function.get_operations(), {t.op: builder.tensors[source].card for t, source in arguments})
    targets = [*(tensor.op for tensor in function.outputs), *function.control_outputs]
    ops = walk.as_made(walk.needed_by([*targets, *(tensor.op for tensor in function.inputs)]))
    known = {
        t.ref(): builder.tensors[s].shape for t, s in arguments if builder.tensors[s].bytes and t.dtype != tf.resource
    }
    for tensor, source in arguments:
        if tensor.dtype == tf.resource and builder.operands[source].bytes:
            known |= _shapes_read_from(tensor, builder.operands[source].shape)
    context.shapes.update(infer_shapes(function, ops, known))
    context.shapes.update(collectives.gathered_shapes(ops, context.shapes, _first_branch))
    body = Builder(function, context, _awaited(ops).union(targets), context.placer.card.get(call, builder.default_card))
    for position, (tensor, source) in enumerate(arguments):
        _add_argument(body, tensor, builder, source, position in carried)
    _add_members(body, walk.split_into_frames([op for op in ops if op not in body.op_index]))
    return body.finish(targets, function.outputs)


def _shapes_read_from(handle: Any, shape: Shape) -> dict[Any, Shape]:
    """A function's definition does not say how large the variable behind a handle is."""
    shapes = {}
    for op in handle.consumers():
        if op.type == "ReadVariableOp":
            shapes[op.outputs[0].ref()] = shape
        elif op.type == "ResourceGather" and (indices := static_shape(op.inputs[1])) is not None:
            shapes[op.outputs[0].ref()] = (*indices, *shape[1 + op.get_attr("batch_dims") :])
    return shapes


def _trips(condition: Any, outer: dict[Any, Any] | None = None) -> int:
    """The limit in a condition like `counter < limit`, or 1. It scales predicted times and never the bound."""
    limits = []
    for op in condition:
        if op.type == "Less":
            limit = (outer or {}).get(op.inputs[1].op, op.inputs[1])
            while limit.op.type in (*walk.ENTERS, "Identity"):
                limit = limit.op.inputs[0]
            value = tf.get_static_value(limit)
            if value is not None and value.size == 1 and value.dtype.kind == "i" and value.item() > 0:
                limits.append(value.item())
    return min(limits, default=1)


def _add_loop(
    builder: Builder,
    name: str,
    starts: Sequence[Any],
    inputs: Sequence[int],
    outputs: Sequence[tuple[Any, int, int]],
    loop: Loop,
    site: Site,
    branches: Sequence[Program] = (),
    first_argument: int = 0,
) -> None:
    """Adds a loop or a call as one op. Each output is (tensor, card, the input that it merely passes on or NONE)."""
    body = loop.body
    after = tuple({builder.op_index[before]: 0 for op in starts for before in op.control_inputs})
    depth = builder.depth_behind(inputs, after)
    card = min(body.used_cards, default=HOST)
    made = tuple(
        builder.add_tensor(tensor, builder.operand(tensor, own), own)
        if shown == NONE
        else builder.add_alias(tensor, shown)
        for tensor, own, shown in outputs
    )
    op = Op(
        name, "Loop", card, tuple(inputs), tuple(t for t in made if builder.tensors[t].op == len(builder.ops)), after
    )
    op = op._replace(orderable=not depth, pure=False)
    op = _with_effects(builder, op, branches or [body], inputs[first_argument:])
    if site.body is None or depth:
        flops = sum(own.work.amount * trips for _, own, trips in body.all_ops(loop.trips) if own.work.is_heavy)
        touched = sum(own.work.touched_bytes * trips for _, own, trips in body.all_ops(loop.trips))
        work = Work("matmul" if flops else "elementwise", flops, touched)
        op = op._replace(type="Call", work=work, scratch=(worst_order_bytes(body, card),))
    else:
        op = op._replace(loop=loop)
    if depth:
        builder.branch_depth[len(builder.ops)] = depth
    builder.add_op(op, site, *(site.exits or starts))
