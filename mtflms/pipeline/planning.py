"""Decides what to do with a step that has been read. Training, `plan` and `tune` differ only in the Hardware."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mtflms.config import SwapConfig
from mtflms.devices.cards import Card
from mtflms.planner import fit
from mtflms.planner.costs import ASSUMED_ROOFLINE, Costs, Roofline
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import NONE, Program
from mtflms.planner.search import Room
from mtflms.report import describe
from mtflms.report.model import Device

Action = Literal["rewritten", "ordered", "left_alone", "disabled", "not_planned"]


@dataclass(frozen=True)
class Hardware:
    """The cards that a step uses, by their number in its Program.

    Attributes:
        costs: Measuring takes time, so it is asked only if the step needs a plan.
        host_room_bytes: The most that a card's plan may keep on its host.
    """

    cards: Mapping[int, Card]
    costs: Callable[[], Sequence[Costs]]
    host_room_bytes: Callable[[int], float]
    margin_share: float = fit.MARGIN_SHARE

    def budgets(self, swap: SwapConfig | None) -> dict[int, int]:
        return {number: budget_bytes(card, swap) for number, card in self.cards.items()}

    def rooms(self, swap: SwapConfig) -> dict[int, Room]:
        budgets = zip(self.budgets(swap).items(), self.costs(), strict=True)
        return {n: Room(budget, costs, swap.recompute, self.host_room_bytes(n)) for (n, budget), costs in budgets}


@dataclass(frozen=True)
class Decision:
    """`fitted` is None for a step that runs as it is."""

    action: Action
    fitted: fit.Fit | None = None

    def host_state(self, program: Program) -> frozenset[str]:
        """The tensors of the variables that live on the host."""
        pieces = self.fitted.on_host if self.fitted else ()
        return frozenset(program.tensors[piece.key].name for piece in pieces if piece.loop == NONE)

    def host_bytes(self, card: int) -> int:
        return fit.bytes_of(self.fitted.on_host, card) + self.fitted.plan.host_bytes(card) if self.fitted else 0


def used_cards(program: Program) -> list[int]:
    return sorted(program.used_cards) or list(range(len(program.cards)))[:1]


def budget_bytes(card: Card, swap: SwapConfig | None) -> int:
    asked = swap._budget_bytes(card.label, card.limit_bytes) if swap else card.limit_bytes
    return max(1, min(asked, card.limit_bytes - card.taken_bytes))


def decide(program: Program, hardware: Hardware, swap: SwapConfig | None, on_host: Collection[str] | None) -> Decision:
    """Raises NoRoomError. `on_host` is as for `fit.fit`. With no `swap`, only placement is being checked."""
    if swap is None or not hardware.cards:
        return Decision("not_planned")
    if not swap.enabled:
        return Decision("disabled")
    budgets = hardware.budgets(swap)
    in_pieces = {card: budget - fit.largest_bytes(program, card) for card, budget in budgets.items()}
    if not on_host and fit.fits_in_any_order(program, in_pieces, hardware.margin_share):
        return Decision("left_alone")
    try:
        fitted = fit.fit(program, hardware.rooms(swap), hardware.margin_share, swap.offload_state, on_host)
    except NoRoomError:
        if on_host or not fit.fits_in_any_order(program, budgets, hardware.margin_share):
            raise
        return Decision("left_alone")  # Free memory may turn out to be in pieces, but no more so than in stock.
    traffic = [fitted.plan.traffic(card) for card in hardware.cards]
    moves = fitted.on_host or any(own.to_host_bytes or own.recomputed_bytes for own in traffic)
    return Decision("rewritten" if moves else "ordered", fitted)


def devices_of(
    program: Program,
    decision: Decision | None,
    hardware: Hardware,
    swap: SwapConfig | None,
    dimensions: Mapping[str, str],
    roofline: Roofline = ASSUMED_ROOFLINE,
) -> tuple[Device, ...]:
    """The report's account of each card. `roofline` serves where there is no plan."""
    devices = []
    for number, budget in hardware.budgets(swap).items():
        card, fitted = hardware.cards[number], decision and decision.fitted
        device = Device(card.label, card.description, card.is_emulated, budget)
        room = fitted.plan.cards[number].room if fitted else None
        device = describe.describe_stock(device, program, number, room.costs.roofline if room else roofline, dimensions)
        if fitted and room:
            device = dataclasses.replace(device, margin_bytes=budget - room.card_bytes)
            device = describe.describe_plan(device, fitted.plan, number, fit.bytes_of(fitted.on_host, number))
        elif decision and decision.action == "left_alone":
            device = dataclasses.replace(device, predicted_peak_bytes=device.unswapped_peak_bytes)
        devices.append(device)
    return tuple(devices)
