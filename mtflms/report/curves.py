"""Thins a memory curve without losing its peaks."""

from __future__ import annotations

Curve = tuple[tuple[float, int], ...]

MAX_POINTS = 4000


def thin(curve: Curve, max_points: int = MAX_POINTS) -> Curve:
    """Keeps both ends, and the highest and lowest point of each stretch. Thinning twice changes nothing."""
    if len(curve) <= max_points:
        return curve
    stretches = (max_points - 2) // 2
    levels = [level for _, level in curve]
    kept = {0, len(curve) - 1}
    for stretch in range(stretches):
        points = range(stretch * len(curve) // stretches, (stretch + 1) * len(curve) // stretches)
        kept.update((min(points, key=levels.__getitem__), max(points, key=levels.__getitem__)))
    return tuple(curve[index] for index in sorted(kept))
