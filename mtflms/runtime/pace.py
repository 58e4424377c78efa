"""Holds a plan's steps against its prediction, and says when it is time to measure the costs and plan again.

Note [Replanning]: a slow step may be waiting for its input, or for another rank. So a miss is only a reason to measure
the kernels and the link afresh, and only a change in those is a reason for another plan. That one is on trial until its
own steps have been timed, and then the faster of the two stays.
"""

from __future__ import annotations

import dataclasses
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mtflms.devices import ranks
from mtflms.findings import Finding
from mtflms.planner import planner
from mtflms.planner.costs import Costs, Link
from mtflms.planner.program import Program
from mtflms.planner.simulate import simulate
from mtflms.report import phrases, terminal
from mtflms.report.model import Timing
from mtflms.runtime import hardware
from mtflms.runtime.plan import Plan, Question

_FIRST_STEPS, _LATER_STEPS = 3, 8
_MISS = 1.1
_OTHER_BALANCE = 1.2  # Between the kernels and the link.
_LEAST_GAIN = 0.04  # Of stock's step, if another plan were to add nothing to it.
_STEPS_TO_COME = 1000  # Within so many, a new plan has to repay its planning.


class Rival(NamedTuple):
    """The plan whose place another has taken on trial, and the time of its step."""

    plan: Plan
    seconds: float


@dataclass
class Pace:
    """The times of one plan's steps. After `checks` of them the next takes longer, since each costs time.

    Attributes:
        shapes: Those of the batches whose steps count.
    """

    expected_seconds: float
    rival: Rival | None = None
    shapes: object = None
    checks: int = 0
    is_settled: bool = False
    _is_warm: bool = False
    _seconds: list[float] = field(default_factory=list)

    def note(self, seconds: float, shapes: object) -> None:
        self.shapes = shapes if self.shapes is None else self.shapes
        if self._is_warm and shapes == self.shapes:
            self._seconds.append(seconds)
        self._is_warm = True

    def take(self) -> float | None:
        """The median of the steps since the last, once there are enough."""
        if len(self._seconds) < (_LATER_STEPS << max(0, self.checks - 1) if self.is_settled else _FIRST_STEPS):
            return None
        seconds, self._seconds = statistics.median(self._seconds), []
        return seconds

    def misses(self, seconds: float) -> bool:
        return not self.expected_seconds / _MISS <= seconds <= _MISS * self.expected_seconds


def predicted_seconds(plan: Plan) -> float:
    return _timing(plan).predicted_seconds


def _timing(plan: Plan) -> Timing:
    timing = phrases.whole_step(plan.report.value.devices)
    assert timing is not None
    return timing


def may_replan(plan: Plan) -> bool:
    """Ranks wait for one another, so one's step says little of its own plan."""
    is_alone = ranks.place().size == 1
    return is_alone and plan.decision.action == "rewritten" and os.environ.get("MTFLMS_REPLAN") != "0"


def with_fresh_costs(plan: Plan, question: Question) -> Question | None:
    """None if they give no hope of a faster plan. `question` is the plan's, as things are now.

    The hope is not capped by the measured step: kernels that are timed a tenth too slow would leave none.
    """
    assert plan.decision.fitted is not None
    program, cards = plan.read.reading.program, plan.decision.fitted.plan.cards
    hosts = question.hosts(plan.swap, list(cards))
    fresh = hardware.for_a_step(question, plan.read, plan.swap, lambda: hosts, afresh=True)(plan.read).costs()
    (kernels, link), (kernels_now, link_now) = (
        _totals(program, list(cards), costs) for costs in ([own.room.costs for own in cards.values()], fresh)
    )
    slower, least_seconds = kernels_now / kernels, _timing(plan).unswapped_seconds
    links = {
        card: own.link.slower(1 / slower) for card, own in zip(cards, fresh, strict=True)
    }  # Against the old kernels.
    added = max(
        _seconds_on(plan.decision.fitted.plan, card, links[card]) - own.stock.seconds for card, own in cards.items()
    )
    is_same = 1 / _OTHER_BALANCE < slower * link_now / link < _OTHER_BALANCE
    repays = slower * added * _STEPS_TO_COME > (plan.report.value.planning_seconds or 0)
    if is_same or added < _LEAST_GAIN * least_seconds or not repays:
        return None
    terminal.print_line("the kernels or the link are not as planned for, so another plan is tried")
    return dataclasses.replace(question, costs=fresh)


def _seconds_on(plan: planner.Plan, card: int, link: Link) -> float:
    own = plan.cards[card]
    inner = (
        plan.trips(op) * (_seconds_on(body, card, link) - body.cards[card].simulation.seconds)
        for op, body in plan.loops.items()
    )
    return simulate(own.schedule, Costs(own.room.costs.roofline, link)).seconds + sum(inner)


def _totals(program: Program, cards: Sequence[int], costs: Sequence[Costs]) -> tuple[float, float]:
    """The seconds of all kernels, and the link's bytes a second, there and back."""
    rooflines, link = {card: own.roofline for card, own in zip(cards, costs, strict=True)}, costs[0].link
    ops = ((op, trips) for _, op, trips in program.all_ops() if op.card in rooflines)
    seconds = sum(trips * rooflines[op.card].seconds(op.work) for op, trips in ops)
    return seconds, statistics.harmonic_mean([link.to_host_bytes_per_second, link.to_card_bytes_per_second])


def report(plan: Plan, seconds: float, rival: Rival | None = None) -> None:
    """Puts the measured step into the report of the plan that stays, with what became of its `rival`."""
    devices = plan.report.value.devices
    timings = (own.timing and dataclasses.replace(own.timing, measured_seconds=seconds) for own in devices)
    plan.report.set(devices=tuple(dataclasses.replace(d, timing=t) for d, t in zip(devices, timings, strict=True)))
    findings = []
    if rival:
        kept, other = phrases.duration(seconds), phrases.duration(rival.seconds)
        message = (
            f"The kernels or the link were not as planned for, so two plans were tried: {kept} a step, and {other}."
        )
        findings.append(Finding("replanned", "harmless", f"{message} The faster stays."))
    plan.report.publish(findings)
    terminal.print_step(plan.report.value)
    if rival:
        terminal.print_line(f"this plan stays: the other took {phrases.duration(rival.seconds)} a step")
