"""One graph's way through: read, check placement, plan, rewrite, and then check the first real step.

Every way in (hook, wrapper, `rewrite`) configures the one Job of its graph, so the graph is rewritten once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig
from mtflms.devices import cards as cards_module
from mtflms.devices.cards import Card, PeakMeter
from mtflms.errors import MtflmsError, PlacementError
from mtflms.findings import Finding
from mtflms.frontends.model_facts import ModelFacts
from mtflms.graph import gather, session_options, sessions, walk
from mtflms.graph.ibm_options import Limits, limits_of
from mtflms.graph.lone_fetches import Fetches
from mtflms.graph.pinning import with_state_pinned
from mtflms.graph.step import Step
from mtflms.pipeline.swapping import Outcome, swap_step
from mtflms.placement import ran, work
from mtflms.placement.slices import slice_findings
from mtflms.planner.program import Program
from mtflms.report import terminal
from mtflms.report.model import Report
from mtflms.runtime import journal, recovery
from mtflms.runtime.no_card import require_a_card
from mtflms.units import format_size

_NOTABLE_SHARE = 0.1


class Job:
    """Set the attributes, then make a session on the graph, or call `prepare`."""

    def __init__(self) -> None:
        self.swap: SwapConfig | None = None
        self.placement: PlacementConfig | None = None
        self.swaps = False
        self.find_step: Callable[[], Step] | None = None
        self.adopt: Callable[[Outcome], Sequence[Finding]] = lambda outcome: ()  # Puts a twin to use.
        self.limits = Limits()
        self.model = ModelFacts()
        self.report_dir: str | None = None
        self.report: Report = Report()
        self.is_verified = False
        self.is_wrapped = False  # Whether a wrapper can build the graph again.
        self.steps_run = 0
        self.has_hook = False
        self._outcome: Outcome | None = None
        self._fetches: Fetches | None = None
        self._meter: PeakMeter | None = None

    @classmethod
    def of(cls, graph: Any) -> Job:
        if sessions.supervisor_of(graph) is None:
            sessions.supervise(graph, cls())
        job = sessions.supervisor_of(graph)
        if limits := limits_of(graph):
            job.limits, job.swaps = limits, True
        return job

    @property
    def is_prepared(self) -> bool:
        return self._outcome is not None

    def before_session(self, target: str, config: Any) -> Any:
        if self.swaps:
            config = session_options.with_exact_chunks(config)
        if not self.is_prepared and self.find_step:
            self.prepare((target, config))
        if self._outcome is None:
            return config
        if self._outcome.cards and not target and self._meter is None:
            self._meter = PeakMeter(config)
            for card in self._outcome.cards:
                self._meter.reset(card)
        if self.report.action == "left_alone" and (finding := session_options.left_on(config)):
            self._publish([] if finding in self.report.findings else [finding])
        if self.report.action not in ("rewritten", "ordered"):
            return config
        if findings := [
            finding for finding in session_options.overruled(config) if finding not in self.report.findings
        ]:
            terminal.print_findings(findings)
            self._publish(findings)
        return with_state_pinned(session_options.protect(config), self._outcome.reading.graph, self._outcome.host_state)

    def prepare(self, session: tuple[str, Any] | None) -> None:
        """`session` is the target and the options of the session to come. Without them, no card is opened."""
        assert self.find_step is not None
        self.placement = self.placement or PlacementConfig()
        self.swap = (self.swap or SwapConfig()) if self.swaps else None
        with self._reporting_failure(), _collector_paused():
            cards = self._cards(session)
            started = time.perf_counter()
            step = self.find_step()  # This can add the shapes of the first batch to self.swap.
            swap = self.swap = self.limited(self.swap or SwapConfig(), cards) if self.swaps else None
            limits, unmatched = self.limits.checked_against(step.ops, [card.name for card in cards])
            planned = swap if swap and swap.enabled and cards else None
            reading, context = gather.read(
                step, cards, planned or (swap if swap and swap.shapes else None), self.model.features, limits=limits
            )
            if self.model.variables_exist:
                cards = [_less_own_variables(card, reading.program, n) for n, card in enumerate(cards)]
            placement, findings = work.weigh(reading, context.placer, cards, "graph")
            findings += slice_findings(self.model.lowering, cards) if cards else []
            self.report = dataclasses.replace(journal.new_report(), mode=self.model.mode, placement=placement)
            self._judge(findings)
            outcome = swap_step(
                step, reading, context, cards, swap, self.model, session, recovery.margin_share(self.report_dir)
            )
            findings = [*outcome.findings, *self.adopt(outcome), *(unmatched if self.model.mode == "train" else ())]
        self._outcome, self._fetches = outcome, Fetches(step, outcome.applied.edges)
        self.report = dataclasses.replace(
            self.report,
            action=outcome.action,
            devices=outcome.devices,
            host_budget_bytes=outcome.host_budget_bytes,
            planning_seconds=time.perf_counter() - started,
        )
        self._publish(findings)
        terminal.print_plan(journal.without_noted(self.report))

    def run(self, stock_run: Callable[..., Any], fetches: Any, options: Any, metadata: Any) -> Any:
        if self._fetches is None:
            return stock_run(options, metadata)
        ops = self._fetches.ops_of(fetches)
        is_step = self._fetches.is_step(ops)
        try:
            if is_step and not self.is_verified:
                results = self._run_and_verify(stock_run, ops, options, metadata)
            else:
                results = stock_run(options, metadata)
        except tf.errors.OpError as error:
            if self.swap and self.swap.enabled and self.report.devices and recovery.is_card_full(error):
                self._advise_on(error)
            raise
        self.steps_run += is_step
        return results

    def check_room(self) -> None:
        """Between steps, a card should hold the plan's variables and little else."""
        if self._meter is None or self._outcome is None or not self._outcome.applied.chains:
            return
        for number, card in enumerate(self._outcome.cards):
            foreign_bytes = (
                self._meter.in_use_bytes(card) - card.taken_bytes - self._outcome.reading.program.resident_bytes(number)
            )
            if foreign_bytes > _NOTABLE_SHARE * card.limit_bytes:
                message = (
                    f"Something else has taken {format_size(foreign_bytes)} of {card.label} since the plan was made."
                )
                finding = Finding("room_lost", "warning", message, recovery.budget_to_try(self.report))
                terminal.print_findings([finding])
                self._publish([finding])

    def _advise_on(self, error: Any) -> None:
        """The error keeps its type, for programs that catch it, and gains the budget to try."""
        fix, message = recovery.budget_to_try(self.report), "The card had less room than the plan's budget."
        self.report = dataclasses.replace(
            self.report, findings=(Finding("device_oom", "fatal", message, fix), *self.report.findings)
        )
        self._publish([])
        error._message += f"\nmtflms: {message} Try {fix}"
        error.mtflms_job = self

    def _run_and_verify(self, stock_run: Callable[..., Any], ops: frozenset[Any], options: Any, metadata: Any) -> Any:
        wanted = options is not None and options.output_partition_graphs
        asking = tf.RunOptions(output_partition_graphs=True)
        asking.MergeFrom(options or tf.RunOptions())
        metadata = tf.RunMetadata() if metadata is None else metadata
        results = stock_run(asking, metadata)
        self.is_verified = True
        recovery.remember_margin(self.report_dir)
        with self._reporting_failure():
            self._verify(metadata.partition_graphs, ops)
        if not wanted:
            del metadata.partition_graphs[:]
        return results

    def limited(self, swap: SwapConfig, cards: Sequence[Card]) -> SwapConfig:
        if not self.limits.enabled:
            swap = dataclasses.replace(swap, enabled=False)
        budgets = [swap._budget_bytes(card.label, card.limit_bytes) for card in cards[:1]]
        most = [self.limits.most_bytes(card.limit_bytes) for card in cards[:1]]
        return dataclasses.replace(swap, budget=max(1, *most)) if most < budgets else swap

    def _cards(self, session: tuple[str, Any] | None) -> list[Card]:
        assert self.placement is not None
        if session is None:
            assert self.swap is not None
            cards = cards_module.unopened_cards(self.swap._fixed_budget_bytes() or 0)
        else:
            cards = cards_module.open_cards(*session)
        if not cards:
            require_a_card(self.placement, session[1] if session else None)
        return cards

    def _verify(self, partition_graphs: Sequence[Any], fetched: frozenset[Any]) -> None:
        outcome = self._outcome
        assert outcome is not None
        real = ran.Ran(partition_graphs, outcome.cards)
        placement, findings = work.weigh(
            outcome.reading, outcome.placer, outcome.cards, "step", real.card_of, outcome.host_state
        )
        if outcome.applied.chains and partition_graphs:
            findings += real.misplaced(outcome.reading.program, outcome.cards)
            findings += real.differences(outcome.applied, walk.needed_by(fetched))
        by_label = {card.label: card for card in outcome.cards}
        devices = tuple(
            dataclasses.replace(
                device, measured_peak_bytes=self._meter.peak_bytes(card := by_label[device.name]) - card.taken_bytes
            )
            if self._meter
            else device
            for device in self.report.devices
        )
        if self.report.action != "disabled":
            findings += [
                finding for device in devices for finding in ran.peak_findings(device, outcome.bounds.get(device.name))
            ]
        if self.report.placement.verdict != "ok":  # The user has been warned, and chose to go on.
            placement = dataclasses.replace(placement, verdict=self.report.placement.verdict)
            findings = [finding for finding in findings if finding.code != "op_on_cpu"]
        known = self.report.findings
        self.report = dataclasses.replace(self.report, placement=placement, devices=devices)
        self._judge(findings)
        self._publish([])
        terminal.print_measured(self.report, [finding for finding in self.report.findings if finding not in known])

    def _judge(self, findings: Sequence[Finding]) -> None:
        """Adds the findings to the report, and raises for a fault, as `on_fallback` asks."""
        assert self.placement is not None
        choice = self.placement.on_fallback
        faults = [finding for finding in findings if finding.is_root_cause]
        if faults and self.report.placement.verdict == "ok":
            self.report = dataclasses.replace(
                self.report, placement=dataclasses.replace(self.report.placement, verdict="fallback")
            )
        severity = {"error": "cause", "warn": "warning", "ignore": "harmless"}[choice]
        kept = [dataclasses.replace(f, severity=severity) if f in faults else f for f in findings]  # type: ignore[arg-type]
        raised = kept.pop(findings.index(faults[0])) if faults and choice == "error" else None
        self.report = dataclasses.replace(self.report, findings=(*self.report.findings, *kept))
        if raised:
            raise PlacementError(raised.message, raised.fix, code=raised.code)

    def _publish(self, findings: Sequence[Finding]) -> None:
        self.report = dataclasses.replace(self.report, findings=(*self.report.findings, *findings))
        journal.publish(self.report, self.report_dir)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except MtflmsError as error:
            report = (
                self.report if self.report.versions else dataclasses.replace(journal.new_report(), mode=self.model.mode)
            )
            self.report = journal.with_error(report, error)
            self._publish([])
            raise


def _less_own_variables(card: Card, program: Program, number: int) -> Card:
    """The plan counts the step's variables, so they are not what others have taken."""
    own_bytes = sum(tensor.bytes for _, tensor in program.buffers_on(number) if tensor.role == "variable")
    return card._replace(taken_bytes=max(0, card.taken_bytes - own_bytes))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many small objects, and each collection would walk all of TensorFlow's graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
