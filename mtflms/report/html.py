"""The Report as one self-contained page."""

from __future__ import annotations

from typing import Any

import jinja2

from mtflms.report import phrases
from mtflms.report.model import Report


def render(report: Report, plain: dict[str, Any], trace_name: str) -> str:
    page = "<!doctype html><h1>{{ h.word }}</h1><p>{{ h.sentence }}</p>"
    return jinja2.Template(page, autoescape=True).render(h=phrases.headline(report))
