"""Has a step measure the tensors whose size neither follows from its inputs' nor is bounded by its graph.

Note [Measured sizes]: each is counted at some number of elements, and the step itself notes on the host the most that
it has had. When one has outgrown its count, the next step gets another plan.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import gpu_kernel
from mtflms.graph.nodes import SCOPE, Node, Nodes, behind, constant, port, producer
from mtflms.graph.op_types import ALIASES, ENTERS, EXITS
from mtflms.graph.passes import seeded
from mtflms.graph.placer import host_of
from mtflms.graph.read.shapes import Spec, Specs
from mtflms.graph.step import Step

_KEEPS_THE_COUNT = ALIASES - {"Bitcast"} | ENTERS | EXITS


class Watch(NamedTuple):
    """`counted` are the elements for each tensor. The step `reading` returns the most that each has had."""

    counted: dict[str, int]
    reading: Step


def watch(
    step: Step, specs: Specs, unsized: Collection[str], measured: Mapping[str, int], guess: int, scope: str
) -> tuple[Step, Specs, Watch | None]:
    """What has not been `measured` yet counts as `guess` elements. Steps with the same `scope` share their notes."""
    origins = dict.fromkeys(behind(step.nodes, tensor, *_KEEPS_THE_COUNT) for tensor in unsized)
    counted = {own: measured.get(own, guess) for own in origins if specs[producer(own)][port(own)].is_unsized}
    specs = {name: _counted(step.nodes, specs, name, counted) for name in specs}
    if not counted:
        return step, specs, None
    name = f"{scope}/sizes/{hashlib.sha256(repr(list(counted)).encode()).hexdigest()[:16]}"
    host = host_of(step.nodes[producer(next(iter(counted)))].device)
    notes = seeded.counter(name, [0] * len(counted))._replace(name=f"{SCOPE}/sizes", device=host)
    nodes, added = dict(step.nodes), dict[str, list[Node]]()
    for number, tensor in enumerate(counted):
        prefix, source = f"{SCOPE}/sizes/{number}", step.nodes[producer(tensor)]
        size = Node(f"{prefix}/size", "Size", (tensor,), (), source.device)
        size = size.with_attrs(T=specs[source.name][port(tensor)].dtype, out_type=tf.int64)
        size = size if gpu_kernel(size) else size._replace(device=host)
        # They wait for it, which puts them in its loop and its branch.
        handle = notes._replace(name=f"{prefix}/notes").waiting_for(size.name)
        place = constant(f"{prefix}/place", number, tf.int32, host).waiting_for(size.name)
        note = Node(f"{prefix}/note", "ResourceScatterMax", (handle.output(), place.output(), size.output()), (), host)
        added.setdefault(source.name, []).extend(
            [size, handle, place, note.with_attrs(dtype=tf.int64, Tindices=tf.int32)]
        )
        for own, dtype in ((size, tf.int64), (handle, tf.resource), (place, tf.int32)):
            specs[own.name] = (Spec(dtype, (), 0),)
        specs[note.name] = ()
        for reader in (own for own in step.readers[source.name] if tensor in own.inputs):
            nodes[reader.name] = nodes[reader.name].waiting_for(note.name)
    ordered = {own.name: own for node in nodes.values() for own in (node, *added.get(node.name, ()))}
    read = Node(f"{notes.name}/read", "ReadVariableOp", (notes.output(),), (), host).with_attrs(dtype=tf.int64)
    reading = Step({notes.name: notes, read.name: read}, {}, step.source, results=(read.output(),))
    return step.with_nodes(ordered), specs, Watch(counted, reading)


def _counted(nodes: Nodes, specs: Specs, name: str, counted: Mapping[str, int]) -> tuple[Spec, ...]:
    def elements(number: int) -> int:
        origin = behind(nodes, f"{name}:{number}", *_KEEPS_THE_COUNT)
        shape = specs[producer(origin)][port(origin)].shape
        return counted.get(origin, 0) if shape is None else math.prod(shape)

    return tuple(
        spec._replace(elements=elements(number)) if spec.is_unsized and name in nodes else spec
        for number, spec in enumerate(specs[name])
    )
