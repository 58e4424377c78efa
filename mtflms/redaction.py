"""Masks the secrets in what mtflms writes or prints for people to read, and so to pass on.

Note [Where secrets are masked]
A Finding masks its own text as it is made, which covers every error, warning and diagnosis. The report's views, `say`
and the log mask the rest. What a later run reads back, such as `config.gin`, is never masked; and a mask in a flag or a
binding is refused, so nothing runs with one in place of its value.

This module and those that it imports need the standard library alone, since the log's filter runs with nothing else.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping

from mtflms import secret_syntax
from mtflms.secret_names import secrecy
from mtflms.secret_syntax import MASK, Found

__all__ = ["MASK", "Redactor", "of_process", "redacted", "redacted_argv"]

# A shorter value is masked only beside its name. Elsewhere it would be mistaken for words and figures.
MIN_KNOWN_LENGTH = 6
MAX_KNOWN_LENGTH = 2048  # It bounds the work at each word of a text.

_FEW = 100  # Up to here, a search for each value is quicker than a look at each word.
_WORD_START = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nt]))(?=(\S.{{{MIN_KNOWN_LENGTH - 1}}}))", re.DOTALL)
_STATEMENT = re.compile(r"(?m)^[ \t]*(?:--gin_\w+=)?(?:[\w.]+/)*([\w.]+)[ \t]*=")
_STRING_BREAK = re.compile(r"(?<= )'\n +'")  # Gin prints a long string in pieces, which may part a name and its value.
_MACRO = re.compile(r"(?<![^\s=,:\[({])%(?:[\w.]+/)*([A-Za-z_][\w.]*)")


def redacted(text: str) -> str:
    """Returns `text` with MASK in place of each secret, in time linear in its length.

    A secret's bracket that never closes is masked to the end, so give each message by itself, before it is cut short.
    """
    return of_process().text(text)


def redacted_argv(argv: Iterable[str]) -> list[str]:
    """Returns a command's words with MASK in place of each secret. Call it before they are joined or quoted."""
    return of_process().argv(argv)


@functools.cache
def of_process() -> Redactor:
    """The Redactor behind `redacted`, which starts with the secrets of this process's command and environment."""
    redactor = Redactor()
    redactor.learn_argv(sys.orig_argv)
    redactor.learn_environment(os.environ)
    return redactor


class Redactor:
    """Masks what looks like a secret, and the values that it has learned wherever they appear, even with no name."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._lengths_by_start: dict[str, frozenset[int]] = {}
        self._macros: set[str] = set()  # The Gin macros that a secret's binding reads.
        self._statements: dict[str, set[str]] = {}  # By name, in case it turns out to be one of those.

    def copy(self) -> Redactor:
        other = Redactor()
        other._values, other._macros = set(self._values), set(self._macros)
        other._lengths_by_start = dict(self._lengths_by_start)
        other._statements = {name: set(statements) for name, statements in self._statements.items()}
        return other

    def text(self, text: str) -> str:
        macros = self._macros
        if "%" in text:  # It may hold both a macro and the secret's binding that reads it.
            own = Redactor()
            own.learn(text)
            macros = macros | own._macros if own._macros else macros
        return _masked(text, [*secret_syntax.named(text, macros), *secret_syntax.unnamed(text), *self._known(text)])

    def argv(self, argv: Iterable[str]) -> list[str]:
        words, redactor = list(argv), self.copy()
        redactor.learn_argv(words)
        return [_masked(word, [*found, *redactor._known(word)]) for word, found in redactor._in_argv(words)]

    def argument(self, word: str) -> str:
        """For one word of a command, in which a space ends no value."""
        _, found = next(self._in_argv([word]))
        return _masked(word, [*found, *self._known(word)])

    def name(self, name: str) -> str:
        """For the name of an op or a tensor, which has no syntax: only known values and shaped tokens are masked."""
        return _masked(name, [*secret_syntax.shaped(name), *self._known(name)])

    def learn(self, text: str) -> None:
        """Remembers the secrets in a text, such as a Gin file, and the macros that their bindings read."""
        text = _STRING_BREAK.sub("", text)
        starts = list(_STATEMENT.finditer(text))
        for start, end in zip(starts, [*(match.start() for match in starts[1:]), len(text)], strict=False):
            self._statements.setdefault(start[1], set()).add(text[start.start() : end])
        self._remember(text, secret_syntax.unnamed(text))
        waiting = [text]
        while waiting:
            piece = waiting.pop()
            for found in secret_syntax.named(piece, self._macros, with_references=True):
                self._remember(piece, [found])
                for macro in set(_MACRO.findall(piece[found.start : found.end])) - self._macros:
                    self._macros.add(macro)
                    waiting += self._statements.get(macro, ())

    def learn_argv(self, argv: Iterable[str]) -> None:
        words = list(argv)
        for word in words:
            if not word.startswith("-") or word.startswith("--gin_"):
                self.learn(word)
        for word, found in self._in_argv(words):
            self._remember(word, found)

    def learn_environment(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            self._remember(value, secret_syntax.unnamed(value))
            # Many variables only sound secret, as PWD does, and their values are words that a message needs.
            if secrecy(name) != "never" and not secret_syntax.is_ordinary(value):
                self._remember(value, [Found(0, len(value))])

    def _in_argv(self, words: list[str]) -> Iterator[tuple[str, list[Found]]]:
        for previous, word in zip(["", *words], words, strict=False):
            flag, equals, value = word.partition("=")
            if secret_syntax.takes_secret(previous) and not word.startswith("--"):
                flag, value = previous, word
            elif not (equals and flag.startswith("-")):
                flag = ""
            if secret_syntax.is_secret(value, secrecy(flag)):
                yield word, [Found(len(word) - len(value), len(word))]
            else:
                named = secret_syntax.named(word, self._macros, is_argument="\n" not in word)
                yield word, [*named, *secret_syntax.unnamed(word)]

    def _remember(self, text: str, secrets: Iterable[Found]) -> None:
        for found in secrets:
            for value in _spellings(text[found.start : found.end], is_bracketed=bool(found.quote)):
                is_path = value.startswith(("/", "./")) and os.path.exists(value)  # noqa: PTH110 (it takes any text)
                if MIN_KNOWN_LENGTH <= len(value) <= MAX_KNOWN_LENGTH and MASK not in value and not is_path:
                    start = value[:MIN_KNOWN_LENGTH]
                    self._values.add(value)
                    self._lengths_by_start[start] = self._lengths_by_start.get(start, frozenset()) | {len(value)}

    def _known(self, text: str) -> Iterator[Found]:
        if len(self._lengths_by_start) <= _FEW and not any(start in text for start in self._lengths_by_start):
            return
        for match in _WORD_START.finditer(text):
            for length in self._lengths_by_start.get(match[1], ()):
                start, end = match.start(), match.start() + length
                if text[start:end] in self._values and not (text[end - 1 : end + 1].isalnum() and end < len(text)):
                    yield Found(start, end)


def _spellings(secret: str, is_bracketed: bool) -> set[str]:
    """A program may print a secret's parts, or print it with other escapes than it was given."""
    if secret_syntax.is_reference(secret):
        return set()
    values = {secret, *(secret_syntax.strings_in(secret) if is_bracketed else ())}
    if login := re.fullmatch(r"[\w.@%+-]*:(\S+)|(?:Bearer|Basic) (\S+)", secret):
        values.add(login[1] or login[2])
    for value in list(values):
        values |= {urllib.parse.unquote(value), repr(value)[1:-1]}
        if re.fullmatch(r"""(?:[^\\]|\\[\\'"nt])*""", value):
            with contextlib.suppress(UnicodeError):
                values.add(codecs.decode(value.encode("latin-1", "backslashreplace"), "unicode_escape"))
    return {value.strip() for value in values}


def _masked(text: str, secrets: list[Found]) -> str:
    if not secrets:
        return text
    masks = (Found(*match.span()) for match in re.finditer(MASK, text))  # A known value may be a part of the mask.
    pieces, position = [], 0
    for start, end, quote in sorted([*secrets, *masks], key=lambda found: (found.start, -found.end)):
        if start >= position:
            pieces += [text[position:start], quote, MASK, quote]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
