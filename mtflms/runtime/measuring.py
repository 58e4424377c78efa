"""Measures a plan's first step: where its ops ran, and each card's peak. Later steps are not examined."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import tensorflow.compat.v1 as tf

from mtflms.devices import host_memory, pinned_pool
from mtflms.devices.cards import PeakMeter, Session
from mtflms.placement import ran, work
from mtflms.report import terminal
from mtflms.runtime.plan import Plan

Results = TypeVar("Results")


def start(plan: Plan, session: Session) -> PeakMeter | None:
    """Readies the host for the plan. Peaks count from here on. Only this process's own cards can be read."""
    if plan.growth:
        host_memory.give_back(plan.question.step)
        pinned_pool.grow(plan.growth, session.config)
    if session.target or not plan.hardware.cards or plan.report.is_quiet:
        return None
    meter = PeakMeter(session.config)
    for card in plan.hardware.cards.values():
        meter.reset(card)
    return meter


def first_step(
    plan: Plan,
    meter: PeakMeter | None,
    run: Callable[[tf.RunOptions | None, tf.RunMetadata | None], Results],
    options: tf.RunOptions | None,
    metadata: tf.RunMetadata | None,
) -> Results:
    if plan.report.is_quiet:
        return run(options, metadata)
    asking = tf.RunOptions(output_partition_graphs=True)
    asking.MergeFrom(options or tf.RunOptions())
    metadata = tf.RunMetadata() if metadata is None else metadata
    results = run(asking, metadata)
    ran_on = ran.cards_of_nodes(metadata.partition_graphs, plan.question.preparation.cards)
    if not (options and options.output_partition_graphs):
        del metadata.partition_graphs[:]
    host_memory.give_back(plan.question.step)
    with plan.report.recording_failure():
        _report(plan, meter, ran_on)
    return results


def _report(plan: Plan, meter: PeakMeter | None, ran_on: dict[str, int | None]) -> None:
    report, cards, fitted = plan.report, plan.question.preparation.cards, plan.decision.fitted
    # What the plan put on the host is no fallback, and its arithmetic is done on the card.
    planned = plan.step.nodes if plan.proven else {}
    as_read = {name: card for name, card in ran_on.items() if name not in planned or not planned[name].is_on_host}
    placement, findings = work.weigh(plan.read.context.step, plan.read.reading.program, cards, as_read)
    findings += ran.misplaced(fitted.plan.program, ran_on, cards) if fitted else []
    devices = []
    for (number, card), device in zip(plan.hardware.cards.items(), report.value.devices, strict=True):
        device = dataclasses.replace(
            device,
            measured_peak_bytes=meter.peak_bytes(card) - card.taken_bytes + card.unreachable_bytes if meter else None,
        )
        devices.append(device)
        if plan.decision.action != "disabled":
            # With TensorFlow's own options a tensor may get more than the plan asks for.
            is_exact = fitted and not fitted.plan.cards[number].room.allocator_settings.stock_unsplit_bytes
            findings += ran.peak_findings(device, plan.proven.bounds[number] if plan.proven and is_exact else None)
    if report.value.placement.verdict != "ok":  # The user has been warned, and chose to go on.
        placement = dataclasses.replace(placement, verdict=report.value.placement.verdict)
        findings = [finding for finding in findings if finding.code != "op_on_cpu"]
    known = report.value.findings
    report.set(placement=placement, devices=tuple(devices))
    report.judge(findings)
    report.publish()
    terminal.print_measured(report.value, [finding for finding in report.value.findings if finding not in known])
