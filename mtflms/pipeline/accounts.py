"""The report's account of each card."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from mtflms.config import SwapConfig
from mtflms.pipeline import savings
from mtflms.pipeline.planning import Decision, Hardware
from mtflms.pipeline.reading import Read
from mtflms.planner import fit
from mtflms.planner.costs import ASSUMED_ROOFLINE, Roofline
from mtflms.planner.program import Program
from mtflms.report import describe
from mtflms.report.model import Device


class Outline(NamedTuple):
    """One form of a step as plain data. It is `stock` itself if there are no `changes`."""

    program: Program
    stock: Program
    changes: tuple[savings.Change, ...]

    @classmethod
    def of(cls, read: Read) -> Outline:
        return cls(read.program, read.stock or read.program, savings.changes_of(read))


def devices_of(
    form: Outline,
    decision: Decision | None,
    hardware: Hardware,
    swap: SwapConfig | None,
    dimensions: Mapping[str, str],
    roofline: Roofline = ASSUMED_ROOFLINE,
) -> tuple[Device, ...]:
    """`roofline` serves where there is no plan."""
    devices = []
    for number, budget in hardware.budgets(swap).items():
        card, fitted = hardware.cards[number], decision and decision.fitted
        device = Device(card.label, card.description, card.is_emulated, budget)
        room = fitted.plan.cards[number].room if fitted else None
        own = room.costs.roofline if room else roofline
        device = describe.describe_stock(device, form.program, number, own, dimensions)
        if fitted and room:
            device = dataclasses.replace(device, margin_bytes=budget - room.card_bytes)
            device = describe.describe_plan(device, fitted.plan, number, fit.bytes_of(fitted.on_host, number))
        elif decision and decision.action == "left_alone":
            device = dataclasses.replace(device, predicted_peak_bytes=device.unswapped_peak_bytes)
        if form.changes:
            stock = describe.describe_stock(device, form.stock, number, own, dimensions)
            device = describe.beside_stock(device, stock, tuple(savings.savings_on(number, form.changes, own)))
        devices.append(device)
    return tuple(devices)
