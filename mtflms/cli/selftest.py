"""`mtflms selftest`: tries this machine's first card, and prints a block to paste into a bug report."""

from __future__ import annotations

import platform
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtflms.cli.flags import Parser
from mtflms.doctor import hardware
from mtflms.errors import ConfigError
from mtflms.launcher import launch, quiet
from mtflms.launcher.console import say
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.runtime import journal
from mtflms.units import MIB, parse_size


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    parser = Parser(
        "mtflms selftest",
        "mtflms selftest [--card SIZE]",
        "Tries the first card: its room, its link, and a model with and without mtflms.\n"
        "CUDA_VISIBLE_DEVICES picks another. Run nothing else on it meanwhile.",
        "exit status: 0 passed, 1 failed, 2 bad input, 3 no usable GPU",
    )
    parser.add_argument("--card", metavar="SIZE", help="what TensorFlow should get of it, less than its label says")
    flags = parser.parse_args(argv)
    claimed_bytes = None if flags.card is None else parse_size(flags.card, "--card")
    if claimed_bytes is not None and claimed_bytes < MIB:
        raise ConfigError(f"--card is {claimed_bytes} bytes.", "Add a unit, as in --card 15GiB")
    log_path = Path(tempfile.mkdtemp(prefix="mtflms-selftest-")) / launch.LOG_NAME
    with quiet.logging_to(log_path, verbose=False):
        launch.start_tensorflow(cards)
        from mtflms.selftest import checks

        done = []
        for check in checks.run(claimed_bytes):
            say(f"{check.name}: {check.verdict}")
            done.append(check)
    failed = any(check.verdict == "FAILED" for check in done)
    lines = [f"mtflms selftest: {'FAILED' if failed else 'passed'}", *_machine()]
    lines += [f"{check.name:9} {check.verdict:7} {check.text}" for check in done]
    print("```text", *lines, "```", sep="\n")
    if failed:
        say(f"the whole log is {log_path}")
    else:
        shutil.rmtree(log_path.parent, ignore_errors=True)
    return int(failed)


def _machine() -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in journal.new_report().versions.items())
    driver = hardware.nvidia().version
    yield platform.platform() + (f", NVIDIA driver {driver}" if driver else "")
