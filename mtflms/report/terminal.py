"""The Report on standard error: coloured on a terminal, plain when piped, and never wrapped, so that fixes paste."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from mtflms.findings import Finding
from mtflms.report import phrases
from mtflms.report.model import Device, Report
from mtflms.units import format_size

_Line = list[tuple[str, str]]  # Pieces of text, each with its style.

_STEPS = {"train": "a training step", "eval": "an evaluation step", "infer": "a step that does not train"}
_TONES = {"good": "bold green", "warn": "bold yellow", "bad": "bold red"}
_SEVERITIES = {"fatal": "bold red", "cause": "bold red", "warning": "bold yellow", "harmless": "dim"}
# Control characters, line separators, direction overrides and halves of a surrogate pair.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def print_plan(report: Report) -> None:
    """Before the first step: the verdict, the plan for each card, and each finding above harmless."""
    lines = [_verdict(report)]
    if report.action not in ("rewritten", "not_planned"):
        lines.append([("  " + phrases.ACTIONS[report.action], "")])
    for device in report.devices:
        kind = phrases.card_kind(device)
        lines.append([("  " + device.name, "bold"), (f" ({kind})" if kind else "", "")])
        lines += ([(f"    {label:20}", "dim"), (value, "")] for label, value in _plan_rows(device))
    _print([*lines, *_finding_lines(_above_harmless(report.findings))])


def print_measured(report: Report, new_findings: Iterable[Finding] = ()) -> None:
    """After the first step: the verdict, each card's measured peak, and the new findings above harmless."""
    lines = [_verdict(report)]
    for device in report.devices:
        if device.measured_peak_bytes is not None:
            beside = (("predicted", device.predicted_peak_bytes), ("budget", device.budget_bytes))
            figures = ", ".join(f"{label} {format_size(size)}" for label, size in beside if size is not None)
            over = device.budget_bytes is not None and device.measured_peak_bytes > device.budget_bytes
            lines.append(
                [
                    ("  " + device.name, "bold"),
                    (" (software card): " if device.emulated else ": ", ""),
                    (f"measured peak {format_size(device.measured_peak_bytes)}", "bold red" if over else ""),
                    (f" ({figures})" if figures else "", "dim"),
                ]
            )
    _print([*lines, *_finding_lines(_above_harmless(new_findings))])


def print_step(report: Report) -> None:
    """After a few steps: their time beside the prediction."""
    timing = phrases.whole_step(report.devices)
    assert timing is not None and timing.measured_seconds is not None
    measured = f"{_STEPS[report.mode]} takes {phrases.duration(timing.measured_seconds)}"
    measured += ", emulated" * report.devices[0].emulated
    predicted = f" (predicted {phrases.duration(timing.predicted_seconds)}): {phrases.where_the_time_goes(timing)}"
    _print([[("mtflms: ", "bold"), (measured, ""), (predicted, "dim")]])


def print_line(text: str) -> None:
    _print([[("mtflms: ", "bold"), (text, "")]])


def print_findings(findings: Iterable[Finding]) -> None:
    """Prints every one of them, worst first, each with its fix."""
    _print(list(_finding_lines(findings)))


def _verdict(report: Report) -> _Line:
    word, sentence, tone = phrases.headline(report)
    return [("mtflms: ", "bold"), (word, _TONES[tone]), (f". {sentence}", "")]


def _plan_rows(device: Device) -> Iterator[tuple[str, str]]:
    if device.unswapped_peak_bytes is not None:
        resident = f" ({format_size(device.resident_bytes)} of it variables)" if device.resident_bytes else ""
        yield "the step needs", format_size(device.unswapped_peak_bytes) + resident
    if device.budget_bytes is not None:
        yield "budget", format_size(device.budget_bytes)
    yield from ((phrases.PASSES.get(own.name, own.name), phrases.saving(own)) for own in device.passes)
    if device.predicted_peak_bytes is not None:
        yield "moves", phrases.moves(device)
        yield "predicted peak", format_size(device.predicted_peak_bytes)
    if device.timing and (slowdown := phrases.slowdown(device.timing)):
        yield "predicted slowdown", f"{slowdown:.2f}x ({phrases.lower_bound(device.timing)})"
        if device.to_host_bytes or device.to_device_bytes:
            yield "link", phrases.link(device.timing)


def _above_harmless(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "harmless"]


def _finding_lines(findings: Iterable[Finding]) -> Iterator[_Line]:
    for finding in phrases.worst_first(findings):
        first, *rest = finding.message.split("\n")
        yield [(finding.severity, _SEVERITIES[finding.severity]), (f" [{finding.code}] ", "bold"), (first, "")]
        yield from ([("    " + line, "")] for line in rest)
        yield from ([("  | " + line, "dim")] for evidence in finding.evidence for line in evidence.split("\n"))
        for number, line in enumerate(finding.fix.split("\n") if finding.fix else ()):
            yield [("       " if number else "  fix: ", "bold"), (line, "cyan")]


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _print(lines: list[_Line]) -> None:
    stream = sys.stderr
    if not lines or stream is None:
        return
    texts = [Text.assemble(*((_printable(piece), style) for piece, style in line)) for line in lines]
    # A reader that went away (`| head`) is no reason to end a training run.
    with contextlib.suppress(OSError, ValueError):
        if stream.isatty():
            Console(file=stream, soft_wrap=True, force_jupyter=False).print(Text("\n").join(texts))
        else:
            print("\n".join(text.plain for text in texts), file=stream, flush=True)
