"""Folds the start-up noise of TensorFlow and its libraries into a log file. Errors still reach the terminal."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

from mtflms import redaction
from mtflms.launcher import log_filter
from mtflms.version import __version__

_STDERR = 2
_DRAIN_SECONDS = 10
# What a run is for, although it is logged as INFO.
_RESULT = re.compile(
    r"eval/\S+ at step|Saving dict for global step|SavedModel written to|Skipping training since|"
    r"Waiting for new checkpoint|.*eval is not possible|Task \S+ has no .* split"
)
# TPUEstimator logs each exception, then raises it again. Mesh TF's export builds an assertion that it never uses.
_NOT_NEWS = re.compile(r"Error recorded from \w+_loop|=+\nObject was never used")


@contextlib.contextmanager
def logging_to(path: Path, verbose: bool) -> Iterator[None]:
    """Appends C++ and Python logs to `path`. Enter it before importing TensorFlow. `sys.stderr` stays the terminal."""
    with path.open("ab", buffering=0) as log:
        log.write(f"mtflms: a new run: version {__version__}\n".encode())
        # Never closed: a library may keep the `sys.stderr` that it first saw, and use it at exit.
        terminal = os.fdopen(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace", closefd=False)
        faulthandler.enable(terminal)
        with _standard_error_sorted(log, verbose), contextlib.redirect_stderr(terminal), _python_logs_to(log, verbose):
            yield


@contextlib.contextmanager
def start_up_dropped() -> Iterator[None]:
    """Hides the noise of importing TensorFlow, for a launcher with no log. The streams are as they were afterwards."""
    if "tensorflow" in sys.modules or os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
    with _standard_error_sorted(subprocess.DEVNULL, verbose=False):
        yield


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drops all that is written to standard error, errors included."""
    with Path(os.devnull).open("wb") as nowhere, _standard_error_to(nowhere):
        yield


def drop_absl_handler() -> None:
    """Call this inside `absl.app.run`, which adds a handler that prints every record."""
    from absl import logging as absl_logging

    logging.root.removeHandler(absl_logging.get_absl_handler())
    if faulthandler.is_enabled():
        faulthandler.enable(sys.stderr)


@contextlib.contextmanager
def _standard_error_sorted(log: BinaryIO | int, verbose: bool) -> Iterator[None]:
    command = [sys.executable, "-I", "-S", log_filter.__file__, *["--verbose"] * verbose]
    # In a session of its own, so that a signal for the whole job does not take the last words with it.
    sorter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, start_new_session=True)
    assert sorter.stdin
    pickle.dump(redaction.of_process(), sorter.stdin)
    sorter.stdin.flush()
    try:
        with _standard_error_to(sorter.stdin):
            yield
    finally:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            sorter.communicate(log_filter.GOODBYE, timeout=_DRAIN_SECONDS)


@contextlib.contextmanager
def _standard_error_to(file: IO[bytes]) -> Iterator[None]:
    """Redirects the descriptor itself, and so what C++ writes as well."""
    sys.stderr.flush()
    terminal = os.dup(_STDERR)
    os.dup2(file.fileno(), _STDERR)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(terminal, _STDERR)
        os.close(terminal)


@contextlib.contextmanager
def _python_logs_to(log: BinaryIO, verbose: bool) -> Iterator[None]:
    # TensorFlow and absl add no handler of their own if the root logger has one.
    handlers, logging.root.handlers = logging.root.handlers, [_Handler(log, verbose)]
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.root.handlers = handlers


class _Handler(logging.Handler):
    def __init__(self, log: BinaryIO, verbose: bool) -> None:
        super().__init__()
        self._log, self._verbose = log, verbose
        self.setFormatter(logging.Formatter("%(levelname).1s%(asctime)s %(name)s] %(message)s", "%m%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line, message = self.format(record), record.getMessage()
        except (TypeError, ValueError):  # A library's call whose arguments do not suit its format.
            line = message = f"{record.msg} {record.args}"
        line = redaction.redacted(line)
        with contextlib.suppress(OSError, ValueError):
            self._log.write(f"{line}\n".encode(errors="backslashreplace"))
        with contextlib.suppress(OSError, ValueError):
            if self._verbose or (record.levelno >= logging.ERROR and not _NOT_NEWS.match(message)):
                print(line, file=sys.stderr, flush=True)
            elif _RESULT.match(message):
                print(redaction.redacted(message), file=sys.stderr, flush=True)
