"""Decides what to do with a step that has been read. Training, `plan` and `tune` differ only in the Hardware."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mtflms.config import SwapConfig
from mtflms.devices.cards import Card
from mtflms.devices.host_memory import Use
from mtflms.planner import early_places, fit, pinned
from mtflms.planner.allocator import AllocatorSettings
from mtflms.planner.costs import ASSUMED_ROOFLINE, Costs
from mtflms.planner.estimates import stock_profile
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import HOST, Program
from mtflms.planner.search import MARGIN_SHARE, Room
from mtflms.units import rounded_up

Action = Literal["rewritten", "ordered", "left_alone", "disabled", "not_planned"]


@dataclass(frozen=True)
class Hardware:
    """The cards that a step uses, by their number in its Program.

    Attributes:
        costs: Measuring takes time, so it is asked only if the step needs a plan.
        host_room_bytes: The most that a card's plan may keep on its host.
        is_unsure: Whether the sizes of the model's own tensors are guesses so far.
        stock_unsplit_bytes: As in a AllocatorSettings. It too is measured.
        is_declared: Whether the step was known before its variables were made, and has its cards to itself.
    """

    cards: Mapping[int, Card]
    costs: Callable[[], Sequence[Costs]]
    host_room_bytes: Callable[[int], float]
    margin_share: float = MARGIN_SHARE
    is_unsure: bool = False
    stock_unsplit_bytes: Callable[[int], int] = lambda number: 0
    is_declared: bool = True

    def budgets(self, swap: SwapConfig | None) -> dict[int, int]:
        return {number: budget_bytes(card, swap) for number, card in self.cards.items()}

    def rooms(self, swap: SwapConfig) -> dict[int, Room]:
        budgets = zip(self.budgets(swap).items(), self.costs(), strict=True)
        return {
            n: Room(
                budget,
                costs,
                swap.recompute,
                self.host_room_bytes(n),
                self.is_unsure,
                self._allocator_settings(n, budget),
                self.is_declared and self.cards[n].taken_bytes <= self.margin_share / 2 * budget,
            )
            for (n, budget), costs in budgets
        }

    def _allocator_settings(self, number: int, budget_bytes: int) -> AllocatorSettings:
        card = self.cards[number]
        return AllocatorSettings(
            max(0, card.limit_bytes - card.taken_bytes - budget_bytes), self.stock_unsplit_bytes(number)
        )


@dataclass(frozen=True)
class Decision:
    """`fitted` is None for a step that runs as it is."""

    action: Action
    fitted: fit.Fit | None = None

    @property
    def seconds(self) -> float:
        return sum(own.simulation.seconds for own in self.fitted.plan.cards.values()) if self.fitted else 0.0

    @property
    def unswapped_seconds(self) -> float:
        return sum(own.stock.seconds for own in self.fitted.plan.cards.values()) if self.fitted else 0.0

    def host_state(self, program: Program) -> frozenset[str]:
        """The tensors of the variables that live on the host."""
        pieces = self.fitted.on_host if self.fitted else ()
        return frozenset(program.tensors[piece.key].name for piece in pieces if piece.kind == "variable")

    def host_use(self, card: int) -> Use:
        assert self.fitted is not None
        plan, state = self.fitted.plan, [piece.bytes for piece in self.fitted.on_host if piece.card == card]
        return Use(state, pinned.stays_of(plan, card), _host_work_bytes(plan.program), plan.cards[card].peak_bytes)


def _host_work_bytes(program: Program) -> int:
    """For the host's own arithmetic on a table, or on packed gradients: two inputs and an output."""
    ops = (op for op in program.ops if op.card == HOST and op.work.is_in_place and len(op.inputs) > 1 and not op.writes)
    return 3 * max((program.tensors[tensor].bytes for op in ops for tensor in op.outputs), default=0)


def used_cards(program: Program) -> list[int]:
    return sorted(program.used_cards) or list(range(len(program.cards)))[:1]


def budget_bytes(card: Card, swap: SwapConfig | None) -> int:
    asked = swap._budget_bytes(card.label, card.limit_bytes) if swap else card.limit_bytes
    return max(1, min(asked, card.limit_bytes - card.taken_bytes))


def decide(program: Program, hardware: Hardware, swap: SwapConfig, on_host: Collection[str] | None) -> Decision:
    """Raises NoRoomError. `on_host` is as for `fit.fit`."""
    budgets = hardware.budgets(swap)
    may_run_as_it_is = not (on_host or program.needs_a_plan)
    if may_run_as_it_is and not hardware.is_unsure and fit.fits_in_any_order(program, budgets, hardware.margin_share):
        return Decision("left_alone")
    try:
        fitted = fit.fit(program, hardware.rooms(swap), hardware.margin_share, swap.offload_state, on_host)
    except NoRoomError as error:
        if may_run_as_it_is and all(stock_bytes(program, card) <= budget for card, budget in budgets.items()):
            return Decision("left_alone")  # Stock's kernels write over their inputs, which no plan counts on.
        raise _for_another_run(error, program, hardware, swap, on_host) from None
    traffic = [fitted.plan.traffic(card) for card in hardware.cards]
    moves = fitted.streamed or any(own.to_host_bytes or own.recomputed_bytes for own in traffic)
    return Decision("rewritten" if moves else "ordered", fitted)


def stock_bytes(program: Program, card: int) -> int:
    return stock_profile(program, card, ASSUMED_ROOFLINE).peak_bytes


def smallest_budget(program: Program, hardware: Hardware, swap: SwapConfig, on_host: Collection[str] | None) -> int:
    """The search goes upwards, from a product's largest tensor. Other ops may go to the host with a table."""
    made = (own.tensors[t].bytes for own, op, _ in program.all_ops() if op.work.is_heavy for t in op.outputs)
    start_bytes = max(made, default=1)
    if on_host is not None and swap.offload_state:
        return _with_early_places(program, hardware, swap, start_bytes)
    rooms = _rooms(hardware, swap, start_bytes)
    error = fit.smallest_budget(program, rooms, swap.offload_state, on_host, hardware.margin_share)
    return min(error.needed_bytes, as_stock(program, hardware))


def _for_another_run(
    error: NoRoomError, program: Program, hardware: Hardware, swap: SwapConfig, on_host: Collection[str] | None
) -> NoRoomError:
    if on_host:
        needed_bytes = _with_early_places(program, hardware, swap, hardware.budgets(swap)[error.card] + 1)
        return dataclasses.replace(error, needed_bytes=needed_bytes)
    return dataclasses.replace(error, needed_bytes=min(error.needed_bytes, as_stock(program, hardware)))


def _with_early_places(program: Program, hardware: Hardware, swap: SwapConfig, least_bytes: int) -> int:
    """The first budget from `least_bytes` on that is found to work. Each puts other variables on the card."""
    budget, unplanned = rounded_up(least_bytes), as_stock(program, hardware)
    while True:
        on_host = early_places.on_host(program, budget)
        if not on_host and unplanned <= budget:
            return budget
        lacking = fit.shortfall(
            program, _rooms(hardware, swap, budget), swap.offload_state, on_host, hardware.margin_share
        )
        if not lacking:
            return budget
        budget = rounded_up(budget + lacking) if on_host else min(unplanned, rounded_up(budget + lacking))


def _rooms(hardware: Hardware, swap: SwapConfig, budget_bytes: int) -> dict[int, Room]:
    return {card: dataclasses.replace(room, card_bytes=budget_bytes) for card, room in hardware.rooms(swap).items()}


def as_stock(program: Program, hardware: Hardware) -> int:
    """The smallest budget in which it may run as it is."""
    if program.needs_a_plan:
        return sys.maxsize
    return rounded_up(max(stock_bytes(program, card) for card in hardware.cards))
