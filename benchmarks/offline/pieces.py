"""Cuts an archive into checksummed pieces, and collects them again in any order.

A piece is one line of JSON, its label, and then its bytes. So it needs no manifest, and may be renamed on the way.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

from benchmarks.offline import OfflineError

LABEL_BYTES = 256


class Label(NamedTuple):
    archive: str  # The start of the whole archive's SHA-256, which tells one pack from another.
    number: int
    of: int
    sha256: str


def split(archive: Path, folder: Path, piece_bytes: int) -> list[Path]:
    """Replaces the pieces in `folder` by the fewest that are each within `piece_bytes`, all of about one size."""
    data = memoryview(archive.read_bytes())
    count = math.ceil(len(data) / (piece_bytes - LABEL_BYTES))
    size, name = math.ceil(len(data) / count), hashlib.sha256(data).hexdigest()[:16]
    for old in folder.glob("piece-*"):
        old.unlink()
    paths = [folder / f"piece-{number}" for number in range(1, count + 1)]
    for index, path in enumerate(paths):
        body = data[index * size : (index + 1) * size]
        label = Label(name, index + 1, count, hashlib.sha256(body).hexdigest())
        _write(path, json.dumps(label._asdict()).encode() + b"\n" + body)
    return paths


def receive(piece: Path, inbox: Path) -> Label:
    """Checks a piece and keeps it. The first piece of another pack takes the place of all that was there."""
    try:
        data = piece.read_bytes()
    except OSError as error:
        raise OfflineError(f"Cannot read {piece}: {error.strerror}. Send it, and give its path.") from None
    line, _, body = data.partition(b"\n")
    try:
        label = Label(**json.loads(line))
    except (ValueError, TypeError):
        raise OfflineError(f"{piece} is not a piece. Give one of the files that `pack` listed.") from None
    if hashlib.sha256(body).hexdigest() != label.sha256:
        raise OfflineError(f"{piece} was damaged or cut short on the way. Send it again.")
    if any(other.archive != label.archive for other in _held(inbox)):
        shutil.rmtree(inbox)
    _write(inbox / f"piece-{label.number}", data)
    return label


def missing(inbox: Path) -> list[int]:
    """The numbers of the pieces that have yet to come."""
    held = _held(inbox)
    if not held:
        raise OfflineError(f"No piece has come to {inbox}. Run `receive` on each.")
    return sorted(set(range(1, held[0].of + 1)) - {label.number for label in held})


def join(inbox: Path, archive: BinaryIO) -> None:
    if numbers := missing(inbox):
        raise OfflineError(f"Still to come: piece {', '.join(map(str, numbers))}. Run `receive` on each.")
    for label in _held(inbox):
        archive.write((inbox / f"piece-{label.number}").read_bytes().partition(b"\n")[2])


def _held(inbox: Path) -> list[Label]:
    labels = []
    for path in inbox.glob("piece-*"):
        with path.open("rb") as file:
            labels.append(Label(**json.loads(file.readline())))
    return sorted(labels)


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(data)
    partial.replace(path)
