"""`mtflms tune`: searches a command's microbatch, mesh, batch or length for a card, and writes down the best."""

from __future__ import annotations

import argparse
import json
import math
import shlex
from collections.abc import Sequence

from mtflms.cli import planning
from mtflms.errors import ConfigError, PlacementError
from mtflms.launcher.console import say
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.report import phrases, terminal
from mtflms.tune.machine import Machine

_EXAMPLES = """\
examples:
  mtflms tune --model t5-large --card v100-16g --cards 2 --host 64GiB --batch 128 --length 512 --out tuned.gin
  mtflms tune --goal batch --max-slowdown 1.5 --model bert-large --card t4
  mtflms tune --measure --out tuned.gin t5 --model_dir=run --gin_file=model.gin

Exit status: 0 done, 3 it would run on the CPU, 4 nothing fits."""


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    flags = _parse(argv)
    with planning.opened(flags, cards) as (bench, machine, asked):
        from mtflms.tune import answers, tradeoff
        from mtflms.tune.forecast import Forecaster
        from mtflms.tune.search import Search

        gin_flags = _to_measure_with(flags, machine) if flags.measure else []
        search = Search(bench, machine, flags.max_slowdown, say)
        result = search.run(flags.goal, asked)
        report = search.built(result.best.setting).report
        if flags.measure:
            result = search.measured(result, gin_flags)
        knobs = bench.facts(asked).knobs
        print(json.dumps(tradeoff.plain(result, knobs)) if flags.json else tradeoff.text(result, machine), flush=True)
        terminal.print_findings(finding for finding in report.findings if finding.severity != "harmless")
        if flags.out:
            planning.write("--out", flags.out, tradeoff.settings_file(result, knobs, machine))
        if flags.html:
            answer = Forecaster(search.built(result.best.setting), machine).answer()
            planning.write("--html", flags.html, answers.page(answer))
    words = phrases.shell_command(knobs.flags(result.best.setting))
    if flags.out and knobs.model:
        say(f"train with --gin_file={shlex.quote(flags.out)} as the last Gin file, and no --gin_param that undoes it")
    elif words:
        say(f"train with these at the end of the command: {words}")
    return PlacementError.exit_status if report.placement.verdict != "ok" else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    description = "Finds the fastest microbatch and mesh, the largest batch or the longest sequence. It needs no GPU."
    parser = planning.parser_for("tune", description, _EXAMPLES)
    parser.add_argument(
        "--goal", choices=("speed", "batch", "length"), default="speed", help="what to make the most of"
    )
    parser.add_argument("--max-slowdown", type=float, default=math.inf, metavar="X", help="such as 1.5 (no limit)")
    parser.add_argument("--measure", action="store_true", help="train the best few on the cards that are here")
    parser.add_argument("--out", metavar="FILE", help="write the best as a Gin file, or as a program's flags")
    flags = planning.parse(parser, argv)
    if not flags.max_slowdown >= 1:
        raise ConfigError(f"--max-slowdown is {flags.max_slowdown}.", "Give 1 or more: 1.5 allows half as long again.")
    if flags.goal != "speed" and getattr(flags, flags.goal) and not (flags.goal == "length" and flags.length[1:]):
        raise ConfigError(f"--goal {flags.goal} searches for what --{flags.goal} fixes.", f"Drop --{flags.goal}.")
    planning.require_writable("--out", flags.out)
    return flags


def _to_measure_with(flags: argparse.Namespace, machine: Machine) -> list[str]:
    """The bindings that hold the cards that are here to the machine's limits."""
    bindings = {"host_budget": flags.host, "link_bandwidth": flags.link}
    if not machine.is_here:
        planning.require_here(machine)
        bindings["budget"] = machine.card_bytes
    return [f"--gin_param=SwapConfig.{name}={value}" for name, value in bindings.items() if value]
