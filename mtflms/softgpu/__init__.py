"""A software GPU for stock TensorFlow, with a real memory limit and an emulated link (see docs/softgpu.md)."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from mtflms.softgpu.build import UnavailableError, built_library

__all__ = ["MAX_CARDS", "Stats", "UnavailableError", "install", "reset", "set_link_speed", "stats"]

MAX_CARDS = 16
_library: ctypes.CDLL | None = None


class Stats(NamedTuple):
    """One card's counters since the process began, or since the last `reset`."""

    limit_bytes: int
    bytes_in_use: int
    peak_bytes: int
    pinned_host_peak_bytes: int
    kernels: int
    compute_ns: int
    to_host_bytes: int
    to_host_ns: int
    to_device_bytes: int
    to_device_ns: int
    from_peer_bytes: int
    memory_wait_ns: int
    pinned_pool_bytes: int


def install(sizes_mib: Sequence[float], link_mbps: float = 0) -> None:
    """Adds a card of each size to this process, and imports TensorFlow. A link speed of 0 means no limit."""
    global _library
    if "tensorflow" in sys.modules:
        raise UnavailableError("TensorFlow is already imported.", "Install the software cards first.")
    os.environ["SOFTGPU_MEMORY_MB"] = ",".join(map(str, sizes_mib))
    set_link_speed(link_mbps)
    importlib.import_module("ssl")  # Binds to OpenSSL before TensorFlow's BoringSSL turns global.
    _library = ctypes.CDLL(str(built_library()), mode=ctypes.RTLD_GLOBAL)
    _library.softgpu_stats.restype = ctypes.c_bool
    importlib.import_module("tensorflow")
    _library.softgpu_install()


def set_link_speed(mbps: float) -> None:
    """Sets each direction's speed in 10**6 bytes a second. Call it between steps."""
    os.environ["SOFTGPU_LINK_MBPS"] = str(mbps)


def stats(card: int = 0) -> Stats | None:
    """Returns a card's counters, or None while nothing has opened that card."""
    values = (ctypes.c_int64 * len(Stats._fields))()
    return Stats(*values) if _library and _library.softgpu_stats(card, values) else None


def reset() -> None:
    """Zeroes every card's counters, and lowers its peak to what is in use now."""
    if _library:
        _library.softgpu_reset()
