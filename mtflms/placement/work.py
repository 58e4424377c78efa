"""Weighs where a step's work runs, by FLOPs and not by ops, and names what keeps work off the cards."""

from __future__ import annotations

import dataclasses
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.devices.cards import Card
from mtflms.findings import Finding
from mtflms.graph import op_types
from mtflms.graph.kernels import gpu_kernel, has_any_gpu_kernel
from mtflms.graph.nodes import ON_HOST_BY_PLAN, SCOPE
from mtflms.graph.op_types import VARIABLES
from mtflms.graph.placer import ONLY_ACCESS
from mtflms.graph.step import Step
from mtflms.planner.program import HOST, RECEIVE, Op, Program
from mtflms.report.model import Placement, Work
from mtflms.report.scopes import layer_of
from mtflms.units import format_size

_TOLERATED_SHARE = 0.01
_LIBRARY = re.compile(r"-packages/((tensorflow|tensorflow_estimator|keras|tf_keras|gin)/|mesh_tensorflow/ops)")


class _Item(NamedTuple):
    op: Op
    card: int
    flops: float
    bytes: int
    updated_bytes: int


def weigh(
    step: Step, program: Program, cards: Sequence[Card], ran_on: Mapping[str, int | None] | None = None
) -> tuple[Placement, list[Finding]]:
    """`program` is as it was read from `step`, before any plan. `ran_on` has the ops' real cards, once known."""
    ours = {name for name, node in step.nodes.items() if name.startswith(f"{SCOPE}/") or ON_HOST_BY_PLAN in node.attrs}
    items = [item for item in _items(program, 1, ran_on or {}) if item.card != HOST or item.op.name not in ours]
    total = sum(item.flops for item in items)
    on_host = [item for item in items if item.card == HOST]
    share = 1 - sum(item.flops for item in on_host) / total if total else float(bool(cards))
    findings = []
    updated = sum(item.updated_bytes for item in items)
    if cards and 1 - share > _TOLERATED_SHARE:
        lead = f"{1 - share:.0%} of the step's FLOPs {'would run' if ran_on is None else 'ran'} on the CPU"
        findings.append(_blame(lead, max(on_host, key=lambda item: item.flops), step))
    elif cards and (stray := sum(item.updated_bytes for item in on_host)) > max(_TOLERATED_SHARE * updated, 1024):
        lead = f"{format_size(stray)} of variables are kept and updated on the CPU, and cross the link in every step"
        findings.append(_blame(lead, max(on_host, key=lambda item: item.updated_bytes), step))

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
    placement = Placement("fallback" if findings else "ok", share, "graph" if ran_on is None else "step", work)
    return placement if cards else dataclasses.replace(placement, verdict="no_gpu"), findings


def _items(program: Program, trips: int, ran_on: Mapping[str, int | None]) -> Iterator[_Item]:
    is_input: list[bool] = []  # What the host does to a batch before it meets a weight is no part of the model.
    is_learned: list[bool] = []
    for op, before in zip(program.ops, program.predecessors, strict=True):
        data = [other for other in before if program.ops[other].type != "Const"]
        is_learned.append(
            op.type in (*VARIABLES, "Argument") or op.work.is_heavy or any(is_learned[own] for own in data)
        )
        is_input.append(op_types.is_input(op.type) or (not is_learned[-1] and any(is_input[own] for own in data)))
        if op.loop:
            yield from _items(op.loop.body, trips * op.loop.trips, ran_on)
        elif op.type != RECEIVE and op.work.kind != "free":
            card = ran_on.get(op.name)
            updated = sum(program.tensors[variable].bytes for variable in op.writes)
            flops = 0.0 if (is_input[-1] and op.card == HOST) or not op.work.touched_bytes else trips * op.work.amount
            yield _Item(op, op.card if card is None else card, flops, trips * op.work.touched_bytes, updated)


def _blame(lead: str, item: _Item, step: Step) -> Finding:
    node = step.nodes[item.op.name]
    op = step.culprits.get(node.name, node)
    dragged = "" if op.name == node.name else f"{node.name} must share its device with "
    subject = f"{dragged}{op.name} ({op.op}, in scope {layer_of(op.name)!r}{_made_at(step.source_op(op.name))})"
    subject += ", which" * bool(dragged)
    if gpu_kernel(op) is None:
        types = sorted({op.dtype(name).name for name, value in op.attrs.items() if value.type})
        if has_any_gpu_kernel(op.op):
            why, fix = f"has no GPU kernel for {', '.join(types)}", f"Cast the inputs of {op.name} to float32."
        else:
            why, fix = "has no GPU kernel", f"Replace {op.op} with ops that have GPU kernels."
    elif not node.is_on_host or not op.device:
        why, fix = (
            "was put there by TensorFlow",
            "Put it under tf.device('/gpu:0'), and see what the placer objects to.",
        )
    elif op.op in ONLY_ACCESS:
        why, fix = (
            f"asks for {op.device}",
            "With SwapConfig.enabled=True and a wrapper or SwapHook, they stay on the card.",
        )
    elif op.op in VARIABLES:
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


def _made_at(op: tf.Operation | None) -> str:
    """The innermost line outside the libraries that made the op, or else the innermost outside TensorFlow."""
    own_package = str(Path(__file__).parent.parent)
    frames = [f for f in (op and op.traceback) or () if not f.filename.startswith((own_package, "<frozen"))]
    frames = [frame for frame in frames if not _LIBRARY.search(frame.filename)]
    installed = tuple(sysconfig.get_path(name) for name in ("purelib", "stdlib", "scripts"))
    frames = [frame for frame in frames if not frame.filename.startswith(installed)] or frames
    return f", made at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
