"""Weighs where a step's work runs, by FLOPs and not by ops, and names what keeps work off the cards."""

from __future__ import annotations

import dataclasses
import re
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mtflms.devices.cards import Card
from mtflms.findings import Finding
from mtflms.graph import walk
from mtflms.graph.kernels import gpu_kernel, has_any_gpu_kernel
from mtflms.graph.op_facts import VARIABLES
from mtflms.graph.placer import Placer
from mtflms.graph.reader import Reading
from mtflms.planner.program import HOST, RECEIVE, Op
from mtflms.report.model import Placement, Work
from mtflms.report.scopes import layer_of
from mtflms.units import format_size

_TOLERATED_SHARE = 0.01
_LIBRARY = re.compile(r"-packages/((tensorflow|tensorflow_estimator|keras|tf_keras|gin)/|mesh_tensorflow/ops)")


class _Item(NamedTuple):
    op: Op
    tf_op: Any
    card: int
    flops: float
    bytes: int
    updated_bytes: int


def weigh(
    reading: Reading,
    placer: Placer,
    cards: list[Card],
    basis: Literal["graph", "step"],
    ran_on: Callable[[str], int | None] = lambda name: None,
    planned_on_host: frozenset[str] = frozenset(),
) -> tuple[Placement, list[Finding]]:
    """`ran_on` gives an op's real card, if known. `planned_on_host` names variables that a plan put there."""
    items = list(_items(reading, 1, ran_on, planned_on_host))
    total = sum(item.flops for item in items)
    on_host = [item for item in items if item.card == HOST]
    share = 1 - sum(item.flops for item in on_host) / total if total else float(bool(cards))
    findings = []
    updated = sum(item.updated_bytes for item in items)
    if cards and 1 - share > _TOLERATED_SHARE:
        lead = f"{1 - share:.0%} of the step's FLOPs {'ran' if basis == 'step' else 'would run'} on the CPU"
        findings.append(_blame(lead, max(on_host, key=lambda item: item.flops), placer))
    elif cards and (stray := sum(item.updated_bytes for item in on_host)) > max(_TOLERATED_SHARE * updated, 1024):
        lead = f"{format_size(stray)} of variables are kept and updated on the CPU, and cross the link in every step"
        findings.append(_blame(lead, max(on_host, key=lambda item: item.updated_bytes), placer))

    groups: dict[tuple[int, str], list[_Item]] = defaultdict(list)
    for item in items:
        groups[item.card, layer_of(item.op.name)].append(item)
    work = tuple(
        Work(
            "CPU" if card == HOST else cards[card].label,
            scope,
            len(own),
            sum(i.flops for i in own),
            sum(i.bytes for i in own),
        )
        for (card, scope), own in groups.items()
    )
    placement = Placement("fallback" if findings else "ok", share, basis, work)
    return placement if cards else dataclasses.replace(placement, verdict="no_gpu"), findings


def _items(
    reading: Reading, trips: int, ran_on: Callable[[str], int | None], planned: frozenset[str], prefix: str = ""
) -> Iterator[_Item]:
    program = reading.program
    is_input: list[bool] = []  # What an input pipeline does to a batch on the host is no part of the model.
    for op, site, before in zip(program.ops, reading.sites, program.predecessors, strict=True):
        data = [other for other in before if program.ops[other].type != "Const"]
        prepares = op.card == HOST and not op.work.is_heavy and all(is_input[other] for other in data)
        is_input.append(op.type.startswith((*walk.BATCH_SOURCES, "Placeholder")) or (prepares and bool(data)))
        if site.body and op.type != "Call":
            inside = trips * (op.loop.trips if op.loop else 1)
            yield from _items(site.body, inside, ran_on, planned, prefix + site.body_prefix)
        elif op.type != RECEIVE and op.work.kind != "free":
            card = ran_on(prefix + op.name)
            variables = [program.tensors[variable] for variable in op.writes]
            updated = sum(variable.bytes for variable in variables if variable.name not in planned)
            is_copy = is_input[-1] or (variables and not updated)
            flops = 0.0 if is_copy else trips * op.work.amount
            yield _Item(op, site.op, op.card if card is None else card, flops, trips * op.work.touched_bytes, updated)


def _blame(lead: str, item: _Item, placer: Placer) -> Finding:
    op = placer.culprit.get(item.tf_op, item.tf_op)
    if op is None:
        return Finding("op_on_cpu", "cause", f"{lead}, most of it in {item.op.name}.", "Put that loop on a card.")
    dragged = "" if op is item.tf_op else f"{item.op.name} must share its device with "
    subject = f"{dragged}{op.name} ({op.type}, in scope {layer_of(op.name)!r}{_made_at(op)})"
    if gpu_kernel(placer.nodes[op]) is None:
        types = sorted({tensor.dtype.base_dtype.name for tensor in (*op.inputs, *op.outputs)})
        if has_any_gpu_kernel(op.type):
            why, fix = f"has no GPU kernel for {', '.join(types)}", f"Cast the inputs of {op.name} to float32."
        else:
            why, fix = "has no GPU kernel", f"Replace {op.type} with ops that have GPU kernels."
    elif op not in placer.culprit:
        why, fix = (
            "was put there by TensorFlow",
            "Put it under tf.device('/gpu:0'), and see what the placer objects to.",
        )
    elif op.type in VARIABLES:
        why = f"asks for {op.device}"
        fix = (
            "Make the variable under tf.device('/gpu:0'). In Mesh TF, name the card, "
            "so that slices are not the masters: "
            "PlacementMeshImpl(shape, layout, ['gpu:0']), or --gin_param=\"utils.run.mesh_devices=['gpu:0']\""
        )
    else:
        why, fix = f"asks for {op.device}", f"Change tf.device({op.device!r}) around it to tf.device('/gpu:0')."
    anyway = " To run it there all the same: --gin_param=\"PlacementConfig.on_fallback='warn'\""
    return Finding("op_on_cpu", "cause", f"{lead}: {subject} {why}.", f"{fix}\n{anyway.strip()}")


def _made_at(op: Any) -> str:
    """The innermost line outside the libraries that made the op, or else the innermost outside TensorFlow."""
    own_package = str(Path(__file__).parent.parent)
    frames = [f for f in op.traceback or () if not f.filename.startswith((own_package, "<frozen"))]
    frames = [frame for frame in frames if not _LIBRARY.search(frame.filename)]
    installed = tuple(sysconfig.get_path(name) for name in ("purelib", "stdlib", "scripts"))
    frames = [frame for frame in frames if not frame.filename.startswith(installed)] or frames
    return f", made at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
