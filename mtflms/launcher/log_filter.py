"""Copies a launcher's standard error into its log, and passes on to the terminal whatever may be an error.

It runs as a process of its own, by path and with the standard library alone, so it outlives a crash of the launcher.
Its input starts with the launcher's Redactor, pickled.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

GOODBYE = b"mtflms: end of this run's log\n"
LINES_AFTER_CRASH = 12

_MAX_LINE_BYTES = 1 << 16
_LEVEL = re.compile(rb"(?:\d{4}-\d\d-\d\d [\d:.]+: ([IWEF]) |([IWEF])\d{4} [\d:.]+ |(INFO|WARNING|ERROR):)")
_HARMLESS = re.compile(
    rb"Unable to register cu\w+ factory|^step, tf_loss|All log messages before absl::InitializeLog|"
    # The launcher says itself whether there is a card, and why not.
    rb"failed call to cuInit"
)
_ALARMING = re.compile(rb"(?i)\berror\b|fatal|terminate called|abort|segmentation|traceback|corrupt|invalid|assert")


class Sorter:
    """Tells the lines to show from the noise. A line with no level of its own continues the one before it."""

    def __init__(self) -> None:
        self._is_in_noise = False

    def should_show(self, line: bytes) -> bool:
        if _HARMLESS.search(line):
            self._is_in_noise = True
        elif level := _LEVEL.match(line):
            self._is_in_noise = level[level.lastindex or 0][:1] in b"IW"
        elif _ALARMING.search(line):
            self._is_in_noise = False
        return not self._is_in_noise


def copy(lines: Iterable[bytes], log: BinaryIO, terminal: BinaryIO, verbose: bool) -> None:
    """If the lines end without a GOODBYE the launcher died, and the last of the hidden ones are shown as well."""
    sorter = Sorter()
    hidden: collections.deque[bytes] = collections.deque(maxlen=LINES_AFTER_CRASH)
    over_the_bar = b"\r\x1b[K" if terminal.isatty() else b""
    for line in lines:
        said_goodbye = line.endswith(GOODBYE)
        line = line.removesuffix(GOODBYE)
        is_logged = _write(log, line)
        if sorter.should_show(line) or verbose or not is_logged:
            _write(terminal, line and over_the_bar + line)
        elif not _HARMLESS.search(line):
            hidden.append(line)
        if said_goodbye:
            return
    if hidden:
        _write(terminal, b"".join([b"\nmtflms: the last lines of the log:\n", *(b"  | " + line for line in hidden)]))


def _write(file: BinaryIO, data: bytes) -> bool:
    with contextlib.suppress(OSError):
        file.write(data)
        file.flush()
        return True
    return False


def _masked_lines(incoming: BinaryIO) -> Iterator[bytes]:
    # An empty package in its place lets mtflms.redaction be imported without mtflms' __init__, which needs Gin.
    package = sys.modules["mtflms"] = types.ModuleType("mtflms")
    package.__path__ = [str(Path(__file__).resolve().parent.parent)]
    redactor = pickle.load(incoming)
    for line in iter(lambda: incoming.readline(_MAX_LINE_BYTES), b""):
        text = line.removesuffix(GOODBYE).removesuffix(b"\n")  # A secret that is cut short must not take these along.
        yield redactor.text(text.decode(errors="surrogateescape")).encode(errors="surrogateescape") + line[len(text) :]


if __name__ == "__main__":
    copy(_masked_lines(sys.stdin.buffer), sys.stdout.buffer, sys.stderr.buffer, verbose="--verbose" in sys.argv)
