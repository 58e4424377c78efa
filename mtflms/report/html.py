"""The Report as one self-contained page. The template and all that it inlines are in page/."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jinja2

from mtflms.report import breakdown, history_charts, phrases
from mtflms.report.curves import thin
from mtflms.report.model import Device, Report, TensorRow
from mtflms.report.sharing import shareable
from mtflms.units import format_size


def render(report: Report, json_name: str = "", trace_name: str = "", summary: Sequence[tuple[str, str]] = ()) -> str:
    """Returns the page. It links to the files that are named, and needs neither. `summary` is shown first."""
    report = shareable(report)
    return _template().render(
        report=report,
        summary=summary,
        headline=phrases.headline(report),
        findings=phrases.worst_first(report.findings),
        command=phrases.shell_command(report.command),
        charts=[_chart(device) for device in report.devices],
        history=history_charts.charts(report),
        table=_table(report),
        json_name=json_name,
        trace_name=trace_name,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mtflms.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(phrases=phrases, breakdown=breakdown)
    environment.filters.update(
        size=format_size, percent=phrases.percent, duration=phrases.duration, flops=_flops, dimensions=_dimensions
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html.j2")


def _flops(count: float) -> str:
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {prefix}"
    return f"{count:.0f}"


def _dimensions(row: TensorRow) -> str:
    return row.dimensions or " \N{MULTIPLICATION SIGN} ".join(map(str, row.shape)) or "scalar"


def _chart(device: Device) -> dict[str, object]:
    curves = {"unswapped": device.unswapped_curve, "planned": device.planned_curve}
    levels = {"budget": device.budget_bytes, "measured": device.measured_peak_bytes}
    return {key: [(round(float(x), 6), int(y)) for x, y in thin(curve)] for key, curve in curves.items()} | {
        key: None if level is None else int(level) for key, level in levels.items()
    }


def _table(report: Report) -> dict[str, object]:
    """Rows of numbers: the size, then places in `texts`. Most texts repeat, so the page is a third of the size."""
    texts: dict[str, int] = {}
    rows = []
    for device in report.devices:
        for row in device.tensors:
            cells = (device.name, row.name, row.layer, row.kind, row.dtype, _dimensions(row), row.action, row.reason)
            rows.append([int(row.bytes), *(texts.setdefault(cell, len(texts)) for cell in cells)])
    return {"texts": list(texts), "rows": rows}
