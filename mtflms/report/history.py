"""The loss and the speed over a run, in a bounded number of points."""

from __future__ import annotations

from collections.abc import Sequence

from mtflms.report.model import ProgressPoint

MAX_POINTS = 500
RECENT_BATCHES = 10  # The loss in a progress line is the mean of this many.


def condensed(points: Sequence[ProgressPoint], max_points: int = MAX_POINTS) -> tuple[ProgressPoint, ...]:
    """Merges neighbours into stretches of about equal length. The first point stays, to show where the loss began."""
    if len(points) <= max_points:
        return tuple(points)
    total, width = sum(point.batches for point in points), 1
    while width * (max_points - 2) < total:
        width *= 2
    merged, stretch, batches = [points[0]], [], 0
    for point in points[1:]:
        stretch.append(point)
        batches += point.batches
        if batches >= width:
            merged.append(_merged(stretch))
            stretch, batches = [], 0
    return (*merged, _merged(stretch)) if stretch else tuple(merged)


def recent_loss(points: Sequence[ProgressPoint]) -> float:
    """What a run's last progress line shows, if its points have not been merged."""
    recent = points[-RECENT_BATCHES:]
    return sum(point.loss for point in recent) / len(recent)


def loss_text(loss: float) -> str:
    return f"{loss:.4g}"


def _merged(stretch: list[ProgressPoint]) -> ProgressPoint:
    batches = sum(point.batches for point in stretch)
    timed = [(point.batches, rate) for point in stretch if (rate := point.batches_per_second)]
    return ProgressPoint(
        step=stretch[-1].step,
        batches=batches,
        loss=sum(point.loss * point.batches for point in stretch) / batches,
        batches_per_second=sum(n for n, _ in timed) / sum(n / rate for n, rate in timed) if timed else None,
    )
