"""Takes `make bench-card` to a GPU machine with no network and no TensorFlow. See docs/offline.md.

That machine has a bare Python, so this package imports only the standard library, and nothing of mtflms.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class OfflineError(Exception):
    """Its message gives the cause, and then the cure."""


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Prints how long the block took."""
    start = time.monotonic()
    yield
    print(f"{name}: {time.monotonic() - start:.1f} s", flush=True)
