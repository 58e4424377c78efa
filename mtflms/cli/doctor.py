"""`mtflms doctor`: examines this machine, or reads a log."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from mtflms import softgpu
from mtflms.cli.flags import Parser
from mtflms.doctor import catalogue, logs, machine, view
from mtflms.doctor.diagnosis import Diagnosis
from mtflms.errors import ConfigError
from mtflms.launcher.software_cards import SoftwareCards

_MAX_TIMEOUT_SECONDS = 86400


def _parser() -> Parser:
    parser = Parser(
        prog="mtflms doctor",
        description="Says why a run is on the CPU, or why it died. With no LOG, it examines this machine.",
        epilog="exit status: 0 healthy or undetermined, 1 a problem was found, 2 bad input",
    )
    parser.add_argument("log", nargs="?", metavar="LOG", help="any TensorFlow log, plain or compressed; - for stdin")
    parser.add_argument("--json", action="store_true", help="print the verdict and the findings as JSON")
    parser.add_argument("--codes", action="store_true", help="list every code, with its meaning and its cure")
    parser.add_argument(
        "--timeout",
        type=float,
        default=machine.DEFAULT_LIMIT_SECONDS,
        metavar="SECONDS",
        help="how long to wait for TensorFlow to start (%(default)g)",
    )
    return parser


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    flags = _parser().parse_args(argv)
    if not 0 < flags.timeout <= _MAX_TIMEOUT_SECONDS:
        raise ConfigError(
            f"--timeout is {flags.timeout:g}.", f"Give seconds, above 0 and up to {_MAX_TIMEOUT_SECONDS}."
        )
    if flags.codes:
        if flags.log is not None or flags.json:
            raise ConfigError("--codes takes no log, and no --json.", "mtflms doctor --codes | grep -A1 CODE")
        _print(catalogue.render())
        return 0
    diagnosis = machine.examine(flags.timeout, _prelude(cards)) if flags.log is None else _read(flags.log)
    _print(diagnosis.to_json() if flags.json else view.render(diagnosis))
    return 1 if diagnosis.verdict == "problem" else 0


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "ascii"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # `| head` has seen enough. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _read(log: str) -> Diagnosis:
    if log != "-":
        return logs.diagnose_file(log)
    if sys.stdin is None:
        raise ConfigError("Standard input is closed.", "Pipe a log in, or name its file.")
    if sys.stdin.isatty():
        print("mtflms: paste the log, then press Ctrl-D", file=sys.stderr)
    return logs.diagnose_stream(sys.stdin.buffer, "Standard input")


def _prelude(cards: SoftwareCards) -> str:
    """Returns the code that gives the probe these cards."""
    if not cards.sizes_bytes:
        return ""
    try:
        softgpu.build.built_library()  # Here, so that compiling it does not use up the probe's time.
    except softgpu.UnavailableError as error:
        raise ConfigError(error.problem, error.fix, code="softgpu_unavailable") from None
    return f"from mtflms.launcher.software_cards import SoftwareCards\n{cards!r}.install()"
