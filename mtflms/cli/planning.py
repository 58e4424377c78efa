"""What `mtflms plan` and `mtflms tune` share: their flags, and the workbench and machine that those describe."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mtflms import compat
from mtflms.cli import demo_task, run, t5
from mtflms.cli.flags import Parser
from mtflms.errors import ConfigError, PlacementError
from mtflms.files import write_atomically
from mtflms.launcher import launch, quiet
from mtflms.launcher.console import say, unwinding_on_sigterm
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.planner.costs import Link
from mtflms.tune import forks, machine, models
from mtflms.tune.command import GIN_KNOBS, Command, Lengths, Setting, scaled_lengths
from mtflms.tune.machine import Machine
from mtflms.units import MIB, format_size, parse_bandwidth, parse_size

if TYPE_CHECKING:
    from mtflms.tune.workbench import Workbench

_RARE_COLLECTIONS = 1_000_000
MAX_CARDS = 64
MAX_COUNT = 1 << 20  # For a batch or a length.


def parser_for(name: str, description: str, examples: str) -> Parser:
    epilog = f"{examples}\n\nmodels: {', '.join(models.names())}\n\ncards: {', '.join(machine.catalogue())}"
    usage = f"mtflms {name} [FLAGS] (--model NAME | t5 ARGS | run PROGRAM ARGS)"
    parser = Parser(f"mtflms {name}", usage, description, epilog)
    parser.add_argument("--model", metavar="NAME", help="a model by name, in place of your own command")
    parser.add_argument("--card", default="here", help="a name, a size such as 16GiB, or the card that is `here`")
    parser.add_argument("--cards", type=_count, metavar="N", help="how many (1, or all that are here)")
    parser.add_argument("--host", metavar="SIZE", help="host memory (what the plan needs, or what is here)")
    parser.add_argument("--link", metavar="SPEED", help="each card's link to the host, such as 12GB/s")
    parser.add_argument("--batch", type=_count, metavar="N", help="sequences in a step, on all cards together")
    parser.add_argument("--length", type=_counts, metavar="N[,N]", help="tokens in a sequence, or T5's inputs,targets")
    parser.add_argument("--gin_file", action="append", default=[], metavar="F", help="such as bfloat16.gin")
    parser.add_argument("--gin_param", action="append", default=[], metavar="P", help="a binding for the command")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the plan as a page")
    parser.add_argument("--verbose", action="store_true", help="show the command's own output")
    return parser


def _count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not 1 <= int(text) <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_COUNT}")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[\s0-9]+(,[\s0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor two, as in 512,128")
    return tuple(map(_count, text.split(",")))


def parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Checks all that can be checked without TensorFlow. The user's own command is left in `command`."""
    words, end = list(argv), 0
    with_value = {flag for action in parser._actions if action.nargs is None for flag in action.option_strings}
    while end < len(words) and words[end] not in ("t5", "run"):
        end += 2 if words[end] in with_value else 1
    flags, unknown = parser.parse_known_args(words[:end])
    if unknown and unknown[0].endswith(".py"):
        raise ConfigError(f"{unknown[0]} is a program.", f"Put `run` before it: {parser.prog} FLAGS run {unknown[0]}")
    if unknown and unknown[0].lower() in models.names():
        raise ConfigError(f"{unknown[0]} is a model's name.", f"--model {unknown[0]}")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    flags.command = words[end:]
    if bool(flags.model) == bool(flags.command):
        problem = "There is both --model and a command." if flags.model else "There is no model to plan for."
        raise ConfigError(problem, "Give either --model NAME, or your own `t5` or `run` command after the flags.")
    if flags.command == ["t5"]:
        raise ConfigError("The `t5` command has no flags.", "Put the flags that you train with after it.")
    if flags.command[:1] == ["run"]:
        run.parse(flags.command[1:])
    if (flags.cards or 0) > MAX_CARDS:
        raise ConfigError(f"--cards is {flags.cards}.", f"Give 1 to {MAX_CARDS}.")
    flags.model = flags.model and models.canonical(flags.model)
    flags.machine = None if flags.card.strip().lower() == "here" else machine.described(flags.card)
    flags.link = None if flags.link is None else parse_bandwidth(flags.link, "--link")
    flags.host = None if flags.host is None else parse_size(flags.host, "--host")
    for name, value, example in (("link", flags.link, "12GB/s"), ("host", flags.host, "64GiB")):
        if value is not None and value < MIB:
            raise ConfigError(
                f"--{name} is {value:.0f} bytes{' a second' * (name == 'link')}.",
                f"Add a unit, as in --{name} {example}",
            )
    require_writable("--html", flags.html)
    return flags


def require_writable(flag: str, name: str | None) -> None:
    """Refuses a file that cannot be written now, and not after minutes of work."""
    if name is None:
        return
    path = Path(name).absolute()
    folder = next(parent for parent in path.parents or [path] if os.path.exists(parent))  # noqa: PTH110
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):  # noqa: PTH112
        raise ConfigError(f"{flag} is {name!r}, where no file can be written.", "Give a file in a folder of your own.")


def write(flag: str, name: str, content: str) -> None:
    try:
        write_atomically(name, content)
    except OSError as error:
        raise ConfigError(f"Cannot write {name}: {error.strerror}.", f"Give another {flag}.") from None
    say(f"wrote {name}")


@contextlib.contextmanager
def opened(flags: argparse.Namespace, cards: SoftwareCards) -> Iterator[tuple[Workbench, Machine, Setting]]:
    """Starts TensorFlow, and yields the workbench, the machine, and the batch and lengths that the flags ask for."""
    say("starting TensorFlow")
    with unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="mtflms-plan-") as scratch:
        folder = Path(scratch)
        command = _command(flags, folder)
        # TensorFlow's import complains of CUDA, which is no concern on a machine that only plans.
        with contextlib.nullcontext() if flags.verbose else quiet.silenced():
            _import_for(command, cards)
            from mtflms.tune.workbench import Workbench
        target = _machine(flags, None if flags.verbose else folder / "cards.log")
        bench = Workbench(command, target, _run_here, folder, flags.verbose)
        gc.freeze()  # Collections would otherwise walk all of TensorFlow, again and again, while a plan is made.
        gc.set_threshold(_RARE_COLLECTIONS)
        try:
            yield bench, target, Setting(flags.batch, _lengths(flags, bench))
        except PlacementError as error:
            if not error.finding.code.startswith("mesh_") or flags.machine is None:
                raise
            fix = f"Say how many cards the machine has with --cards, or add: {error.finding.fix}"
            raise PlacementError(error.finding.message, fix, code=error.finding.code) from None


def _command(flags: argparse.Namespace, folder: Path) -> Command:
    gin = [*(f"--gin_file={name}" for name in flags.gin_file), *(f"--gin_param={text}" for text in flags.gin_param)]
    if flags.model:
        return models.command_for(flags.model, gin, folder / "data", functools.partial(demo_task.write, examples=64))
    kind, *args = flags.command
    return Command("t5", (*args, *gin), GIN_KNOBS) if kind == "t5" else Command("run", (*gin, *args))


def _run_here(kind: str, args: list[str]) -> int:
    return {"t5": t5.main, "run": run.main}[kind](args, SoftwareCards())


def _import_for(command: Command, cards: SoftwareCards) -> None:
    """Imports the command's libraries here, so that each fork need not."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    launch.start_tensorflow(cards)
    compat.install()
    if command.kind == "t5":
        with contextlib.suppress(ModuleNotFoundError):  # The command itself says what to install.
            import t5.models.mesh_transformer_main  # noqa: F401


def _machine(flags: argparse.Namespace, log: Path | None) -> Machine:
    from mtflms.tune import local_machine

    if flags.machine is None:
        # A search must weigh its settings alike, and only some of them have been run.
        target = forks.once(lambda: local_machine.measure(flags.cards, recorded="goal" not in flags), log)
    else:
        target = dataclasses.replace(flags.machine, cards=flags.cards or 1)
    if flags.link:
        link = Link(flags.link, flags.link, "configured")
        costs = {dtype: dataclasses.replace(own, link=link) for dtype, own in target.costs.items()}
        target = dataclasses.replace(target, costs=costs)
    return dataclasses.replace(target, host_bytes=flags.host or target.host_bytes)


def require_here(wanted: Machine) -> None:
    """Refuses --measure on a machine that lacks these cards, before the search, which takes minutes."""
    from mtflms.tune import local_machine

    sizes = forks.once(local_machine.card_sizes, Path(os.devnull))[: wanted.cards]
    if len(sizes) < wanted.cards or min(sizes) < wanted.card_bytes:
        found = ", ".join(map(format_size, sizes)) or "none"
        raise ConfigError(
            f"--measure needs {wanted.cards} card(s) of {format_size(wanted.card_bytes)}, and finds {found}.",
            "Drop --measure, or drop --card to tune for the cards that are here.",
        )


def _lengths(flags: argparse.Namespace, bench: Workbench) -> Lengths | None:
    if flags.length is None:
        return None
    knobs = bench.knobs
    if knobs.longest and flags.length[0] > knobs.longest:
        raise ConfigError(f"The model has positions for only {knobs.longest} tokens.", f"--length {knobs.longest}")
    if knobs.model and len(flags.length) == 2:
        return ("inputs", flags.length[0]), ("targets", flags.length[1])
    if len(flags.length) == 2:
        raise ConfigError("--length has two numbers, but this model has no targets.", f"--length {flags.length[0]}")
    if not knobs.model:
        return (("inputs", flags.length[0]),)
    is_plain = flags.model and not flags.gin_file and not flags.gin_param
    lengths = models.T5_LENGTHS if is_plain else bench.facts(Setting(flags.batch)).setting.lengths
    return scaled_lengths(lengths or models.T5_LENGTHS, flags.length[0])
