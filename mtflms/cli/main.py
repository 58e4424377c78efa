"""The `mtflms` command: picks a subcommand, and turns its errors into a message and an exit status."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from mtflms import redaction
from mtflms.cli.flags import Parser
from mtflms.errors import ConfigError, MtflmsError
from mtflms.launcher.console import say
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.version import __version__

# Each is a module of this package with `main(argv, cards) -> int`, imported only when it is asked for.
_COMMANDS = {
    "demo": ("train a small T5 on a card that is too small for it", "mtflms demo"),
    "t5": ("t5_mesh_transformer, within a memory budget", "mtflms t5 --model_dir=run --gin_file=model.gin"),
    "run": ("any unmodified program, within a memory budget", "mtflms run train.py --its_flag=1"),
    "plan": ("say whether a step fits a card, with no GPU", "mtflms plan --model t5-3b --card a100-40g --batch 8"),
    "tune": ("find the fastest setting that fits", "mtflms tune --model t5-large --card v100-16g --batch 128"),
    "verify": ("train a few steps with and without mtflms, and compare", "mtflms verify run train.py"),
    "convert": ("turn Hugging Face weights into a checkpoint, or back", "mtflms convert google-t5/t5-small t5-small"),
    "doctor": ("say why a run is on the CPU, or why it died", "mtflms doctor train.log"),
    "selftest": ("try this machine's card, and print a block for a bug report", "mtflms selftest"),
}
_INTERRUPTED = 130


def _parser() -> Parser:
    commands = "\n".join(f"  {name:9} {job}\n{'':14}{example}" for name, (job, example) in _COMMANDS.items())
    parser = Parser(
        prog="mtflms",
        usage="mtflms [--softgpu SIZE[,SIZE]] COMMAND [ARGS]",
        description=f"Trains models on GPUs that are too small for them.\n\ncommands:\n{commands}",
        epilog="exit status: 0 done, 1 a check found a problem, 2 bad input, 3 placement failed, 4 cannot fit",
    )
    parser.add_argument("--version", action="version", version=f"mtflms {__version__}")
    parser.add_argument("--softgpu", metavar="SIZE[,SIZE]", help="rehearse on software cards, one for each size")
    parser.add_argument("--softgpu-link", metavar="SPEED", help="their link to the host, such as 2GB/s (no limit)")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("args", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _refuse_masks(words: Sequence[str]) -> None:
    """A command that was copied from a report would otherwise run with the mask as its password."""
    for previous, word in zip(["", *words], words, strict=False):
        if redaction.MASK in word:
            flag = f"{previous} {word}" if previous.startswith("-") and not word.startswith("-") else word
            raise ConfigError(f"The command has a mask where a secret was: {flag}", "Put the real value in its place.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    redaction.of_process().learn_argv(words)
    try:
        if words and words[0].startswith("--") and words[0].partition("=")[0] not in parser._option_string_actions:
            raise ConfigError(f"{words[0]} is no flag of mtflms itself.", "A command's flags go after its name.")
        flags = parser.parse_args(words)
        _refuse_masks(flags.args)
        cards = SoftwareCards.from_flags(flags.softgpu, flags.softgpu_link)
        return importlib.import_module(f"mtflms.cli.{flags.command}").main(flags.args, cards)
    except MtflmsError as error:
        say(error)
        return error.exit_status
    except KeyboardInterrupt:
        say("interrupted")
        return _INTERRUPTED
