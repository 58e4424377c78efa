"""Sizes and link speeds, as people type and read them."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from mtflms.errors import ConfigError

MIB = 1 << 20
MAX_BYTES = 1 << 50

_QUANTITY = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*([a-z]*)", re.ASCII)
# A bare letter is binary, as in `docker --memory 12g`.
_UNITS = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def _bytes_in(value: object) -> int | None:
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(" ".join(value.lower().split()))
        if not match or match[2] not in _UNITS:
            return None
        amount = Fraction(match[1]) * _UNITS[match[2]]
        if not match[2] and amount.denominator > 1:
            return None
        value = int(amount)
    elif isinstance(value, float) and not value.is_integer():
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 1 <= value <= MAX_BYTES else None


def parse_size(value: object, name: str, also: str = "") -> int:
    """Returns the bytes in `value`. `name` is the setting, and `also` its other valid forms, for the error."""
    size = _bytes_in(value)
    if size is None:
        raise ConfigError(
            f"{name} is {value!r}, which is not a size between 1 B and 1024 TiB.",
            f"Give a number and a unit (B, KiB, MiB, GiB, TiB, or kB to TB), such as '12GiB'{also}.",
        )
    return size


def parse_bandwidth(value: object, name: str) -> float:
    """Returns the bytes a second in a number, or in text such as '12GB/s'."""
    if isinstance(value, float) and MIB <= value <= MAX_BYTES:  # A small fraction was meant as GB/s.
        return value
    speed = _bytes_in(re.sub(r"(?i)\s*/\s*s\s*$", "", value) if isinstance(value, str) else value)
    if speed is None:
        raise ConfigError(f"{name} is {value!r}, which is not a speed.", "Give bytes a second, such as '12GB/s'.")
    return float(speed)


def format_size(size_bytes: float) -> str:
    """Returns a size to read, such as '1.25 GiB'."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", MIB), ("KiB", 1 << 10)):
        if abs(size_bytes) >= scale:
            amount = size_bytes / scale
            return f"{amount:.{0 if abs(amount) >= 100 else 1 if abs(amount) >= 10 else 2}f} {unit}"
    return f"{size_bytes:.0f} B"


def rounded_up(size_bytes: float) -> int:
    """To whole MiB, or to quarters where a whole one would be much of it."""
    unit = MIB // 4 if MIB < size_bytes < 16 * MIB else MIB
    return math.ceil(size_bytes / unit) * unit


def size_to_paste(size_bytes: float) -> str:
    """Returns a size that `parse_size` reads back as no less than `size_bytes`."""
    return f"{rounded_up(size_bytes) / MIB:.12g}MiB"
