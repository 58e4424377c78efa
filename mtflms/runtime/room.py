"""Looks at the cards before each step, so that a step for which there is no longer room is never begun."""

from __future__ import annotations

from typing import NamedTuple

from mtflms.devices.cards import Card, PeakMeter, Session
from mtflms.findings import Finding
from mtflms.planner.fit import MARGIN_SHARE
from mtflms.runtime.hardware import variable_bytes
from mtflms.runtime.plan import Plan
from mtflms.units import format_size

_EXECUTORS = 4  # Each set of fetches has its own, and those have their own constants.
_STOCK_SHARE = 0.9
_WORTH_A_PLAN = 0.1  # The share of a card that has to come free.


class _Span(NamedTuple):
    """Between steps, so many bytes of the card are `usual`. The plan suits it from `least` to `most`."""

    card: Card
    least: float
    usual: int
    most: int


class Room:
    """What one plan needs of this process's cards. `cards` are those of the session that runs it."""

    def __init__(self, plan: Plan, cards: list[Card], session: Session) -> None:
        self._meter, self._spans = PeakMeter(session.config), list[_Span]()
        fitted = plan.decision.fitted
        program = fitted.plan.program if fitted else plan.read.reading.program
        for (number, planned), device in zip(plan.hardware.cards.items(), plan.report.value.devices, strict=True):
            card, own_bytes = cards[number], variable_bytes(program, number)
            constant_bytes = program.constant_bytes(number)
            needed = (
                fitted.plan.cards[number].room.card_bytes
                if fitted
                else (device.unswapped_peak_bytes or 0) / _STOCK_SHARE
            )
            usual = own_bytes + planned.taken_bytes - planned.unreachable_bytes
            most = max(own_bytes + card.limit_bytes - needed, usual + MARGIN_SHARE * card.limit_bytes)
            is_held_back = (
                plan.decision.action == "rewritten"
                and (device.budget_bytes or 0) >= planned.limit_bytes - planned.taken_bytes
            )
            least = usual - _WORTH_A_PLAN * card.limit_bytes if is_held_back else 0
            self._spans.append(
                _Span(
                    card,
                    least,
                    usual,
                    int(most) + min(_EXECUTORS * constant_bytes, constant_bytes + int(MARGIN_SHARE * card.limit_bytes)),
                )
            )

    def change(self) -> Finding | None:
        """Why the step needs another plan, if it does."""
        for card, least, usual, most in self._spans:
            in_use = self._meter.in_use_bytes(card)
            if in_use > most:
                message = f"Something else has taken {format_size(in_use - usual)} of {card.label}."
                return Finding("room_lost", "warning", f"{message} The step has a new plan, for what is left.")
            if in_use < least:
                message = f"{format_size(usual - in_use)} of {card.label} are free again, and the step has a new plan."
                return Finding("room_regained", "harmless", message)
        return None
