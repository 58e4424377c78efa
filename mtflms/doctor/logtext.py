"""Turns a log of any size, as people save and paste it, into windows of text that phrases can be found in.

Note [squeezed text]: a pasted log is wrapped at any column, or joined into one line, and loses or bends its quotes. So
phrases are looked for in the text with its launcher prefixes, white space, quotes and non-ASCII characters taken out,
in lower case. A window maps a place in that text back to a line and its number.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from typing import IO

import webencodings

from mtflms.errors import ConfigError
from mtflms.redaction import redacted
from mtflms.units import MIB, format_size

MAX_LINE_BYTES = 128 * MIB
BLOCK_BYTES = 256 << 10
_CONTEXT_BYTES = 4 << 10  # How far a phrase may reach across the edge of a block.
_PIECE_BYTES = 2 << 10
_TAIL_BYTES = 64 << 10
_QUOTE_BEFORE, _QUOTE_AFTER = 120, 200

_SQUEEZED_OUT = bytes(range(33)) + b"'\"`*\\" + bytes(range(127, 256))
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|[\]PX^_][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]?[0-~])?")
# A colour whose escape character was spelled out, or lost, on the way through a clipboard.
_PASTED_COLOUR = re.compile(rb"(?:\^\[|\\(?:x1[bB]|u001[bB]|033|e)|#033|\xef\xbf\xbd|\xe2\x86\x90|)\[[0-9;]{1,20}m")
_PREFIXES = re.compile(
    rb"""\n(?:[ \t]{0,40}(?:
        \d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?Z?:?(?:\ [IWEF]\ [\w/.+-]+:\d+\]|\ std(?:out|err)\ [FP])?
      | [IWEF]\d{4}\ \d\d:\d\d:[\d.]+\ +\d+\ [\w.-]+:\d+\]
      | \[[\d,]+\]<std(?:out|err)>: | \[(?:rank|worker|pod/)[\w/.:\ -]{0,80}\]:?
      | \((?:\w+\ )?pid=\d+[^)\n]{0,40}\)
      | [\w.-]{1,60}[_-]\d+\ +\| | \d{1,4}:\  | >
    )){1,6}""",
    re.VERBOSE,
)
_UNPACKERS: dict[bytes, Callable[..., io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class CutShortError(Exception):
    """A compressed log breaks off. All that came before the break has been delivered."""


def squeeze(text: bytes) -> bytes:
    return text.translate(None, _SQUEEZED_OUT)


def printable(text: str) -> str:
    """Returns one line that cannot move a terminal's cursor, or change its state or direction."""
    plain = _ESCAPE.sub(b"", text.encode(errors="replace")).decode(errors="replace")
    return " ".join("".join(c if c.isprintable() else " " for c in plain).split())


def shortened(line: str, phrase: str = "") -> str:
    """Returns a printable quote of the part of a line around `phrase`, or of its start."""
    line = redacted(printable(line))  # Before the cut, which could part a secret from its name.
    at = max(0, line.find(printable(phrase)))
    start, stop = max(0, at - _QUOTE_BEFORE), at + len(phrase) + _QUOTE_AFTER
    return "..." * bool(start) + line[start:stop] + "..." * (stop < len(line))


def without_prefixes(line: str) -> str:
    return _without_prefixes(line.encode()).decode(errors="replace")


class Tail:
    """The last lines of a log, with their prefixes."""

    def __init__(self, lines_before: int = 0) -> None:
        self._text, self._lines_before, self._is_cut = b"", lines_before, False

    def add(self, block: bytes) -> None:
        text = self._text + block
        self._lines_before += text.count(b"\n", 0, max(0, len(text) - _TAIL_BYTES))
        self._text, self._is_cut = text[-_TAIL_BYTES:], self._is_cut or len(text) > _TAIL_BYTES

    def lines(self) -> list[tuple[int, str]]:
        """Returns them with their numbers, less one that has lost its start, unless there is no other."""
        lines = list(enumerate(self._text.decode(errors="replace").rstrip().split("\n"), self._lines_before + 1))
        return lines[self._is_cut :] or lines


class Window:
    """Part of a log. It owns the phrases that start from `start` to `stop` in `squeezed`; the rest is context."""

    def __init__(self, text: bytes, start: int, stop: int, lines_before: int, squeezed_before: int) -> None:
        pieces = [squeeze(text[at : at + _PIECE_BYTES]) for at in range(0, len(text), _PIECE_BYTES)]
        self._text, self._lines_before = text, lines_before
        self._piece_starts = [0, *accumulate(map(len, pieces))]
        self.cased = b"".join(pieces)
        self.squeezed = self.cased.lower()
        self.squeezed_before = squeezed_before
        self.start, self.stop = len(squeeze(text[:start])), len(self.cased) - len(squeeze(text[stop:]))

    def _unsqueezed(self, at: int) -> int:
        piece = bisect_right(self._piece_starts, at) - 1
        place, missing = piece * _PIECE_BYTES, at - self._piece_starts[piece] + 1
        while missing:
            place, missing = place + missing, missing - len(squeeze(self._text[place : place + missing]))
        return place - 1

    def _around(self, start: int, stop: int, reach_before: int, reach_after: int) -> tuple[bytes, bytes, bytes]:
        first, last = self._unsqueezed(start), self._unsqueezed(stop - 1) + 1
        before = self._text[max(0, first - reach_before) : first].rpartition(b"\n")[2].rpartition(b"\r")[2]
        after = self._text[last : last + reach_after].partition(b"\n")[0].partition(b"\r")[0]
        return before, self._text[first:last], after

    def line(self, start: int, stop: int) -> str:
        """Returns the nearer part of the line around a squeezed span, unwrapped."""
        return b"".join(self._around(start, stop, _QUOTE_BEFORE, _QUOTE_AFTER)).decode(errors="ignore")

    def quote(self, start: int, stop: int) -> str:
        """Returns the line around a squeezed span, printable, and cut to a length that can be read."""
        parts = [part.decode(errors="ignore") for part in self._around(start, stop, _CONTEXT_BYTES, _CONTEXT_BYTES)]
        return shortened("".join(parts), parts[1])

    def line_number(self, at: int) -> int:
        return self._lines_before + self._text.count(b"\n", 0, self._unsqueezed(at)) + 1


def windows(stream: IO[bytes], name: str, lines_before: int = 0, tail: Tail | None = None) -> Iterator[Window]:
    """Yields a log in overlapping windows, in constant memory. `name` is for errors. `tail` is fed all of it."""
    text, start, squeezed_before, cut = b"", 0, 0, None
    try:
        for block in _whole_lines(_utf8(_blocks(stream), name), name):
            if tail:
                tail.add(block)
            text += _without_prefixes(block)
            if len(text) > 3 * _CONTEXT_BYTES:
                yield Window(text, start, len(text) - _CONTEXT_BYTES, lines_before, squeezed_before)
                done, text, start = text[: -2 * _CONTEXT_BYTES], text[-2 * _CONTEXT_BYTES :], _CONTEXT_BYTES
                lines_before += done.count(b"\n")
                squeezed_before += len(squeeze(done))
    except CutShortError as error:
        cut = error
    yield Window(text, start, len(text), lines_before, squeezed_before)
    if cut:
        raise cut


class _Rejoined(io.RawIOBase):
    """A pipe cannot be rewound, so this puts back the bytes that told its format."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    block = stream.read(BLOCK_BYTES)
    unpack = next((unpack for magic, unpack in _UNPACKERS.items() if block.startswith(magic)), None)
    if unpack is None:
        while block:
            yield block
            block = stream.read(BLOCK_BYTES)
        return
    unpacked, block = unpack(_Rejoined(block, stream)), b""
    try:
        while part := unpacked.read1(BLOCK_BYTES):
            block += part
            if len(block) >= BLOCK_BYTES:
                yield block
                block = b""
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        yield block
        raise CutShortError(str(error)) from None
    yield block


def _utf8(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    texts, _ = webencodings.iter_decode(blocks, webencodings.UTF8, errors="replace")
    head = next(texts, "")
    text = head.replace("\0", "")
    if len(_CONTROLS.findall(text)) > len(text) // 32 + 2 or (len(head) > 4 and not text):
        raise ConfigError(
            f"{name} is a binary file, not a log.",
            "Give the text that the run printed: YOUR_COMMAND 2>&1 | tee run.log; mtflms doctor run.log",
        )
    line_end = b"\n" if "\n" in text else b"\r"
    for text in chain([head], texts):
        yield text.encode().replace(b"\0", b"").replace(line_end, b"\n")  # A crash leaves zero bytes in a file.


def _whole_lines(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    rest, line_bytes = b"", 0
    try:
        for block in blocks:
            line_bytes = 0 if b"\n" in block or b"\r" in block else line_bytes + len(block)
            if line_bytes > MAX_LINE_BYTES:
                raise ConfigError(
                    f"{name} has a line longer than the limit of {format_size(MAX_LINE_BYTES)}.",
                    "If it is a log, break its lines: fold -w 4000 LOG | mtflms doctor -",
                )
            text = rest + block
            edge = max(0, len(text) - _CONTEXT_BYTES)
            cut = text.rfind(b"\n", edge) + 1 or text.rfind(b" ", edge) + 1 or len(text)
            yield _without_escapes(text[:cut])
            rest = text[cut:]
    except CutShortError:
        yield _without_escapes(rest)
        raise
    yield _without_escapes(rest)


def _without_escapes(text: bytes) -> bytes:
    if b"\x1b" in text:
        text = _ESCAPE.sub(b"", text)
    if b"[0m" in text or b"[00m" in text or b"[39m" in text:
        text = _PASTED_COLOUR.sub(b"", text)
    return text


def _without_prefixes(text: bytes) -> bytes:
    return _PREFIXES.sub(b"\n", b"\n" + text)[1:]
