"""Plans a captured step for a machine, as a training run there would."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mtflms.devices.cards import Card
from mtflms.devices.host_memory import Use
from mtflms.errors import DoesNotFitError
from mtflms.findings import Finding, gin_flag
from mtflms.pipeline import accounts, choosing, planning
from mtflms.pipeline.does_not_fit import Refused, changes
from mtflms.pipeline.planning import Decision, Hardware
from mtflms.planner import smaller
from mtflms.planner.costs import Costs, Link
from mtflms.planner.estimates import stock_profile, worst_order_bytes
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import HOST, RECEIVE, Program
from mtflms.report import describe
from mtflms.report.model import Report
from mtflms.tune.capture import Capture
from mtflms.tune.command import Setting
from mtflms.tune.machine import Machine
from mtflms.units import format_size, size_to_paste

_STOCK_SHARE = 0.95  # Stock has no plan against fragmentation, and fails a little before its card is full.


@dataclass(frozen=True)
class Forecast:
    """The times are for the whole step, on all cards. Sizes are those of the card that needs the most.

    Attributes:
        refusal: Why it cannot train, if so.
        traffic_seconds: The part of each of the other times that goes to copies between cards.
        host_bytes: The peak resident memory of the whole process.
    """

    setting: Setting
    refusal: Finding | None = None
    seconds: float = math.inf
    stock_seconds: float = math.inf
    traffic_seconds: float = 0.0
    moved_bytes: int = 0
    recomputed_bytes: int = 0
    host_bytes: int = 0
    resident_bytes: int = 0

    @property
    def slowdown(self) -> float:
        return self.seconds / self.stock_seconds if 0 < self.stock_seconds < math.inf else 1.0

    @property
    def examples_per_second(self) -> float:
        return (self.setting.batch or 0) / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Answer:
    """All that `mtflms plan` says. `stock_fits` is None if that depends on the order in which its ops happen to run."""

    machine: Machine
    forecast: Forecast
    report: Report
    stock_fits: bool | None
    smallest_card_bytes: int
    lower_bound: float | None
    timed_share: float = 0.0


class Forecaster:
    def __init__(self, capture: Capture, machine: Machine) -> None:
        self._capture, self._machine, self._form = capture, machine, capture.forms.whole
        swap = capture.swap
        self._cards = planning.used_cards(self._program)
        self._budget_bytes = swap._budget_bytes("each card", machine.card_bytes)
        self._costs = _costs(self._program, machine, swap._link_bytes_per_second())
        host = dataclasses.replace(capture.host, has_software_cards=machine.is_emulated)
        self._host = host.on_a_machine_with(machine.host_bytes) if machine.host_bytes else host
        self._is_host_known = bool(machine.host_bytes or machine.is_here or not host.is_automatic)
        self._host_room_bytes = self._host.room_bytes if self._is_host_known else math.inf
        self._hardware = Hardware(
            {number: Card(f"GPU:{number}", machine.card_bytes) for number in self._cards},
            lambda: [self._costs] * len(self._cards),
            lambda number: self._host_room_bytes / len(self._cards),
            is_declared=capture.on_host is None,
        )
        self._decision: Decision | None = None
        self._refused: Refused | None = None

    @property
    def _program(self) -> Program:
        """That of the form that is chosen, once one is."""
        return self._form.program

    def stock_bytes(self) -> int:
        return max(stock_profile(self._capture.stock, card, self._costs.roofline).peak_bytes for card in self._cards)

    def stock_fits(self, stock_bytes: int) -> bool | None:
        limit = _STOCK_SHARE * self._machine.card_bytes
        if stock_bytes > limit:
            return False
        overlaps = any(op.loop and op.loop.trips > 1 for op in self._capture.stock.ops)
        return (
            not overlaps or all(worst_order_bytes(self._capture.stock, card) <= limit for card in self._cards) or None
        )

    def least_seconds(self) -> float:
        """The step's time if it had all the room there is, without the cost of planning it."""
        return self._busy_seconds(self._program)

    def stock_seconds(self) -> float:
        return self._busy_seconds(self._capture.stock)

    def _busy_seconds(self, program: Program) -> float:
        busy = dict.fromkeys([HOST, *range(self._machine.cards)], 0.0)
        for _, op, trips in program.all_ops():
            busy[op.card] += trips * self._costs.roofline.seconds(op.work)
        return self._together([busy[card] for card in self._cards]) + self._traffic_seconds()

    def forecast(self) -> Forecast:
        capture = self._capture
        if not capture.swap.enabled:
            self._form, self._decision = capture.forms.stock, Decision("disabled")
            return self._as_stock(self._decision)
        choice = choosing.choose(capture.forms, lambda form: self._hardware, capture.swap, capture.on_host)
        self._form = choice.form
        if isinstance(decision := choice.outcome, NoRoomError):
            self._refused = Refused(decision, self._program, self._hardware, capture.swap, capture.on_host)
            return Forecast(capture.setting, self._card_refusal(self._refused, ""))
        self._decision = decision
        if (fitted := decision.fitted) is None:
            return self._as_stock(decision)
        plans = [fitted.plan.cards[card] for card in self._cards]
        uses = list(map(decision.host_use, self._cards))
        host_bytes = self._host.resident_bytes(uses)
        totals = [fitted.plan.traffic(card) for card in self._cards]
        traffic = self._traffic_seconds()
        seconds = self._together([own.simulation.seconds for own in plans]) + traffic
        unswapped = self._together([own.stock.seconds for own in plans]) + traffic
        if (
            decision.action == "ordered"
        ):  # Its only copies are those of its inputs and results, which stock waits for too.
            seconds = unswapped = self.least_seconds()
        unswapped += self.stock_seconds() - self.least_seconds()
        return Forecast(
            capture.setting,
            self._host_refusal(uses, host_bytes),
            seconds,
            unswapped,
            traffic,
            max(own.to_host_bytes for own in totals),
            max(own.recomputed_bytes for own in totals),
            host_bytes,
            max(fitted.plan.program.lasting_bytes(card) for card in self._cards),
        )

    def answer(self) -> Answer:
        forecast, capture, machine, decision = self.forecast(), self._capture, self._machine, self._decision
        if self._refused:  # Looking for what fits takes time, so a search does without.
            forecast = dataclasses.replace(
                forecast, refusal=self._card_refusal(self._refused, self._what_fits(self._refused))
            )
        found = accounts.devices_of(
            self._form, decision, self._hardware, capture.swap, capture.dimensions, self._costs.roofline
        )
        devices = tuple(
            dataclasses.replace(own, description=machine.title, emulated=machine.is_emulated) for own in found
        )
        report = dataclasses.replace(
            capture.report,
            action=decision.action if decision else capture.report.action,
            findings=(*filter(None, [forecast.refusal]), *capture.report.findings),
            devices=devices,
            host_budget_bytes=self._host.budget_bytes if self._is_host_known else None,
        )
        bound = None
        if decision and decision.action != "disabled":
            extras = [own.timing.lower_bound_seconds - own.timing.stock_seconds for own in devices if own.timing]
            bound = 1 + max(extras, default=0) / (forecast.stock_seconds or 1)
        stock_fits = self.stock_fits(max(device.unswapped_peak_bytes or 0 for device in devices))
        timed_share = describe.timed_share(self._program, self._cards[0], self._costs.roofline)
        return Answer(machine, forecast, report, stock_fits, self._smallest_card_bytes(), bound, timed_share)

    def _together(self, seconds: list[float]) -> float:
        return sum(seconds) if self._machine.is_emulated else max(seconds)

    def _traffic_seconds(self) -> float:
        """A sum across cards is on the path of all that follows it, so no copy between cards counts as hidden."""
        seconds = dict.fromkeys(self._cards, 0.0)
        for program, op, trips in self._program.all_ops():
            if op.type == RECEIVE and program.tensors[op.inputs[0]].card != HOST:
                copy_seconds = program.tensors[op.outputs[0]].bytes / self._machine.peer_bytes_per_second
                seconds[op.card] += trips * (2 * self._costs.roofline.launch_seconds + copy_seconds)
        return max(seconds.values())

    def _smallest_card_bytes(self) -> int:
        if self._refused:
            return self._refused.error.needed_bytes
        capture = self._capture
        smallest = choosing.smallest_budget(capture.forms, lambda form: self._hardware, capture.swap, capture.on_host)
        is_known_to_fit = self._decision and self._decision.action != "disabled"
        return min(smallest, self._budget_bytes) if is_known_to_fit else smallest

    def _card_refusal(self, refused: Refused, other_way: str) -> Finding:
        return DoesNotFitError(
            f"The step cannot fit in {format_size(self._budget_bytes)}. {refused.cause}",
            f"Take a larger card (--card {size_to_paste(refused.error.needed_bytes)}). {other_way}".strip(),
        ).finding

    def _what_fits(self, refused: Refused) -> str:
        setting, now = self._capture.setting, smaller.sizes_of(self._program)
        if setting.microbatch:
            now = smaller.Sizes(setting.microbatch, tuple(length for _, length in setting.lengths or ()))
        then = refused.sizes_that_fit(now)
        return (
            f"On this one, the planner fits {changes(now, then, len(self._cards))}." if then else refused.nothing_fits
        )

    def _host_refusal(self, uses: Sequence[Use], resident_bytes: int) -> Finding | None:
        try:
            if self._is_host_known:
                self._host.require(uses)
        except DoesNotFitError as error:
            flag = f"--host {size_to_paste(resident_bytes)}"
            fix = f"Take more host memory ({flag}), a larger card or a smaller microbatch."
            is_short = self._host.is_automatic and self._host.need(uses).bytes > self._host.budget_bytes
            return dataclasses.replace(error.finding, fix=fix) if is_short else error.finding
        return None

    def _as_stock(self, decision: Decision) -> Forecast:
        setting, stock_bytes = self._capture.setting, self.stock_bytes()
        if decision.action == "disabled" and self.stock_fits(stock_bytes) is False:
            message = f"Swapping is off, and the step needs {format_size(stock_bytes)} without it."
            fix = f"Switch it on: {gin_flag('SwapConfig.enabled', True)}, or take n_tensors=0 out of IBM's classes."
            return Forecast(setting, DoesNotFitError(message, fix).finding)
        seconds = self.least_seconds()
        resident_bytes = max(map(self._program.lasting_bytes, self._cards))
        host_bytes = self._host.as_in_stock().resident_bytes([Use(card_bytes=stock_bytes)] * len(self._cards))
        return Forecast(
            setting, None, seconds, self.stock_seconds(), self._traffic_seconds(), 0, 0, host_bytes, resident_bytes
        )


def _costs(program: Program, machine: Machine, link_bytes_per_second: float | None) -> Costs:
    """Those of the number format in which most of the products are taken."""
    flops: dict[str, float] = {"float32": 0.0}
    for own, op, trips in program.all_ops():
        if op.work.is_heavy and op.outputs:
            dtype = own.tensors[op.outputs[0]].dtype
            flops[dtype] = flops.get(dtype, 0.0) + trips * op.work.amount
    costs = machine.costs.get(max(flops, key=flops.__getitem__), machine.costs["float32"])
    if link_bytes_per_second and costs.link.source != "configured":
        return dataclasses.replace(costs, link=Link(link_bytes_per_second, link_bytes_per_second, "configured"))
    return costs
