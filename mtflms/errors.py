"""The errors that end a run on purpose. The command line prints them without a traceback."""

from __future__ import annotations

from mtflms.findings import Finding


class MtflmsError(Exception):
    """Says what is in the way and what to change."""

    exit_status = 1
    _code = "error"

    def __init__(self, message: str, fix: str = "", *, code: str = "") -> None:
        self.finding = Finding(code or self._code, "fatal", message, fix)
        super().__init__(self.finding.message)

    def __str__(self) -> str:
        finding = self.finding
        return f"[{finding.code}] {finding.message}" + (f"\n  fix: {finding.fix}" if finding.fix else "")


class ConfigError(MtflmsError):
    """A value, binding or file is wrong."""

    exit_status = 2
    _code = "bad_input"


class PlacementError(MtflmsError):
    """The work would not run, or did not run, on the GPU."""

    exit_status = 3
    _code = "op_on_cpu"


class DoesNotFitError(MtflmsError):
    """No plan keeps the step within the budget."""

    exit_status = 4
    _code = "does_not_fit"
