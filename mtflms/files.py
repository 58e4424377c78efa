"""Reads text strictly, and writes files so that a kill never leaves half of one."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from mtflms.errors import ConfigError
from mtflms.findings import gin_flag
from mtflms.units import MIB, format_size

MAX_LINE_CHARACTERS = 16_000_000

_BLOCK_BYTES = 1 << 16
_TAIL_LINES, _TAIL_BYTES = 30, 1 << 16


class Encoding:
    """The encoding of a file that has no byte order mark, by its name on the web or in Python.

    `binding` is the Gin binding with which the user names it, if there is one.
    """

    def __init__(self, name: str = "utf-8", binding: str = "") -> None:
        self.binding = binding
        try:
            self.codec = webencodings.lookup(name) or webencodings.Encoding(name, codecs.lookup(name))
            "a".encode(self.codec.codec_info.name)  # Python has codecs that are not for text, such as 'hex'.
        except (LookupError, ValueError):
            raise ConfigError(
                f"{binding or 'The encoding'} is {name!r}, which is not an encoding.",
                "Give a name such as 'utf-8', 'windows-1252', 'shift_jis' or 'gbk'.",
            ) from None

    def cure(self, example: str) -> str:
        if not self.binding:
            return "Correct that line, or save the file as UTF-8."
        return (
            "If the other lines are right, correct that one. "
            f"If the whole file has another encoding, name it, as in {gin_flag(self.binding, example)}"
        )


UTF_8 = Encoding()


def read_bytes(path: str | Path, limit_bytes: int) -> bytes:
    with _opened(path) as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise ConfigError(f"{path} is larger than the limit of {format_size(limit_bytes)}.", "Check the path.")
    return data


def read_text(path: str | Path, limit_bytes: int = 16 * MIB, encoding: Encoding = UTF_8) -> str:
    """Returns a small file's text, with plain newlines and no byte order mark. A bad byte is refused with its line."""
    return "".join(_decoded(path, [read_bytes(path, limit_bytes)], encoding))


def read_lines(path: str | Path, encoding: Encoding = UTF_8) -> Iterator[str]:
    """Streams the text that `read_text` would return, from a file of any size. Each line ends with a newline."""
    number, unfinished = 1, io.StringIO()
    with _opened(path) as file:
        for text in _decoded(path, iter(functools.partial(file.read, _BLOCK_BYTES), b""), encoding):
            first, *others = text.split("\n")
            unfinished.write(first)
            if unfinished.tell() > MAX_LINE_CHARACTERS:
                raise ConfigError(
                    f"{path}, line {number}, is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.",
                    "Shorten it, or check the path.",
                )
            if others:
                lines = [unfinished.getvalue(), *others[:-1]]
                number, unfinished = number + len(lines), io.StringIO()
                unfinished.write(others[-1])
                yield from (line + "\n" for line in lines)
    if unfinished.tell():
        yield unfinished.getvalue() + "\n"


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None


def _decoded(path: str | Path, blocks: Iterable[bytes], encoding: Encoding) -> Iterator[str]:
    decoder = webencodings.IncrementalDecoder(encoding.codec, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for block in itertools.chain(blocks, [b""]):
        fault = ""
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            before = decoder.encoding.codec_info.decode(error.object[: error.start], "replace")[0]
            text, fault = newlines.decode(before, final=True), f"it has the byte 0x{error.object[error.start]:02X}"
        except UnicodeError as error:  # Python's UTF-16 and UTF-32 insist on a byte order mark.
            text, fault = "", str(error)
        text, zero, _ = text.partition("\0")
        line += text.count("\n")
        if zero or fault:
            fault = "it has a zero byte, as binary files and UTF-16 do" if zero else fault
            raise ConfigError(
                f"{path}, line {line}, is not {decoder.encoding.name.upper()} text: {fault}.",
                encoding.cure("utf-16le" if zero else "windows-1252"),
            )
        yield text


def quoted_tail(log: Path) -> str:
    """The last lines of a child's output, to put after a message. Each starts with a newline."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return "".join(f"\n  | {line}" for line in file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])


def write_atomically(path: str | Path, content: str | bytes) -> None:
    """Replaces `path` in one step, and makes its folder if need be."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block ends well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_dir() -> Path:
    """The folder for what mtflms can make again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtflms"


def report_folder(model_dir: object) -> str:
    """Where mtflms keeps its own files in a model_dir, which may be a URL."""
    return f"{str(model_dir).rstrip('/')}/mtflms"
