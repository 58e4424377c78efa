"""The costs of a card: its roofline and its ops' times, which are cached, and its link, measured in each run."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import tensorflow.compat.v1 as tf

from mtflms.devices import probes
from mtflms.devices.cards import Card
from mtflms.files import cache_dir, write_atomically
from mtflms.planner.costs import Cost, Link, Roofline

_FORMAT = 3
_MAX_FILE_BYTES = 8 << 20
_MOST_OP_TIMES, _LONGEST_OP_SECONDS = 20_000, 60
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
    return dataclasses.replace(_rooflines[path], overlaps=not card.is_emulated)


def recorded_times(card: Card) -> dict[str, Cost]:
    """Those of every op that has been timed on such a card, by its call."""
    hosts, cards = (_read(_path(f"ops-{side}", card)) or {} for side in Cost._fields)
    return {
        name: Cost(seconds, cards[name])
        for name, seconds in hosts.items()
        if max(seconds, cards.get(name, math.inf)) < _LONGEST_OP_SECONDS
    }


def record_times(card: Card, times: Mapping[str, Cost]) -> None:
    older = [(name, cost) for name, cost in recorded_times(card).items() if name not in times]
    newest = [*older, *times.items()][-_MOST_OP_TIMES:]
    for at, side in enumerate(Cost._fields):
        _write(_path(f"ops-{side}", card), {name: cost[at] for name, cost in newest})


def link_of(cards: Sequence[Card], target: str, config: tf.ConfigProto, room_bytes: int) -> Link:
    link = probes.measure_link(target, config, [card.name for card in cards], room_bytes)
    speeds = {"to_host": link.to_host_bytes_per_second, "to_card": link.to_card_bytes_per_second}
    path = _path(f"link-{len(cards)}", cards[0])
    last = _read(path, {*speeds, "latency"})
    if last and all(1 / _SAME_LINK < speeds[way] / last[way] < _SAME_LINK for way in speeds):
        return Link(last["to_host"], last["to_card"], "measured", last["latency"])
    _write(path, speeds | {"latency": link.latency_seconds})
    return link


def _path(what: str, card: Card) -> Path:
    """Cards of one model share a file. A software card is as fast as its cores, and a real one is faster with TF32."""
    has_tf32 = tf.config.experimental.tensor_float_32_execution_enabled() and os.getenv("NVIDIA_TF32_OVERRIDE") != "0"
    key = f"{card.model}|{tf.__version__}|{os.cpu_count() if card.is_emulated else has_tf32}|{_FORMAT}"
    return cache_dir() / f"{what}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _read(path: Path, names: set[str] | None = None) -> dict[str, float] | None:
    """Returns None for a file that is missing or damaged in any way, which is then measured again."""
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(_MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(values, dict) or (names is not None and values.keys() != names):
        return None
    return values if all(type(value) is float and 0 < value < math.inf for value in values.values()) else None


def _write(path: Path, values: dict[str, float]) -> None:
    with contextlib.suppress(OSError):  # Without a cache, each run measures.
        write_atomically(path, json.dumps(values, indent=1))
