"""What the reader must know of ops that wait for other ranks. See Note [Collectives]. It never imports Horovod."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph import surgery
from mtflms.graph.op_facts import MERGES, SWITCHES, Shape
from mtflms.graph.placer import Placer
from mtflms.graph.shapes import static_shape
from mtflms.planner.program import HOST

BROADCAST = "HorovodBroadcast"
FUSION_SETTING = "HOROVOD_FUSION_THRESHOLD"

_GATHERS = ("HorovodAllgather", "HorovodGroupedAllgather")
_FUSED = (*_GATHERS, "HorovodAllreduce", "HorovodGroupedAllreduce", "HorovodReducescatter", "HorovodGroupedReducesc")
_COLLECTIVES = (
    *_FUSED,
    BROADCAST,
    "HorovodAlltoall",
    "HorovodJoin",
    *(f"Collective{name}" for name in ("Reduce", "Gather", "Bcast", "AllToAll")),
)
_SAME_SHAPE = MERGES | {"Identity", "RealDiv", "Mul", "Cast"}
_DEFAULT_FUSION_BYTES = 128 << 20


def is_collective(op_type: str) -> bool:
    return op_type.startswith(_COLLECTIVES)


def horovod() -> Any:
    """Horovod's module, if the program has imported it and called `init`. Else None."""
    module = sys.modules.get("horovod.tensorflow")
    return module if hasattr(module, "is_initialized") and module and module.is_initialized() else None


def gathered_shapes(
    ops: Iterable[Any], known: Mapping[Any, Shape], branch_of: Callable[[Any], Any]
) -> dict[Any, Shape]:
    """Sizes what an allgather makes, such as an embedding's sparse gradient, as if every rank gave as much as this one.

    Horovod wraps it in a `tf.cond`, whose other branch is smaller. `branch_of` gives an If's first branch, else None.
    """
    found: dict[Any, Shape] = {}

    def shape_of(tensor: Any) -> Shape | None:
        return static_shape(tensor) or found.get(tensor.ref()) or known.get(tensor.ref())

    for op in ops if (library := horovod()) else ():
        if op.type in _GATHERS:
            for given, made in zip(op.inputs, op.outputs, strict=True):
                if shape := shape_of(given):
                    found[made.ref()] = (library.size() * shape[0], *shape[1:])
        elif op.type in _SAME_SHAPE:
            if shapes := [found[tensor.ref()] for tensor in op.inputs if tensor.ref() in found]:
                found[op.outputs[0].ref()] = max(shapes)
        elif op.type == "UnsortedSegmentSum" and op.inputs[0].ref() in found:  # It makes the gradient dense.
            rows = op.inputs[2].op
            if rows.type == "StridedSlice" and (shape := _dense_shape(rows.inputs[0], branch_of)):
                found[op.outputs[0].ref()] = shape
        elif not all(map(shape_of, op.outputs)) and (branch := branch_of(op)):
            given = {own.ref(): shape_of(outer) for own, outer in zip(branch.inputs, op.inputs[1:], strict=True)}
            inner = gathered_shapes(branch.get_operations(), {k: v for k, v in given.items() if v}, branch_of)
            results = zip(op.outputs, branch.outputs, strict=True)
            found.update({outer.ref(): inner[own.ref()] for outer, own in results if own.ref() in inner})
    return found


def _dense_shape(tensor: Any, branch_of: Callable[[Any], Any]) -> Shape | None:
    """A sparse gradient's constant shape goes through Horovod's `tf.cond` too, which hides its value."""
    outer: dict[Any, Any] = {}
    while (value := tf.get_static_value(tensor)) is None:
        if tensor.ref() in outer:
            tensor = outer[tensor.ref()]
        elif tensor.op.type in MERGES | SWITCHES | {"Identity", "Cast"}:
            tensor = tensor.op.inputs[0]
        elif branch := branch_of(tensor.op):
            outer |= {own.ref(): given for own, given in zip(branch.inputs, tensor.op.inputs[1:], strict=True)}
            tensor = branch.outputs[tensor.value_index]
        else:
            return None
    return tuple(value.tolist())


def fusion_buffers(ops: Iterable[Any], placer: Placer) -> list[tuple[int, int]]:
    """The card and the bytes of each buffer that Horovod takes for good from TensorFlow's pool.

    It has one for each of its NCCL streams, on each card that it reduces on.
    """
    cards = {placer.card.get(op, 0) for op in ops if placer.nodes[op].op.startswith(_FUSED)} - {HOST}
    size_bytes, streams = _setting(FUSION_SETTING, _DEFAULT_FUSION_BYTES), _setting("HOROVOD_NUM_NCCL_STREAMS", 1) or 1
    return [(card, size_bytes) for card in sorted(cards) for _ in range(streams) if size_bytes]


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else default


def broadcast_on_host(graph: Any, step_ops: Iterable[Any], placer: Placer) -> None:
    """Moves the broadcast of the initial variables off the card, where it would hold all of them twice.

    Horovod refuses a collective that is on one rank's card and on another's host. So every rank does this, whatever its
    plan: also one that keeps no state on the host, or whose step is left alone.
    """
    with surgery.editing(graph):
        for op in {op for op in graph.get_operations() if op.type == BROADCAST}.difference(step_ops):
            surgery.leave_group(op)
            surgery.set_device(op, surgery.host_of(op.device))
            placer.card[op] = HOST
