"""Reads a file of INPUT<tab>TARGET lines as editors and spreadsheets save it. It needs no TensorFlow."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import read_text
from mtflms.units import MIB

MAX_FILE_BYTES = 512 * MIB

_COLUMN_NAME = re.compile(
    r"(?i)((input|source|src|target|tgt|trg|output|text|label|question|answer|prompt|completion|response|sentence|"
    r"article|document|summary|translation|context|instruction|query|reference|column|col)s?[ _-]?\d?){1,2}"
)
_TARGET_NAME = re.compile(r"(?i)target|tgt|trg|output|label|answer|completion|response|summary")
_QUOTED = r'"(?:[^"]|"")*"'
_SEPARATORS = {",": "commas", ";": "semicolons", "|": "bars", "  ": "spaces"}

_Row = tuple[int, list[str]]  # The number of its first line, and its cells.


@dataclass(frozen=True)
class Table:
    """`header` is the row that was left out, if one was."""

    pairs: list[tuple[str, str]]
    header: tuple[str, str] | None = None
    half_empty_lines: tuple[int, ...] = ()

    def as_text(self) -> str:
        """One plain line for each pair."""
        return "".join(f"{source}\t{target}\n" for source, target in self.pairs)


def read(path: str | Path, header: bool | None = None) -> Table:
    """Returns the examples. With `header` None, the first row is left out if both its cells are usual column names."""
    text = unicodedata.normalize("NFC", read_text(path, MAX_FILE_BYTES)).replace("\ufeff", "")
    rows = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if '"' in text:
        rows = _unquoted(text, rows) or rows
    pairs = [_pair(path, number, cells) for number, cells in rows]
    # A spreadsheet's title fills one cell, above the header.
    first_full = next((index for index, pair in enumerate(pairs) if all(pair)), 0)
    if header is None:
        header = bool(pairs) and all(_COLUMN_NAME.fullmatch(cell) for cell in pairs[first_full])
    start = first_full + 1 if header else 0
    if len(pairs) <= start:
        raise ConfigError(f"{path} has no examples.", "Put an input, a tab and a target on each line.")
    names, pairs = pairs[first_full] if header else None, pairs[start:]
    if names and _TARGET_NAME.match(names[0]) and not _TARGET_NAME.match(names[1]):
        pairs = [(source, target) for target, source in pairs]
    for column, name in enumerate(("input", "target")):
        if not any(pair[column] for pair in pairs):
            raise ConfigError(f"{path} has no {name} on any line.", "Put an input, a tab and a target on each line.")
    half_empty = (number for (number, _), pair in zip(rows[start:], pairs, strict=True) if not all(pair))
    return Table(pairs, names, tuple(half_empty))


def _unquoted(text: str, plain_rows: list[_Row]) -> list[_Row] | None:
    """The rows of a file that a spreadsheet or a CSV library wrote. None if its quotes belong to the text."""
    cell = re.compile(rf'({_QUOTED}|[^"\t\n]*)(?:[\t\n]|\Z)')
    quoted, has_plain_cell, position = [], False, 0
    while position < len(text):
        match = cell.match(text, position)
        if not match:
            return None
        if match[1].startswith('"'):
            quoted.append(match[1][1:-1])
        has_plain_cell |= bool(match[1].strip()) and not match[1].startswith('"')
        position = match.end()
    # A writer quotes every cell, or just those that need it. Excel counts a comma or a semicolon as a need.
    if has_plain_cell and not all(re.search('["\t\n,;]', content) for content in quoted):
        return None
    if any("\n" in content for content in quoted) and all(len(cells) == 2 for _, cells in plain_rows):
        return None
    reader, rows, number = csv.reader(io.StringIO(text), delimiter="\t"), [], 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append((number, cells))
            number = reader.line_num + 1
    except csv.Error:
        return None
    return rows


def _pair(path: str | Path, number: int, cells: list[str]) -> tuple[str, str]:
    cells = [re.sub(r"[\t\n]+", " ", cell).strip() for cell in cells]
    while len(cells) > 2 and not cells[-1]:
        cells.pop()
    if len(cells) == 2:
        return cells[0], cells[1]
    place = f"{path}, line {number}"
    if len(cells) > 2:
        raise ConfigError(
            f"{place} has {len(cells)} columns, not 2.", "Keep the input and the target, with no tab inside either."
        )
    guess = next((name for mark, name in _SEPARATORS.items() if mark in cells[0]), "")
    raise ConfigError(
        f"{place} has no tab{f' (is it separated by {guess}?)' if guess else ''}: {cells[0][:60]!r}.",
        "Put one tab between the input and the target, or remove the line. A spreadsheet calls it tab-delimited text.",
    )
