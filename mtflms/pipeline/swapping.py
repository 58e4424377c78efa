"""Fits one step that has been read into its cards' budgets, and describes the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mtflms.config import SwapConfig
from mtflms.devices import ranks
from mtflms.devices.cards import Card
from mtflms.devices.host_memory import Hosts
from mtflms.errors import ConfigError, MtflmsError
from mtflms.findings import Finding, gin_flag
from mtflms.frontends.model_facts import ModelFacts
from mtflms.graph import gather, session_options
from mtflms.graph.placer import Placer
from mtflms.graph.reader import Context, Reading
from mtflms.graph.rewriter import Applied, apply_edits, drop_unread_ops
from mtflms.graph.state import move_state
from mtflms.graph.step import Step
from mtflms.graph.transfers import move_initializers_to_host, move_transfers_to_host
from mtflms.pipeline import does_not_fit
from mtflms.planner import fit
from mtflms.planner.check import BrokenPlanError
from mtflms.planner.costs import ASSUMED_ROOFLINE
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import NONE
from mtflms.planner.search import Room
from mtflms.report import describe
from mtflms.report.model import Device
from mtflms.units import MIB


@dataclass(frozen=True)
class Outcome:
    """`host_state` names the variables that the plan put on the host."""

    action: Literal["rewritten", "ordered", "left_alone", "disabled", "not_planned"]
    reading: Reading
    placer: Placer
    cards: list[Card]
    devices: tuple[Device, ...]
    findings: Sequence[Finding] = ()
    applied: Applied = field(default_factory=Applied)
    host_state: frozenset[str] = frozenset()
    host_budget_bytes: int | None = None
    bounds: Mapping[str, int] = field(default_factory=dict)  # The most that the plan allows, by card.


def swap_step(
    step: Step,
    reading: Reading,
    context: Context,
    cards: list[Card],
    swap: SwapConfig | None,
    model: ModelFacts,
    session: tuple[str, Any] | None,
    margin_share: float,
) -> Outcome:
    """With no `swap`, or one that is not enabled, the graph is only described."""
    program, dimensions = reading.program, model.dimensions()
    used = sorted(program.used_cards) or list(range(len(cards)))[:1]
    budgets = {n: _budget_bytes(cards[n], swap) for n in used}
    blank = {n: Device(cards[n].label, cards[n].description, cards[n].is_emulated, budgets[n]) for n in used}

    def as_it_is(action: Any, findings: Sequence[Finding] = ()) -> Outcome:
        devices = [describe.describe_stock(blank[n], program, n, ASSUMED_ROOFLINE, dimensions) for n in used]
        if action == "left_alone":
            devices = [dataclasses.replace(d, predicted_peak_bytes=d.unswapped_peak_bytes) for d in devices]
        return Outcome(action, reading, context.placer, cards, tuple(devices), findings)

    if swap is None or not swap.enabled or not cards:
        return as_it_is("disabled" if swap and cards else "not_planned")
    findings = gather.doubts(step, context, swap, model.features, model.mode == "train")
    findings += ranks.join(step, context.placer, cards, used)
    if not reading.has_pins and fit.fits_in_any_order(program, budgets, margin_share):
        return as_it_is("left_alone", findings)
    if refused := session_options.forced_by_environment():
        raise ConfigError(refused.message, refused.fix, code=refused.code)

    free_bytes = min(budgets[n] - model.variables_exist * program.resident_bytes(n) for n in used)
    costs = ranks.costs_of([cards[n] for n in used], swap, session, max(free_bytes, MIB // 4))
    host = Hosts.of(step.graph, context.placer, swap, used, session)
    rooms = {n: Room(budgets[n], own, swap.recompute, host.room_bytes(n)) for n, own in zip(used, costs, strict=True)}
    try:
        fitted = fit.fit(program, rooms, margin_share, swap.offload_state and not model.variables_exist)
    except NoRoomError as error:
        raise does_not_fit.refusal(error, cards[error.card], budgets[error.card], swap, model, context.limits) from None
    except BrokenPlanError as error:
        raise MtflmsError(
            f"The plan failed its own check, so the graph is unchanged: {error}. This is a fault in mtflms.",
            f"Please report it. Meanwhile, try {gin_flag('SwapConfig.recompute', False)}, or another budget.",
            code="plan_rejected",
        ) from None
    devices = []
    for n in used:
        device = dataclasses.replace(blank[n], margin_bytes=budgets[n] - fitted.plan.cards[n].room.card_bytes)
        device = describe.describe_stock(device, program, n, rooms[n].costs.roofline, dimensions)
        devices.append(describe.describe_plan(device, fitted.plan, n, fit.bytes_of(fitted.on_host, n)))
    host.require({n: device.host_peak_bytes for n, device in zip(used, devices, strict=True)})

    reading, applied = _rewrite(step, reading, context.placer, fitted)
    for tensor in context.shared:
        tensor.graph.prevent_feeding(tensor)  # What is fed to one would reach its twin's readers too.
    state = frozenset(program.tensors[piece.key].name for piece in fitted.on_host if piece.loop == NONE)
    moves = any(device.to_host_bytes or device.recomputed_bytes or device.host_state_bytes for device in devices)
    action: Literal["rewritten", "ordered"] = "rewritten" if moves else "ordered"
    bounds = {cards[n].label: own.peak_bytes for n, own in fitted.plan.cards.items()}
    return Outcome(
        action, reading, context.placer, cards, tuple(devices), findings, applied, state, host.budget_bytes, bounds
    )


def _budget_bytes(card: Card, swap: SwapConfig | None) -> int:
    asked = swap._budget_bytes(card.label, card.limit_bytes) if swap else card.limit_bytes
    return max(1, min(asked, card.limit_bytes - card.taken_bytes))


def _rewrite(step: Step, reading: Reading, placer: Placer, fitted: fit.Fit) -> tuple[Reading, Applied]:
    step_ops, plan = set(step.ops), fitted.plan
    drop_unread_ops(reading)
    if fitted.streamed:
        reading = move_state(reading, fitted.streamed, placer, step_ops)
    crowded = any(2 * plan.program.resident_bytes(card) > own.room.card_bytes for card, own in plan.cards.items())
    move_transfers_to_host(step.graph, step_ops, placer, one_at_a_time=crowded)
    move_initializers_to_host(step.graph, step_ops, placer, min(own.room.card_bytes for own in plan.cards.values()))
    return reading, apply_edits(reading, fitted.edits)
