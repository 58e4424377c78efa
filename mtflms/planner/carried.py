"""Finds what a loop carries without ever moving it, as it does the results that slices are added to or written into.

Such a buffer is *settled*. It is the outer Program's to count and to place, and the body has no bytes for it.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict

from mtflms.planner.program import HOST, NONE, Op, Path, Program
from mtflms.planner.state import arguments_of


def settled_paths(program: Program) -> dict[int, list[Path]]:
    """For each loop's op."""
    loops = {index: op for index, op in enumerate(program.ops) if op.loop}
    holders = _Holders(program) if loops else None
    return {index: _settled(holders, op) for index, op in loops.items() if holders}


def without(body: Program, paths: list[Path]) -> Program:
    arguments, tensors = arguments_of(body), list(body.tensors)
    for path in paths:
        for buffer in (arguments[path.input], body.buffer_of[body.results[path.result]]):
            tensors[buffer] = tensors[buffer]._replace(bytes=0)
    return dataclasses.replace(body, tensors=tuple(tensors)) if paths else body


class _Holders:
    """All that may keep a kernel from writing over a buffer: its readers, and views that run only to be waited for."""

    def __init__(self, program: Program) -> None:
        self.program, awaited = program, {before for op in program.ops for before in op.after}
        self.ops: dict[int, list[Op]] = defaultdict(list)
        self.results = Counter(program.buffer_of[tensor] for tensor in program.results)
        for index, op in enumerate(program.ops):
            for tensor in op.inputs if not program.is_view[index] or index in awaited else ():
                self.ops[program.buffer_of[tensor]].append(op)

    def only(self, buffer: int) -> Op | None:
        return self.ops[buffer][0] if len(self.ops[buffer]) == 1 and not self.results[buffer] else None


def _settled(outer: _Holders, op: Op) -> list[Path]:
    assert op.loop is not None
    program, body = outer.program, op.loop.body
    inner, arguments = _Holders(body), arguments_of(body)

    def is_handed_over(path: Path) -> bool:
        own = program.tensors[buffer := program.buffer_of[op.inputs[path.input]]]
        maker = program.ops[own.op]  # A loop may hand on another's buffer.
        is_fresh = own.role == "value" and maker.is_familiar and maker.orderable and not maker.loop
        is_alike = own.card != HOST and own.bytes == body.tensors[arguments[path.input]].bytes
        return is_fresh and is_alike and outer.only(buffer) is op

    def is_written_over(path: Path) -> bool:
        argument, result = arguments[path.input], body.buffer_of[body.results[path.result]]
        writer = body.ops[body.tensors[result].op]
        is_last = inner.results[result] == 1 and not inner.ops[result]
        return is_last and inner.only(argument) is writer and body.overwritten_by(writer)[:1] == [argument]

    paths = (path for path in op.loop.paths if op.orderable and path.output != NONE)
    return [path for path in paths if is_handed_over(path) and is_written_over(path)]
