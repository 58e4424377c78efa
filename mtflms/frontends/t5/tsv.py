"""Reads the examples of a TSV, CSV or JSON Lines file as a stream. It needs no TensorFlow."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.frontends.t5 import columns, headers, json_lines
from mtflms.frontends.t5.delimited import DELIMITERS, DelimitedFile, Row
from mtflms.frontends.t5.tsv_bindings import TsvTask, flag

_FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".bz2", ".xz", ".zst", ".zip")
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 200
_SHOWN_CHARACTERS = 200
_PREAMBLE_ROWS = 10
_TWO_CELLS = "Give each example an input and a target."

Pair = tuple[str, str]
_Example = tuple[int, str, str]  # The number of its first line, the input and the target.


@dataclass(frozen=True)
class _Source:
    """A table whose layout is settled. `examples` reads it from the start."""

    examples: Callable[[], Iterator[_Example]]
    layout: str
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Pairs:
    """A table's inputs and targets. They are not held, but read again whenever they are asked for."""

    count: int
    examples: Callable[[], Iterator[_Example]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Pair]:
        return ((_normal(source), _normal(target)) for _, source, target in self.examples())

    def __getitem__(self, index: int) -> Pair:
        return next(itertools.islice(self, range(self.count)[index], None))


@dataclass(frozen=True)
class Table:
    """A file whose every row has been checked. `characters` counts those of its inputs and targets."""

    path: Path
    pairs: Pairs
    characters: int
    layout: str
    findings: tuple[Finding, ...]

    def describe(self) -> str:
        """The number of examples and the first one, for the user to check before training."""
        source, target = (
            repr(cell[:_SHOWN_CHARACTERS]) + "…" * (len(cell) > _SHOWN_CHARACTERS) for cell in self.pairs[0]
        )
        count = f"{len(self.pairs):,} example{'s' * (len(self.pairs) > 1)}"
        return f"{self.path} has {count} ({self.layout}). The first:\n  input:  {source}\n  target: {target}"


def read(path: str | Path, task: TsvTask | None = None, kept: str = "") -> Table:
    """Checks a whole table. Raises ConfigError with the line and the cure if it is wrong, or can be read two ways.

    A tab or a line break inside a cell becomes a space, unless it is among the `kept`.
    """
    path, task = Path(path), task or TsvTask()
    suffix = path.suffix.lower()
    if suffix in _NOT_TEXT and not task.format:
        raise ConfigError(f"{path} is not plain text.", "Unpack it, or save it as TSV, CSV or JSON Lines.")
    if path.is_fifo():
        raise ConfigError(f"{path} is a pipe, and a table is read more than once.", "Save it to a file first.")
    kind = task.format or _FORMAT_BY_SUFFIX.get(suffix, "tsv")
    if kind == "jsonl":
        source = _objects(path, task, kept)
    else:
        source = _rows(replace(DelimitedFile.settle(path, kind == "csv", task), kept=kept), task)
    count = input_characters = target_characters = half_empty = first_half_empty = 0
    for number, given, target in source.examples():
        count += 1
        input_characters += len(given)
        target_characters += len(target)
        if not (given and target):
            half_empty, first_half_empty = half_empty + 1, first_half_empty or number
    for name, found in (("examples", count), ("input", input_characters), ("target", target_characters)):
        if not found:
            raise ConfigError(f"{path} has no {name}{' on any line' * bool(count)}.", _TWO_CELLS)
    findings = source.findings
    if half_empty:
        message = (
            f"{path} has {half_empty} line(s) with an empty input or target, first line {first_half_empty}. "
            "They are used."
        )
        findings += (Finding("tsv_empty_cell", "warning", message, "Remove those that are not examples."),)
    return Table(path, Pairs(count, source.examples), input_characters + target_characters, source.layout, findings)


def _normal(cell: str) -> str:
    return unicodedata.normalize("NFC", cell)


def _layout(kind: str, table: columns.Columns, source: int, target: int) -> str:
    return f"{kind}; input {table.label(source)!r}, target {table.label(target)!r}"


def _objects(path: Path, task: TsvTask, kept: str) -> _Source:
    encoding = task.text_encoding()
    first = [list(fields) for _, fields in itertools.islice(json_lines.objects(path, encoding), 2)]
    if not first:
        raise ConfigError(f"{path} has no examples.", _TWO_CELLS)
    if len(first) == 1 and len(first[0]) > 2 and all(any(map(str.isdecimal, name.split("."))) for name in first[0]):
        raise ConfigError(
            f"{path} holds a whole table in one object, with fields such as {first[0][0]!r}.",
            "Put one example on each line. In pandas: to_json(FILE, orient='records', lines=True)",
        )
    table = columns.Columns(path, first[0], are_named=True, are_ordered=False)
    chosen = table.choose(task)
    source, target = (table.first_row[at] for at in chosen)

    def examples() -> Iterator[_Example]:
        for number, fields in json_lines.objects(path, encoding):
            place = f"{path}, line {number}"
            yield (
                number,
                json_lines.text_of(fields, source, place, kept),
                json_lines.text_of(fields, target, place, kept),
            )

    return _Source(examples, _layout("JSON Lines", table, *chosen))


def _rows(file: DelimitedFile, task: TsvTask) -> _Source:
    first_rows = itertools.islice(file.rows(), _SAMPLE_ROWS)
    sample = [(number, [cell[:_SAMPLE_CHARACTERS] for cell in cells]) for number, cells in first_rows]
    if not sample:
        raise ConfigError(f"{file.path} has no examples.", _TWO_CELLS)
    top = _top(sample, task)
    top_line, top_cells = sample[top]
    if len(top_cells) < 2:
        raise _wrong_width(file, top_line, top_cells, 2)
    first_row, has_header = _trimmed(top_cells, 2), _has_header(file.path, sample[top:], task)
    below = zip(*(cells for _, cells in sample[top + has_header :]), strict=False)
    counters = frozenset(at for at, column in enumerate(below) if headers.counts_rows(column))
    table = columns.Columns(file.path, first_row, are_named=has_header, counters=counters)
    source, target = table.choose(task)
    header_line, width, fits = top_line if has_header else 0, len(first_row), _width_check(sample[top:], task)

    def examples() -> Iterator[_Example]:
        for number, cells in file.rows():
            if number <= header_line or (has_header and cells[:width] == first_row):  # Joined files repeat it.
                continue
            if not fits(cells):
                raise _wrong_width(file, number, cells, width)
            yield number, cells[source], cells[target]

    findings = file.findings
    if has_header and (top or not (task.header or _names(task))):
        titles = f" The {top} row(s) above it are left out." * bool(top)
        message = f"Line {top_line} of {file.path}, {first_row}, is taken for a header.{titles}"
        findings += (Finding("tsv_header", "harmless", message, f"If it is data: {flag(header=False)}"),)
    kind = f"{file.describe()}, {'with a' if has_header else 'no'} header"
    return _Source(examples, _layout(kind, table, source, target), findings)


def _has_header(path: Path, rows: list[Row], task: TsvTask) -> bool:
    """Whether the first of a table's first `rows` is its header."""
    if task.header is not None or _names(task):
        return task.header is not False
    (line, first), *below = rows
    verdict = headers.is_header(first, [cells for _, cells in below])
    if verdict:
        return True
    if_examples = "If every line is an example, bind TsvTask.header=False."
    for number, cells in below[:_PREAMBLE_ROWS]:
        if headers.are_usual_names(cells):
            table = columns.Columns(path, _trimmed(cells, 2), are_named=True)
            source, target = map(table.label, table.choose(task))
            raise ConfigError(
                f"{path}, line {number}, {table.first_row}, could be a header below other rows. {if_examples}",
                flag(input_column=source, target_column=target),
            )
    first = _trimmed(first, 2)
    # A wider table has pandas' index, which comes with a header, or is refused next for its columns.
    if verdict is None and (len(first) == 2 or task.input_column or task.target_column):
        raise ConfigError(
            f"{path}, line {line}, {first}, could be a header or an example. {if_examples}", flag(header=True)
        )
    return verdict is None


def _width_check(rows: list[Row], task: TsvTask) -> Callable[[list[str]], bool]:
    """A row must be as long as the table's first `rows`, or a stray delimiter would shift its cells unseen."""
    first = rows[0][1]
    width = len(_trimmed(first, 2))
    if width > 2:
        padded = (len(cells) for _, cells in rows[1:2] if len(_trimmed(cells, width)) == width)
        lengths = {width, len(first), *padded}
        return lambda cells: len(cells) in lengths
    are_chosen = bool(task.input_column or task.target_column)
    return lambda cells: len(_trimmed(cells, 2)) == 2 or (are_chosen and len(cells) == len(first))


def _names(task: TsvTask) -> set[str]:
    return {columns.key(name) for name in (task.input_column, task.target_column) if isinstance(name, str)}


def _top(sample: list[Row], task: TsvTask) -> int:
    """The index of the row that may be a header. A title, which fills one cell, can stand above it."""
    names = _names(task)
    naming = (at for at, (_, cells) in enumerate(sample) if names and names <= set(map(columns.key, cells)))
    full = (at for at, (_, cells) in enumerate(sample) if sum(map(bool, cells)) > 1)
    if headers.is_index(sample[0][1][0]) and headers.counts_rows([cells[0] for _, cells in sample[1:]]):
        return 0  # Beside pandas' index, a single column's name fills one cell too.
    return next(itertools.chain(naming, full), 0)


def _trimmed(cells: list[str], least: int) -> list[str]:
    """Without the empty cells at the right, past the first `least`."""
    length = len(cells)
    while length > least and not cells[length - 1]:
        length -= 1
    return cells[:length]


def _wrong_width(file: DelimitedFile, number: int, cells: list[str], width: int) -> ConfigError:
    place, delimiters = f"{file.path}, line {number}", DELIMITERS.get(file.delimiter, repr(file.delimiter))
    fix = f"Correct or remove the line. Only a quoted cell can hold {delimiters} or line breaks."
    if not file.is_quoted and any(cell.startswith('"') or cell.endswith('"') for cell in cells):
        fix += f" If this file's quotes wrap cells: {flag(quoted=True)}"
    if len(cells) > 1:
        return ConfigError(f"{place}, has {len(cells)} columns, not {width}.", fix)
    if cells[0].startswith("{"):
        fix += f" If the file is JSON Lines: {flag(format='jsonl')}"
    elif others := [mark for mark in reversed(DELIMITERS) if mark in cells[0] and mark != file.delimiter]:
        fix += f" If the file is separated by {DELIMITERS[others[0]]}: {flag(delimiter=others[0])}"
    return ConfigError(f"{place}, is not {file.describe()}: {cells[0][:60]!r}.", fix)
