"""Keeps the report of one planned step up to date, and raises for a fault in placement as `on_fallback` asks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mtflms.errors import MtflmsError, PlacementError
from mtflms.findings import Finding, Severity
from mtflms.report import terminal
from mtflms.report.model import Mode
from mtflms.runtime import journal

_SEVERITIES: dict[str, Severity] = {"error": "cause", "warn": "warning", "ignore": "harmless"}


class StepReport:
    """A quiet one is for a run beside the declared step, such as a lone loss. It is neither printed nor saved."""

    def __init__(self, mode: Mode, folder: str | None, on_fallback: str, is_quiet: bool) -> None:
        self.value = dataclasses.replace(journal.new_report(), mode=mode)
        self.folder, self.is_quiet = folder, is_quiet
        self._on_fallback = "ignore" if is_quiet else on_fallback

    def set(self, **fields: Any) -> None:
        self.value = dataclasses.replace(self.value, **fields)

    def publish(self, findings: Sequence[Finding] = ()) -> None:
        self.set(findings=(*self.value.findings, *findings))
        if not self.is_quiet:
            journal.publish(self.value, self.folder)

    def warn(self, findings: Sequence[Finding]) -> None:
        """Prints and adds those that are new."""
        if new := [finding for finding in findings if finding not in self.value.findings]:
            terminal.print_findings(finding for finding in new if finding.severity != "harmless")
            self.publish(new)

    def judge(self, findings: Sequence[Finding]) -> None:
        faults = [finding for finding in findings if finding.is_root_cause]
        if faults and self.value.placement.verdict == "ok":
            self.set(placement=dataclasses.replace(self.value.placement, verdict="fallback"))
        severity = _SEVERITIES[self._on_fallback]
        kept = [dataclasses.replace(own, severity=severity) if own in faults else own for own in findings]
        raised = kept.pop(findings.index(faults[0])) if faults and self._on_fallback == "error" else None
        self.set(findings=(*self.value.findings, *kept))
        if raised:
            raise PlacementError(raised.message, raised.fix, code=raised.code)

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except MtflmsError as error:
            self.value = journal.with_error(self.value, error)
            self.publish()
            raise
