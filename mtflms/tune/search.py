"""Searches a command's settings: for the most examples a second, the largest batch or the longest sequence."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mtflms.errors import DoesNotFitError, MtflmsError
from mtflms.findings import Finding
from mtflms.placement import mesh as meshes
from mtflms.planner.program import Program
from mtflms.tune.answers import outcome_text, setting_text
from mtflms.tune.capture import Capture
from mtflms.tune.command import MODEL_DIMENSIONS, Setting, scaled_lengths
from mtflms.tune.forecast import Forecast, Forecaster
from mtflms.tune.machine import Machine
from mtflms.tune.workbench import Workbench

Goal = Literal["speed", "batch", "length"]

MAX_ELEMENTS = 2**31 - 1  # Many of TensorFlow's GPU kernels index with 32 bits.
# Every whole number to 32, and then steps of at most a sixteenth.
_COUNTS = sorted({mantissa << shift for mantissa in range(1, 32) for shift in range(16)})
_LENGTH_UNIT = 8
_NEARBY = 1.6  # Microbatches within this ratio of the best are all tried, since the planner's noise can hide a slope.
_WORTHWHILE = 1.005
_NOTABLE_TRAFFIC = 0.1
_MEASURED = 3


@dataclass(frozen=True)
class Result:
    """What a search found.

    Attributes:
        given: The command's own setting.
        stock: For a largest size, the largest that fits without mtflms.
        measured: The seconds of a real step, or why there was none.
    """

    goal: Goal
    given: Setting
    tried: Sequence[Forecast]
    best: Forecast
    stock: Forecast | None = None
    measured: Mapping[Setting, float | Finding] = field(default_factory=dict)


class Search:
    """`progress` gets a line for each build and each forecast."""

    def __init__(
        self, bench: Workbench, machine: Machine, max_slowdown: float, progress: Callable[[str], None]
    ) -> None:
        self._bench, self._machine, self._max_slowdown, self._progress = bench, machine, max_slowdown, progress
        self._tried: dict[Setting, Forecast] = {}
        self._stock: list[Forecast] = []
        self._built: dict[Setting, Capture] = {}
        self._goal: Goal = "speed"

    def run(self, goal: Goal, asked: Setting) -> Result:
        """Raises DoesNotFitError if nothing will do."""
        self._goal = goal
        given = self._bench.facts(asked).setting
        model = self._bench.facts(asked).knobs.model
        if goal != "speed":  # This raises for a program that has no flag for it.
            self._bench.knobs.flags(Setting(1) if goal == "batch" else Setting(lengths=(("inputs", 1),)))
        on_mesh = {"speed": self._fastest, "batch": self._largest_batch, "length": self._longest}[goal]
        if model and goal == "batch":
            model = dataclasses.replace(model, sizes={**model.sizes, "batch": []})
        for start in meshes_for(given, model, self._machine.cards) if model else [given]:
            on_mesh(start)
        if goal == "speed" and (best := self._best()) and best.traffic_seconds > _NOTABLE_TRAFFIC * best.seconds:
            for setting in _with_less_traffic(best.setting):
                self._build(setting)
            # One card alone holds all the weights, so its best microbatch can be another.
            self._fastest(dataclasses.replace(best.setting, mesh=()))
        best = self._confirmed()
        stock = max(self._stock, key=self._merit, default=None)
        return Result(goal, given, list(self._tried.values()), best, stock)

    def measured(self, result: Result, gin_flags: Sequence[str]) -> Result:
        """Trains the best few on this machine's cards. For a largest size, the first that trains wins."""
        outcomes: dict[Setting, float | Finding] = {}
        trained: dict[Setting, float] = {}
        for forecast in list(dict.fromkeys([result.best, *self.ranked()]))[:_MEASURED]:
            self._progress(f"training {setting_text(forecast.setting)}")
            try:
                outcomes[forecast.setting] = trained[forecast.setting] = self._bench.step_seconds(
                    forecast.setting, gin_flags
                )
            except MtflmsError as error:
                outcomes[forecast.setting] = error.finding
                last = error
            if trained and self._goal != "speed":
                break
        if not trained:
            raise last
        return dataclasses.replace(result, best=self._tried[min(trained, key=trained.__getitem__)], measured=outcomes)

    def is_acceptable(self, forecast: Forecast) -> bool:
        return forecast.refusal is None and forecast.slowdown <= self._max_slowdown

    def ranked(self) -> list[Forecast]:
        return sorted(filter(self.is_acceptable, self._tried.values()), key=self._merit, reverse=True)

    def built(self, setting: Setting) -> Capture:
        if setting not in self._built:
            self._progress(f"building {setting_text(setting)}")
            self._built[setting] = dataclasses.replace(self._bench.build(setting), setting=setting)
        return self._built[setting]

    def _merit(self, forecast: Forecast) -> tuple[float, float]:
        size = {"speed": 0, "batch": forecast.setting.batch or 0, "length": forecast.setting.length}[self._goal]
        return size, -forecast.seconds

    def _best(self) -> Forecast | None:
        return next(iter(self.ranked()), None)

    def _fastest(self, start: Setting) -> None:
        """Time falls as the microbatch grows, until moving its tensors costs more than that saves."""
        if not start.microbatch or not start.batch:
            self._build(start)
            return
        whole = start.batch // start.replicas
        parts = [dataclasses.replace(start, microbatch=size) for size in range(1, whole) if whole % size == 0]
        best = None
        if len(parts) == 1:
            best = self._build(parts[0])
        elif parts:
            self._progress(f"building {setting_text(dataclasses.replace(start, microbatch=None))}, for any microbatch")
            with self._bench.resizable(parts[0], vary_lengths=False) as read:
                first = max(0, bisect.bisect_right([part.microbatch or 0 for part in parts], start.microbatch) - 1)
                best = self._climb(parts, first, read)
        # With no loop there are no sums of gradients to keep, so the whole batch can win from further off.
        if best is None or best.setting.microbatches <= 4 or start.microbatch >= whole or not self.is_acceptable(best):
            self._build(dataclasses.replace(start, microbatch=whole))

    def _climb(self, parts: Sequence[Setting], first: int, read: Callable[[Setting], Capture]) -> Forecast:
        def score(forecast: Forecast) -> float:
            return forecast.seconds if self.is_acceptable(forecast) else math.inf

        best = self._forecast(read(parts[first]))
        for way in (parts[first + 1 :], parts[:first][::-1]):
            for setting in way if best.setting == parts[first] else ():
                capture = read(setting)
                ratio = (setting.microbatch or 1) / (best.setting.microbatch or 1)
                if ratio < 1 and Forecaster(capture, self._machine).least_seconds() >= score(best):
                    break
                forecast = self._forecast(capture)
                if score(forecast) * _WORTHWHILE < score(best):
                    best = forecast
                    continue
                is_far = max(ratio, 1 / ratio) > _NEARBY
                if (is_far or forecast.refusal) if ratio > 1 else (is_far and score(best) < math.inf):
                    break
        return best

    def _largest_batch(self, start: Setting) -> None:
        """Of one microbatch: with more of them, any batch fits."""

        def setting_for(count: int) -> Setting:
            return dataclasses.replace(start, batch=count * start.replicas, microbatch=start.microbatch and count)

        first = start.microbatch or start.batch or 1
        self._largest([setting_for(count) for count in _COUNTS], bisect.bisect_left(_COUNTS, first), False)

    def _longest(self, start: Setting) -> None:
        """One sequence at a time, where the model has microbatches."""
        longest = self._bench.knobs.longest or math.inf
        lengths = [count * _LENGTH_UNIT for count in _COUNTS if count * _LENGTH_UNIT < longest]
        lengths += [int(longest)] if longest < math.inf else []
        start = dataclasses.replace(start, microbatch=start.microbatch and 1)
        settings = [dataclasses.replace(start, lengths=scaled_lengths(start.lengths or (), n)) for n in lengths]
        self._largest(settings, bisect.bisect_left(lengths, start.length), True)

    def _largest(self, settings: Sequence[Setting], first: int, vary_lengths: bool) -> None:
        self._progress(f"building the graph, for any {self._goal}")
        with self._bench.resizable(settings[0], vary_lengths) as read:
            stock: dict[int, Forecast] = {}

            def stock_fits(at: int) -> bool:
                capture = read(settings[at])
                forecaster = Forecaster(capture, self._machine)
                stock[at] = Forecast(settings[at], None, seconds := forecaster.stock_seconds(), seconds)
                return forecaster.stock_fits(forecaster.stock_bytes()) is not False and not _too_large(capture.stock)

            at = last_that(stock_fits, len(settings), first)
            self._stock += [stock[at]] if at >= 0 else []
            last_that(lambda at: self.is_acceptable(self._forecast(read(settings[at]))), len(settings), max(at, 0))

    def _forecast(self, capture: Capture) -> Forecast:
        refusal = _too_large(capture.forms.leanest.program)
        forecast = Forecast(capture.setting, refusal) if refusal else Forecaster(capture, self._machine).forecast()
        self._tried[capture.setting] = forecast
        self._progress(f"  {setting_text(capture.setting)}: {outcome_text(forecast)}")
        return forecast

    def _build(self, setting: Setting) -> Forecast:
        return self._forecast(self.built(setting))

    def _confirmed(self) -> Forecast:
        """A graph that was read at other sizes could mislead, so the pick is built as it will run."""
        while (best := self._best()) and best.setting not in self._built:
            forecast = self._build(best.setting)
            if self.is_acceptable(forecast) and forecast.seconds <= _WORTHWHILE**4 * best.seconds:
                # Another setting's lead is then within the planner's noise, and not worth a build.
                return next(own for own in self.ranked() if own.setting in self._built)
        if best:
            return best
        if fitting := [forecast for forecast in self._tried.values() if forecast.refusal is None]:
            least = min(forecast.slowdown for forecast in fitting)
            raise DoesNotFitError(
                f"Nothing that fits is within a slowdown of {self._max_slowdown:g}. The least is {least:.2f}.",
                f"--max-slowdown {math.ceil(least * 100) / 100}",
            )
        smallest = min(self._tried, key=lambda setting: (setting.microbatch or setting.batch or 0, setting.length))
        refusal = self._tried[smallest].refusal
        assert refusal is not None
        raise DoesNotFitError(f"No setting fits. {refusal.message}", refusal.fix, code=refusal.code)


def last_that(holds: Callable[[int], bool], count: int, first: int) -> int:
    """The last index below `count` for which something holds that holds up to a point, or -1. It starts at `first`."""
    low, high, stride = -1, count, 16
    at = min(first, count - 1)
    while high - low > 1:
        low, high = (at, high) if holds(at) else (low, at)
        at = min(low + stride, count - 1) if high == count else max(high - stride, 0) if low < 0 else (low + high) // 2
        if low < 0 and at == 0 and high > 2:
            at = high // 2
    return low


def _too_large(whole: Program) -> Finding | None:
    for program, op, _ in whole.all_ops():
        for tensor in (program.tensors[output] for output in op.outputs):
            if math.prod(tensor.shape) > MAX_ELEMENTS:
                message = f"{tensor.name} would have over 2^31 elements, which many GPU kernels cannot index."
                return DoesNotFitError(message, "Take a smaller batch or shorter sequences.").finding
    return None


def meshes_for(given: Setting, model: meshes.Model, cards: int) -> Iterator[Setting]:
    """Each way to split the batch and the model over as many cards as can be. What does not divide stays whole."""
    data_axis = model.layout.get("batch")
    model_axis = next((model.layout[name] for name in MODEL_DIMENSIONS if name in model.layout), None)
    for count in range(cards, 0, -1):
        found = False
        for replicas in (n for n in range(count, 0, -1) if count % n == 0):
            axes = [(axis, size) for axis, size in ((data_axis, replicas), (model_axis, count // replicas)) if size > 1]
            shape = tuple((axis, size) for axis, size in axes if axis)
            layout = {
                name: axis
                for name, axis in model.layout.items()
                if not any(size % dict(shape).get(axis, 1) for size in model.sizes.get(name, ()))
            }
            used = {axis for name, axis in layout.items() if model.sizes.get(name) or name == "batch"}
            if len(dict(shape)) == len(axes) and used >= dict(shape).keys() and (replicas == 1 or "batch" in layout):
                found = True
                yield dataclasses.replace(given, mesh=shape, layout=tuple(layout.items()))
        if found:
            return


def _with_less_traffic(best: Setting) -> Iterator[Setting]:
    """Each dimension that is split costs sums across cards. So one at a time is kept whole."""
    layout, axes = dict(best.layout or ()), dict(best.mesh or ())
    split = [name for name in MODEL_DIMENSIONS if layout.get(name) in axes]
    for whole in split if len(split) > 1 else ():
        yield dataclasses.replace(best, layout=tuple(pair for pair in layout.items() if pair[0] != whole))
