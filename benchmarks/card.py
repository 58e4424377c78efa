"""`make bench-card`: measures on the first GPU, which it cuts down to each size with TensorFlow's own limit.

It ends within its time, whatever its runs do, and writes each row as it is measured. See docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import card_runs
from benchmarks.card_child import RunFailedError
from benchmarks.card_results import DONE, Results
from benchmarks.card_schedule import Schedule
from mtflms.errors import ConfigError
from mtflms.files import quoted_tail
from mtflms.launcher.software_cards import SoftwareCards

_SECONDS = 470  # With Python's own start, that is within eight minutes.
_FEWEST_SECONDS = 10


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.card",
        description=__doc__,
        epilog="exit status: 0 every run is done, 1 some are not, 2 bad input, 3 no usable GPU",
    )
    parser.add_argument("runs", nargs="*", type=card_runs.parse, metavar="WORKLOAD,CARD,HOW", help="in order of worth")
    parser.add_argument("--results", type=Path, default=Path("bench-card"), help="a folder; default bench-card")
    parser.add_argument("--seconds", type=int, default=_SECONDS, help=f"the time for all of it; default {_SECONDS}")
    parser.add_argument("--check", action="store_true", help="only see that TensorFlow runs kernels on the card")
    parser.add_argument("--softgpu", metavar="SIZE", help="rehearse on a software card, such as 4GiB")
    parser.add_argument("--softgpu-link", metavar="SPEED", help="its link, such as 1GB/s")
    return parser


async def _until_done_or_told_to_stop(schedule: Schedule) -> None:
    task = asyncio.create_task(schedule.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def main() -> int:
    parser = _parser()
    flags = parser.parse_intermixed_args()
    if flags.seconds < _FEWEST_SECONDS:
        parser.error(f"--seconds is {flags.seconds}, too few to start TensorFlow; give {_FEWEST_SECONDS} or more")
    usual = card_runs.FOR_A_SOFTWARE_CARD if flags.softgpu else card_runs.FOR_A_REAL_CARD
    with tempfile.TemporaryDirectory() as scratch:
        results = Results(Path(scratch), []) if flags.check else Results(flags.results, flags.runs or usual)
        try:
            cards = SoftwareCards.from_flags(flags.softgpu, flags.softgpu_link)
            schedule = Schedule(results, cards, flags.seconds, Path(scratch))
            results.write()
        except (ConfigError, ValueError) as error:
            parser.error(str(error))
        except OSError as error:
            parser.error(f"cannot write to {flags.results}: {error.strerror}; name another folder with --results")
        try:
            asyncio.run(_until_done_or_told_to_stop(schedule))
        except RunFailedError as error:
            print(f"The check's log ends:{quoted_tail(Path(scratch, 'check'))}", file=sys.stderr)
            print(f"The card failed its check: {error}", file=sys.stderr)
            return 3
    if flags.check:
        print(results.heading().splitlines()[0], *results.card.get("libraries", ()), sep="\n")
    else:
        print(f"\n{results.table()}\nThe results are in {flags.results}.")
    return int(not results.card or any(row.state != DONE for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
