"""Writes a Report's files into a folder, and reads them back."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import read_text, write_atomically
from mtflms.findings import Finding
from mtflms.report import document, html, terminal, trace
from mtflms.report.model import Report
from mtflms.report.sharing import shareable
from mtflms.units import MIB

MAX_FILE_BYTES = 512 * MIB


def report_path(folder: str | Path, mode: str = "train") -> Path:
    """Returns where this process's JSON report goes. The page is beside it, with the suffix `.html`."""
    return Path(folder) / ".".join(filter(None, ("report", "" if mode == "train" else mode, _process_name(), "json")))


def write(report: Report, folder: str) -> None:
    """Writes the JSON, the trace and the page. A folder that cannot take them gets one warning."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", str(folder)):
        _warn(str(folder), "it is not a local folder")
        return
    path = report_path(folder, report.mode)
    try:
        write_atomically(path, document.dumps(document.to_plain(report)))
        write_atomically(_trace_path(path), trace.dumps(report))
        write_atomically(path.with_suffix(".html"), html.render(report, path.name, _trace_path(path).name))
    except OSError as error:
        _warn(str(folder), error.strerror or str(error))


def read(path: str | Path) -> Report:
    """Returns the Report in a JSON file, with the spans of the trace beside it if that is there.

    The secrets in a report of an earlier release are masked.
    """
    try:
        report = shareable(document.from_plain(json.loads(read_text(path, MAX_FILE_BYTES))))
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ConfigError(f"{path} is not an mtflms report: {reason}.", "Check the path, or run again.") from None
    try:
        spans = trace.spans_by_card(json.loads(read_text(_trace_path(Path(path)), MAX_FILE_BYTES)))
    except (ConfigError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return report
    devices = (dataclasses.replace(d, spans=tuple(spans.get(card, ()))) for card, d in enumerate(report.devices))
    return dataclasses.replace(report, devices=tuple(devices))


def _trace_path(json_path: Path) -> Path:
    return json_path.with_name("trace" + json_path.name.removeprefix("report"))


def _process_name() -> str:
    """Names this process among those that share a model_dir. The first of them has no name."""
    for variable in ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK"):
        if re.fullmatch(r"[0-9]{1,9}", rank := os.environ.get(variable, "").strip()):
            return f"rank{int(rank)}" if int(rank) else ""
    try:
        config = json.loads(os.environ.get("TF_CONFIG", ""))
        role, index = config["task"]["type"], int(config["task"].get("index", 0))
        first_role = next((name for name in ("chief", "master") if name in config.get("cluster", {})), "worker")
        if index == 0 and role in (first_role, "chief", "master"):
            return ""
        return re.sub(r"[^A-Za-z0-9_]", "_", role)[:40] + str(index)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return ""


@functools.cache  # Once in a process, although a run writes its report many times.
def _warn(folder: str, reason: str) -> None:
    message = f"No report is written to {folder}: {reason}. The run goes on."
    fix = "Give a local folder that can be written to, as the model_dir or as report_dir."
    terminal.print_findings([Finding("report_not_written", "warning", message, fix)])
