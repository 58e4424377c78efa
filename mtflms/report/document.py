"""A Report as JSON, in the shape that schema.json publishes, and back."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal

from mtflms.report.curves import thin
from mtflms.report.model import Report
from mtflms.report.sharing import shareable

_SCALARS = (str, int, bool, type(None))


def to_plain(report: Report) -> dict[str, Any]:
    """Returns the document: the report with its curves thinned, and without its spans, which are the trace's."""
    report = shareable(report)
    devices = tuple(
        dataclasses.replace(
            device, spans=(), unswapped_curve=thin(device.unswapped_curve), planned_curve=thin(device.planned_curve)
        )
        for device in report.devices
    )
    plain = _plain(dataclasses.replace(report, devices=devices))
    for device in plain["devices"]:
        del device["spans"]
    # The devices hold nearly all the bytes, so whoever opens the file meets the rest first.
    return {"schema_version": report.schema_version} | {
        name: plain[name] for name in sorted(plain, key="devices".__eq__)
    }


def dumps(plain: dict[str, Any]) -> str:
    return json.dumps(plain, indent=1, allow_nan=False) + "\n"


def from_plain(plain: object) -> Report:
    """Ignores unknown keys, and raises ValueError, naming the key, for a value of the wrong kind."""
    return _build(Report, plain, "the report")


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    return _plain(value.item()) if hasattr(value, "item") else str(value)


_hints = functools.cache(typing.get_type_hints)


def _build(kind: Any, value: Any, key: str) -> Any:
    if kind in (str, int, bool) and type(value) is kind:
        return value
    if kind is int and type(value) is float and math.isfinite(value):
        return int(value)
    if kind is float and (value is None or type(value) in (int, float)):
        return math.inf if value is None else value
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal and value in parts:
        return value
    if origin is types.UnionType:
        return None if value is None else _build(parts[0], value, key)
    if origin is tuple and isinstance(value, list):
        kinds = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
        if len(kinds) == len(value):
            return tuple(_build(part, item, key) for part, item in zip(kinds, value, strict=True))
    if origin is dict and isinstance(value, dict):
        return {name: _build(parts[1], item, key) for name, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = {name: _build(hint, value[name], name) for name, hint in _hints(kind).items() if name in value}
        try:
            return kind(**known)
        except TypeError:
            raise ValueError(f"{key} lacks a key that it needs") from None
    raise ValueError(f"{key} holds a value of the wrong kind")
