"""Gathers what the planner needs, the Program and the costs, and says what in a step it cannot count."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.config import SwapConfig
from mtflms.devices import calibration
from mtflms.devices.cards import Card
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.graph import shapes, walk
from mtflms.graph.convolutions import Backend
from mtflms.graph.ibm_options import Limits
from mtflms.graph.loops import read_step
from mtflms.graph.op_facts import Shape
from mtflms.graph.placer import Placer
from mtflms.graph.reader import Context, Reading
from mtflms.graph.step import Step
from mtflms.planner.costs import ASSUMED_LINK, ASSUMED_ROOFLINE, Costs, Link


def read(
    step: Step,
    cards: Sequence[Card],
    swap: SwapConfig | None,
    features: Mapping[str, Any],
    resize: Callable[[Shape], Shape] | None = None,
    limits: Limits | None = None,
) -> tuple[Reading, Context]:
    """With no `swap`, only proportions matter, so an open dimension of an input counts as 1."""
    known = shapes.input_shapes(step.ops, swap.shapes if swap else {}, features)
    if limits and limits.batch_size:
        known = shapes.batches_of(limits.batch_size, step.ops) | known
    if swap is None:
        for tensor in (tensor for op in step.ops if shapes.is_input(op) for tensor in op.outputs):
            if tensor.shape.rank is not None:
                known.setdefault(tensor.ref(), tuple(1 if size is None else size for size in tensor.shape.as_list()))
    try:
        inferred = shapes.infer_shapes(step.graph, step.ops, known)
    except ConfigError:
        if swap:
            raise
        inferred = {}  # Such as a convolution that is wider than 1. What has no size then has no weight.
    patterns = [re.compile(pattern) for pattern in swap.exclude] if swap else []
    context = Context(
        Placer(tuple(card.name for card in cards)), patterns, inferred, resize=resize, limits=limits or Limits()
    )
    context.backend = _backend(cards)
    reading = read_step(step, context)
    if swap and swap.enabled and context.unsized:  # Now, since work that has no size would mislead the placement check.
        _require_input_shapes(step, context, features)
    return reading, context


def _backend(cards: Sequence[Card]) -> Backend:
    if cards and cards[0].is_emulated:
        return "eigen"
    if tf.test.is_built_with_rocm():
        return "miopen"
    return "cudnn" if cards and cards[0].description else "unknown"


def doubts(
    step: Step, context: Context, swap: SwapConfig, features: Mapping[str, Any], is_training: bool
) -> list[Finding]:
    """What the plan cannot count. Raises ConfigError for what the user can put right."""
    if is_training and (idle := [pattern for pattern in swap.exclude if pattern not in context.matched]):
        scopes = sorted({op.name.partition("/")[0] for op in step.ops if op.name.count("/") > 1})
        raise ConfigError(
            f"SwapConfig.exclude has {idle[0]!r}, which matches no op of the step.",
            f"Correct it or take it out. The step's scopes include {', '.join(scopes[:8]) or step.ops[-1].name}.",
        )
    findings = []
    if context.unsized:
        message = f"The size of {len(context.unsized)} tensors, such as {context.unsized[0].name}, depends on the data."
        findings.append(
            Finding("unplanned_memory", "warning", message, "Leave room for them with a lower SwapConfig.budget.")
        )
    if context.unbounded:
        message = f"{context.unbounded[0].name} keeps a tensor from every iteration, which the plan cannot count."
        findings.append(
            Finding("unplanned_memory", "warning", message, "Leave room for them with a lower SwapConfig.budget.")
        )
    return findings


def _require_input_shapes(step: Step, context: Context, features: Mapping[str, Any]) -> None:
    behind = walk.needed_by(tensor.op for tensor in context.unsized if tensor.graph is step.graph)
    name_of = {tensor.name: name for name, tensor in features.items()}
    unknown = {
        name_of.get(tensor.name, tensor.name): tensor.shape
        for op in step.ops
        if op in behind and op.type != "PlaceholderWithDefault" and shapes.is_input(op)
        for tensor in op.outputs
        if tensor.consumers() and shapes.static_shape(tensor) is None and tensor.ref() not in context.shapes
    }
    if unknown:
        template = {
            name: ["N" if size is None else size for size in (shape or [None])] for name, shape in unknown.items()
        }
        raise ConfigError(
            f"The graph leaves the shape of {', '.join(unknown)} open, and memory cannot be planned without it.",
            "Put the largest value in place of each N: " + gin_flag("SwapConfig.shapes", template).replace("'N'", "N"),
            code="unknown_shape",
        )


def costs_of(cards: Sequence[Card], swap: SwapConfig, session: tuple[str, Any] | None, room_bytes: int) -> list[Costs]:
    """`session` is the target and the options with which the cards may be opened, if those are known."""
    speed = swap._link_bytes_per_second()
    link = Link(speed, speed, "configured") if speed else ASSUMED_LINK
    if session is None:
        return [Costs(ASSUMED_ROOFLINE, link)] * len(cards)
    link = link if speed else calibration.link_of(cards, *session, room_bytes)
    return [Costs(calibration.roofline_of(card, *session, room_bytes), link) for card in cards]
