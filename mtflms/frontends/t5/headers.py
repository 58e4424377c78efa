"""Tells a table's header from its first example, and says when it cannot."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

_USUAL_NAME = re.compile(
    r"(?i)((input|source|src|target|tgt|trg|output|text|label|question|answer|prompt|completion|response|sentence|"
    r"article|document|summary|translation|context|instruction|query|reference|column|col)s?[ _-]?\d?){1,2}"
)
_INDEX_NAME = re.compile(r"|Unnamed: \d+")  # What pandas calls its index, once saved and once saved again.
# Words that often name a column, and that an example can be too.
_POSSIBLE_NAME = re.compile(
    r"(?i)(id|idx|index|prefix|title|headline|body|content|abstract|description|review|comment|tweet|message|word|"
    r"phrase|lemma|term|definition|original|correction|paraphrase|premise|hypothesis|class|category|sentiment|intent|"
    r"topic|tag|rating|score)s?\d?|arabic|chinese|czech|dutch|english|french|german|greek|hindi|italian|japanese|"
    r"korean|polish|portuguese|romanian|russian|spanish|swedish|turkish|deutsch|français|español"
)
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2,4})?|[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")
_ENGLISH_CODE = re.compile(r"(?i)eng?([-_]\w+)?")
_NAME = re.compile(r"([^\W\d][\w-]*(?:[ ./][\w-]+){0,2})(?: ?\([^()]*\))?:?")  # Also 'Text (short):'.
_IDENTIFIER = re.compile(r"[^\W\d]\w*_\w+|[a-z]+([A-Z][a-z]+)+")
_MOST = 0.95


def is_index(name: str) -> bool:
    return bool(_INDEX_NAME.fullmatch(name))


def counts_rows(column: Sequence[str]) -> bool:
    """Whether its cells are the numbers of the rows, which nothing can learn."""
    first = int(column[0]) if len(column) > 1 and re.fullmatch("[01]", column[0]) else None
    return first is not None and all(cell == str(number) for number, cell in enumerate(column, first))


def are_usual_names(row: Sequence[str]) -> bool:
    names = [cell for cell in row if not is_index(cell)]
    return len(names) > 1 and all(map(_USUAL_NAME.fullmatch, names))


def is_header(first: Sequence[str], others: Sequence[Sequence[str]]) -> bool | None:
    """Whether a table's first row names its columns, by a sample of the rows below. None if it might."""
    if are_usual_names(first) or (is_index(first[0]) and counts_rows([row[0] for row in others])):
        return True
    named = [(at, cell) for at, cell in enumerate(first) if not is_index(cell)]
    cells = [cell for _, cell in named]
    if not cells:
        return None
    others = [row for row in others if row != first]
    columns = [[row[at] for row in others if at < len(row) and row[at]] for at, _ in named]
    if _only_counts_columns(cells):
        return None if any(map(_is_text, columns)) else False
    if not all(map(_NAME.fullmatch, cells)) or any(map(list.__contains__, columns, cells)):
        return False
    are_languages = all(map(_LANGUAGE_CODE.fullmatch, cells)) or any(map(_ENGLISH_CODE.fullmatch, cells))
    stands_out = len(others) >= 2 * max(map(_words, cells)) and any(map(_stands_out, cells, columns))
    return None if are_languages or any(map(_is_known, cells)) or stands_out else False


def _words(cell: str) -> int:
    return len(cell.split())


def _is_known(cell: str) -> bool:
    """Whether a name is made of words for columns, as 'English sentence' and 'text_de' are."""
    words = re.split(r"[ ./_-]+", _NAME.sub(r"\1", cell))
    known = [bool(_USUAL_NAME.fullmatch(word) or _POSSIBLE_NAME.fullmatch(word)) for word in words]
    return all(known) or (any(known) and " " not in cell)


def _only_counts_columns(cells: list[str]) -> bool:
    """As pandas does for columns that have no names, and as a spreadsheet does."""
    return cells in ([str(at) for at in range(len(cells))], list(string.ascii_uppercase[: len(cells)]))


def _is_text(column: list[str]) -> bool:
    return any(len(cell) > 1 and not cell.isdecimal() for cell in column)


def _stands_out(cell: str, column: list[str]) -> bool:
    """Whether a cell that could be a name is unlike those below it: they are sentences, numbers or a few labels."""
    like = _IDENTIFIER if _IDENTIFIER.fullmatch(cell) else _NAME
    unlike = sum(not like.fullmatch(other) or _words(other) > _words(cell) for other in column)
    return bool(column) and (unlike >= _MOST * len(column) or len(set(column)) * 10 <= len(column))
