"""The costs of a card: its roofline, measured once and cached, and its link, measured in each run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import tensorflow.compat.v1 as tf

from mtflms.devices import probes
from mtflms.devices.cards import Card
from mtflms.files import cache_dir, write_atomically
from mtflms.planner.costs import Link, Roofline

_FORMAT = 3
_MAX_FILE_BYTES = 1 << 16
_GLANCE = "glance"  # A quick probe, which each run takes again to see whether the card has become faster.
_BUSY = 1.25
_SAME_LINK = 1.2  # A link within this ratio of the last one counts as unchanged, so that two runs get one plan.

_rooflines: dict[Path, Roofline] = {}  # A process measures each kind of card once, also where it cannot cache.


def roofline_of(card: Card, target: str, config: tf.ConfigProto, room_bytes: int) -> Roofline:
    path = _path("roofline", card)
    if path not in _rooflines:
        stored = _read(path, {"launch", _GLANCE, *probes.KINDS})
        # Figures that were taken on a busy machine would otherwise stay for good.
        glance = probes.measure_matmul(target, config, card.name, room_bytes)
        if stored and glance * _BUSY > stored.pop(_GLANCE):
            _rooflines[path] = Roofline(stored.pop("launch"), stored)
        else:
            _rooflines[path], representative = probes.measure_roofline(target, config, card.name, room_bytes)
            if representative:
                roofline = _rooflines[path]
                _write(path, {"launch": roofline.launch_seconds, _GLANCE: glance, **roofline.unit_seconds})
    return _rooflines[path]


def link_of(cards: Sequence[Card], target: str, config: tf.ConfigProto, room_bytes: int) -> Link:
    link = probes.measure_link(target, config, [card.name for card in cards], room_bytes)
    speeds = {"to_host": link.to_host_bytes_per_second, "to_card": link.to_card_bytes_per_second}
    path = _path(f"link-{len(cards)}", cards[0])
    last = _read(path, set(speeds))
    if last and all(1 / _SAME_LINK < speeds[way] / last[way] < _SAME_LINK for way in speeds):
        return Link(last["to_host"], last["to_card"], "measured")
    _write(path, speeds)
    return link


def _path(what: str, card: Card) -> Path:
    """Cards of one model share a file. A software card is as fast as its cores, and a real one is faster with TF32."""
    model = re.sub(r"(device|pci bus id): [^,]*(, )?", "", card.description) or card.name
    has_tf32 = tf.config.experimental.tensor_float_32_execution_enabled() and os.getenv("NVIDIA_TF32_OVERRIDE") != "0"
    key = f"{model}|{tf.__version__}|{os.cpu_count() if card.is_emulated else has_tf32}|{_FORMAT}"
    return cache_dir() / f"{what}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _read(path: Path, names: set[str]) -> dict[str, float] | None:
    """Returns None for a file that is missing or damaged in any way, which is then measured again."""
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(_MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(values, dict) or values.keys() != names:
        return None
    return values if all(type(value) is float and 0 < value < math.inf for value in values.values()) else None


def _write(path: Path, values: dict[str, float]) -> None:
    with contextlib.suppress(OSError):  # Without a cache, each run measures.
        write_atomically(path, json.dumps(values, indent=1))
