"""Chooses card or host for the variables of a Session or of eager code, which exist before any step is seen."""

from __future__ import annotations

from collections import Counter

from mtflms.devices.cards import Card
from mtflms.pipeline import planning
from mtflms.planner.early_places import starts_on_card
from mtflms.runtime.job import Settings


class EarlyPlaces:
    """`taken` are the bytes of the variables that are on each card, by its name."""

    def __init__(self) -> None:
        self.taken = Counter[str]()

    def has_room(self, card: Card, size_bytes: int, settings: Settings) -> bool:
        budget_bytes = budget_of(card, settings)
        return budget_bytes is None or starts_on_card(size_bytes, self.taken[card.name], budget_bytes)


def budget_of(card: Card, settings: Settings) -> int | None:
    """It is None where no variable may leave the card."""
    swap = settings.swap_for([card])
    if not (swap and swap.enabled and swap.offload_state) or settings.limits.restricting_arguments:
        return None
    return planning.budget_bytes(card, swap)
