"""What a run makes of wrong costs. Each is timed against the plan that had the right ones."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from unittest import mock

import mtflms
from benchmarks.trial import COMPARED_STEPS, LARGE_MIB, Trial, cards_of, race
from benchmarks.workloads import MINI
from mtflms.pipeline.planning import Hardware
from mtflms.pipeline.reading import Read
from mtflms.planner.costs import Cost, Costs
from mtflms.runtime import hardware
from mtflms.units import MIB

TABLES = ("wrong_costs",)

_CARD_MIB, _STEPS_BEFORE = 250, 9


def slower_kernels(costs: Costs, times: float) -> Costs:
    own = costs.roofline
    tables = {
        name: {call: Cost(*(times * seconds for seconds in cost)) for call, cost in getattr(own, name).items()}
        for name in ("timed", "scaled")
    }
    units = {kind: times * seconds for kind, seconds in own.unit_seconds.items()}
    return Costs(dataclasses.replace(own, unit_seconds=units, **tables), costs.link)


@contextlib.contextmanager
def planted(error: Callable[[Costs], Costs]) -> Iterator[None]:
    """What is planned meanwhile is planned with it."""
    for_a_step = hardware.for_a_step

    def with_error(right: Hardware) -> Hardware:
        return dataclasses.replace(right, costs=lambda: list(map(error, right.costs())))

    def wrong(*arguments: object) -> Callable[[Read], Hardware]:
        for_a_form = for_a_step(*arguments)
        return lambda form: with_error(for_a_form(form))

    with mock.patch.object(hardware, "for_a_step", wrong):
        yield


ERRORS: dict[str, Callable[[Costs], Costs]] = {
    "nothing": lambda costs: costs,
    "kernels 2.5 times too slow": lambda costs: slower_kernels(costs, 2.5),
    "the link 3 times too fast": lambda costs: Costs(costs.roofline, costs.link.slower(1 / 3)),
}


def wrong_costs() -> list[list[str]]:
    with Trial(MINI, cards_of(LARGE_MIB)) as stock:
        link_mbps = stock.step(COMPARED_STEPS).link("PCIe")
    rows = [["planted", "to host, at first", "at last", "over the informed plan (90% interval)", "same losses"]]
    with Trial(MINI, cards_of(_CARD_MIB), link_mbps, mtflms.SwapConfig()) as informed:
        informed.step(_STEPS_BEFORE + 1)
        for name, error in ERRORS.items():
            trial = Trial(MINI, cards_of(_CARD_MIB, user=1), link_mbps, mtflms.SwapConfig(), planning=planted(error))
            slowdown = race(trial, informed, warm_up_steps=_STEPS_BEFORE)
            sent = (f"{own.devices[0].to_host_bytes / MIB:.0f}" for own in (trial.report, trial.last_report))
            is_same = trial.losses[:10] == informed.losses[:10]
            rows.append([name, *sent, str(slowdown), "yes" if is_same else "**no**"])
            print(f"  {', '.join(rows[-1])}", flush=True)
    return rows
