"""Finds the characters of a table that the vocabulary lacks, which training would silently turn into <unk>."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator

import seqio

from mtflms.findings import Finding
from mtflms.frontends.t5.tsv import Table

_SPELLED_EXAMPLES, _SPELLED_CHARACTERS, _SHOWN_CHARACTERS = 10_000, 10_000, 12


def findings(table: Table, inputs: seqio.Vocabulary, targets: seqio.Vocabulary) -> Iterator[Finding]:
    @functools.cache
    def unknown_alone(side: int, character: str) -> bool:
        return has_unknown(side, character)

    def has_unknown(side: int, text: str) -> bool:
        own = (inputs, targets)[side]
        return own.unk_id in own.encode(text)

    def unknown_in(side: int, cell: str) -> set[str]:
        suspects = {character for character in set(cell) if unknown_alone(side, character)}
        return suspects if suspects and has_unknown(side, cell) else set()  # A vocabulary of words has no letters.

    unknown, examples = collections.Counter[str](), 0
    for source, target in itertools.islice(table.pairs, _SPELLED_EXAMPLES):
        found = unknown_in(0, source[:_SPELLED_CHARACTERS]) | unknown_in(1, target[:_SPELLED_CHARACTERS])
        unknown.update(sorted(found))
        examples += bool(found)
    if examples:
        shown = "".join(character for character, _ in unknown.most_common(_SHOWN_CHARACTERS))
        among = f"the first {_SPELLED_EXAMPLES:,}" if len(table.pairs) > _SPELLED_EXAMPLES else f"{len(table.pairs):,}"
        message = (
            f"{examples:,} of {among} examples in {table.path} have characters that the vocabulary lacks, such as "
            f"{shown!r}. The model reads and writes each as <unk>, which prints as \N{DOUBLE QUESTION MARK}."
        )
        fix = "Replace them, or start from a model that has them, such as mT5 or ByT5."
        yield Finding("unknown_characters", "warning", message, fix)
