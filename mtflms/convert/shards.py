"""Writes safetensors files as Transformers names them, without ever holding the model."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mtflms.units import MIB

# A shard is in memory at once. Where a tensor is larger than this, its size is the limit.
SHARD_BYTES = 128 * MIB


def write(folder: Path, sizes_bytes: Mapping[str, int], read: Callable[[str], np.ndarray]) -> None:
    groups = _grouped(sizes_bytes)
    places: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        path = folder / (f"model-{number:05}-of-{len(groups):05}.safetensors" if groups[1:] else "model.safetensors")
        path.touch()
        mode = path.stat().st_mode  # The library would leave a file that only its owner can read.
        try:
            save_file({name: read(name) for name in names}, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None
        path.chmod(mode)
        places |= dict.fromkeys(names, path.name)
    if groups[1:]:
        index = {"metadata": {"total_size": sum(sizes_bytes.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _grouped(sizes_bytes: Mapping[str, int]) -> list[list[str]]:
    limit_bytes = max(SHARD_BYTES, *sizes_bytes.values())
    groups: list[list[str]] = []
    room_bytes = 0
    for name, size_bytes in sizes_bytes.items():
        if size_bytes > room_bytes or not groups:
            groups.append([])
            room_bytes = limit_bytes
        groups[-1].append(name)
        room_bytes -= size_bytes
    return groups
