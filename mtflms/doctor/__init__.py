"""Says why a run is on the CPU, or why it died. Nothing here imports TensorFlow."""

from __future__ import annotations

import traceback
from pathlib import Path

from mtflms.doctor.codes import ENDINGS, FOLLOWS_FROM
from mtflms.doctor.logs import diagnose_end_of_run
from mtflms.doctor.machine import explain_no_gpu
from mtflms.findings import Finding

__all__ = ["explain_exception", "explain_no_gpu"]


def explain_exception(error: BaseException, log_path: str | Path | None = None) -> tuple[Finding, ...]:
    """Diagnoses the exception that ends a run, with the run's log. The root cause comes first.

    It is empty unless the exception's own text shows a known fault: the caller then lets the traceback speak.
    """
    text = "".join(traceback.format_exception_only(error))
    own = tuple(found for found in diagnose_end_of_run(None, last_words=text).root_causes if found.code not in ENDINGS)
    if not own:
        return ()
    whole = diagnose_end_of_run(log_path, last_words=text).findings
    related = {code for finding in own for code in (finding.code, *FOLLOWS_FROM.get(finding.code, ()))}
    found = tuple(finding for finding in whole if finding.code in related and finding.fix)
    return found if found and found[0].is_root_cause else own
