"""Runs the steps of one session, or of one function: each with a plan that serves it, and another when that changes."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.devices import host_memory
from mtflms.devices.cards import PeakMeter, Session
from mtflms.errors import ConfigError, DoesNotFitError, MtflmsError
from mtflms.findings import Finding
from mtflms.graph.nodes import Shape
from mtflms.graph.passes.sizes import Watch
from mtflms.graph.step import Step
from mtflms.pipeline.prepare import Preparation
from mtflms.planner.search import MARGIN_SHARE
from mtflms.runtime import journal, measuring, pace, recovery, serving
from mtflms.runtime.job import Job
from mtflms.runtime.plan import Plan, Question, collector_paused, make_plan
from mtflms.runtime.room import LOST, RoomWatch, is_a_step_under_way, step_under_way

Value: TypeAlias = np.ndarray | tf.Tensor
StockRun = Callable[[tf.RunOptions | None, tf.RunMetadata | None], list[Value]]

_MOST_PLANS = 16
_MOST_PLANS_OF_UPDATES = 256  # A program may have a run for each large variable.
_MOST_MARGIN = 0.25


class Installed(Protocol):
    """A Step that is ready to run, with Grappler's rewriting off. Its executors and constants are freed with it."""

    findings: Sequence[Finding]

    def run(
        self, asked: Step, values: Mapping[str, Value], options: tf.RunOptions | None, metadata: tf.RunMetadata | None
    ) -> list[Value]:
        """Runs the targets of `asked`, and returns its results. `values` are by feed."""


@dataclass(eq=False)
class Run:
    """One kind of run: a captured step, and what has been learned about it. `on_host` is as in a Question."""

    step: Step
    is_compiled: bool = False
    on_host: frozenset[str] = frozenset()
    served_by: WeakKeyDictionary[Plan, bool] = field(default_factory=WeakKeyDictionary)
    prepared: dict[frozenset[tuple[str, bool]], Step] = field(default_factory=dict)

    def __post_init__(self) -> None:
        feeds = [node for name in self.step.feeds if (node := self.step.nodes.get(name)) and node.op == "Placeholder"]
        shapes = {node.name: tf.TensorShape(node.attrs["shape"].shape) for node in feeds}
        self.conditions = [n.name for n in feeds if n.dtype("dtype") == tf.bool and shapes[n.name].rank in (0, None)]
        self.open_feeds = [
            n.name
            for n in feeds
            if n.dtype("dtype") not in (tf.resource, tf.variant) and not shapes[n.name].is_fully_defined()
        ]


class Runner:
    """With no `install`, only stock's own runs are possible: those of a session that was made before mtflms was on."""

    def __init__(
        self,
        job: Job,
        preparation: Preparation,
        session: Session,
        install: Callable[[Step], Installed] | None,
        declared: Plan | None = None,
    ) -> None:
        self._job, self._preparation, self._session, self._install = job, preparation, session, install
        self._plans = [declared] if declared else []  # The one that ran last is last.
        self._measured: dict[str, int] = {}
        self._readings: dict[Plan, Installed] = {}  # Of the sizes that a plan's steps have noted.
        self._installed: dict[Plan, Installed] = {}
        self._meters: dict[Plan, PeakMeter | None] = {}  # Of the plans whose first step is still to come.
        self._rooms: dict[Plan, RoomWatch] = {}
        self._paces: dict[Plan, pace.Pace] = {}
        self._changes = 0  # Of the room. Each makes the next harder, since a plan takes time.
        self._lock = threading.RLock()
        for plan in self._plans:
            self._meters[plan] = measuring.start(plan, session)

    def has_a_plan_for(self, run: Run) -> bool:
        with self._lock:
            return bool(self._serving(run))

    def run(
        self,
        run: Run,
        values: Mapping[str, Value],
        stock: StockRun | None,
        options: tf.RunOptions | None,
        metadata: tf.RunMetadata | None,
        parts: Mapping[str, Shape] | None = None,
    ) -> list[Value]:
        """`stock` runs the program's own step, where that is possible. `parts` are the shapes inside fed optionals."""
        with self._lock:
            plan = self._plan_for(run, values, parts or {})
            if self._at_its_fastest(self._with_room(plan)) is not plan:  # The other has to hold for this batch too.
                plan = self._plan_for(run, values, parts or {})
            if stock is None or self._needs_a_copy(plan):
                installed = self._installed.get(plan) or self._installing(plan)
                stock = lambda options, metadata: installed.run(run.step, values, options, metadata)  # noqa: E731
            is_first, started = plan in self._meters, time.perf_counter()
        try:
            with step_under_way():
                if is_first:
                    results = measuring.first_step(plan, self._meters.get(plan), stock, options, metadata)
                    self._meters.pop(plan, None)
                else:
                    results = stock(options, metadata)
        except tf.errors.OpError as error:
            recovery.advise(error, self._job, plan)
            raise
        if plan in self._paces and not (options and options.trace_level):
            self._paces[plan].note(time.perf_counter() - started, [values[name].shape for name in run.open_feeds])
        if not plan.report.is_quiet:
            self._job.latest, self._job.steps_run = plan, self._job.steps_run + 1
        if plan.read.watch and self._install and plan in self._installed:
            with self._lock:
                self._follow_sizes(plan, plan.read.watch, self._install)
        return results

    def _follow_sizes(self, plan: Plan, watch: Watch, install: Callable[[Step], Installed]) -> None:
        """Drops a plan that a size has outgrown, or that moves tensors on a guess. See Note [Measured sizes]."""
        if plan not in self._readings:
            self._readings[plan] = install(watch.reading)
        (noted,) = self._readings[plan].run(watch.reading, {}, None, None)
        sizes = {name: size for name, size in zip(watch.counted, np.asarray(noted).tolist(), strict=True) if size}
        was_guessed = plan.proven and sizes and not plan.question.measured
        if was_guessed or any(size > watch.counted[name] for name, size in sizes.items()):
            self._measured |= {n: max(size, self._measured.get(n, 0)) for n, size in sizes.items()}
            self._drop(plan)

    def _serving(self, run: Run) -> list[Plan]:
        settings = self._job.settings
        of_models = [plan for plan in self._plans if plan.question.step.runs_a_model]
        of_updates = [plan for plan in self._plans if not plan.question.step.runs_a_model]
        oldest = of_models[:-_MOST_PLANS] + of_updates[:-_MOST_PLANS_OF_UPDATES]
        for plan in [plan for plan in self._plans if plan.settings != settings] + oldest:
            self._drop(plan)
        run.served_by |= {p: serving.serves_fetches(p, run.step) for p in self._plans if p not in run.served_by}
        return [plan for plan in self._plans if run.served_by[plan]]

    def _plan_for(self, run: Run, values: Mapping[str, Value], parts: Mapping[str, Shape]) -> Plan:
        truths = {name: bool(values[name]) for name in run.conditions if values[name].shape == ()}
        seen = {f"{name}:0": tuple(values[name].shape) for name in run.open_feeds} | dict(parts)
        plans = sorted(self._serving(run), key=lambda plan: plan.stock_bytes)
        plan = next((own for own in plans if serving.is_known_to_hold(own, truths, seen)), None)
        alike = [own for own in plans if own.question.truths.items() <= truths.items()]
        if plan is None and alike:
            with collector_paused():
                plan = alike[-1] if serving.prove_for(alike[-1], seen) else None
        if plan is None:
            self._clear_the_card_for(None)
            facts = (truths, seen, run.on_host, run.is_compiled, run.prepared, dict(self._measured))
            plan = make_plan(
                Question(self._job, run.step, self._preparation, self._session, *facts, may_copy=bool(self._install))
            )
            self._meters[plan] = measuring.start(plan, self._session)
        self._plans = [*(own for own in self._plans if own is not plan), plan]
        self._clear_the_card_for(plan)
        return plan

    def _clear_the_card_for(self, plan: Plan | None) -> None:
        """Other plans' executors hold their constants on the card. Those that ran last stay, if there is room."""
        spare_share = max(MARGIN_SHARE / 2, 1 - 2 * plan.peak_share if plan else 0)
        for other in [own for own in reversed(self._plans) if own is not plan and own in self._installed]:
            if (spare_share := spare_share - other.constant_share) < 0:
                del self._installed[other]

    def _with_room(self, plan: Plan) -> Plan:
        """The plan itself, or another for the same step if the cards have less room now, or much more."""
        if self._session.target or not self._install or plan.decision.action in ("disabled", "not_planned"):
            return plan
        if plan not in self._rooms:
            self._rooms[plan] = RoomWatch(plan, self._preparation.cards, self._session, 2**self._changes)
        if (change := self._rooms[plan].change()) is None:
            return plan
        more_margin = min(_MOST_MARGIN, MARGIN_SHARE * (2**self._changes - 1)) * (change.code == LOST)
        question = self._asked_again(plan)
        self._changes += 1
        self._drop(plan)
        try:
            plan = make_plan(dataclasses.replace(question, more_margin=more_margin, has_usual_margin=False))
        except DoesNotFitError:
            if self._job.before_refusing:
                self._job.before_refusing()
            raise
        journal.note(change)
        plan.report.warn([change])
        self._meters[plan], self._plans = measuring.start(plan, self._session), [*self._plans, plan]
        return plan

    def _asked_again(self, plan: Plan) -> Question:
        """The variables stay where they are."""
        on_host = plan.host_state if plan.question.on_host is None else plan.question.on_host
        return dataclasses.replace(
            plan.question, preparation=self._preparation, session=self._session, on_host=on_host, costs=()
        )

    def _at_its_fastest(self, plan: Plan) -> Plan:
        """The plan itself, another on trial, or the one that it has not beaten. See Note [Replanning]."""
        if not plan.proven or plan.report.is_quiet:
            return plan
        if plan not in self._paces:
            self._paces[plan] = pace.Pace(pace.predicted_seconds(plan))
        own = self._paces[plan]
        if (seconds := own.take()) is None:
            return plan
        rival, own.rival = own.rival, None
        if rival and rival.seconds < seconds:
            pace.report(rival.plan, rival.seconds, pace.Rival(plan, seconds))
            settled = pace.Pace(rival.seconds, None, own.shapes, own.checks, is_settled=True)
            return self._in_place_of(plan, rival.plan, settled)
        is_off = not rival and own.misses(seconds)
        if is_off or not own.is_settled:
            pace.report(plan, seconds, rival)
            own.expected_seconds, own.is_settled, own.checks = seconds, True, own.checks + is_off
        is_free_to_probe = is_off and not self._session.target and not is_a_step_under_way()
        return self._on_trial(plan, own) if is_free_to_probe and pace.may_replan(plan) else plan

    def _on_trial(self, plan: Plan, own: pace.Pace) -> Plan:
        try:
            with step_under_way():  # The probes' tensors are no loss of room for another session.
                question = pace.with_fresh_costs(plan, self._asked_again(plan))
            if question is None:
                return plan
            other = make_plan(question)
            self._meters[other] = measuring.start(other, self._session)
        except (MtflmsError, tf.errors.OpError):  # Such as for want of host memory. The present plan does run.
            plan.report.publish()
            return plan
        rival = pace.Rival(plan, own.expected_seconds)
        return self._in_place_of(plan, other, pace.Pace(pace.predicted_seconds(other), rival, own.shapes, own.checks))

    def _in_place_of(self, old: Plan, new: Plan, own: pace.Pace) -> Plan:
        self._drop(old)
        self._plans, self._paces[new] = [*self._plans, new], own
        return new

    def _needs_a_copy(self, plan: Plan) -> bool:
        """A step that fits runs as a copy too if it has been changed, hands on draws, or other ranks have plans."""
        may_copy = plan.decision.action == "left_alone" and self._install and not plan.question.is_compiled
        return bool(
            plan.proven or plan.read.stages or (may_copy and (plan.draws_or_waits_for_ranks or plan.read.watch))
        )

    def _installing(self, plan: Plan) -> Installed:
        if self._install is None:
            raise ConfigError(
                "The step needs a plan, and its session was made before mtflms was switched on.",
                "Import mtflms.tflms, or call mtflms.enable(), before the session is made. Or use `mtflms run`.",
                code="session_too_early",
            )
        with collector_paused():
            installed = self._installed[plan] = self._install(plan.step)
        host_memory.give_back(plan.question.step)
        plan.report.warn(installed.findings)
        return installed

    def _drop(self, plan: Plan) -> None:
        self._plans = [own for own in self._plans if own is not plan]
        self._meters.pop(plan, None)
        self._installed.pop(plan, None)
        self._readings.pop(plan, None)
        self._rooms.pop(plan, None)
        self._paces.pop(plan, None)
