"""Plans a step with the op and copy times that `make bench-card` recorded on a card. It needs no GPU."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import card_steps
from benchmarks.card_results import COSTS_FORMAT
from benchmarks.workloads import NAMED, SELFTESTS
from mtflms.devices import step_costs
from mtflms.errors import ConfigError, DoesNotFitError, MtflmsError
from mtflms.files import read_text
from mtflms.pipeline.reading import Read
from mtflms.planner import fit
from mtflms.planner.costs import Cost, Costs, Link, Roofline
from mtflms.planner.planner import NoRoomError
from mtflms.planner.search import Room
from mtflms.report import describe
from mtflms.units import MIB

RECORDINGS = Path(__file__).with_name("recordings")
_LEAST_RECORDED = 0.7  # Of a step's time. Another TensorFlow builds some of its ops differently.
_PARTS = {"format", "card", "roofline", "link", "steps"}


class Prediction(NamedTuple):
    stock_seconds: float
    seconds: float
    peak_bytes: int
    to_host_bytes: int
    recomputed_bytes: int


def load(path: Path) -> dict[str, Any]:
    try:
        recording = json.loads(read_text(path))
    except ValueError:
        recording = None
    if not isinstance(recording, dict) or not recording.keys() >= _PARTS or recording["format"] != COSTS_FORMAT:
        raise ConfigError(f"{path} is not a recording of format {COSTS_FORMAT}.", "Give a costs.json of bench-card.")
    return recording


@functools.lru_cache(maxsize=1)
def _read(workload: str, card_description: str) -> Read:
    return card_steps.read(card_steps.build(workload, "mtflms"), card_description)


class Replay:
    """One recorded step. An op with no recorded time is estimated as in a run."""

    def __init__(self, recording: dict[str, Any], workload: str) -> None:
        if workload not in (known := [name for name in recording["steps"] if name in SELFTESTS | NAMED]):
            raise ConfigError(f"The recording has no step {workload!r}.", f"Choose from {', '.join(known)}.")
        ops, read = recording["steps"][workload]["ops"], _read(workload, recording["card"]["description"])
        times = {name: Cost(own["host_seconds"], own["card_seconds"]) for name, own in ops.items()}
        self.program = read.reading.program
        roofline = step_costs.with_times(Roofline(**recording["roofline"]), self.program, read.context.calls, times)
        self.recorded_share = describe.timed_share(self.program, 0, roofline)
        if self.recorded_share < _LEAST_RECORDED:
            raise ConfigError(
                f"The recording has times for {self.recorded_share:.0%} of the work of {workload}.",
                "The workload has changed since. Record it again with make bench-card.",
            )
        self.costs = Costs(roofline, Link(**recording["link"]))

    def plan(self, card_bytes: int, recompute: bool = True) -> Prediction:
        rooms = {card: Room(card_bytes, self.costs, recompute) for card in self.program.used_cards}
        try:
            plan = fit.fit(self.program, rooms, offload_state=True).plan
        except NoRoomError as error:
            fix = f"Give {error.needed_bytes // MIB} MiB or more."
            raise DoesNotFitError(f"No plan fits {card_bytes // MIB} MiB.", fix) from None
        own, traffic = plan.cards[0], plan.traffic(0)
        sizes = own.peak_bytes, traffic.to_host_bytes, traffic.recomputed_bytes
        return Prediction(own.stock.seconds, own.simulation.seconds, *sizes)


def _print_step(recording: dict[str, Any], workload: str, cards_mib: list[int]) -> None:
    replay, rows = Replay(recording, workload), recording["steps"][workload]["measured"]
    word = "emulated" if recording["card"]["emulated"] else "measured"
    print(f"{workload}: {replay.recorded_share:.0%} of its work has {word} times")
    for row in rows:
        slowdown = f", slowdown {row['slowdown']['median']:.2f}" if row["slowdown"] else ""
        print(f"  {row['how']} on {row['card_mib']:,} MiB, {word}: {1e3 * row['step_seconds']:,.1f} ms{slowdown}")
    for card_mib in cards_mib or [row["card_mib"] for row in rows if row["how"] == "mtflms"]:
        own = replay.plan(card_mib * MIB)
        print(
            f"  replanned for {card_mib:,} MiB, predicted: {1e3 * own.seconds:,.1f} ms against stock's "
            f"{1e3 * own.stock_seconds:,.1f}, slowdown {own.seconds / own.stock_seconds:.2f}; "
            f"{own.to_host_bytes / MIB:,.0f} MiB to the host, {own.recomputed_bytes / MIB:,.0f} recomputed"
        )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("recording", type=Path, help="a costs.json, or a file in benchmarks/recordings")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="by default, all that it has")
    parser.add_argument("--card", type=int, action="append", metavar="MIB", help="by default, those that were run")
    flags = parser.parse_intermixed_args()
    try:
        recording = load(flags.recording)
        print(f"{recording['card']['description']}, TensorFlow {recording['card']['versions']['tensorflow']}")
        for workload in flags.workloads or recording["steps"]:
            _print_step(recording, workload, flags.card)
    except MtflmsError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
