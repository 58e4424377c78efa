"""The page's charts of the loss and the speed, as places from 0 to 100 across and down."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mtflms.report.model import Report

_TICKS = 4


@dataclass(frozen=True)
class Chart:
    """`points` are (x, y, text), and each tick is (place, text)."""

    title: str
    note: str
    tone: str
    points: list[tuple[float, float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts(report: Report) -> list[Chart]:
    """Leaves out a chart that has nothing to draw."""
    points, batch_size = report.progress, report.batch_size
    if not points:
        return []
    losses = [(point.step, point.loss) for point in points]
    rates = [(point.step, rate * (batch_size or 1)) for point in points if (rate := point.batches_per_second)]
    lost = [step for step, loss in losses if not math.isfinite(loss)]
    unit = "examples/s" if batch_size else "steps/s"
    steps = min(point.step for point in points), max(point.step for point in points)
    both = (
        _chart("Loss", f"not finite by step {lost[0]:,}" if lost else "", "planned", losses, steps),
        _chart("Speed", unit + ", emulated" * any(d.emulated for d in report.devices), "streamed", rates, steps),
    )
    return [chart for chart in both if chart.points or chart.title == "Loss"]


def _chart(title: str, note: str, tone: str, values: list[tuple[int, float]], steps: tuple[int, int]) -> Chart:
    values = [(step, value) for step, value in values if abs(value) < 1e300]
    first, last = steps[0], max(steps[1], steps[0] + 1)
    low, high = min([0, *(value for _, value in values)]), max([0, *(value for _, value in values)])
    y_gap, x_gap = _round_gap(high - low if high - low > 1e-300 else 1), max(1, int(_round_gap(last - first)))
    bottom = math.floor(low / y_gap)
    top = max(math.ceil(high / y_gap), bottom + 1)

    def x(step: int) -> float:
        return round(100 * (step - first) / (last - first), 2)

    def y(value: float) -> float:
        return round(100 * (top - value / y_gap) / (top - bottom), 2)

    return Chart(
        title,
        note,
        tone,
        points=[(x(step), y(value), f"step {step:,}: {value:.4g}") for step, value in values],
        x_ticks=[(x(step), f"{step:,}") for step in range(first + -first % x_gap, last + 1, x_gap)],
        y_ticks=[(y(tick * y_gap), f"{tick * y_gap:g}") for tick in range(bottom, top + 1)],
    )


def _round_gap(span: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next((factor for factor in (1, 2, 5) if factor * power * _TICKS >= span), 10) * power
