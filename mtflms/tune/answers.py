"""An Answer in words, as JSON and as a page."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from mtflms.placement import mesh as meshes
from mtflms.report import breakdown, document, html, phrases
from mtflms.report.model import Device
from mtflms.tune.command import MODEL_DIMENSIONS, Setting
from mtflms.tune.forecast import Answer, Forecast
from mtflms.tune.machine import Machine
from mtflms.units import format_size

_KINDS = {"variable": "variables", "activation": "activations", "gradient": "gradients", "temporary": "temporaries"}
_STOCK = {True: "fits", False: "does not fit", None: "may fit"}


def machine_text(machine: Machine) -> str:
    cards = f"{machine.cards} x " * (machine.cards > 1) + machine.title
    host = f", {format_size(machine.host_bytes)} of host memory" if machine.host_bytes else ""
    return f"{cards} ({format_size(machine.card_bytes)} for TensorFlow){host}"


def lengths_text(setting: Setting) -> str:
    return " + ".join(str(length) for _, length in setting.lengths or ())


def mesh_text(setting: Setting) -> str:
    """Such as 'model:2 (heads whole)'."""
    axes = dict(setting.mesh or ())
    split = [name for name, axis in setting.layout or () if axis in axes]
    whole = [name for name in MODEL_DIMENSIONS if name not in split]
    note = f" ({', '.join(whole)} whole)" if 0 < len(whole) < len(MODEL_DIMENSIONS) else ""
    return (meshes.Mesh(setting.mesh or ()).shape_text or "one card") + note


def rate_text(examples_per_second: float) -> str:
    return f"{examples_per_second:,.0f}" if examples_per_second >= 100 else f"{examples_per_second:#.3g}"


def outcome_text(forecast: Forecast) -> str:
    if forecast.refusal:
        return "does not fit the host" if forecast.refusal.code == "host_does_not_fit" else "does not fit"
    rate = f", {rate_text(forecast.examples_per_second)} examples a second" * bool(forecast.setting.batch)
    return phrases.duration(forecast.seconds) + rate


def setting_text(setting: Setting) -> str:
    parts = [f"batch {setting.batch}"] * bool(setting.batch) + [f"length {lengths_text(setting)}"] * bool(
        setting.length
    )
    if setting.microbatches > 1:
        parts.append(f"{setting.microbatches} microbatches of {setting.microbatch}")
    if setting.mesh:
        parts.append(f"mesh {mesh_text(setting)}")
    return ", ".join(parts) or "as the command has it"


def rows(answer: Answer) -> Iterator[tuple[str, str]]:
    forecast = answer.forecast
    device = _fullest(answer)
    fill = breakdown.by_kind(device)
    yield "machine", machine_text(answer.machine)
    yield "step", setting_text(forecast.setting)
    overlap = ", and more when its microbatches overlap" * (forecast.setting.microbatches > 1)
    needs = format_size(device.unswapped_peak_bytes or 0)
    yield "without mtflms", f"{_STOCK[answer.stock_fits]}: it needs {needs}{overlap}"
    yield "  which is", _parts(fill.unswapped, device.resident_bytes)
    if answer.lower_bound is None:
        is_off = answer.report.action == "disabled"
        yield "with mtflms", "the same, since the command switches swapping off" if is_off else "does not fit"
    else:
        verdict = "does not fit the host" if forecast.refusal else "fits"
        peak, budget = format_size(device.predicted_peak_bytes or 0), format_size(device.budget_bytes or 0)
        yield "with mtflms", f"{verdict}: it peaks at {peak} of {budget}"
        yield "  which is", _parts(fill.planned, forecast.resident_bytes)
        yield "  moves", phrases.moves(device)
        if device.timing:
            yield "  link", phrases.link(device.timing)
        yield "host memory", f"{format_size(forecast.host_bytes)} for the whole process, saves and restores included"
        yield "slowdown", f"{forecast.slowdown:.2f}x (lower bound {answer.lower_bound:.2f}x)"
        yield "step time", outcome_text(dataclasses.replace(forecast, refusal=None))
        yield "  kernels", phrases.kernels(answer.timed_share)
        if forecast.traffic_seconds:
            yield "  between cards", phrases.duration(forecast.traffic_seconds)
    yield "smallest card", format_size(answer.smallest_card_bytes)


def text(answer: Answer) -> str:
    verdict = "It does not fit." if answer.forecast.refusal else "It fits."
    lines = (f"  {label:17}{value}" for label, value in rows(answer))
    return "\n".join([f"{verdict} All figures are predicted.", *lines])


def plain(answer: Answer) -> dict[str, Any]:
    """What `--json` prints."""
    forecast, is_planned = answer.forecast, answer.lower_bound is not None
    planned = {
        "host_bytes": forecast.host_bytes,
        "slowdown": forecast.slowdown,
        "lower_bound": answer.lower_bound,
        "step_seconds": forecast.seconds,
        "timed_share": answer.timed_share,
        "traffic_seconds": forecast.traffic_seconds,
    }
    return {
        "fits": forecast.refusal is None,
        "stock_fits": answer.stock_fits,
        "stock_bytes": _fullest(answer).unswapped_peak_bytes,
        "card_bytes": answer.machine.card_bytes,
        "smallest_card_bytes": answer.smallest_card_bytes,
        **(planned if is_planned else dict.fromkeys(planned)),
        "setting": plain_setting(forecast.setting),
        "report": document.to_plain(answer.report),
    }


def plain_setting(setting: Setting) -> dict[str, Any]:
    fields = dataclasses.asdict(setting)
    return {name: dict(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def page(answer: Answer) -> str:
    return html.render(answer.report, summary=[(label.strip(), value) for label, value in rows(answer)])


def _fullest(answer: Answer) -> Device:
    return max(answer.report.devices, key=lambda device: device.unswapped_peak_bytes or 0)


def _parts(sizes: dict[str, int], resident_bytes: int) -> str:
    """The report lists only large tensors, but the sum of the variables that stay on the card is known."""
    unlisted = max(0, resident_bytes - sizes["variable"])
    sizes = sizes | {"variable": sizes["variable"] + unlisted, breakdown.REST: max(0, sizes[breakdown.REST] - unlisted)}
    largest_first = sorted(sizes.items(), key=lambda item: -item[1])
    return ", ".join(f"{format_size(size)} {_KINDS.get(kind, 'other tensors')}" for kind, size in largest_first if size)
