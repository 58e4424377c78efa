"""Applies a plan, and has the check prove the graph that comes of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mtflms.devices import ranks
from mtflms.errors import MtflmsError
from mtflms.findings import gin_flag
from mtflms.graph.apply.edits import Applied, apply
from mtflms.graph.check import memory, order, values
from mtflms.graph.op_types import has_effect
from mtflms.graph.read.reader import Context
from mtflms.graph.step import Step
from mtflms.pipeline.reading import Read
from mtflms.planner.bound_check import BrokenPlanError
from mtflms.planner.fit import Fit


@dataclass(frozen=True)
class Proven:
    """A final graph that does what its step does. `bounds` are the most bytes that each card can hold."""

    applied: Applied
    values: Mapping[str, str]
    bounds: Mapping[int, int]

    def bounds_for(self, context: Context) -> dict[int, int]:
        """The same, for inputs of other sizes."""
        applied = self.applied
        return memory.bounds(
            context, applied.step, self.values, applied.repeats, applied.chains, ranks.fusion_buffers()
        )


def prove(context: Context, applied: Applied, capacities: Mapping[int, int]) -> Proven:
    """Raises BrokenPlanError."""
    final = values.with_plain_assignments(context.step, applied.step)
    found = values.match(context.step, final, applied.repeats)
    order.require_same_order(context.step, final, found, applied.repeats)
    bounds = Proven(applied, found.value, {}).bounds_for(context)
    for card, room_bytes in capacities.items():
        if bounds[card] > room_bytes:
            raise BrokenPlanError(f"{context.cards[card]} may hold {bounds[card]} bytes, and has room for {room_bytes}")
    return Proven(applied, found.value, bounds)


def carry_out(read: Read, fitted: Fit) -> Proven:
    applied = apply(read.context.step, read.reading, fitted.plan.edits(), fitted.streamed)
    with _rejecting():
        return prove(read.context, applied, {card: own.room.card_bytes for card, own in fitted.plan.cards.items()})


def after_passes(step: Step, passed: Step) -> Step:
    """Returns `passed`, once sure that our passes have kept each effect. The plan's own check starts after them."""
    with _rejecting():
        values.require_all_run(step, passed, has_effect)
    return passed


@contextlib.contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except BrokenPlanError as error:
        raise MtflmsError(
            f"The plan failed its own check, so nothing of it has run: {error}. This is a fault in mtflms.",
            f"Please report it. Meanwhile, try {gin_flag('SwapConfig.recompute', False)}, or another budget.",
            code="plan_rejected",
        ) from None
