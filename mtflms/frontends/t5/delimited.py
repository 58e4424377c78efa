"""Streams the rows of a TSV or CSV file, once its delimiter and the meaning of its quotes are settled."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import MAX_LINE_CHARACTERS, Encoding, read_lines
from mtflms.findings import Finding
from mtflms.frontends.t5.tsv_bindings import TsvTask, flag

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}

_SAMPLE_ROWS = 100
_EXCELS_HINT = re.compile(r"sep=([^\"\n])\n")  # Excel reads such a first line as the delimiter.
_NEEDS_QUOTES = re.compile('["\t\n,;]')  # Excel counts a comma or a semicolon as a need, whatever the delimiter.
_NOT_TEXT = re.compile(r"\s*([-+]?[\d.]+([eE][-+]?\d+)?|NA|TRUE|FALSE|True|False)?\s*")

Row = tuple[int, list[str]]  # The number of its first line, and its cells.


@dataclass(frozen=True)
class DelimitedFile:
    """A file, and how its lines are split into cells. `findings` tell of what was settled without proof."""

    path: Path
    encoding: Encoding
    delimiter: str = "\t"
    is_quoted: bool = True
    findings: tuple[Finding, ...] = ()
    kept: str = ""  # As for `one_line`.

    @classmethod
    def settle(cls, path: Path, is_csv: bool, task: TsvTask) -> DelimitedFile:
        encoding = task.text_encoding()
        delimiter = task.delimiter or _delimiter(path, encoding, is_csv)
        file = cls(path, encoding, delimiter, task.quoted is not False)
        # CSV has a standard, which says what quotes mean. TSV is written both with quoting and without.
        return _with_quotes_settled(file) if task.quoted is None and delimiter == "\t" else file

    def describe(self) -> str:
        return f"separated by {DELIMITERS.get(self.delimiter, repr(self.delimiter))}"

    def rows(self) -> Iterator[Row]:
        """Every row that is not blank, with each cell on one line and no space around it."""
        for number, _, cells in self.records():
            if isinstance(cells, csv.Error):
                raise ConfigError(
                    f"{self.path}, line {number}, starts a cell with a quote and does not end it with one ({cells}).",
                    f"Correct the line. If quotes are part of the text: {flag(quoted=False)}",
                )
            if any(cells := [one_line(cell, self.kept) for cell in cells]):
                yield number, cells

    def records(self) -> Iterator[tuple[int, str, list[str] | csv.Error]]:
        """For each row: the number of its first line, its text, and its cells or why it has none."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        taken: list[str] = []
        reader = csv.reader(
            _tapped(_lines(self.path, self.encoding), taken.append),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.delimiter not in "\t ",
            strict=True,
        )
        while True:
            number = reader.line_num + 1
            try:
                cells: list[str] | csv.Error = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = error
            text = "".join(taken)
            taken.clear()
            yield number, text, cells


def one_line(cell: str, kept: str = "") -> str:
    """But for the `kept` characters, where they are inside it."""
    if "\n" not in cell and "\t" not in cell and "\r" not in cell:
        return cell.strip()
    breaks = "".join(own for own in "\t\r\n" if own not in kept)
    return re.sub(f"[{breaks}]+", " ", cell.replace("\r\n", "\n")).strip()


def _lines(path: Path, encoding: Encoding) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        # Files that were joined with `cat` have a byte order mark at each seam.
        yield "\n" if number == 1 and _EXCELS_HINT.fullmatch(line) else line.replace("\ufeff", "")


def _tapped(lines: Iterable[str], keep: Callable[[str], None]) -> Iterator[str]:
    for line in lines:
        keep(line)
        yield line


def _delimiter(path: Path, encoding: Encoding, is_csv: bool) -> str:
    """A tab, but in a CSV file, where spreadsheets follow the locale: there, the one that gives rows of one width."""
    if hint := _EXCELS_HINT.fullmatch(next(read_lines(path, encoding), "")):
        return hint[1]
    if not is_csv:
        return "\t"
    widths = {mark: _widths(DelimitedFile(path, encoding, mark)) for mark in DELIMITERS}
    splitting = [mark for mark, own in widths.items() if sum(width > 1 for width in own) * 2 > len(own)]
    even = [mark for mark in splitting if len(set(itertools.dropwhile(lambda width: width < 2, widths[mark]))) == 1]
    best, *rivals = even or splitting or [","]
    # Prose is full of commas, and has no tabs.
    if rivals and best != "\t":
        raise ConfigError(
            f"The cells of {path} could be separated by {' or by '.join(DELIMITERS[m] for m in (best, *rivals))}.",
            f"Name the right one, as in {flag(delimiter=rivals[0])}",
        )
    return best


def _widths(file: DelimitedFile) -> list[int]:
    rows = (cells for _, text, cells in file.records() if text.strip())
    return [1 if isinstance(cells, csv.Error) else len(cells) for cells in itertools.islice(rows, _SAMPLE_ROWS)]


@dataclass
class _Quotes:
    """What a TSV file's quotes show. Each number is the first line on which that was seen, or 0."""

    wrapped: int = 0  # A cell between quotes.
    doubled: int = 0  # Such a cell with "" inside, which only a CSV writer makes.
    spanning: int = 0  # Such a cell with a tab or a line break inside.
    needless: int = 0  # Such a cell with nothing inside that calls for quotes.
    stray: int = 0  # A quote that no CSV writer leaves.
    bare: int = 0  # Text with no quotes around it.
    tabs_a_line: set[int] = field(default_factory=set)

    def add(self, number: int, text: str, cells: list[str] | csv.Error) -> None:
        self.tabs_a_line.update(line.count("\t") for line in text.split("\n") if line and not line.isspace())
        if isinstance(cells, csv.Error):
            self.stray = self.stray or number
            return
        if self.bare and '"' not in text:
            return
        position = 0
        for cell in cells:
            if text.startswith('"', position):
                seen = {
                    "wrapped": True,
                    "doubled": '"' in cell,
                    "spanning": "\t" in cell or "\n" in cell,
                    "needless": not _NEEDS_QUOTES.search(cell),
                }
                position += cell.count('"') + 2
            else:
                seen = {"stray": '"' in cell, "bare": not _NOT_TEXT.fullmatch(cell)}
            position += len(cell) + 1
            for name in filter(seen.get, seen):
                setattr(self, name, getattr(self, name) or number)


def _with_quotes_settled(file: DelimitedFile) -> DelimitedFile:
    """A CSV writer quotes all text, or just the cells that need it, and doubles every other quote."""
    seen = _Quotes()
    for record in file.records():
        seen.add(*record)

    def ambiguous(cause: str) -> ConfigError:
        return ConfigError(
            f"{file.path} is ambiguous: {cause}. If its quotes are part of the text, bind TsvTask.quoted=False.",
            f"If they wrap cells: {flag(quoted=True)}",
        )

    if seen.doubled and seen.stray:
        raise ambiguous(f"line {seen.doubled} is quoted as by a spreadsheet, and line {seen.stray} is not")
    if seen.stray or not seen.wrapped:
        is_quoted = False
    elif seen.spanning and not seen.doubled and len(seen.tabs_a_line) == 1:
        raise ambiguous(f"a quote on line {seen.spanning} may open a cell that runs over a tab or a line break")
    elif seen.doubled or not seen.bare:
        return file
    else:
        is_quoted = bool(seen.spanning) or not seen.needless
    meaning = "taken to wrap it, and are removed" if is_quoted else "taken for part of the text, and are kept"
    message = f"The quotes around a cell of {file.path}, first on line {seen.wrapped}, are {meaning}."
    finding = Finding("tsv_quotes", "harmless", message, f"If that is wrong: {flag(quoted=not is_quoted)}")
    return DelimitedFile(file.path, file.encoding, file.delimiter, is_quoted, (finding,) if seen.wrapped else ())
