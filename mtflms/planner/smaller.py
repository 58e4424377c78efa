"""Looks for a smaller batch, shorter sequences or a narrower number format with which a refused Program does fit.

The model cannot be built again, so its tensors are scaled: those that depend on the input and are no weight's gradient.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from mtflms.planner.program import HOST, Op, Program, Tensor
from mtflms.planner.state import LOOKUPS, large_tables

_SOURCES = ("Placeholder", "IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue", "OptionalGetValue")
_SHORTENINGS = (2, 4, 8, 16)


class Sizes(NamedTuple):
    """`batch` is the examples that a card takes at once. `lengths` is empty for inputs that are no sequences."""

    batch: int
    lengths: tuple[int, ...] = ()
    is_narrow: bool = False  # Whether what is float32 has 16 bits in its place.


def sizes_of(program: Program) -> Sizes:
    """As the largest input shows them. A sequence is one of numbers of tokens, or of vectors."""
    made = (own.tensors[t] for own, op, _ in program.all_ops() if op.type.startswith(_SOURCES) for t in op.outputs)
    largest = max((own for own in made if own.shape), key=lambda own: own.bytes, default=None)
    if largest is None:
        return Sizes(1)
    is_sequence = len(largest.shape) == (2 if "int" in largest.dtype else 3)
    return Sizes(largest.shape[0], largest.shape[1:2] if is_sequence else ())


def that_fits(program: Program, now: Sizes, budget_bytes: int, fits: Callable[[Program], bool]) -> Sizes | None:
    """The first of `_candidates` for which `fits` holds."""
    for sizes in _candidates(now):
        smaller = _Scaler(program, now, sizes).scaled(program, ())
        if largest_op_bytes(smaller) <= budget_bytes and fits(smaller):
            return sizes
    return None


def _candidates(now: Sizes) -> Iterator[Sizes]:
    """Those that change the least of what is learned come first."""
    yield from (now._replace(batch=batch) for batch in (now.batch >> n for n in range(1, now.batch.bit_length())))
    shorter = [tuple(own // parts for own in now.lengths) for parts in _SHORTENINGS if min(now.lengths or [0]) >= parts]
    yield from (Sizes(1, lengths) for lengths in shorter)
    yield now._replace(is_narrow=True)
    yield from (Sizes(1, lengths, True) for lengths in (now.lengths, *shorter[-1:]))


def largest_op_bytes(program: Program) -> int:
    """No smaller card can have a plan. It takes far less time to find than the smallest that does."""
    tables = large_tables(program)
    return max(_op_bytes(own, op, tables) for own, op, _ in program.all_ops())


def _op_bytes(program: Program, op: Op, tables: Collection[int]) -> int:
    """No more than the op needs of a card. What uses a stack or a table may go to the host."""
    used = op.inputs + (() if op.overwrites or op.work.is_in_place else op.outputs)
    tensors = [program.tensors[own] for own in {program.buffer_of[tensor] for tensor in used}]
    may_go = (
        op.loop or op.stack or op.type.startswith(LOOKUPS) or any(math.prod(own.shape) in tables for own in tensors)
    )
    return (
        0
        if may_go or op.work.kind == "free"
        else sum(own.bytes for own in tensors if own.card == op.card != HOST and own.role == "value")
    )


class _Scaler:
    def __init__(self, whole: Program, now: Sizes, then: Sizes) -> None:
        variables = [own.shape for own in whole.tensors if own.role == "variable"]
        self._weights, self._widths = set(map(math.prod, variables)), {size for own in variables for size in own}
        self._now, self._then = now, then

    def scaled(self, program: Program, varying_arguments: Collection[int]) -> Program:
        needed = set[int]()  # By a product.
        for op in reversed(program.ops):
            if op.work.is_heavy or op.loop or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
        varying, ops, tensors = set[int](), [], list(program.tensors)
        for index, op in enumerate(program.ops):
            is_source = op.type.startswith(_SOURCES) or op.type == "Stack" or op.work.kind == "random"
            if is_source or index in varying_arguments or not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)
            for output in op.outputs:
                own = program.tensors[output]
                is_gradient = output not in needed and math.prod(own.shape) in self._weights and own.shape
                share = self._share(own) if output in varying and not is_gradient else 1
                share /= 2 if self._then.is_narrow and own.dtype in ("float32", "resource") else 1
                tensors[output] = own._replace(bytes=math.ceil(own.bytes * share / 256) * 256)
            before, after = (sum(own[t].bytes for t in op.inputs + op.outputs) for own in (program.tensors, tensors))
            op = op._replace(scratch=tuple(math.ceil(size * after / before) if before else size for size in op.scratch))
            if op.loop:  # Its body begins with an op for each of its inputs.
                inside = {at for at, tensor in enumerate(op.inputs) if tensor in varying or at in op.loop.carried}
                op = op._replace(loop=op.loop._replace(body=self.scaled(op.loop.body, inside)))
            ops.append(op)
        return dataclasses.replace(program, ops=tuple(ops), tensors=tuple(tensors))

    def _share(self, tensor: Tensor) -> float:
        now, then = self._now, self._then
        if tensor.is_a_stack:
            return then.batch / now.batch
        share = then.batch / now.batch if math.prod(tensor.shape) % now.batch == 0 else 1
        if now.lengths:
            # A dimension that a weight has too may be a width, so then only one counts as a length.
            sides = [own for own in tensor.shape if own in now.lengths or own / now.batch in now.lengths]
            is_square = len(sides) > 1 and (len(tensor.shape) > 3 or self._widths.isdisjoint(sides))
            share *= (then.lengths[0] / now.lengths[0]) ** (2 if is_square else len(sides[:1]))
        return share
