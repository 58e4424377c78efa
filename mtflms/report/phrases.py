"""The sentences that the terminal and the page both say, so that the two cannot disagree."""

from __future__ import annotations

import dataclasses
import math
import re
import shlex
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from mtflms.findings import SEVERITIES, Finding
from mtflms.report.model import Device, Report, Saving, Timing
from mtflms.units import format_size

ACTIONS = {
    "rewritten": "Tensors move to the host or are recomputed, so that the step stays within the budget.",
    "ordered": "The step fits once its ops run in a fixed order, so nothing is offloaded.",
    "left_alone": "The step fits in any order, so it needs no plan.",
    "disabled": "Swapping is off (SwapConfig.enabled=False), so the stock graph runs.",
    "not_planned": "No memory plan was made.",
}
PASSES = {
    "integers": "grids of integers",
    "one_hots": "lookups",
    "broadcasts": "broadcasts",
    "layouts": "layouts",
    "slices": "slices",
    "labels": "labels",
    "fusions": "XLA",
}
_BINDS = {"compute": "compute", "link": "the link", "one op": "one op"}


class Headline(NamedTuple):
    word: str
    sentence: str
    tone: Literal["good", "warn", "bad"]


def headline(report: Report) -> Headline:
    """The placement verdict, or `stopped` where the placement was fine and something else ended the run."""
    placement = report.placement
    fatal = dict.fromkeys(finding.code for finding in report.findings if finding.severity == "fatal")
    ending = f"The run ended with {', '.join(fatal)}." if fatal else ""
    if placement.verdict == "no_gpu":
        return Headline("no_gpu", "No usable GPU was found.", "bad")
    where = ""
    if placement.gpu_flop_share is not None:
        tense = "ran" if placement.basis == "step" else "would run" if fatal else "will run"
        where = f"{percent(placement.gpu_flop_share).capitalize()} of the step's FLOPs {tense} on the GPU."
    if placement.verdict == "fallback":
        sentence = f"{ending or 'A placement check failed.'} {where}".strip()
        return Headline("fallback", sentence, "bad" if fatal else "warn")
    if fatal:
        return Headline("stopped", ending, "bad")
    unweighed = "The set-up passed its checks." if placement.basis == "setup" else "No fallback to the CPU was found."
    return Headline("ok", where or unweighed, "good")


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def percent(share: float) -> str:
    """Never rounds a part up to the whole, nor down to nothing."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.{0 if seconds >= 100 * scale else 1 if seconds >= 10 * scale else 2}f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def card_kind(device: Device) -> str:
    """What the card is, such as 'NVIDIA T4' or 'software card'."""
    return "software card" if device.emulated else device.description


def slowdown(timing: Timing | None) -> float | None:
    """The predicted step time over stock's."""
    return timing.predicted_seconds / timing.stock_seconds if timing and timing.stock_seconds > 0 else None


def lower_bound(timing: Timing) -> str:
    return f"lower bound {timing.lower_bound_seconds / timing.stock_seconds:.2f}x, set by {_BINDS[timing.bound_by]}"


def kernels(timed_share: float) -> str:
    """What their times rest on."""
    if not timed_share:
        return "from a roofline"
    return f"{timed_share:.0%} from times of the step's own ops, the rest from a roofline"


def whole_step(devices: Iterable[Device]) -> Timing | None:
    """That of the card that is expected to be last. Software cards share their cores, so their times add up."""
    timed = [(device.timing, device.emulated) for device in devices if device.timing]
    if not timed:
        return None
    last, is_emulated = max(timed, key=lambda own: own[0].predicted_seconds)
    parts = [f"{own}_seconds" for own in ("unswapped", "predicted", "lower_bound", "recompute", "saved")] * is_emulated
    sums: dict[str, Any] = {part: sum(getattr(own, part) for own, _ in timed) for part in parts}
    return dataclasses.replace(last, **sums)


def where_the_time_goes(timing: Timing) -> str:
    """The parts are predicted. What a measured step takes beyond them may be input, other ranks, or their error."""
    parts = {
        "compute": timing.unswapped_seconds,
        "recompute": timing.recompute_seconds,
        "waiting for copies": timing.predicted_seconds - timing.unswapped_seconds - timing.recompute_seconds,
        "unexplained": (timing.measured_seconds or 0) - timing.predicted_seconds,
    }
    text = ", ".join(f"{duration(seconds)} {what}" for what, seconds in parts.items() if seconds >= 1e-6)
    is_faster = timing.measured_seconds and parts["unexplained"] <= -1e-6
    return f"{text}, less {duration(-parts['unexplained'])} unexplained" if is_faster else text


def link(timing: Timing) -> str:
    out, back = (
        f"{speed / 1e9:,.{1 if speed >= 1e9 else 3}f} GB/s" if math.isfinite(speed) else "unlimited"
        for speed in (timing.to_host_bytes_per_second, timing.to_device_bytes_per_second)
    )
    return f"{out} each way ({timing.link_source})" if out == back else f"{out} out, {back} back ({timing.link_source})"


def moves(device: Device) -> str:
    parts = (
        (device.to_host_bytes, "to the host"),
        (device.to_device_bytes, "to the card"),
        (device.recomputed_bytes, "recomputed"),
        (device.host_state_bytes, "of state kept on the host"),
    )
    return ", ".join(f"{format_size(size)} {what}" for size, what in parts if size) or "nothing"


def saving(own: Saving) -> str:
    time = f"{duration(abs(own.seconds))} {'less' if own.seconds >= 0 else 'more'} a step (predicted)"
    before, after = map(format_size, (own.largest_bytes_before, own.largest_bytes_after))
    largest = f"; their largest tensor is {after}, not {before}" * (before != after)
    return f"{time}; {own.kernels_after:,} kernels in place of {own.kernels_before:,}{largest}"


def shell_command(argv: Iterable[str]) -> str:
    """Like `shlex.join`, but quoted as people write it: `--flag="a='b'"`."""
    return " ".join(map(_shell_word, argv))


def _shell_word(word: str) -> str:
    flag = match[0] if (match := re.match(r"--[A-Za-z0-9_-]+=", word)) else ""
    value = word.removeprefix(flag)
    return flag + (f'"{value}"' if "'" in value and not re.search(r'["$`\\!]', value) else shlex.quote(value))
