"""Finds out how a local card's allocator is set and what its kernels do with memory."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.allocation_description_pb2 import AllocationDescription

from mtflms.devices import options, probes
from mtflms.devices.cards import Card, Session, taken_bytes
from mtflms.graph.kernels import input_types
from mtflms.graph.nodes import Node
from mtflms.planner.arena import FIRST_REGION_BYTES, STOCK_UNSPLIT_BYTES
from mtflms.planner.nursery import UNSPLIT_SHARE

_SIDE = 16
_CLAIMS = (1.0, 0.9, 0.75, 0.5)


class Form(NamedTuple):
    """An op that should write over one of the inputs that are as large as its output. The others have these `ranks`."""

    op: str
    dtype: str
    ranks: tuple[int, ...]


# What has been seen of each card, by its name among those that are visible.
_unsplit: dict[tuple[str, str], int] = {}
_largest_region: dict[tuple[str, str], int] = {}
_overwrites: dict[tuple[str, Form], bool] = {}


def stock_unsplit_bytes(card: Card, session: Session, room_bytes: int) -> int:
    """It is 0 if the allocator gives a tensor no more than its size, as mtflms asks of a card that it opens."""
    key = (session.config.gpu_options.visible_device_list, card.name)
    if key not in _unsplit:
        unit = (
            max(4 * int(UNSPLIT_SHARE * card.limit_bytes), min(room_bytes // 32, STOCK_UNSPLIT_BYTES // 8)) // 1024 + 1
        )
        with probes.scratch_session(*session) as own, tf.device(card.name):
            hole = tf.raw_ops.Empty(shape=[3 * unit, 256], dtype=tf.float32)
            with tf.control_dependencies([hole]):
                wall = tf.raw_ops.Empty(shape=[3 * unit, 256], dtype=tf.float32)
            with tf.control_dependencies([wall]), tf.control_dependencies([tf.raw_ops.Rank(input=hole)]):
                less = tf.raw_ops.Empty(shape=[2 * unit, 256], dtype=tf.float32)
            got = _allocations(own, tf.shape_n([wall, less]))[less.op.name]
        _unsplit[key] = STOCK_UNSPLIT_BYTES * (got.allocated_bytes >= 1.25 * got.requested_bytes)
    return _unsplit[key]


def copying(forms: Mapping[Form, Node], card: Card, session: Session) -> frozenset[str]:
    """The types of those that allocate their output all the same. Each comes with a node of its form."""
    if new := [form for form in forms if (card.name, form) not in _overwrites]:
        with probes.scratch_session(*session) as own, tf.device(card.name):
            ops = [_small(forms[form], form.ranks) for form in new]
            got = _allocations(own, ops)
        for form, op in zip(new, ops, strict=True):
            inputs = {got[tensor.op.name].ptr for tensor in op.inputs if tensor.op.name in got}
            _overwrites[card.name, form] = op.name in got and got[op.name].ptr in inputs
    return frozenset(form.op for form in forms if not _overwrites[card.name, form])


def _small(node: Node, ranks: Sequence[int]) -> tf.Operation:
    types = input_types(node)
    inputs = [tf.fill([_SIDE] * rank, tf.ones([], dtype)) for rank, dtype in zip(ranks, types, strict=True)]
    attrs = {name: value for name, value in node.attrs.items() if name[0] != "_"}
    return tf.get_default_graph().create_op(node.op, inputs, attrs=attrs)


def _allocations(session: tf.Session, fetches: Iterable[tf.Tensor | tf.Operation]) -> dict[str, AllocationDescription]:
    """Of each op's first output."""
    metadata, traced = tf.RunMetadata(), tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
    session.run([getattr(own, "op", own) for own in fetches], options=traced, run_metadata=metadata)
    nodes = (node for device in metadata.step_stats.dev_stats for node in device.node_stats if node.output)
    return {node.node_name: node.output[0].tensor_description.allocation_description for node in nodes}


def grows(config: tf.ConfigProto) -> bool:
    """Whether the allocator may take the card's memory a region at a time."""
    asked = any(own.gpu_options.allow_growth for own in (config, options.default_config()))
    return {"true": True, "false": False}.get(os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", ""), asked)


def claim(card: Card, session: Session, wanted_bytes: int) -> int:
    """Has an allocator that grows take `wanted_bytes` as one region, since no tensor spans two. Returns what it got.

    A request that fails takes ten seconds, so the first is for what the regions so far are likely to leave.
    """
    key = (session.config.gpu_options.visible_device_list, card.name)
    if not grows(session.config) or _largest_region.get(key, 0) >= card.limit_bytes // 1024 * 1024:
        return wanted_bytes
    in_use_bytes = taken_bytes(card, session)
    regions_bytes = FIRST_REGION_BYTES * (2 ** math.ceil(math.log2(in_use_bytes / FIRST_REGION_BYTES + 1)) - 1)
    likely_bytes = max(
        card.limit_bytes - regions_bytes,
        min(regions_bytes, card.limit_bytes) - in_use_bytes - FIRST_REGION_BYTES,
        _largest_region.get(key, 0) - in_use_bytes,
    )
    for size_bytes in (int(share * min(wanted_bytes, likely_bytes)) // 1024 * 1024 for share in _CLAIMS):
        is_full = contextlib.suppress(tf.errors.ResourceExhaustedError)
        with is_full, probes.scratch_session(*session) as own, tf.device(card.name):
            own.run(tf.raw_ops.Empty(shape=[max(0, size_bytes) // 1024, 256], dtype=tf.float32).op)
            _largest_region[key] = max(size_bytes, _largest_region.get(key, 0))
            return max(0, size_bytes)
    return 0
