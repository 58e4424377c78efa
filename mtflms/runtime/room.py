"""Looks at the cards before each step, so that a step for which there is no longer room is never begun."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtflms.devices.cards import Card, PeakMeter, Session
from mtflms.findings import Finding, Severity
from mtflms.planner.search import MARGIN_SHARE
from mtflms.report.model import Device
from mtflms.runtime.hardware import variable_bytes
from mtflms.runtime.plan import Plan
from mtflms.units import format_size

LOST = "room_lost"

_EXECUTORS = 4  # Each set of fetches has its own, and those have their own constants.
_STOCK_SHARE = 0.9
_NOTABLE_SHARE = 0.1  # Of a card. So much has to come free for a new plan, or be taken for a warning.

_under_way: list[object] = []  # The process's steps. One's tensors are no reason for another to plan again.


@contextlib.contextmanager
def step_under_way() -> Iterator[None]:
    _under_way.append(None)
    try:
        yield
    finally:
        _under_way.pop()


def is_a_step_under_way() -> bool:
    return bool(_under_way)


class _Span(NamedTuple):
    """Between steps, so many bytes of the card are `usual`. The plan suits it from `least` to `most`."""

    card: Card
    least: float
    usual: int
    most: float


def _span(plan: Plan, number: int, card: Card, device: Device) -> _Span:
    fitted, planned = plan.decision.fitted, plan.hardware.cards[number]
    program = fitted.plan.program if fitted else plan.read.reading.program
    own_bytes, constant_bytes = variable_bytes(program, number), program.constant_bytes(number)
    usual, margin_bytes = own_bytes + planned.taken_bytes - planned.unreachable_bytes, MARGIN_SHARE * card.limit_bytes
    needed = fitted.plan.cards[number].room.card_bytes if fitted else (device.unswapped_peak_bytes or 0) / _STOCK_SHARE
    most = max(own_bytes + card.limit_bytes - needed, usual + margin_bytes)
    most += min(_EXECUTORS * constant_bytes, constant_bytes + margin_bytes)
    has_all_that_is_left = (device.budget_bytes or 0) >= planned.limit_bytes - planned.taken_bytes
    is_held_back = has_all_that_is_left and plan.decision.action == "rewritten"
    return _Span(card, usual - _NOTABLE_SHARE * card.limit_bytes if is_held_back else 0, usual, most)


class RoomWatch:
    """Watches the room of one plan. `cards` are those of the session that runs it.

    Room that has come free must stay so for `patience` steps.
    """

    def __init__(self, plan: Plan, cards: Sequence[Card], session: Session, patience: int) -> None:
        self._meter, self._patience, self._roomy_steps = PeakMeter(session.config), patience, 0
        devices = zip(plan.hardware.cards, plan.report.value.devices, strict=True)
        self._spans = [_span(plan, number, cards[number], device) for number, device in devices]

    def change(self) -> Finding | None:
        """Why the step needs another plan, if it does."""
        found = [(span, self._meter.in_use_bytes(span.card)) for span in self._spans if not _under_way]
        for (card, _, usual, most), in_use in found:
            if in_use > most:
                message = f"Something else has taken {format_size(in_use - usual)} of {card.label}."
                severity: Severity = "warning" if in_use - usual > _NOTABLE_SHARE * card.limit_bytes else "harmless"
                return Finding(LOST, severity, f"{message} The step has a new plan, for what is left.")
        freed = [(span.card, span.usual - in_use) for span, in_use in found if in_use < span.least]
        self._roomy_steps = (self._roomy_steps + 1) * bool(freed)
        if self._roomy_steps < self._patience:
            return None
        message = f"{format_size(freed[0][1])} of {freed[0][0].label} are free again, and the step has a new plan."
        return Finding("room_regained", "harmless", message)
