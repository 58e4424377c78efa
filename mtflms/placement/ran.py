"""Checks the first real step against the plan: where its ops ran, and what the allocator saw."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from mtflms.devices.cards import Card
from mtflms.findings import Finding, gin_flag
from mtflms.graph.op_types import VARIABLES
from mtflms.graph.placer import card_named
from mtflms.planner.program import HOST, Program
from mtflms.report.model import Device
from mtflms.units import format_size, size_to_paste

_PLAN_TOLERANCE = 1.15


def cards_of_nodes(partition_graphs: Iterable[tf.GraphDef], cards: Sequence[Card]) -> dict[str, int | None]:
    names = tuple(card.name for card in cards)
    return {
        node.name: card_named(node.device, names) for graph in partition_graphs for node in graph.node if node.device
    }


def misplaced(program: Program, ran_on: Mapping[str, int | None], cards: Sequence[Card]) -> list[Finding]:
    """Finds a variable that is not on the card where the plan counted it."""
    for name, card in ((op.name, op.card) for op in program.ops if op.type in VARIABLES and op.card != HOST):
        if (real := ran_on.get(name)) not in (None, card):
            where = "the CPU" if real == HOST else cards[real or 0].label
            message = f"{name} is on {where}, and the plan counted it on {cards[card].label}."
            return [Finding("slice_misplaced", "cause", message, "Give the variable and its ops one explicit device.")]
    return []


def peak_findings(device: Device, bound_bytes: int | None) -> list[Finding]:
    """`bound_bytes` is the most that the plan allows at any link speed, if there is a plan."""
    measured_bytes, budget_bytes = device.measured_peak_bytes, device.budget_bytes
    if measured_bytes is None or budget_bytes is None:
        return []
    if measured_bytes <= budget_bytes:
        if bound_bytes is None or measured_bytes <= _PLAN_TOLERANCE * bound_bytes:
            return []
        message = f"{device.name} peaked at {format_size(measured_bytes)}: within its budget, but well above the plan."
        return [Finding("peak_over_plan", "harmless", message)]
    message = f"{device.name} peaked at {format_size(measured_bytes)}, above its budget of {format_size(budget_bytes)}."
    lower = size_to_paste(max(2 * budget_bytes - measured_bytes, budget_bytes // 2))
    return [Finding("peak_over_budget", "warning", message, gin_flag("SwapConfig.budget", lower))]
