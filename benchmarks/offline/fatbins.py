"""Blanks the GPU kernels that one kind of card would never load, so that a library compresses well.

nvcc stores a source file's kernels as a fat binary: a header, then one image for each architecture, which is machine
code or PTX. NVIDIA's own nvprune cannot edit a linked library, so this moves the wanted images to the front of each
fat binary and zeroes the rest. Nothing else in the file moves.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.offline import OfflineError

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # The magic number, the version and the header's size.
_HEADER = struct.Struct("<8sQ")  # That, and the size of all images.
_IMAGE = struct.Struct("<H2xIQ12xI")  # Its kind, the size of its header and of its code, and its architecture.
PTX, MACHINE_CODE = 1, 2


class Image(NamedTuple):
    kind: int
    architecture: int  # 90 for compute capability 9.0.
    start: int
    end: int


def fat_binaries(data: bytes | mmap.mmap) -> Iterator[list[Image]]:
    """The images of each. Bytes that only start like a fat binary are passed over."""
    at = data.find(_START, 0)
    while 0 <= at <= len(data) - _HEADER.size:
        start = at + _HEADER.size
        images = _images(data, start, start + _HEADER.unpack_from(data, at)[1])
        if images:
            yield images
        at = data.find(_START, images[-1].end if images else start)


def _images(data: bytes | mmap.mmap, at: int, end: int) -> list[Image]:
    images = []
    while at + _IMAGE.size <= end <= len(data):
        kind, header_bytes, code_bytes, architecture = _IMAGE.unpack_from(data, at)
        if kind not in (PTX, MACHINE_CODE) or header_bytes < _IMAGE.size:
            return []
        images.append(Image(kind, architecture, at, at := at + header_bytes + code_bytes))
    return images if at == end else []


def _loaded_by(architecture: int, images: list[Image]) -> list[Image]:
    """The driver takes the newest machine code of the card's own generation, and failing that compiles PTX."""
    usable = [
        image
        for image in images
        if image.architecture <= architecture and (image.kind == PTX or image.architecture // 10 == architecture // 10)
    ]
    best = max(((image.kind, image.architecture) for image in usable), default=None)
    return [image for image in usable if (image.kind, image.architecture) == best]


def keep_only(architecture: int, library: Path) -> int:
    """Edits `library` in place, and returns the bytes that it blanked."""
    blanked_bytes = 0
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for images in list(fat_binaries(data)):
            kept = b"".join(data[image.start : image.end] for image in _loaded_by(architecture, images))
            if not kept:
                oldest = min(image.architecture for image in images)
                raise OfflineError(
                    f"{library.name} has no kernels for compute capability {architecture / 10}. "
                    f"Pack for a card of {oldest / 10} or later."
                )
            start, end = images[0].start, images[-1].end
            data[start - _HEADER.size : end] = _HEADER.pack(_START, len(kept)) + kept.ljust(end - start, b"\0")
            blanked_bytes += end - start - len(kept)
    return blanked_bytes
