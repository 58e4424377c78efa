"""Writes a table as clean INPUT<tab>TARGET lines, which TensorFlow streams. It needs no TensorFlow itself."""

from __future__ import annotations

import contextlib
import math
import random
from dataclasses import dataclass
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import replacing
from mtflms.frontends.t5.tsv import Table
from mtflms.units import MIB

PART_BYTES = 16 * MIB
STAND_INS = {"\t": "\ufdd0", "\n": "\ufdd1"}  # For those inside a cell. Unicode keeps these two for such uses.

_ROW_BYTES = 256  # About what tf.data needs to hold a row in a buffer, besides its text.
_MAX_PARTS = 200  # They are all open at once, and macOS allows 256 files.


@dataclass(frozen=True)
class Copy:
    """The files that hold a table's examples, and how many rows a buffer may take to shuffle one of them."""

    parts: tuple[Path, ...]
    buffer_rows: int


def write(table: Table, path: Path, may_reorder: bool) -> Copy:
    """Writes to `path`. If it `may_reorder` a large table, it deals the rows at random into parts beside `path`.

    Shuffling the parts, and then one part at a time, shuffles all of a table that is sorted and does not fit in memory.
    """
    rows = len(table.pairs)
    count = min(math.ceil((table.characters + rows * _ROW_BYTES) / PART_BYTES), _MAX_PARTS, rows)
    parts = [path.with_suffix(f".part-{n}.tsv") for n in range(count)] if may_reorder and count > 1 else [path]
    chance, dealt = random.Random(0), [0] * len(parts)
    try:
        with contextlib.ExitStack() as stack:
            partials = [stack.enter_context(replacing(part)) for part in parts]
            files = [stack.enter_context(each.open("w", encoding="utf-8", newline="")) for each in partials]
            for source, target in table.pairs:
                at = int(chance.random() * len(files))
                files[at].write(f"{_escaped(source)}\t{_escaped(target)}\n")
                dealt[at] += 1
        if may_reorder:
            for old in {path, *path.parent.glob(f"{path.stem}.part-*.tsv")} - set(parts):
                old.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot copy {table.path} to {path.parent}: {error.strerror}.", "Make room there for the table's text."
        ) from None
    return Copy(tuple(parts), max(dealt) if may_reorder else math.ceil(rows / count))


def _escaped(cell: str) -> str:
    for character, stand_in in STAND_INS.items():
        cell = cell.replace(character, stand_in)
    return cell
