"""A finding: one thing that mtflms noticed, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from mtflms.redaction import Redactor, redacted

Severity = Literal["fatal", "cause", "warning", "harmless"]
SEVERITIES: tuple[Severity, ...] = ("fatal", "cause", "warning", "harmless")


@dataclass(frozen=True)
class Finding:
    """`code` is public and stable. `fix` is something to paste where there is such a thing.

    Its text holds no secret. See Note [Where secrets are masked].
    """

    code: str
    severity: Severity
    message: str
    fix: str = ""
    evidence: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", redacted(self.message))
        object.__setattr__(self, "fix", redacted(self.fix))
        object.__setattr__(self, "evidence", tuple(map(redacted, self.evidence)))

    def masked_by(self, redactor: Redactor) -> Finding:
        """For secrets that this process did not know when the finding was made."""
        evidence = tuple(map(redactor.text, self.evidence))
        return replace(self, message=redactor.text(self.message), fix=redactor.text(self.fix), evidence=evidence)

    @property
    def is_root_cause(self) -> bool:
        return self.severity in ("fatal", "cause")


def gin_flag(binding: str, value: object) -> str:
    """Returns a `--gin_param` flag that a POSIX shell passes on unchanged."""
    text = f"{binding}={value!r}"
    for special in '\\"$`':
        text = text.replace(special, "\\" + special)
    return f'--gin_param="{text}"'
