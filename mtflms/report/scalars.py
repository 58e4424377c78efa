"""The Report's figures, as TensorBoard scalars."""

from __future__ import annotations

import math
import re

from mtflms.report import phrases
from mtflms.report.model import Report
from mtflms.units import MIB

_SIZES = (
    "budget",
    "unswapped_peak",
    "predicted_peak",
    "measured_peak",
    "to_host",
    "to_device",
    "recomputed",
    "host_peak",
)


def scalars(report: Report) -> dict[str, float]:
    """Returns each figure by its tag, such as `mtflms/gpu_0/measured_peak_mib`. Unknown figures are left out."""
    values: dict[str, float | None] = {
        "gpu_flop_share": report.placement.gpu_flop_share,
        "findings": sum(finding.severity != "harmless" for finding in report.findings),
        "planning_seconds": report.planning_seconds,
    }
    for device in report.devices:
        card = re.sub(r"[^a-z0-9]+", "_", device.name.lower().replace("device:", "")).strip("_")
        for name in _SIZES:
            size_bytes = getattr(device, f"{name}_bytes")
            values[f"{card}/{name}_mib"] = None if size_bytes is None else size_bytes / MIB
        if device.timing:
            values[f"{card}/predicted_step_seconds"] = device.timing.predicted_seconds
            values[f"{card}/predicted_slowdown"] = phrases.slowdown(device.timing)
    return {f"mtflms/{tag}": float(x) for tag, x in values.items() if x is not None and math.isfinite(x)}
