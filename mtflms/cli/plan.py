"""`mtflms plan`: builds a command's real graph, and says whether its step fits a card. Nothing is trained."""

from __future__ import annotations

import json
from collections.abc import Sequence

from mtflms.cli import planning
from mtflms.errors import DoesNotFitError, PlacementError
from mtflms.launcher.console import say
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.report import terminal

_EXAMPLES = """\
examples:
  mtflms plan --model t5-3b --card a100-40g --batch 8 --length 512
  mtflms plan --card 16GiB t5 --model_dir=run --gin_file=model.gin
  mtflms plan --card t4 run train.py --its_own_flag=1

Exit status: 0 it fits, 3 it would run on the CPU, 4 it cannot fit."""


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    description = (
        "Says whether a training step fits a card, with and without mtflms, and at what cost. It needs no GPU."
    )
    flags = planning.parse(planning.parser_for("plan", description, _EXAMPLES), argv)
    say("building the graph")
    with planning.opened(flags, cards) as (bench, machine, setting):
        from mtflms.tune import answers
        from mtflms.tune.forecast import Forecaster

        capture = bench.build(setting)
        say("planning")
        answer = Forecaster(capture, machine).answer()
    print(json.dumps(answers.plain(answer)) if flags.json else answers.text(answer), flush=True)
    terminal.print_findings(finding for finding in answer.report.findings if finding.severity != "harmless")
    if flags.html:
        planning.write("--html", flags.html, answers.page(answer))
    if answer.forecast.refusal:
        return DoesNotFitError.exit_status
    return PlacementError.exit_status if answer.report.placement.verdict != "ok" else 0
