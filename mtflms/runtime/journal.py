"""What this process has found so far. It carries findings from a launcher's checks into the run's report."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence

import gin

from mtflms import redaction
from mtflms.doctor import installed
from mtflms.errors import MtflmsError, PlacementError
from mtflms.findings import Finding
from mtflms.report import history, store, terminal
from mtflms.report.model import ProgressPoint, Report
from mtflms.version import __version__

_DISTRIBUTIONS = ("tensorflow", "tensorflow-estimator", "mesh-tensorflow", "t5", "gin-config")

_early_findings: dict[Finding, None] = {}  # A set that keeps its order.
_latest: Report | None = None
_training: tuple[Report, str | None] | None = None  # The last report of a training, and its folder.


def note(finding: Finding) -> None:
    """Prints a finding made before the model was built, once, and adds it to every later report."""
    if finding not in _early_findings:
        _early_findings[finding] = None
        terminal.print_findings([finding])


def without_noted(report: Report) -> Report:
    """Returns `report` less the findings that `note` has printed already."""
    return dataclasses.replace(report, findings=tuple(f for f in report.findings if f not in _early_findings))


def new_report() -> Report:
    """Starts a report with the versions, the command, the Gin config and the findings so far."""
    if finding := installed.untested(installed.find_build()):
        note(finding)
    versions = {"mtflms": __version__, "python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    command, gin_config = tuple(sys.orig_argv), gin.config_str()
    # The program's own code may have set these since the process started.
    redaction.of_process().learn(gin_config)
    redaction.of_process().learn_environment(os.environ)
    return Report(findings=tuple(_early_findings), versions=versions, command=command, gin_config=gin_config)


def publish(report: Report, folder: str | None) -> None:
    """Makes `report` the latest one, and writes its views into `folder`, if there is one."""
    global _latest, _training
    if report.mode == "train":
        if _training and _training[1] == folder:  # A new plan, or another call of `train`, goes on with the curves.
            report = dataclasses.replace(report, progress=_training[0].progress, batch_size=_training[0].batch_size)
        _training = report, folder
    _latest = report
    if folder:
        store.write(report, folder)


def add_progress(points: Sequence[ProgressPoint], after_step: int, batch_size: int | None) -> None:
    """Adds to the curves of the training's report. Points past `after_step` are of steps that a new start took back."""
    global _latest, _training
    if _training is None:
        return
    before, folder = _training
    scale = (before.batch_size or 1) / (batch_size or 1)  # So that earlier points keep their examples a second.
    kept = [
        dataclasses.replace(point, batches_per_second=point.batches_per_second and scale * point.batches_per_second)
        for point in before.progress
        if point.step <= after_step
    ]
    report = dataclasses.replace(before, progress=history.condensed([*kept, *points]), batch_size=batch_size)
    _training, _latest = (report, folder), report if _latest is before else _latest
    if folder:
        store.write(report, folder)


def latest() -> Report | None:
    """The last report that was published in this process."""
    return _latest


def latest_training() -> Report | None:
    """An evaluation may have come since."""
    return _training and _training[0]


def with_error(report: Report, error: MtflmsError) -> Report:
    """Returns `report` with the error's finding, and the verdict that goes with it."""
    if error.finding in report.findings:
        return report
    placement = report.placement
    if isinstance(error, PlacementError):
        placement = dataclasses.replace(placement, verdict="no_gpu" if error.finding.code == "no_gpu" else "fallback")
    return dataclasses.replace(report, placement=placement, findings=(error.finding, *report.findings))
