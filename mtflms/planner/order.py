"""Chooses one order for a step's ops that keeps few bytes alive.

It starts from the order in which the model made them. Masks and other cheap preparations wait until they are needed,
and each weight update runs as soon as its gradient exists.

Note [Updates in place]: a ref variable is overwritten where it lies, and a resource variable is copied if a read of it
is still held. Stock relies on its readers winning a race, which a delayed or recomputed reader would lose, as would
the readers of Mesh TF's global step. So a reader that the graph does not put after a writer is put before it.
"""

from __future__ import annotations

import heapq
import itertools
from typing import NamedTuple

from scipy import sparse
from scipy.sparse import csgraph

from mtflms.planner import collectives
from mtflms.planner.program import HOST, RECEIVE, Program

_LAZY_DEPTH = 40  # Deeper than any mask or schedule; it stops a model without matmuls from being lazy throughout.
_TAIL_ENDS = 8  # An op that feeds no more updates than this belongs to one variable and its slots.
_REDUCTION = 16
_SCALAR_BYTES = 256


class Order(NamedTuple):
    """`guards` are the (reader, writer) pairs of Note [Updates in place]. `ops` honours them."""

    ops: list[int]
    guards: list[tuple[int, int]]


def choose_order(program: Program, window_bytes: int = 0) -> Order:
    """Collectives with `window_bytes` of inputs may be under way while other ops run. See Note [Collectives]."""
    guards = _guards(program)
    turns = list(itertools.pairwise(collectives.sequence(program)))
    predecessors = _with_guards(program, guards + turns)
    if cycle := _cycle_of(predecessors):
        # Two updates that each feed a reader of the other cannot both wait. The model's own order decides.
        guards = [(reader, writer) for reader, writer in guards if reader < writer or cycle[reader] != cycle[writer]]
        if turns and (cycle := _cycle_of(_with_guards(program, guards + turns))):
            guards = [(reader, writer) for reader, writer in guards if cycle[reader] != cycle[writer]]
        predecessors = _with_guards(program, guards + turns)
    under_way = collectives.UnderWay(program, window_bytes)
    return Order(_schedule(program, predecessors, dict(turns), under_way), guards)


def _guards(program: Program) -> list[tuple[int, int]]:
    writers = program.writers
    source = {index: index for index in writers}  # The variable that a tensor shows, through views and receives.
    unguarded: dict[int, set[int]] = {}  # No edge can start at these readers, so the ops after them stand in.
    guards = []
    for index, op in enumerate(program.ops):
        variables = {source[tensor] for tensor in op.inputs if tensor in source}
        if variables and (program.is_view[index] or op.type == RECEIVE or op.writes):
            for output in op.outputs:
                shown = op.inputs[0] if op.type == RECEIVE else program.tensors[output].view_of
                if shown in source:
                    source[output] = source[shown]
        passes_on = op.type == RECEIVE or program.is_view[index]
        read = set() if passes_on else variables
        if unguarded:
            read.update(*[unguarded[before] for before in program.predecessors[index] if before in unguarded])
        if read and (passes_on or not op.orderable):
            unguarded[index] = read
            continue
        guards += [
            (index, writer)
            for variable in sorted(read.difference(op.writes))
            for writer in writers[variable]
            if not program.waits(index, writer)
        ]
    return list(dict.fromkeys(guards))


def _successors(predecessors: list[list[int]]) -> list[list[int]]:
    successors: list[list[int]] = [[] for _ in predecessors]
    for op, before in enumerate(predecessors):
        for predecessor in before:
            successors[predecessor].append(op)
    return successors


def _with_guards(program: Program, guards: list[tuple[int, int]]) -> list[list[int]]:
    predecessors = [list(before) for before in program.predecessors]
    for reader, writer in guards:
        predecessors[writer].append(reader)
    return predecessors


def _cycle_of(predecessors: list[list[int]]) -> list[int]:
    """For each op, a number that it shares with the ops on a cycle with it. Empty if there is no cycle."""
    count = len(predecessors)
    edges = {(before, op) for op, befores in enumerate(predecessors) for before in befores}
    if all(before < op for before, op in edges):
        return []
    graph = sparse.csr_matrix(([1] * len(edges), tuple(zip(*edges, strict=True))), shape=(count, count))
    components, labels = csgraph.connected_components(graph, connection="strong")
    return labels.tolist() if components < count else []


def _lazy_depths(program: Program) -> list[int]:
    """For each op that is cheap and has only such ops behind it, how many; else 0.

    An input that is a variable or far smaller than the op's output does not count, as a branch's condition is: putting
    the op off keeps nothing alive for longer.
    """
    depths: list[int] = []
    tensors, size = program.tensors, _sizes(program)
    for op, before in zip(program.ops, program.predecessors, strict=True):
        made_bytes = max([tensors[tensor].bytes for tensor in op.outputs], default=0)
        holds = any(not depths[tensors[own].op] and _REDUCTION * size[own] > made_bytes for own in op.inputs)
        is_eager = op.work.is_heavy or op.writes or op.loop or op.is_collective or holds
        behind = [depths[predecessor] for predecessor in before]
        depth = 0 if is_eager or (0 in behind and made_bytes <= _SCALAR_BYTES) else 1 + max(behind, default=0)
        depths.append(depth if depth <= _LAZY_DEPTH else 0)
    return depths


def _sizes(program: Program) -> list[int]:
    """The bytes that each tensor keeps on a card, beside its variables."""
    owners = map(program.tensors.__getitem__, program.buffer_of)
    return [owner.bytes if owner.role == "value" and owner.card != HOST else 0 for owner in owners]


def _ends_fed(program: Program) -> list[int]:
    """For each op that feeds only a few updates or results, how many; else 0."""
    ends: list[frozenset[int] | None] = [frozenset()] * len(program.ops)
    every_end = {index for index, op in enumerate(program.ops) if op.writes}
    every_end.update(program.tensors[result].op for result in program.results)
    for op in reversed(range(len(ends))):
        own = ends[op]
        if own is not None and op in every_end:
            own = own | {op}
        if own is not None and len(own) > min(_TAIL_ENDS, len(every_end) - 1):
            own = None
        ends[op] = own
        for before in program.predecessors[op]:
            theirs = ends[before]
            if theirs is not None:
                ends[before] = None if own is None else theirs | own if theirs else own
    return [len(own or ()) for own in ends]


def _reductions(program: Program) -> list[bool]:
    """Whether each op makes far less than it reads, so that running it early can only release memory."""
    size = _sizes(program)
    return [
        not op.loop
        and _REDUCTION * sum([size[tensor] for tensor in op.outputs]) < sum([size[tensor] for tensor in op.inputs])
        for op in program.ops
    ]


def _schedule(
    program: Program,
    predecessors: list[list[int]],
    next_collective: dict[int, int],
    under_way: collectives.UnderWay,
) -> list[int]:
    lazy, ends, reduces = _lazy_depths(program), _ends_fed(program), _reductions(program)
    successors, haste = _successors(predecessors), collectives.haste(program)
    waiting = list(map(len, predecessors))
    done = [False] * len(predecessors)
    order: list[int] = []

    def urgency(op: int) -> tuple[int, int]:
        if op in haste:
            return haste[op], op
        if next_collective and program.ops[op].work.is_heavy:  # A gradient that is out of turn would only wait.
            return _TAIL_ENDS + 1, op
        if reduces[op] or program.is_view[op]:
            return 0, op
        in_tail = ends[op] and any(ends[before] and not lazy[before] for before in program.predecessors[op])
        return ends[op] if in_tail else _TAIL_ENDS + 1, op

    def release(op: int) -> None:
        """A lazy op that could run counts as done, and runs when another needs it."""
        stack = [op]
        while stack:
            waiting[op := stack.pop()] -= 1
            if not waiting[op] and (not lazy[op] or op in asked or not successors[op]):
                heapq.heappush(
                    ready,
                    urgency(op) if order else (haste.get(op, last) if program.ops[op].is_collective else last, op),
                )
            if not waiting[op] and lazy[op]:
                stack += successors[op]

    # A lazy op is asked for here only if it is fetched, or if nothing else would ask for it.
    asked = {*program.targets, *(program.tensors[result].op for result in program.results)}
    ready, last = list[tuple[int, int]](), _TAIL_ENDS + 1
    for op in [op for op, count in enumerate(waiting) if not count]:
        waiting[op] = 1
        release(op)
    while ready or under_way:
        if (awaited := under_way.take_due(is_idle=not ready)) is not None:
            for successor in successors[awaited]:
                release(successor)
            continue
        stack = [heapq.heappop(ready)[1]]
        while stack:
            op = stack[-1]
            if missing := [before for before in predecessors[op] if not done[before]]:
                stack += sorted(missing, key=lazy.__getitem__)  # The deepest first, so a mask comes last.
                continue
            stack.pop()
            if done[op]:
                continue
            done[op] = True
            order.append(op)
            if program.ops[op].is_collective and not program.ops[op].orderable:
                under_way.add(op)
                if op in next_collective:  # It needs this one to have started, and the others to have ended.
                    successors[op].remove(next_collective[op])
                    release(next_collective[op])
                continue
            for successor in successors[op]:
                if not lazy[op]:
                    release(successor)
                elif (
                    lazy[successor]
                    and reduces[successor]
                    and lazy[successor] == lazy[op] + 1
                    and not waiting[successor]
                ):
                    heapq.heappush(ready, urgency(successor))
    return order
