"""Keeps initializing, restoring and saving within the budget.

Mesh TF casts, cuts and joins its variables on the card as it copies them between masters and slices, all at once. That
needs up to twice their size, and scatters them over the card's memory. Those ops only move data, so they go to
the host. What Horovod broadcasts reaches the card as what is restored does.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph import collectives, surgery, walk
from mtflms.graph.op_facts import TO_CARD, VARIABLES
from mtflms.graph.placer import Placer
from mtflms.planner.program import HOST

_MOVERS = frozenset({"Cast", "Split", "SplitV", "Slice", "ConcatV2", "Pack", "Unpack", "Reshape", "Transpose"})
_SOURCES = VARIABLES | {"RestoreV2", collectives.BROADCAST}
_ASSIGNS = ("Assign", "AssignVariableOp")
_READS = frozenset({"Identity", "ReadVariableOp"})


def move_transfers_to_host(graph: Any, step_ops: Collection[Any], placer: Placer, one_at_a_time: bool) -> None:
    """With `one_at_a_time`, each copy onto a card also waits for the last, for when there is no room for all twice."""
    previous: dict[tuple[int, Any], Any] = {}
    with surgery.editing(graph):
        for op in graph.get_operations():
            if op in step_ops or op not in placer.nodes or op.type not in _ASSIGNS:
                continue
            path = walk.needed_by([op.inputs[1].op], _data_inputs)
            sources = [other for other in path if other.type in _SOURCES]
            if not sources or any(other.type not in _MOVERS | _READS | _SOURCES | {"Const"} for other in path):
                continue
            card = placer.card.get(op, 0)
            if HOST not in (card, *(placer.card.get(source, 0) for source in sources)):
                continue
            for other in path:
                if other.type in _MOVERS and other not in step_ops:
                    surgery.leave_group(other)
                    surgery.set_device(other, surgery.host_of(other.device))
            if one_at_a_time and card != HOST and not _is_initializer(op):
                key = (card, _run_together(op, sources))
                node = surgery.node_of(TO_CARD, "restore", placer.cards[card], T=op.inputs[1].dtype)
                copy = surgery.new_op(graph, node, [op.inputs[1]], [previous[key]] if key in previous else [])
                surgery.set_input(op, 1, copy.outputs[0])
                previous[key] = op


def move_initializers_to_host(graph: Any, step_ops: Collection[Any], placer: Placer, room_bytes: int) -> None:
    """A card that makes the first values of the host's variables does so faster than it can send them.

    Where they would fit it all at once they stay, since the host's kernels may round them differently.
    """
    assigns = [
        op
        for op in graph.get_operations()
        if op.type in _ASSIGNS and op not in step_ops and placer.card.get(op) == HOST and _is_initializer(op)
    ]
    values = [op.inputs[1] for op in assigns if placer.card.get(op.inputs[1].op) != HOST]
    if 2 * sum((value.shape.num_elements() or 0) * value.dtype.size for value in values) <= room_bytes:
        return
    with surgery.editing(graph):
        for op in _making(values, step_ops):
            surgery.leave_group(op)
            surgery.set_device(op, surgery.host_of(op.device))


def _making(values: Iterable[Any], step_ops: Collection[Any]) -> set[Any]:
    """The ops outside the step that compute `values`, short of any variable that they read."""

    def may_move(op: Any) -> bool:
        is_tied = any(tensor.dtype == tf.resource or tensor.dtype._is_ref_dtype for tensor in (*op.inputs, *op.outputs))
        return not is_tied and op not in step_ops

    def sources(op: Any) -> list[Any]:
        return [tensor.op for tensor in op.inputs if may_move(tensor.op)]

    return walk.needed_by([value.op for value in values if may_move(value.op)], sources)


def _run_together(assign: Any, sources: list[Any]) -> Any:
    """Each saver's ops run together, as do each broadcast's and all of Mesh TF's, but never one's with another's."""
    if any(source.type == collectives.BROADCAST for source in sources):
        return frozenset(op for op in assign._control_outputs if op.type == "NoOp") or assign
    return next((source for source in sources if source.type == "RestoreV2"), None)


def _data_inputs(op: Any) -> list[Any]:
    return [tensor.op for tensor in op.inputs] if op.type in _MOVERS | _READS else []


def _is_initializer(op: Any) -> bool:
    return op.name == f"{op.inputs[0].op.name}/Assign"
