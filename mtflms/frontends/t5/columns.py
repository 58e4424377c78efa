"""Chooses a table's input and target columns: those that the user names, or the only two that there are."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.frontends.t5 import headers
from mtflms.frontends.t5.tsv_bindings import Column, TsvTask, flag

# A name of the first two kinds says what a column is for. One of the others says what it holds, and a task may run
# either way: questions are answered, and are generated from answers.
_TARGET = re.compile(r"(?i)target|tgt|trg|output|label|completion")
_INPUT = re.compile(r"(?i)input|source|src|prompt")
_OFTEN_TARGET = re.compile(r"(?i)answer|response|summary|translation")
_CLASS = re.compile(r"(?i)sentiment|class|category|rating|score|stars|intent|topic|tag")
_OFTEN_INPUT = re.compile(r"(?i)text|sentence|question|article|document|instruction|query")
_LISTED = 12


def key(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return name.strip().casefold()


@dataclass(frozen=True)
class Columns:
    """A table's columns.

    Attributes:
        first_row: Their names if `are_named`, and otherwise the first example.
        are_ordered: False for the fields of an object, whose order means nothing.
        counters: The columns that only number the rows.
    """

    path: Path
    first_row: Sequence[str]
    are_named: bool
    are_ordered: bool = True
    counters: frozenset[int] = frozenset()

    def choose(self, task: TsvTask) -> tuple[int, int]:
        """The indices of the input and of the target."""
        source, target = (self._find(task, binding) for binding in ("input_column", "target_column"))
        free = [at for at in self._candidates() if at not in (source, target)]
        if source is None and target is None and len(free) == 2:
            return self._in_order(*free)
        if len(free) == 1 and (source is None) != (target is None):
            source, target = (free[0] if at is None else at for at in (source, target))
        if source is None or target is None:
            raise self._not_chosen(free, source, target)
        if source == target:
            raise ConfigError(
                f"TsvTask.input_column and .target_column both name column {self.label(source)!r} of {self.path}.",
                f"Name two of {self._listed()}.",
            )
        return source, target

    def label(self, at: int) -> Column:
        """What the user would bind to choose that column."""
        name = self.first_row[at]
        return name if self.are_named and name and len(self._called(name)) == 1 else at + 1

    def _candidates(self) -> list[int]:
        return [at for at, name in enumerate(self.first_row) if not (self.are_named and headers.is_index(name))]

    def _called(self, name: str) -> list[int]:
        exact = [at for at, own in enumerate(self.first_row) if own == name]
        return exact or [at for at, own in enumerate(self.first_row) if key(own) == key(name)]

    def _listed(self) -> str:
        shown = [f"{at + 1} {cell[:40]!r}" for at, cell in enumerate(self.first_row[:_LISTED])]
        return ", ".join(shown + ["…"] * (len(self.first_row) > _LISTED))

    def _find(self, task: TsvTask, binding: str) -> int | None:
        column = getattr(task, binding)
        if column is None:
            return None
        said = f"TsvTask.{binding} is {column!r}, but"
        if isinstance(column, int):
            if column > len(self.first_row):
                raise ConfigError(f"{said} {self.path} has the columns {self._listed()}.", "Give one of those.")
            return column - 1
        if not self.are_named:
            raise ConfigError(f"{said} TsvTask.header is False.", "Give the column's position, counted from 1.")
        found = self._called(column)
        if len(found) == 1:
            return found[0]
        if found:
            raise ConfigError(f"{said} {self.path} has {len(found)} of that name.", flag(**{binding: found[0] + 1}))
        close = difflib.get_close_matches(column, self.first_row[:1000], n=1)
        raise ConfigError(
            f"{said} {self.path} has the columns {self._listed()}.",
            flag(**{binding: close[0]}) if close else "Give one of those, by its name or its number.",
        )

    def _in_order(self, first: int, second: int) -> tuple[int, int]:
        if not self.are_named:
            return first, second
        left, right = self.first_row[first], self.first_row[second]
        if _TARGET.match(right):
            return first, second
        if _TARGET.match(left):
            return second, first
        looks_forward = _INPUT.match(left) or _OFTEN_TARGET.match(right)
        looks_backward = _OFTEN_TARGET.match(left) or _INPUT.match(right) or _CLASS.match(left)
        if looks_forward or (self.are_ordered and not looks_backward):
            return first, second
        if _CLASS.match(left):
            first, second, left, right = second, first, right, left
        raise ConfigError(
            f"{self.path} has the columns {left!r} and {right!r}, and either could be the input. "
            f"For {right!r} as the input, exchange the two names below.",
            flag(input_column=self.label(first), target_column=self.label(second)),
        )

    def _not_chosen(self, free: list[int], source: int | None, target: int | None) -> ConfigError:
        if len(free) + (source is not None) + (target is not None) < 2:
            return ConfigError(
                f"{self.path} has no two columns to read, only {self._listed() or 'an empty object'}.",
                "Give each example an input and a target.",
            )
        # Only a suggestion: the likeliest names, or else the longest text and the last column.
        if len(learnable := [at for at in free if at not in self.counters]) >= 2:
            free = learnable
        if target is None:
            target = self._likeliest(free, _TARGET, _OFTEN_TARGET, _CLASS)
        if source is None:
            free = [at for at in free if at != target]
            source = self._likeliest(free, _INPUT, _OFTEN_INPUT)
            if source is None:
                source = self._likeliest_unnamed(free if target is not None else free[:-1])
        if target is None:
            target = [at for at in free if at != source][-1]
        return ConfigError(
            f"{self.path} has {len(self.first_row)} columns: {self._listed()}. Name the input and the target. "
            "The two below are only a guess.",
            flag(input_column=self.label(source), target_column=self.label(target)),
        )

    def _likeliest(self, free: list[int], *kinds: re.Pattern[str]) -> int | None:
        return next((at for kind in kinds for at in free if self.are_named and kind.match(self.first_row[at])), None)

    def _likeliest_unnamed(self, free: list[int]) -> int:
        return free[-1] if self.are_named else max(free, key=lambda at: len(self.first_row[at]))
