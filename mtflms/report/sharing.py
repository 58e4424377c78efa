"""A Report with its secrets masked. Every view that is written starts from one."""

from __future__ import annotations

import functools
from dataclasses import replace

from mtflms import redaction
from mtflms.report.model import Device, Report


def shareable(report: Report) -> Report:
    """See Note [Where secrets are masked]. The report may be another process's, or an earlier release's."""
    redactor = redaction.of_process().copy()
    redactor.learn(report.gin_config)
    redactor.learn_argv(report.command)
    name = functools.cache(redactor.name)

    def device(card: Device) -> Device:
        tensors = (
            replace(row, name=name(row.name), layer=name(row.layer), reason=name(row.reason)) for row in card.tensors
        )
        spans = (replace(span, name=name(span.name)) for span in card.spans)
        return replace(card, tensors=tuple(tensors), spans=tuple(spans))

    report = replace(
        report,
        command=tuple(redactor.argv(report.command)),
        gin_config=redactor.text(report.gin_config),
        findings=tuple(finding.masked_by(redactor) for finding in report.findings),
    )
    # A graph has tens of thousands of names, and nearly never a secret among them, so they are first read as one.
    names = "\n".join(_names(report))
    if redactor.name(names) == names:
        return report
    work = tuple(replace(part, scope=name(part.scope)) for part in report.placement.work)
    return replace(report, devices=tuple(map(device, report.devices)), placement=replace(report.placement, work=work))


def _names(report: Report) -> set[str]:
    names = {part.scope for part in report.placement.work}
    for card in report.devices:
        names.update(text for row in card.tensors for text in (row.name, row.layer, row.reason))
        names.update(span.name for span in card.spans)
    return names
