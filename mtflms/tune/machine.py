"""The machine that a forecast is for: cards by name from cards.json, or by size."""

from __future__ import annotations

import difflib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtflms.errors import ConfigError
from mtflms.planner.costs import ASSUMED_ROOFLINE, Costs, Link, Roofline
from mtflms.units import MIB, parse_size

FORMATS = ("float32", "float16", "bfloat16")

_SPEEDS_FOR_A_SIZE = "v100-16g"
# What TensorFlow leaves to CUDA's libraries, from each compute capability on, and the context that comes before that.
_RESERVED_MIB = {0: 500, 7: 1050, 8: 1536, 9: 1800}
_CONTEXT_MIB = 700
# The share of a peak figure that kernels and copies sustain. Tensor cores are harder to keep fed.
_PLAIN_SHARES = {"matmul": 0.76, "batch_matmul": 0.5, "conv": 0.64}
_TENSOR_CORE_SHARES = {"matmul": 0.6, "batch_matmul": 0.3, "conv": 0.45}
_MEMORY_SHARES = {"stream": 0.83, "transpose": 0.33, "scatter": 0.22}
_LINK_SHARE = 0.76


@dataclass(frozen=True)
class Machine:
    """Some equal cards and their host.

    Attributes:
        card_bytes: What TensorFlow's allocator gets of each card.
        costs: By the number format of the step's products. It has 'float32' at least.
        host_bytes: If None, what this machine has, or on another machine whatever the plan needs.
        is_emulated: Software cards, which all compute on the same cores.
    """

    title: str
    card_bytes: int
    costs: Mapping[str, Costs]
    peer_bytes_per_second: float
    cards: int = 1
    host_bytes: int | None = None
    is_here: bool = False
    is_emulated: bool = False


@functools.cache
def catalogue() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("cards.json").read_text(encoding="utf-8"))["cards"]


def costs_of(card: Mapping[str, Any], dtype: str) -> Costs:
    """Turns a card's peak figures into the times of its kernels and copies. TensorFlow uses TF32 where it can."""
    peaks = card["tflops"]
    tflops = peaks.get("tf32" if dtype == "float32" else dtype, peaks["float32"])
    shares = _TENSOR_CORE_SHARES if tflops > 2 * peaks["float32"] else _PLAIN_SHARES
    units = {kind: 1 / (share * tflops * 1e12) for kind, share in shares.items()}
    units |= {kind: 1 / (share * card["memory_gb_s"] * 1e9) for kind, share in _MEMORY_SHARES.items()}
    link = _LINK_SHARE * card["host_gb_s"] * 1e9
    return Costs(Roofline(ASSUMED_ROOFLINE.launch_seconds, units, overlaps=True), Link(link, link, "assumed"))


def described(text: str) -> Machine:
    """One card, from a name such as 'a100-40g' or 'RTX 3090', or from a size, which TensorFlow gets all of."""
    if matches := _names_like(text):
        if len(matches) > 1:
            raise ConfigError(f"--card is {text!r}, which could be {' or '.join(matches)}.", f"--card {matches[0]}")
        card = catalogue()[matches[0]]
        reserved_mib = max(mib for capability, mib in _RESERVED_MIB.items() if capability <= card["capability"])
        return _machine(card["title"], int(card["memory_gib"] * 1024 - reserved_mib - _CONTEXT_MIB) * MIB, card)
    try:
        size_bytes = parse_size(text, "--card")
    except ConfigError:
        size_bytes = 0
    if size_bytes < MIB:
        close = difflib.get_close_matches(text.lower(), catalogue(), n=1)
        close = [f"{text.strip()}GiB"] if text.strip().isdecimal() else close
        raise ConfigError(
            f"--card is {text!r}, which is neither a size of 1MiB or more, such as 16GiB, nor a card's name.",
            f"--card {close[0]}" if close else f"The names are {', '.join(catalogue())}, and `here`.",
        )
    return _machine("V100-speed card", size_bytes, catalogue()[_SPEEDS_FOR_A_SIZE])


def _names_like(text: str) -> list[str]:
    def plain(name: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|[gr]tx|[\s_-]|(?<=g)i?b$", "", name.lower())

    wanted = plain(text)
    exact = [name for name in catalogue() if plain(name) == wanted]
    return exact or [name for name in catalogue() if wanted and plain(name.partition("-")[0]) == wanted]


def _machine(title: str, card_bytes: int, card: Mapping[str, Any]) -> Machine:
    costs = {dtype: costs_of(card, dtype) for dtype in FORMATS}
    return Machine(title, card_bytes, costs, _LINK_SHARE * card["peer_gb_s"] * 1e9)
