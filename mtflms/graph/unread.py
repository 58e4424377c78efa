"""Finds the ops whose results nothing reads, and that only a NoOp waits for.

Note [Unread ops]: `Optimizer.minimize` makes each op's gradients wait for each other, those that nothing uses too, such
as the gradient of a dropout mask. Grappler drops them from stock's step, but may drop nothing that is in a chain. So
they are left out of the Program, and the rewrite has the NoOp wait for what they would have waited for.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from mtflms.graph import collectives, walk
from mtflms.graph.kernels import signature
from mtflms.graph.op_facts import MERGES, SWITCHES

_CONTROL_FLOW = frozenset({*MERGES, *SWITCHES, *walk.ENTERS, *walk.EXITS, *walk.NEXT_ITERATIONS, "LoopCond"})
_FED = ("Placeholder", *walk.BATCH_SOURCES)


class Unread(NamedTuple):
    """`controls` has, for each NoOp that waits for one of `ops`, all that it is to wait for instead."""

    ops: set[Any]
    controls: dict[Any, list[Any]]


def among(ops: Sequence[Any], step_ops: Collection[Any], wanted: Collection[Any]) -> Unread:
    """`ops` are the step's ops outside its loops. Those that are `wanted` stay, and so does what they wait for."""
    gates = dict.fromkeys(op for op in ops if op.type == "NoOp" and op not in wanted)
    outside_loops = set(ops)
    staying = {before for op in step_ops if op not in gates for before in op.control_inputs}.union(wanted)
    unread: set[Any] = set()
    stack = [before for gate in gates for before in gate.control_inputs]
    while stack:
        op = stack.pop()
        if op in unread or op in staying or op not in outside_loops or not _only_computes(op):
            continue
        if all(reader in unread or reader not in step_ops for tensor in op.outputs for reader in tensor.consumers()):
            unread.add(op)
            stack += [tensor.op for tensor in op.inputs]

    def controls_of(gate: Any) -> list[Any]:
        behind = walk.inputs_first(gate.control_inputs, lambda op: walk.inputs_of(op) if op in unread else [])
        return [op for op in behind if op not in unread]

    return Unread(unread, {gate: controls_of(gate) for gate in gates if not unread.isdisjoint(gate.control_inputs)})


def _only_computes(op: Any) -> bool:
    if not op.outputs or op.type == "PyFuncStateless":
        return False
    if signature(op.type).is_stateful or walk.has_effect(op) or collectives.is_collective(op.type):
        return False
    return not any(map(_needs_a_data_edge, (op, *(tensor.op for tensor in op.inputs))))


def _needs_a_data_edge(op: Any) -> bool:
    """Only a data edge picks a branch, is cut by a feed, or runs a function. See Note [Edges from calls]."""
    return op.type in _CONTROL_FLOW or op.type.startswith(_FED) or walk.runs_a_function(op)
