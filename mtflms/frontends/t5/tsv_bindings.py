"""`TsvTask`: the Gin bindings that name a user's tables, and say what a table cannot say about itself."""

from __future__ import annotations

from dataclasses import dataclass

import gin

from mtflms.errors import ConfigError
from mtflms.files import Encoding
from mtflms.findings import gin_flag

SPLITS = ("train", "validation", "test")
FORMATS = ("tsv", "csv", "jsonl")

Column = str | int  # A name, or a position counted from 1.


@gin.configurable(module="mtflms")
@dataclass(frozen=True)
class TsvTask:
    """The table of each split, and how all of them are read. Where a setting is None, the file must leave no doubt.

    Attributes:
        header: Whether the first row names the columns.
        encoding: That of a file with no byte order mark. It holds for the files to predict or score from too.
        format: One of FORMATS, in place of what the file's name says.
        quoted: Whether double quotes wrap cells, as spreadsheets write them, or are part of the text.
    """

    train: str | None = None
    validation: str | None = None
    test: str | None = None
    header: bool | None = None
    input_column: Column | None = None
    target_column: Column | None = None
    encoding: str = "utf-8"
    format: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None

    def __post_init__(self) -> None:
        for split in SPLITS:
            self._require(split, isinstance(getattr(self, split), str | None), "a path", flag(**{split: "FILE"}))
        for name in ("header", "quoted"):
            self._require(name, isinstance(getattr(self, name), bool | None), "True, False or None", "Drop the quotes.")
        for name in ("input_column", "target_column"):
            column = getattr(self, name)
            is_valid = isinstance(column, str | None) or (type(column) is int and column >= 1)
            self._require(name, is_valid, "one column", "Give its name, or its position counted from 1.")
        self._require("format", self.format in (None, *FORMATS), f"one of {', '.join(FORMATS)}", flag(format="csv"))
        mark = self.delimiter
        is_mark = mark is None or (isinstance(mark, str) and len(mark) == 1 and mark not in '"\r\n\0')
        self._require("delimiter", is_mark, "one character that can separate cells", flag(delimiter="\t"))
        self._require("encoding", isinstance(self.encoding, str), "a name", flag(encoding="utf-8"))
        self.text_encoding()

    def text_encoding(self) -> Encoding:
        return Encoding(self.encoding, "TsvTask.encoding")

    def _require(self, name: str, holds: bool, expected: str, fix: str) -> None:
        if not holds:
            raise ConfigError(f"TsvTask.{name} is {getattr(self, name)!r}, not {expected}.", fix)


def flag(**bindings: object) -> str:
    """The flags to paste that give TsvTask these settings."""
    return " ".join(gin_flag(f"TsvTask.{name}", value) for name, value in bindings.items())
