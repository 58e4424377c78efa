"""The sums that the page draws: what fills a card at its peak, where the work ran, and how busy each stream is."""

from __future__ import annotations

import math
import typing
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mtflms.report.model import Device, Span, TensorRow, Work
from mtflms.report.trace import STREAMS

KINDS: tuple[str, ...] = typing.get_args(typing.get_type_hints(TensorRow)["kind"])
REST = "other"
_BINS = 400


@dataclass(frozen=True)
class Fill:
    """Bytes by kind at the two peaks, and the largest tensor that is there."""

    label: str
    unswapped: dict[str, int]
    planned: dict[str, int]
    largest: TensorRow | None

    @property
    def most_bytes(self) -> int:
        return max(sum(self.unswapped.values()), sum(self.planned.values()))


def _fill(label: str, rows: Iterable[TensorRow]) -> Fill:
    present = [row for row in rows if row.at_unswapped_peak or row.at_planned_peak]
    unswapped, planned = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    for row in present:
        unswapped[row.kind] += row.bytes if row.at_unswapped_peak else 0
        planned[row.kind] += row.bytes if row.at_planned_peak else 0
    return Fill(label, unswapped, planned, max(present, key=lambda row: row.bytes, default=None))


def by_kind(device: Device) -> Fill:
    """The whole card. What the listed tensors do not account for is `REST`, so that the parts add up to the peak."""
    fill = _fill(device.name, device.tensors)
    for sizes, peak in ((fill.unswapped, device.unswapped_peak_bytes), (fill.planned, device.predicted_peak_bytes)):
        sizes[REST] = max(0, (peak or 0) - sum(sizes.values()))
    return fill


def by_layer(device: Device) -> list[Fill]:
    """The layers that hold anything at either peak, largest first."""
    layers = defaultdict(list)
    for row in device.tensors:
        layers[row.layer].append(row)
    fills = (_fill(layer, rows) for layer, rows in layers.items())
    return sorted((fill for fill in fills if fill.largest), key=lambda fill: -fill.most_bytes)


def by_device(work: Iterable[Work]) -> list[tuple[Work, list[Work]]]:
    """Each device's total and its scopes, busiest first."""
    scopes = defaultdict(list)
    for part in sorted(work, key=lambda part: (-part.flops, -part.bytes)):
        scopes[part.device].append(part)
    totals = (
        Work(device, "", sum(p.ops for p in parts), sum(p.flops for p in parts), sum(p.bytes for p in parts))
        for device, parts in scopes.items()
    )
    return [(total, scopes[total.device]) for total in sorted(totals, key=lambda total: -total.flops)]


@dataclass(frozen=True)
class Lane:
    """One stream of the predicted step. `levels` is the busy share of each equal slice of the step."""

    key: str
    label: str
    busy_share: float
    levels: list[float]


def lanes(spans: Iterable[Span]) -> list[Lane]:
    spans = [span for span in spans if span.start_seconds >= 0 and 0 < span.seconds < math.inf]
    step_seconds = max((span.start_seconds + span.seconds for span in spans), default=0)
    if not 0 < step_seconds < math.inf:
        return []
    labels = {"compute": STREAMS["compute"], "recomputed": "recompute"} | STREAMS
    busy: dict[str, typing.Any] = {key: Counter() for key in labels}
    for span in spans:
        start = span.start_seconds / step_seconds * _BINS
        end = start + span.seconds / step_seconds * _BINS
        lane = busy["recomputed" if span.recomputed else span.stream]
        for index in range(int(start), min(_BINS, math.ceil(end))):
            lane[index] += min(end, index + 1) - max(start, index)
    return [
        Lane(key, labels[key], round(min(1, lane.total() / _BINS), 3), [min(1, lane[i]) for i in range(_BINS)])
        for key, lane in busy.items()
        if lane or key in STREAMS
    ]
