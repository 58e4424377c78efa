"""Finds what of a Program's state may live on the host: variables, a loop's sums, and what loops stack up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from mtflms.planner.program import ALIGNMENT, HOST, NONE, Program

LEAST_BYTES = 64 << 10
LOOKUPS = ("Gather", "ResourceGather")
# They stay with the variable that they show.
SHOWS = frozenset({"Identity", "RefIdentity", "ReadVariableOp", "Merge", "RefMerge", "Switch", "RefSwitch", "_SwitchN"})

_GOLDEN = 0.6180339887


class Piece(NamedTuple):
    """`key` is the tensor of a variable or a stack. For a sum or a constant of the op `loop`, it is its position."""

    kind: Literal["variable", "stack", "loop input"]
    key: int
    card: int
    bytes: int
    loop: int = NONE


def movable_state(program: Program, small_bytes: int = LEAST_BYTES) -> list[Piece]:
    """The cheapest first: stacks, optimizer slots, accumulated gradients, weights, and what else a loop only reads.

    A sum may move if it is over `small_bytes`, since on the card it would pin its place among the large buffers.
    """
    stacks: list[Piece] = []
    slots: list[Piece] = []
    weights: list[Piece] = []
    for index, tensor in enumerate(program.tensors):
        if tensor.role == "value" or tensor.card == HOST or tensor.stays_because:
            continue
        if tensor.role == "open stack" or (tensor.role == "stack" and tensor.bytes > ALIGNMENT):
            stacks.append(Piece("stack", index, tensor.card, tensor.bytes))
        elif tensor.role == "variable" and tensor.bytes >= LEAST_BYTES and _can_stream(program, index):
            is_weight = _reaches_heavy_op(program, index)
            (weights if is_weight else slots).append(Piece("variable", index, tensor.card, tensor.bytes))
    sums = [
        Piece("loop input", position, tensor.card, tensor.bytes, index)
        for index, op in enumerate(program.ops)
        for position, _, _ in (op.loop.accumulators if op.loop else ())
        if (tensor := program.tensors[op.inputs[position]]).card != HOST and tensor.bytes > small_bytes
    ]
    constants = [
        Piece("loop input", position, tensor.card, tensor.bytes, index)
        for index, op in enumerate(program.ops)
        for position, given in enumerate(op.inputs if op.loop else ())
        if op.loop
        and position not in op.loop.carried
        and (tensor := program.tensors[program.buffer_of[given]]).role == "value"
        if tensor.card != HOST
        and tensor.bytes >= LEAST_BYTES
        and not tensor.stays_because
        and tensor.dtype != "resource"
    ]
    # Any first few of a kind are spread evenly over the layers, and so their copies are over the step.
    return sorted(stacks, key=lambda piece: -piece.bytes) + [
        kind[n]
        for kind in (slots, sums, weights, constants)
        for n in sorted(range(len(kind)), key=lambda n: (n + 1) * _GOLDEN % 1)
    ]


def large_tables(program: Program) -> frozenset[int]:
    """The numbers of elements of the variables that are looked up in, and are larger than all other weights."""
    sizes = {
        index: math.prod(own.shape)
        for index, own in enumerate(program.tensors)
        if own.role == "variable" and own.card != HOST and own.bytes >= LEAST_BYTES
    }
    tables = {size for index, size in sizes.items() if _is_looked_up(program, index)}
    others = max(set(sizes.values()) - tables, default=0)
    return frozenset(size for size in tables if size > others)


def arguments_of(body: Program) -> list[int]:
    return [op.outputs[0] for op in body.ops if op.type == "Argument"]


def _uses(program: Program, variable: int) -> Iterator[tuple[int, int]]:
    """Each op that is given the variable or a view of it, with that tensor."""
    shown = [variable]
    for tensor in shown:
        for index in program.users.get(tensor, ()):
            yield index, tensor
            shown += [own for own in program.ops[index].outputs if program.tensors[own].view_of == tensor]


def _can_stream(program: Program, variable: int) -> bool:
    ops, tensors = program.ops, program.tensors
    writers = program.writers.get(variable, ())
    for index, tensor in _uses(program, variable):
        op, is_handle, maker = ops[index], tensors[tensor].dtype == "resource", ops[tensors[tensor].op]
        if op.loop:
            body, given = op.loop.body, [at for at, own in enumerate(op.inputs) if program.buffer_of[own] == variable]
            # Its body would not know that two of its arguments are one variable, or that one which it carries is.
            if (index in writers and len(given) > 1) or (is_handle and not set(given).isdisjoint(op.loop.carried)):
                return False
            inside = (arguments_of(body)[at] for at in given if at not in op.loop.carried)
            if not all(_can_stream(body, own) for own in inside):
                return False
        elif index in writers and (not op.orderable or index in program.targets):
            return False
        # A ref variable's view shows each update. One that is made on the card would be of a copy, and show none.
        is_on_card = tensor != variable and maker.type not in SHOWS and not maker.writes
        if is_on_card and tensors[variable].dtype != "resource" and unseen_writers(program, index, tensor):
            return False
    return True


def unseen_writers(program: Program, reader: int, tensor: int) -> list[int]:
    """Those of the variable behind `tensor` that the op `reader` waits for, and the tensor does not."""
    maker, writers = program.tensors[tensor].op, program.writers.get(program.buffer_of[tensor], ())
    return [own for own in writers if own != reader and program.waits(reader, own) and not program.waits(maker, own)]


def _is_looked_up(program: Program, variable: int) -> bool:
    uses = ((program.ops[index], tensor) for index, tensor in _uses(program, variable))
    return any(op.type.startswith(LOOKUPS) and op.inputs[0] == tensor for op, tensor in uses)


def _reaches_heavy_op(program: Program, tensor: int) -> bool:
    """A weight is multiplied with, or looked up in, through at most a cast and some views. A slot is not."""
    for index in program.users.get(tensor, ()):
        op = program.ops[index]
        if op.loop or op.work.is_heavy or op.type.startswith(LOOKUPS):
            return True
        passes_on = program.is_view[index] or op.type in ("Cast", "Transpose", "ReadVariableOp")
        if passes_on and any(_reaches_heavy_op(program, output) for output in op.outputs):
            return True
    return False
