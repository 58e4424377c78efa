"""What all commands do alike as a process: speak on stderr, and clean up when they are told to stop."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator

from mtflms.redaction import redacted


def say(text: object) -> None:
    print(f"mtflms: {redacted(str(text))}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Unwinding stops child processes, and removes scratch folders, which can hold gigabytes."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
