"""The Report: all that mtflms knows about one run, as plain data. Every view is a function of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mtflms.findings import Finding

SCHEMA_VERSION = 1

Mode = Literal["train", "eval", "infer"]
Verdict = Literal["ok", "fallback", "no_gpu"]


@dataclass(frozen=True)
class Work:
    """The step's ops in one scope on one device."""

    device: str
    scope: str
    ops: int
    flops: float
    bytes: int


@dataclass(frozen=True)
class Placement:
    """Where the work runs. `basis` is the last check that was reached: the set-up, the graph, or a real step."""

    verdict: Verdict = "ok"
    gpu_flop_share: float | None = None
    basis: Literal["setup", "graph", "step"] = "setup"
    work: tuple[Work, ...] = ()


@dataclass(frozen=True)
class TensorRow:
    """One large tensor or variable, and what the plan does with it."""

    name: str
    layer: str
    kind: Literal["variable", "activation", "gradient", "temporary"]
    dtype: str
    shape: tuple[int, ...]
    dimensions: str  # Mesh TF's names and layout, such as "batch=8, heads=4/model, length=256"; else empty.
    bytes: int
    action: Literal["kept", "swapped", "recomputed", "streamed", "avoided"]
    reason: str
    at_unswapped_peak: bool
    at_planned_peak: bool


@dataclass(frozen=True)
class Span:
    """One op or copy in the predicted step."""

    name: str
    stream: Literal["compute", "to_host", "to_device"]
    start_seconds: float
    seconds: float
    recomputed: bool = False


@dataclass(frozen=True)
class Timing:
    """Times for one card, all but the last predicted. `bound_by` is what sets the lower bound.

    Attributes:
        recompute_seconds: What repeats add to the step. The rest of what the plan adds goes to copies.
        timed_share: Of the kernels' time, the part that rests on their own times, and not on a roofline.
        measured_seconds: The median of a few steps, on all cards together.
        saved_seconds: What the passes have taken off stock's step, to make it `unswapped_seconds`.
    """

    unswapped_seconds: float
    predicted_seconds: float
    lower_bound_seconds: float
    bound_by: Literal["compute", "link", "one op"]
    to_host_bytes_per_second: float
    to_device_bytes_per_second: float
    link_source: Literal["measured", "configured", "assumed"]
    recompute_seconds: float = 0.0
    timed_share: float = 0.0
    measured_seconds: float | None = None
    saved_seconds: float = 0.0

    @property
    def stock_seconds(self) -> float:
        return self.unswapped_seconds + self.saved_seconds


@dataclass(frozen=True)
class Saving:
    """What one pass has done to a step: the kernels that it took out and put in, and the largest tensor of each."""

    name: str
    seconds: float
    kernels_before: int
    kernels_after: int
    largest_bytes_before: int
    largest_bytes_after: int


@dataclass(frozen=True)
class Device:
    """One card. A curve is a series of (share of the step that is done, bytes in use)."""

    name: str
    description: str = ""
    emulated: bool = False
    budget_bytes: int | None = None
    margin_bytes: int = 0
    resident_bytes: int = 0
    unswapped_peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    measured_peak_bytes: int | None = None
    to_host_bytes: int = 0
    to_device_bytes: int = 0
    recomputed_bytes: int = 0
    host_state_bytes: int = 0
    host_peak_bytes: int = 0
    timing: Timing | None = None
    unswapped_curve: tuple[tuple[float, int], ...] = ()
    planned_curve: tuple[tuple[float, int], ...] = ()
    tensors: tuple[TensorRow, ...] = ()
    spans: tuple[Span, ...] = ()
    passes: tuple[Saving, ...] = ()


@dataclass(frozen=True)
class ProgressPoint:
    """Means over the batches since the point before. A session's first batch is mostly set-up, and has no speed."""

    step: int
    batches: int
    loss: float
    batches_per_second: float | None


@dataclass(frozen=True)
class Report:
    """`action` says what became of the graph.

    It was `rewritten` (tensors move or are recomputed), only `ordered`, `left_alone` because it fits in any order,
    left as it is because swapping is `disabled`, or `not_planned`, because the run ended first or only checks
    placement.
    """

    mode: Mode = "train"
    action: Literal["rewritten", "ordered", "left_alone", "disabled", "not_planned"] = "not_planned"
    placement: Placement = Placement()
    findings: tuple[Finding, ...] = ()
    devices: tuple[Device, ...] = ()
    planning_seconds: float | None = None
    host_budget_bytes: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    gin_config: str = ""
    progress: tuple[ProgressPoint, ...] = ()
    batch_size: int | None = None
    schema_version: int = SCHEMA_VERSION
