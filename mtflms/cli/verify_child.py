"""One side of `mtflms verify`, in a process of its own. Its argument is a Trial, as JSON."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path

from mtflms.cli import run, t5
from mtflms.errors import MtflmsError
from mtflms.launcher import launch
from mtflms.launcher.console import say
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.verify.record import Record, Trial


def main(trial: Trial) -> int:
    try:
        launch.start_tensorflow(SoftwareCards(**trial.cards))
        from mtflms.launcher.scratch import Scratch
        from mtflms.verify import recording

        args = Scratch(Path(trial.folder, "dirs")).take_over(trial.command, trial.args)
        recording.install(trial)
        try:
            return {"run": run.main, "t5": t5.main}[trial.command](args, SoftwareCards())
        except recording.Finished:
            return 0
    except MtflmsError as error:
        Record(trial.folder, trial.side, error=dataclasses.asdict(error.finding)).write()
        say(error)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(Trial(**json.loads(sys.argv[1]))))
