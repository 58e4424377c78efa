"""The rule for a variable that gets its place before any step has been seen."""

from __future__ import annotations

from collections import Counter

from mtflms.planner.program import HOST, Program
from mtflms.planner.state import LEAST_BYTES

_SHARE, _LARGEST_SHARE = 1 / 2, 1 / 4
_UPDATE_COPIES = 7  # A streamed Adam update holds its gradient, and each of three variables twice.


def starts_on_card(size_bytes: int, taken_bytes: int, budget_bytes: int) -> bool:
    """Half of the budget is left for the step. Weights are made before their slots, and so are the ones that stay."""
    fits = taken_bytes + size_bytes <= _SHARE * budget_bytes and size_bytes <= _LARGEST_SHARE * budget_bytes
    return fits or size_bytes < LEAST_BYTES


def is_unwieldy(size_bytes: int, budget_bytes: int) -> bool:
    """Whether the room that is left for the step may be too little for the variable's update."""
    return _UPDATE_COPIES * size_bytes > (1 - _SHARE) * budget_bytes


def on_host(program: Program, budget_bytes: int) -> set[str]:
    """The tensors of the variables that would be made on the host, with this budget for each card."""
    taken, found = Counter[int](), set()
    variables = (own for own in program.tensors if own.role == "variable" and own.card != HOST)
    for own in sorted((own for own in variables if own.bytes >= LEAST_BYTES), key=lambda own: own.turn):
        if starts_on_card(own.bytes, taken[own.card], budget_bytes):
            taken[own.card] += own.bytes
        else:
            found.add(own.name)
    return found
