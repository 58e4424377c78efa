"""The doctor's answer, for a machine or for a log."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mtflms.findings import SEVERITIES, Finding
from mtflms.redaction import redacted


@dataclass(frozen=True)
class Diagnosis:
    """`findings` has the root causes first. `table` is what was seen on a machine, as (subject, state)."""

    verdict: Literal["healthy", "problem", "undetermined"]
    findings: tuple[Finding, ...]
    table: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, findings: Iterable[Finding], works: bool, table: Iterable[tuple[str, str]] = ()) -> Diagnosis:
        """`works` is whether there is evidence of health. Secrets are masked: see Note [Where secrets are masked]."""
        ordered = tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))
        masked = tuple((subject, redacted(state)) for subject, state in table)
        if any(finding.is_root_cause for finding in ordered):
            return cls("problem", ordered, masked)
        return cls("healthy" if works else "undetermined", ordered, masked)

    @property
    def root_causes(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.is_root_cause)

    def to_json(self) -> str:
        answer = {"verdict": self.verdict, "findings": [dataclasses.asdict(finding) for finding in self.findings]}
        return json.dumps(answer | ({"machine": dict(self.table)} if self.table else {}), indent=2)
