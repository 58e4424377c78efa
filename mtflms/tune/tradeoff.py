"""A search's Result: as a table, a plot and advice, as JSON, and as a Gin file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mtflms.findings import Finding
from mtflms.tune import answers
from mtflms.tune.command import Knobs, Setting
from mtflms.tune.forecast import Forecast
from mtflms.tune.machine import Machine
from mtflms.tune.search import Result
from mtflms.units import format_size

_BAR_WIDTH = 40


def text(result: Result, machine: Machine) -> str:
    tried = sorted(result.tried, key=lambda forecast: _order(forecast.setting))
    measured = " Measured times are emulated." * bool(result.measured and machine.is_emulated)
    title = f"Predicted for {answers.machine_text(machine)}.{measured}"
    parts = ([title], _table(result, tried), _plot(result, tried), _advice(result))
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in parts)))


def _order(setting: Setting) -> tuple[Any, ...]:
    return answers.mesh_text(setting), setting.batch or 0, setting.length, setting.microbatch or 0


def _labels(result: Result, setting: Setting) -> dict[str, str]:
    """What tells the rows apart."""
    labels = {"mesh": answers.mesh_text(setting)} if any(own.setting.mesh for own in result.tried) else {}
    if result.goal == "length":
        return labels | {"length": answers.lengths_text(setting)}
    if result.goal == "speed" and setting.microbatch:
        return labels | {"microbatch": f"{setting.microbatches} x {setting.microbatch}"}
    return labels | {"batch": str(setting.batch or "its own")}


def _table(result: Result, tried: Sequence[Forecast]) -> Iterator[str]:
    rows = []
    for forecast in tried:
        figures = {
            "examples/s": answers.rate_text(forecast.examples_per_second),
            "slowdown": f"{forecast.slowdown:.2f}",
            "to host": format_size(forecast.moved_bytes),
            "recomputed": format_size(forecast.recomputed_bytes),
            "host memory": format_size(forecast.host_bytes),
        }
        if any(own.traffic_seconds for own in tried):
            figures["between cards"] = f"{forecast.traffic_seconds / forecast.seconds:.0%}"
        if result.measured:
            figures["measured/s"] = _measured_text(result, forecast.setting)
        if forecast.refusal:
            figures = dict.fromkeys(figures, "") | {"examples/s": answers.outcome_text(forecast)}
        rows.append({"": "*" * (forecast is result.best), **_labels(result, forecast.setting), **figures})
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    for row in ({name: name for name in widths}, *rows):
        yield "  ".join(row[name].rjust(width) for name, width in widths.items()).rstrip()


def _measured_text(result: Result, setting: Setting) -> str:
    outcome = result.measured.get(setting)
    if isinstance(outcome, Finding):
        return f"failed: {outcome.code}"
    return answers.rate_text((setting.batch or 0) / outcome) if outcome else ""


def _plot(result: Result, tried: Sequence[Forecast]) -> Iterator[str]:
    """Each bar is as long as the speed would be with all the room there is. Its solid part is what is left."""
    fitting = [forecast for forecast in tried if not forecast.refusal]
    if len(fitting) < 2:
        return
    unit = "tokens" if result.goal == "length" else "examples"
    work = {own: own.setting.length if result.goal == "length" else own.setting.batch or 1 for own in fitting}
    scale = _BAR_WIDTH / max(work[own] / own.stock_seconds for own in fitting)
    labels = {own: "  ".join(_labels(result, own.setting).values()) for own in fitting}
    yield f"{unit} a second (#), and what swapping and recomputing take off that (.)"
    for own in fitting:
        kept, whole = (round(scale * work[own] / seconds) for seconds in (own.seconds, own.stock_seconds))
        label = labels[own].rjust(max(map(len, labels.values())))
        yield f"{'*' if own is result.best else ' '}  {label} |{('#' * kept).ljust(whole, '.')}"


def _advice(result: Result) -> Iterator[str]:
    best, stock = result.best, result.stock
    yield f"Best: {answers.setting_text(best.setting)}: {answers.outcome_text(best)}, slowdown {best.slowdown:.2f}."
    given = next((own for own in result.tried if own.setting == result.given), None)
    if result.goal == "speed" and given and given is not best and given.seconds > best.seconds:
        gain = f"is {given.seconds / best.seconds:.2f} times as fast as" if not given.refusal else "fits, unlike"
        yield f"It {gain} the command's own setting."
    if rival := outdone_swapping(result):
        more = "more " * bool(best.moved_bytes)
        yield (
            f"A smaller microbatch beats {more}swapping here: {rival.setting.microbatch} at once would move "
            f"{format_size(rival.moved_bytes)} and recompute {format_size(rival.recomputed_bytes)} in each step, "
            f"and take {rival.seconds / best.seconds:.2f} times as long."
        )
    if result.goal == "speed" and not best.setting.microbatch:
        yield "This program has no microbatches, so at a fixed batch there is nothing to choose. Try --goal batch."
    if result.goal != "speed" and stock is None:
        yield "Without mtflms, nothing fits."
    if result.goal == "length" and stock:
        yield f"Without mtflms, the longest is {answers.lengths_text(stock.setting)}."
    if result.goal == "batch" and stock:
        yield (
            f"Without mtflms, the largest batch is {stock.setting.batch}. This is "
            f"{(best.setting.batch or 0) / (stock.setting.batch or 1):.1f} times that, at "
            f"{stock.examples_per_second / best.examples_per_second:.2f} times its time for each example."
        )
    if result.goal == "batch" and best.setting.microbatch:
        yield "That is in one piece. In microbatches any batch fits, often faster: try it with --goal speed."


def outdone_swapping(result: Result) -> Forecast | None:
    """The next larger microbatch that fits, if it is slower than the pick because of what it has to move."""
    best = result.best
    larger = [
        own
        for own in result.tried
        if dataclasses.replace(own.setting, microbatch=best.setting.microbatch) == best.setting
        and (own.setting.microbatch or 0) > (best.setting.microbatch or 0)
        and not own.refusal
        and own.seconds > best.seconds
        and own.moved_bytes + own.recomputed_bytes > best.moved_bytes + best.recomputed_bytes
    ]
    return min(larger, key=lambda own: own.setting.microbatch or 0, default=None)


def plain(result: Result, knobs: Knobs) -> dict[str, Any]:
    """What `--json` prints."""

    def row(forecast: Forecast) -> dict[str, Any]:
        measured = result.measured.get(forecast.setting)
        figures = {
            "step_seconds": forecast.seconds,
            "slowdown": forecast.slowdown,
            "traffic_seconds": forecast.traffic_seconds,
            "to_host_bytes": forecast.moved_bytes,
            "recomputed_bytes": forecast.recomputed_bytes,
            "host_bytes": forecast.host_bytes,
        }
        return {
            "setting": answers.plain_setting(forecast.setting),
            "fits": forecast.refusal is None,
            **(dict.fromkeys(figures) if forecast.refusal else figures),
            "measured_seconds": None if isinstance(measured, Finding) else measured,
        }

    return {
        "goal": result.goal,
        "best": row(result.best),
        "stock": result.stock and row(result.stock),
        "tried": [row(forecast) for forecast in result.tried],
        "advice": list(_advice(result)),
        "flags": knobs.flags(result.best.setting),
    }


def settings_file(result: Result, knobs: Knobs, machine: Machine) -> str:
    """A Gin file, or for a program that takes flags, a file for absl's --flagfile."""
    setting = result.best.setting
    lines = (
        [f"{name} = {value!r}" for name, value in setting.bindings().items()] if knobs.model else knobs.flags(setting)
    )
    header = [
        f"# From `mtflms tune --goal {result.goal}`, for {answers.machine_text(machine)}.",
        f"# {answers.setting_text(setting)}",
    ]
    return "\n".join([*header, "", *lines, ""])
