"""Streams the objects of a JSON Lines file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import Encoding, read_lines
from mtflms.frontends.t5.delimited import one_line

# A number is a label, and keeps its spelling. NaN is how pandas says that a value is missing.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant={"NaN": None}.get, strict=False)
_ONE_A_LINE = "Put one whole object on each line. For a file that holds a list: jq -c '.[]' FILE > data.jsonl"


def objects(path: Path, encoding: Encoding) -> Iterator[tuple[int, dict[str, object]]]:
    """Each line's number and fields. The field `b` of an inner object `a` is called `a.b`."""
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            value = _DECODER.decode(line)
            if not isinstance(value, dict):
                raise ConfigError(f"{path}, line {number}, is not a JSON object.", _ONE_A_LINE)
            fields = dict(_flattened(value))
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{path}, line {number}, is not JSON: {error.msg} (column {error.colno}).", _ONE_A_LINE
            ) from None
        except RecursionError:
            raise ConfigError(f"{path}, line {number}, is nested too deeply.", "Correct or remove it.") from None
        yield number, fields


def text_of(fields: Mapping[str, object], name: str, place: str, kept: str = "") -> str:
    """One field as a table's cell would hold it. `place` is the file and line, for an error."""
    if name not in fields:
        raise ConfigError(f"{place}, has no field {name!r}.", "Add the field, or remove the line.")
    value = fields[name]
    if isinstance(value, list):
        raise ConfigError(f"{place}, has a list in {name!r}, not text.", "Make it one string, or name another field.")
    text = json.dumps(value) if isinstance(value, bool) else str(value or "")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError(
            f"{place}, has half of a surrogate pair in {name!r}.", "Remove that \\u escape, or the line."
        ) from None
    return one_line(text, kept)


def _flattened(value: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, inner in value.items():
        if isinstance(inner, dict):
            yield from _flattened(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, inner
