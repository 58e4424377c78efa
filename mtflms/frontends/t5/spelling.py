"""Finds the characters of a table that the vocabulary lacks, which training would silently turn into <unk>."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator

import seqio

from mtflms.findings import Finding
from mtflms.frontends.t5.tsv import Table

_SPELLED_EXAMPLES, _SPELLED_CHARACTERS, _SHOWN_CHARACTERS = 10_000, 10_000, 12


def findings(table: Table, inputs: seqio.Vocabulary, targets: seqio.Vocabulary) -> Iterator[Finding]:
    in_source, in_target = _finder(inputs), _finder(targets)
    unknown, examples = collections.Counter[str](), 0
    for source, target in itertools.islice(table.pairs, _SPELLED_EXAMPLES):
        found = in_source(source[:_SPELLED_CHARACTERS]) | in_target(target[:_SPELLED_CHARACTERS])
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


def _finder(vocabulary: seqio.Vocabulary) -> Callable[[str], set[str]]:
    def has_unknown(text: str) -> bool:
        return vocabulary.unk_id in vocabulary.encode(text)

    is_unknown = functools.cache(has_unknown)

    def unknown_in(cell: str) -> set[str]:
        suspects = set(filter(is_unknown, set(cell)))
        return suspects if suspects and has_unknown(cell) else set()  # A vocabulary of words has no letters.

    return unknown_in
