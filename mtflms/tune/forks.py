"""Runs work in a forked process, which inherits TensorFlow ready imported, and takes its flags and graphs with it.

The parent must never open a card or run an op: a fork gets none of the threads that those start.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from mtflms.errors import ConfigError, DoesNotFitError, MtflmsError, PlacementError
from mtflms.files import quoted_tail
from mtflms.redaction import redacted

T = TypeVar("T")

_ERRORS = {kind.exit_status: kind for kind in (MtflmsError, ConfigError, PlacementError, DoesNotFitError)}
_POLL_SECONDS = 0.5


@contextlib.contextmanager
def serving(start: Callable[[], Callable[..., T]], log: Path | None) -> Iterator[Callable[..., T]]:
    """Calls `start` in a fork, and yields a function that calls its result there. With no `log`, output shows."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(start, theirs, ours, log))
    child.start()
    theirs.close()

    def call(*args: Any) -> T:
        try:
            ours.send(args)
            while not ours.poll(_POLL_SECONDS):  # What the child started may keep its end open after it has died.
                if not child.is_alive() and not ours.poll():
                    raise EOFError
            status, value = ours.recv()
        except (EOFError, ConnectionError):
            child.join()
            fix = "Free some memory." if child.exitcode == -9 else "--verbose shows all its output."
            raise _failure(f"The command's process died, with status {child.exitcode}.", fix, log) from None
        if status and value.code == "error":
            raise _failure(value.message, "--verbose shows all the command's output.", log)
        if status:
            raise _ERRORS[status](value.message, value.fix, code=value.code)
        return value

    try:
        yield call
    finally:
        child.kill()
        child.join()
        ours.close()


def once(work: Callable[[], T], log: Path | None) -> T:
    with serving(lambda: work, log) as call:
        return call()


def _serve(start: Callable[[], Callable[..., Any]], pipe: Connection, other_end: Connection, log: Path | None) -> None:
    other_end.close()
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), 2)
    os.dup2(2, 1)
    answer = None
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            args = pipe.recv()
            try:
                answer = answer or start()
                reply = 0, answer(*args)
            except MtflmsError as error:
                reply = error.exit_status, error.finding
            except Exception as error:
                print(redacted(traceback.format_exc()), end="", file=sys.stderr)
                reply = 1, MtflmsError(f"{type(error).__name__}: {redacted(str(error))[:300]}").finding
            sys.stdout.flush()
            sys.stderr.flush()
            pipe.send(reply)


def _failure(message: str, fix: str, log: Path | None) -> MtflmsError:
    return MtflmsError(message + (quoted_tail(log) if log and log.is_file() else ""), fix)
