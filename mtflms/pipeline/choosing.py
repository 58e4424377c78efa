"""Plans a step's forms in turn, and takes the fastest that fits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mtflms.config import SwapConfig
from mtflms.pipeline import planning
from mtflms.pipeline.planning import Decision, Hardware
from mtflms.planner import smaller
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import Program

_GOOD_ENOUGH = 1.1  # Over the same form with all the room that it could use.
_WORTH_SLICING = 1.02


class HasProgram(Protocol):
    @property
    def program(self) -> Program: ...


Form = TypeVar("Form", bound=HasProgram)
Form_co = TypeVar("Form_co", bound=HasProgram, covariant=True)


class Offered(Protocol[Form_co]):
    """See `forms.Forms`."""

    @property
    def stock(self) -> Form_co: ...

    @property
    def whole(self) -> Form_co: ...

    @property
    def leanest(self) -> Form_co: ...

    def usual(self, budget_bytes: int) -> Iterable[Form_co]: ...

    def spare(self, budget_bytes: int) -> Iterable[Form_co]: ...


@dataclass(frozen=True)
class Listed(Generic[Form]):
    """Forms that have been made beforehand, for one budget. The first is the whole one."""

    first: Sequence[Form]
    then: Sequence[Form] = ()
    unchanged: Form | None = None

    @property
    def stock(self) -> Form:
        return self.unchanged or self.whole

    @property
    def whole(self) -> Form:
        return self.first[0]

    @property
    def leanest(self) -> Form:
        return (self.then or self.first)[-1]

    def usual(self, budget_bytes: int) -> Iterable[Form]:
        return self.first

    def spare(self, budget_bytes: int) -> Iterable[Form]:
        return self.then


@dataclass(frozen=True)
class Choice(Generic[Form]):
    """If no form fits, it is the one that needs the smallest budget, with its refusal."""

    form: Form
    hardware: Hardware
    outcome: Decision | NoRoomError


def choose(
    forms: Offered[Form], hardware_for: Callable[[Form], Hardware], swap: SwapConfig, on_host: Collection[str] | None
) -> Choice[Form]:
    budget_bytes = min(hardware_for(forms.whole).budgets(swap).values())
    tried: dict[Program, Choice[Form]] = {}

    def plan(form: Form) -> Choice[Form]:
        if form.program not in tried:
            hardware = hardware_for(form)
            try:
                tried[form.program] = Choice(form, hardware, planning.decide(form.program, hardware, swap, on_host))
            except NoRoomError as error:
                tried[form.program] = Choice(form, hardware, error)
        return tried[form.program]

    def fitting(offered: Iterable[Form]) -> Iterable[tuple[Choice[Form], Decision]]:
        choices = (plan(form) for form in offered if smaller.largest_op_bytes(form.program) <= budget_bytes)
        return ((own, own.outcome) for own in choices if isinstance(own.outcome, Decision))

    best, least_seconds = None, float("inf")
    for choice, decision in fitting(forms.usual(budget_bytes)):
        if _WORTH_SLICING * decision.seconds >= least_seconds:
            break
        best, least_seconds = choice, decision.seconds
        if decision.seconds <= _GOOD_ENOUGH * decision.unswapped_seconds:
            break
    if best := best or next((choice for choice, _ in fitting(forms.spare(budget_bytes))), None):
        return best
    last = plan(forms.leanest)
    if _needed_bytes(last) > smaller.largest_op_bytes(forms.whole.program):
        last = min(plan(forms.whole), last, key=_needed_bytes)
    if not on_host and planning.as_stock(forms.stock.program, last.hardware) < _needed_bytes(last):
        return min(plan(forms.stock), last, key=_needed_bytes)
    return last


def _needed_bytes(choice: Choice[Form]) -> int:
    return choice.outcome.needed_bytes if isinstance(choice.outcome, NoRoomError) else 0


def smallest_budget(
    forms: Offered[Form], hardware_for: Callable[[Form], Hardware], swap: SwapConfig, on_host: Collection[str] | None
) -> int:
    whole, leanest = forms.whole, forms.leanest
    least = planning.smallest_budget(leanest.program, hardware_for(leanest), swap, on_host)
    if leanest.program is not whole.program and least > smaller.largest_op_bytes(whole.program):
        least = min(least, planning.smallest_budget(whole.program, hardware_for(whole), swap, on_host))
    # Variables that get their places before the plan would get others in another budget.
    return least if on_host is not None else min(least, planning.as_stock(forms.stock.program, hardware_for(whole)))
