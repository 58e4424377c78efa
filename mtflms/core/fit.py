"""Fits a Program into budgets: keeps a margin, plans, and has the plan checked."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from mtflms.core.check import check
from mtflms.core.edits import Edits
from mtflms.core.estimates import worst_order_bytes
from mtflms.core.planner import NoRoomError, Plan, Planner
from mtflms.core.program import Program
from mtflms.core.search import Room

# For what no Program shows: constants that Grappler folds, summaries, and the scratch space of a card's libraries.
MARGIN_SHARE = 0.03
_ANY_ORDER_SHARE = 0.9  # An unordered step gets no replay of the allocator, so it gets more to spare.


@dataclass(frozen=True)
class Fit:
    plan: Plan
    edits: Edits


def fits_in_any_order(program: Program, budgets: Mapping[int, int]) -> bool:
    return all(worst_order_bytes(program, card) <= _ANY_ORDER_SHARE * budget for card, budget in budgets.items())


def fit(program: Program, budgets: Mapping[int, Room], margin_share: float = MARGIN_SHARE) -> Fit:
    """Raises NoRoomError, whose `needed_bytes` is the smallest budget that fits."""
    rooms = _within(budgets, margin_share)
    try:
        plan = Planner(program, rooms).plan(rooms)
    except NoRoomError as error:
        raise _smallest_budget(program, budgets, margin_share, error) from None
    edits = plan.edits()
    check(program, edits, {card: room.card_bytes for card, room in rooms.items()})
    return Fit(plan, edits)


def _within(budgets: Mapping[int, Room], margin_share: float) -> dict[int, Room]:
    return {
        card: dataclasses.replace(room, card_bytes=int(room.card_bytes * (1 - margin_share)))
        for card, room in budgets.items()
    }


def _smallest_budget(
    program: Program, budgets: Mapping[int, Room], margin_share: float, error: NoRoomError
) -> NoRoomError:
    """What counts as a small buffer depends on the budget, so the answer is tried before it is given."""
    budget = 0
    while error.needed_bytes > int(budget * (1 - margin_share)):
        budget = math.ceil(error.needed_bytes / (1 - margin_share) / (1 << 20) + 1e-6) << 20
        rooms = _within({c: dataclasses.replace(room, card_bytes=budget) for c, room in budgets.items()}, margin_share)
        planner = Planner(program, rooms)
        error = max((planner.least(card) for card in rooms), key=lambda least: least.needed_bytes)
    error.needed_bytes = budget
    return error
