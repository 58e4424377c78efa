"""`mtflms verify`: trains a few steps of a `t5` or `run` command with and without mtflms, and compares them."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mtflms.cli import run
from mtflms.cli.flags import Parser
from mtflms.errors import ConfigError, MtflmsError
from mtflms.files import quoted_tail
from mtflms.launcher.console import say, unwinding_on_sigterm
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.units import format_size
from mtflms.verify import comparison
from mtflms.verify.record import Record, Side, Trial

MAX_STEPS = 1000

_EXAMPLES = """\
examples:
  mtflms verify run train.py --its_own_flag=1
  mtflms verify --steps=5 t5 --model_dir=run --gin_file=model.gin

Both runs write to a scratch folder. Exit status: 0 they agree, 1 they differ, 2 they cannot be compared."""


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    flags = _parse(argv)
    with unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="mtflms-verify-") as scratch:

        def train(side: Side) -> Record:
            trial = Trial(side, f"{scratch}/{side}", flags.steps, flags.command, flags.args, dataclasses.asdict(cards))
            return _train(trial, flags.verbose)

        say(f"training {flags.steps} step(s) with mtflms")
        ours = train("mtflms")
        stock = None
        if not ours.stock_fits:
            say(
                f"stock needs {format_size(ours.stock_bytes)}, too much for the card: the reference is taken on the CPU"
            )
        else:
            say("training the same steps without it")
            stock = train("stock")
            if stock.out_of_memory:
                say("stock ran out of memory on the card: the reference is taken on the CPU")
        if stock is None or stock.out_of_memory:
            stock = train("cpu")
        result = comparison.compare(ours, stock, flags.tolerance)
    print(result.text)
    return 0 if result.agrees else 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        "mtflms verify",
        "mtflms verify [--steps N] [--tolerance X] [--verbose] (t5 | run) ARGS",
        "Trains a few steps with and without mtflms from one start, and compares the losses and the updated variables.",
        _EXAMPLES,
    )
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="how many steps to train (3)")
    parser.add_argument("--tolerance", type=float, default=1, metavar="X", help="scales the allowed difference (1)")
    parser.add_argument("--verbose", action="store_true", help="show the output of both runs")
    words = list(argv)
    start = next((number for number, word in enumerate(words) if word in ("t5", "run")), len(words))
    if start == len(words) and not {"-h", "--help"} & set(words):
        raise ConfigError("There is no `t5` or `run` command to verify.", "mtflms verify run PROGRAM ARGS")
    flags = parser.parse_args(words[:start])
    flags.command, *flags.args = words[start:]
    if not 1 <= flags.steps <= MAX_STEPS:
        raise ConfigError(f"--steps is {flags.steps}.", f"Give 1 to {MAX_STEPS}.")
    if not 0 <= flags.tolerance < math.inf:
        raise ConfigError(f"--tolerance is {flags.tolerance}.", "Give 0 for equal bits, 1 for the default, or more.")
    if flags.command == "run":
        run.parse(flags.args)
    elif not flags.args:
        raise ConfigError("The `t5` command has no flags.", "Put `verify` into the command that you train with.")
    return flags


def _train(trial: Trial, verbose: bool) -> Record:
    """Each side has a process of its own: one's flags, Gin config and allocator cannot be set up twice."""
    folder = Path(trial.folder)
    folder.mkdir()
    # Mesh TF draws its ops' seeds from hash(str). And the reference may be taken on the CPU, so card and CPU should
    # round alike: a real card gives up TF32, and beside a software card the CPU gives up oneDNN.
    environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["TF_ENABLE_ONEDNN_OPTS" if trial.cards["sizes_bytes"] else "NVIDIA_TF32_OVERRIDE"] = "0"
    command = [sys.executable, "-m", "mtflms.cli.verify_child", json.dumps(dataclasses.asdict(trial))]
    with (folder / "output.log").open("wb") as log:
        output = sys.stderr if verbose else log
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    record = Record.read(folder)
    if record and (record.losses or record.out_of_memory):
        shutil.rmtree(folder / "dirs", ignore_errors=True)
        return record
    if record and record.error:
        error = MtflmsError(record.error["message"], record.error["fix"], code=record.error["code"])
        error.exit_status = done.returncode
        if error.finding.code != "error":
            raise error
    if not done.returncode:
        raise ConfigError(
            "The command ended without training a step, so there is nothing to compare.",
            "Give it the flags that make it train an Estimator.",
        )
    which = "with" if trial.side == "mtflms" else "without"
    raise MtflmsError(
        f"The run {which} mtflms failed, with status {done.returncode}.{quoted_tail(folder / 'output.log')}",
        "--verbose shows all its output.",
    )
