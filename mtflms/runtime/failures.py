"""Leaves a report of a run that a launcher's checks, or a library's error, ended."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from mtflms.errors import MtflmsError
from mtflms.findings import Finding
from mtflms.report.model import Mode
from mtflms.runtime import journal


def publish(error: MtflmsError, folder: str | None, mode: Mode, causes: Sequence[Finding] = ()) -> None:
    """Adds the error to this mode's report, so that a failed evaluation leaves the training's report alone."""
    latest = journal.latest()
    if latest and error.finding in latest.findings:
        return
    report = latest if latest and latest.mode == mode else dataclasses.replace(journal.new_report(), mode=mode)
    report = dataclasses.replace(report, findings=(*causes, *report.findings))
    journal.publish(journal.with_error(report, error), folder)
