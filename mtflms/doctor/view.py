"""A diagnosis as plain text, to read in a terminal or to paste into a bug report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from mtflms.doctor.diagnosis import Diagnosis
from mtflms.doctor.logtext import printable
from mtflms.findings import Finding

_HEADINGS = {"fatal": "Root cause", "cause": "Root cause", "warning": "Also seen", "harmless": "Harmless"}
_HARMLESS_QUOTE_LENGTH = 110


def render(diagnosis: Diagnosis) -> str:
    width = max((len(subject) for subject, _ in diagnosis.table), default=0)
    table = "".join(f"{subject:{width}}  {printable(state)}\n" for subject, state in diagnosis.table)
    codes = ", ".join(dict.fromkeys(finding.code for finding in diagnosis.root_causes))
    verdict = f"Verdict: {diagnosis.verdict}" + (f" ({codes})" if codes else "")
    return "\n".join(filter(None, (table, verdict, render_findings(diagnosis.findings))))


def render_findings(findings: Iterable[Finding]) -> str:
    """Lines are never wrapped, so that a command can be copied whole."""
    lines, heading = [], ""
    for finding in findings:
        if _HEADINGS[finding.severity] != heading:
            heading = _HEADINGS[finding.severity]
            lines += ["", heading]
        lines += _lines(finding)
    return "\n".join(lines)


def _lines(finding: Finding) -> Iterator[str]:
    yield f"  [{finding.code}] {printable(finding.message)}"
    for quote in map(printable, finding.evidence):
        cut = finding.severity == "harmless" and len(quote) > _HARMLESS_QUOTE_LENGTH
        yield f"      {quote[:_HARMLESS_QUOTE_LENGTH]}..." if cut else f"      {quote}"
    if finding.fix:
        yield f"    fix: {printable(finding.fix)}"
