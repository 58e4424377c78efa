"""One side of `mtflms verify`, in a process of its own. Its argument is a Trial, as JSON."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path

from mtflms.cli import launch, run, t5
from mtflms.cli.cards import SoftwareCards
from mtflms.errors import MtflmsError
from mtflms.verify.record import Record, Trial


def main(trial: Trial) -> int:
    folder = Path(trial.folder)
    try:
        launch.start_tensorflow(SoftwareCards(**trial.cards))
        from mtflms.verify import recording, scratch

        dirs = scratch.Scratch(folder / "dirs")
        args = dirs.redirected(trial.args)
        if trial.command == "t5" and args == trial.args:
            args.insert(0, f"--model_dir={dirs.stand_in_for(None)}")
        dirs.guard()
        recording.install(trial, dirs)
        try:
            return {"run": run.main, "t5": t5.main}[trial.command](args, SoftwareCards())
        except recording.Finished:
            return 0
    except MtflmsError as error:
        Record(trial.folder, trial.side, error=dataclasses.asdict(error.finding)).write()
        print(f"mtflms: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(Trial(**json.loads(sys.argv[1]))))
