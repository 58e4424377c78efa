"""A finding: one thing that mtflms noticed, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["fatal", "cause", "warning", "harmless"]
SEVERITIES: tuple[Severity, ...] = ("fatal", "cause", "warning", "harmless")


@dataclass(frozen=True)
class Finding:
    """`code` is public and stable. `fix` is something to paste where there is such a thing."""

    code: str
    severity: Severity
    message: str
    fix: str = ""
    evidence: tuple[str, ...] = ()

    @property
    def is_root_cause(self) -> bool:
        return self.severity in ("fatal", "cause")


def gin_flag(binding: str, value: object) -> str:
    """Returns a `--gin_param` flag that a POSIX shell passes on unchanged."""
    text = f"{binding}={value!r}"
    for special in '\\"$`':
        text = text.replace(special, "\\" + special)
    return f'--gin_param="{text}"'
