"""Fills in a Report's Device from a Program and its Plan."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from mtflms.planner.bound import Bound, lower_bound
from mtflms.planner.costs import Roofline
from mtflms.planner.estimates import Profile, stock_profile
from mtflms.planner.planner import Plan
from mtflms.planner.program import HOST, NONE, RECEIVE, Op, Program
from mtflms.planner.timeline import activation_peak
from mtflms.report.model import Device, Saving, Span, TensorRow, Timing
from mtflms.report.scopes import layer_of

_CURVE_POINTS = 2000
_SHOWN_TRIPS = 32
_KINDS: dict[str, Literal["variable", "activation"]] = {
    "variable": "variable",
    "stack": "activation",
    "open stack": "activation",
}
_AVOIDED = "the step does without it, or makes it a slice at a time"
_OF_A_PASS = re.compile(r"/mtflms_\d+")
_ROW_SHARE = 1 / 4096  # A tensor gets a row if it is at least this share of the unswapped peak.


def describe_stock(
    device: Device, program: Program, card: int, roofline: Roofline, dimensions: Mapping[str, str]
) -> Device:
    """The step as it is. Every tensor is kept."""
    profile = stock_profile(program, card, roofline)
    rows = tuple(
        TensorRow(
            tensor.name,
            layer_of(tensor.name),
            _KINDS.get(tensor.role, "activation" if buffer in at_peak else "temporary"),
            tensor.dtype,
            tensor.shape,
            dimensions.get(tensor.name, ""),
            tensor.bytes,
            "kept",
            tensor.stays_because or "nothing needs its room",
            at_unswapped_peak=(alive := buffer in at_peak or tensor.role != "value"),
            at_planned_peak=alive,
        )
        for own, at_peak in _programs(program, card, roofline, profile)
        for buffer, tensor in own.buffers_on(card)
        if tensor.bytes >= _ROW_SHARE * profile.peak_bytes
    )
    return dataclasses.replace(
        device,
        resident_bytes=program.lasting_bytes(card),
        unswapped_peak_bytes=profile.peak_bytes,
        unswapped_curve=_curve(profile.clock[:-1], profile.usage, profile.clock[-1]),
        tensors=rows,
    )


def beside_stock(device: Device, stock: Device, passes: tuple[Saving, ...]) -> Device:
    """For a step that passes have changed. What the Device says of the step without mtflms becomes true of stock's."""
    own = defaultdict(list)
    for row in device.tensors:
        own[_OF_A_PASS.sub("", row.name), row.bytes].append(dataclasses.replace(row, at_unswapped_peak=False))
    rows = []
    for row in stock.tensors:
        avoided = dataclasses.replace(row, action="avoided", reason=_AVOIDED, at_planned_peak=False)
        now = same.pop(0) if (same := own[row.name, row.bytes]) else avoided
        changes = {name: getattr(now, name) for name in ("kind", "action", "reason", "at_planned_peak")}
        rows.append(dataclasses.replace(row, **changes))
    saved_seconds = sum(saving.seconds for saving in passes)
    return dataclasses.replace(
        device,
        unswapped_peak_bytes=stock.unswapped_peak_bytes,
        unswapped_curve=stock.unswapped_curve,
        tensors=(*rows, *(row for left in own.values() for row in left)),
        timing=device.timing and dataclasses.replace(device.timing, saved_seconds=saved_seconds),
        passes=passes,
    )


def _programs(
    program: Program, card: int, roofline: Roofline, profile: Profile | None
) -> Iterator[tuple[Program, frozenset[int]]]:
    """Each Program, loops' bodies included, with its buffers that are alive at the peak."""
    running = program.ops[profile.peak_op] if profile else None
    yield program, profile.at_peak - _counted_in_body(program, running) if profile and running else frozenset()
    for op in program.ops:
        if op.loop:
            inner = stock_profile(op.loop.body, card, roofline) if op is running else None
            yield from _programs(op.loop.body, card, roofline, inner)


def _counted_in_body(program: Program, op: Op) -> set[int]:
    """While a loop runs, what it carries and what it makes of that are buffers of its body."""
    return {*op.outputs, *(program.buffer_of[op.inputs[at]] for at in op.loop.carried)} if op.loop else set()


def describe_plan(device: Device, plan: Plan, card: int, state_bytes: int = 0) -> Device:
    """Adds the plan to a Device that `describe_stock` has filled in."""
    own = plan.cards[card]
    traffic = plan.traffic(card)
    changes: dict[str, dict[str, Any]] = {}
    _collect(plan, card, 1, True, changes)
    for tensor in plan.program.tensors:
        if tensor.role == "variable" and tensor.card == HOST:
            reason = "the card cannot keep all of the state, so it lives on the host and is loaded for each use"
            is_loaded = changes.get(tensor.name, {}).get("at_planned_peak", False)
            changes[tensor.name] = {"action": "streamed", "reason": reason, "at_planned_peak": is_loaded}
        elif tensor.is_a_stack and tensor.card == HOST:
            reason = "a loop keeps it from each iteration, and it waits on the host"
            changes[tensor.name] = {"action": "swapped", "reason": reason, "at_planned_peak": False}
    times, usage = _usage_over_time(plan, card)
    bound, link = _bound(plan, card), own.room.costs.link
    return dataclasses.replace(
        device,
        predicted_peak_bytes=int(usage.max()),
        to_host_bytes=traffic.to_host_bytes,
        to_device_bytes=traffic.to_card_bytes,
        recomputed_bytes=traffic.recomputed_bytes,
        host_state_bytes=state_bytes,
        host_peak_bytes=state_bytes + plan.host_bytes(card),
        timing=Timing(
            own.stock.seconds,
            own.simulation.seconds,
            own.stock.seconds + bound.extra_seconds,
            bound.by,
            link.to_host_bytes_per_second,
            link.to_card_bytes_per_second,
            link.source,
            _recompute_seconds(plan, card),
            timed_share(plan.program, card, own.room.costs.roofline),
        ),
        planned_curve=_curve(times, usage, own.simulation.seconds),
        tensors=tuple(
            dataclasses.replace(row, **changes[row.name]) if row.name in changes else row for row in device.tensors
        ),
        spans=tuple(_spans(plan, card, 0.0)),
    )


def _recompute_seconds(plan: Plan, card: int) -> float:
    own = plan.cards[card]
    seconds = own.schedule.timeline.seconds - own.stock.seconds
    for op, body in plan.loops.items():  # A loop's step has all that its body adds.
        added = body.cards[card].simulation.seconds - body.cards[card].stock.seconds
        seconds -= plan.trips(op) * (added - _recompute_seconds(body, card))
    return max(0.0, seconds)


def timed_share(program: Program, card: int, roofline: Roofline) -> float:
    ops = [(op.work.call, trips * roofline.seconds(op.work)) for _, op, trips in program.all_ops() if op.card == card]
    return sum(seconds for call, seconds in ops if call in roofline.timed) / (sum(seconds for _, seconds in ops) or 1)


def _bound(plan: Plan, card: int) -> Bound:
    own = plan.cards[card]
    bounds = [] if plan.loops else [lower_bound(own.stock, own.room)]
    for index, inner in plan.loops.items():
        extra, by = _bound(inner, card)
        bounds.append(Bound(extra * plan.trips(index), by))
    return max(bounds, key=lambda bound: bound.extra_seconds)


def _collect(plan: Plan, card: int, trips: int, holds_peak: bool, changes: dict[str, Any]) -> None:
    own, program = plan.cards[card], plan.program
    schedule, size = own.schedule, own.schedule.timeline.size
    steps = schedule.timeline.steps
    repeated = {buffer: step.seconds for step in steps if step.again for buffer in step.makes}
    loaded = Counter(load.buffer for load in schedule.loads)

    peak, split = int(schedule.usage.argmax()), activation_peak(own.stock)
    made = {buffer: at for at, step in enumerate(own.stock.steps) for buffer in step.makes + step.arrives}
    last_read = {buffer: at for at, step in enumerate(own.stock.steps) for buffer in step.reads + step.holds}
    on_card = _on_card_at(plan, card, peak) if holds_peak else set()
    if steps[peak].op in plan.loops:
        on_card -= _counted_in_body(program, program.ops[steps[peak].op])
    names_on_card = {program.tensors[buffer].name for buffer in on_card if buffer >= 0}  # A copy has its source's name.
    trains = any(step.writes for step in steps) or trips > 1
    for buffer in (buffer for buffer in size if buffer >= 0):
        tensor = program.tensors[buffer]
        first, last = made.get(buffer, 0), last_read.get(buffer, 0)
        kind = "activation" if first <= split < last else "gradient" if first > split and trains else "temporary"
        action: Literal["kept", "swapped", "recomputed", "streamed"] = "kept"
        reason = tensor.stays_because or ("there is room for it" if last - first > 1 else "it is used at once")
        if buffer in schedule.timeline.on_host:
            action, reason = "streamed", f"it lives on the host, and is loaded {_times(loaded[buffer])} a step"
        elif buffer in repeated:
            action, reason = (
                "recomputed",
                f"making it again (predicted {repeated[buffer] * 1e3:.2g} ms) is the cheapest way to free its room",
            )
        elif loaded[buffer]:
            action, reason = "swapped", f"it is idle when its room is needed; loaded back {_times(loaded[buffer])}"
        if program.ops[tensor.op].type != RECEIVE or action != "kept":
            changes[tensor.name] = {
                "kind": kind,
                "action": action,
                "reason": reason,
                "at_planned_peak": tensor.name in names_on_card,
            }
    for index, inner in plan.loops.items():
        _collect(inner, card, trips * plan.trips(index), holds_peak and steps[peak].op == index, changes)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _on_card_at(plan: Plan, card: int, position: int) -> set[int]:
    """The buffers whose next use, from `position` on, is not preceded by a load or a repeat that is still to come."""
    schedule = plan.cards[card].schedule
    steps = schedule.timeline.steps
    later = {(load.buffer, load.use) for load in schedule.loads if load.start > position}
    alive: dict[int, bool] = dict.fromkeys(steps[position].makes, True)
    for at, step in enumerate(steps[position:], start=position):
        for buffer in step.makes + (step.arrives if at > position else ()):
            alive.setdefault(buffer, False)
        for buffer in step.reads + step.holds:
            alive.setdefault(buffer, (buffer, at) not in later)
    leaving = {own.buffer for own in schedule.sends if own.made <= position and not 0 <= own.fence <= position}
    return leaving | {buffer for buffer, is_alive in alive.items() if is_alive}


def _usage_over_time(plan: Plan, card: int) -> tuple[np.ndarray, np.ndarray]:
    own = plan.cards[card]
    times = [np.array([interval.start_seconds for interval in own.simulation.steps])]
    usage = [own.schedule.usage.copy()]
    for at, step in enumerate(own.schedule.timeline.steps):
        if step.op in plan.loops:
            inner_times, inner_usage = _usage_over_time(plan.loops[step.op], card)
            shown = min(plan.trips(step.op), _SHOWN_TRIPS)
            stretch = step.seconds / shown / (plan.loops[step.op].cards[card].simulation.seconds or 1)
            times += [times[0][at] + step.seconds * trip / shown + stretch * inner_times for trip in range(shown)]
            outside = usage[0][at] - plan.loops[step.op].cards[card].peak_bytes
            usage[0][at] = outside + inner_usage.max()
            usage += [outside + inner_usage] * shown
    order = np.argsort(np.concatenate(times), kind="stable")
    return np.concatenate(times)[order], np.concatenate(usage)[order]


def _curve(times: np.ndarray, usage: np.ndarray, seconds: float) -> tuple[tuple[float, int], ...]:
    """Keeps the highest point of each short stretch of the step."""
    shares = times / (seconds or 1)
    _, starts = np.unique((shares * _CURVE_POINTS).astype(int), return_index=True)
    points = zip(shares[starts].round(5).tolist(), np.maximum.reduceat(usage, starts).tolist(), strict=True)
    return (*points, (1.0, int(usage[-1])))


def _spans(plan: Plan, card: int, offset: float) -> Iterator[Span]:
    """A loop shows its first iteration."""
    own, program = plan.cards[card], plan.program
    for step, (start, end) in zip(own.schedule.timeline.steps, own.simulation.steps, strict=True):
        if step.op in plan.loops:
            yield from _spans(plan.loops[step.op], card, offset + start)
            start += plan.loops[step.op].cards[card].simulation.seconds
        if step.op != NONE and end > start:
            yield Span(program.ops[step.op].name, "compute", offset + start, end - start, step.again)
    for send, (start, end) in zip(own.schedule.sends, own.simulation.sends, strict=True):
        yield Span(program.tensors[send.buffer].name, "to_host", offset + start, end - start)
    for load, (start, end) in zip(own.schedule.loads, own.simulation.loads, strict=True):
        yield Span(program.tensors[load.buffer].name, "to_device", offset + start, end - start)
