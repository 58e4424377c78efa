"""The rule for a variable that gets its place before any step has been seen, and the budgets that follow from it."""

from __future__ import annotations

import math
from collections.abc import Collection

from mtflms.planner.state import LEAST_BYTES

_SHARE, _PARTS = 0.5, 4


def starts_on_card(size_bytes: int, taken_bytes: int, budget_bytes: int) -> bool:
    """Half of the budget is left for the step. Weights are made before their slots, and so are the ones that stay."""
    fits = taken_bytes + size_bytes <= _SHARE * budget_bytes and not is_unwieldy(size_bytes, budget_bytes)
    return fits or size_bytes < LEAST_BYTES


def is_unwieldy(size_bytes: int, budget_bytes: int) -> bool:
    return _PARTS * size_bytes > budget_bytes


def budget_that_works(sizes: Collection[int], with_all_bytes: int, with_none_bytes: int) -> int:
    """For variables of these sizes, given what the step needs with all of them on the card, and with none."""
    keeping_all = max(with_all_bytes, math.ceil(sum(sizes) / _SHARE), _PARTS * max(sizes))
    return min(keeping_all, math.ceil(with_none_bytes / (1 - _SHARE)))
