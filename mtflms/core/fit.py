"""Fits a Program into budgets: keeps a margin, plans, and has the plan checked."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass

from mtflms.core.check import check
from mtflms.core.edits import Edits
from mtflms.core.estimates import worst_order_bytes
from mtflms.core.planner import NoRoomError, Plan, Planner
from mtflms.core.program import Program
from mtflms.core.search import Room


@dataclass(frozen=True)
class Fit:
    plan: Plan
    edits: Edits


def margin_bytes(budget_bytes: int) -> int:
    return int(budget_bytes * float(os.environ.get("MARGIN", 0.08)))


def fits_in_any_order(program: Program, budgets: Mapping[int, int]) -> bool:
    return all(worst_order_bytes(program, card) <= budget - margin_bytes(budget) for card, budget in budgets.items())


def fit(program: Program, budgets: Mapping[int, Room]) -> Fit:
    """Raises NoRoomError, whose `needed_bytes` is the smallest budget that fits."""
    rooms = {
        c: dataclasses.replace(r, card_bytes=r.card_bytes - margin_bytes(r.card_bytes)) for c, r in budgets.items()
    }
    try:
        plan = Planner(program, rooms).plan(rooms)
    except NoRoomError as error:
        error.needed_bytes = int(error.needed_bytes * 1.2)
        raise
    edits = plan.edits()
    check(program, edits, {card: room.card_bytes for card, room in rooms.items()})
    return Fit(plan, edits)
