"""Tries the first card: its room, its link, and one model with and without mtflms."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig
from mtflms.devices import calibration, cards, options, probes
from mtflms.devices.cards import Card
from mtflms.errors import ConfigError, MtflmsError
from mtflms.frontends.rewrite import rewrite
from mtflms.planner.search import MARGIN_SHARE
from mtflms.redaction import redacted
from mtflms.runtime import journal, recovery
from mtflms.runtime.card_checks import require_a_card
from mtflms.selftest import model
from mtflms.units import format_size, size_to_paste

_WARM_UP_STEPS, _STEPS = 2, 7
_SAME_LOSS = 1e-4
_ENOUGH_OVERLAP = 0.5
_NEAR = 1.3


class Check(NamedTuple):
    """A time is never more than a `note`: it depends on what else the machine is doing."""

    name: str
    verdict: Literal["ok", "note", "FAILED"]
    text: str


@dataclass(frozen=True)
class _Run:
    losses: list[float]
    seconds: float
    peak_bytes: int
    resident_bytes: int


def run(claimed_bytes: int | None) -> Iterator[Check]:
    """`claimed_bytes` is the memory that the card should have. By default it is what TensorFlow says."""
    config = options.with_exact_chunks(tf.ConfigProto(allow_soft_placement=True))
    config.gpu_options.visible_device_list = "0" if cards.visible_count() else ""
    config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    found = cards.open_cards("", config)
    if not found:
        require_a_card(PlacementConfig(on_fallback="error"), config)
    card = found[0]
    yield Check("card", "ok", f"{card.description}; {format_size(card.limit_bytes)} for TensorFlow")
    room_bytes = claimed_bytes or card.limit_bytes
    room = _room(card, config, room_bytes)
    yield room
    if room.verdict == "FAILED":
        return
    size = model.largest_size(room_bytes, calibration.roofline_of(card, "", config, room_bytes).unit_seconds["matmul"])
    if size is None:
        raise ConfigError(f"{format_size(room_bytes)} is too small a card for the self-test.", "Give it 64MiB or more.")
    yield from _link(card, config, room_bytes)
    yield from _training(card, config, size)


def _timed(card: Card, text: str) -> str:
    return f"{text} (emulated)" if card.is_emulated else text


def _room(card: Card, config: tf.ConfigProto, room_bytes: int) -> Check:
    wanted_bytes = int(room_bytes * (1 - MARGIN_SHARE))
    held_bytes = probes.measure_room("", config, card.name, wanted_bytes)
    if held_bytes >= wanted_bytes:
        return Check("room", "ok", f"it held {format_size(held_bytes)} at once, all that a plan would ask of it")
    return Check(
        "room",
        "FAILED",
        f"it should have {format_size(room_bytes)}, and held only {format_size(held_bytes)}. See with nvidia-smi "
        f"what else uses it, or train with --gin_param=SwapConfig.budget={size_to_paste(held_bytes)}",
    )


def _link(card: Card, config: tf.ConfigProto, room_bytes: int) -> Iterator[Check]:
    link = probes.measure_link("", config, [card.name], room_bytes)
    speeds = link.to_host_bytes_per_second / 1e9, link.to_card_bytes_per_second / 1e9
    yield Check("link", "ok", _timed(card, "{:.1f} GB/s to the host, {:.1f} GB/s to the card".format(*speeds)))
    share = probes.measure_overlap("", config, card.name, room_bytes, link)
    text = _timed(card, f"{share:.0%} of a copy's time is hidden behind compute")
    yield Check("overlap", "ok" if share >= _ENOUGH_OVERLAP else "note", text)


def _training(card: Card, config: tf.ConfigProto, size: model.Size) -> Iterator[Check]:
    try:
        stock = _train(card, config, size, None)
        budget_bytes = stock.resident_bytes + (stock.peak_bytes - stock.resident_bytes) // 3
        yield Check("stock", "ok", f"{size}: peak {format_size(stock.peak_bytes)}")
        ours = _train(card, config, size, budget_bytes)
    except MtflmsError as error:
        yield Check("training", "FAILED", " ".join(str(error).split()))
        return
    except tf.errors.OpError as error:
        cause = "the card ran out of memory" if recovery.is_card_full(error) else _first_words(error.message)
        yield Check("training", "FAILED", cause)
        return
    report = journal.latest()
    assert report and report.devices[0].timing and report.devices[0].predicted_peak_bytes
    device, timing = report.devices[0], report.devices[0].timing
    yield Check(
        "plan",
        "ok",
        f"{format_size(device.to_host_bytes)} waits on the host, {format_size(device.recomputed_bytes)} is recomputed",
    )
    yield Check(
        "peak",
        "ok" if ours.peak_bytes <= budget_bytes else "FAILED",
        f"{format_size(ours.peak_bytes)}; the budget is {format_size(budget_bytes)}, "
        f"and {format_size(report.devices[0].predicted_peak_bytes)} was predicted",
    )
    gap = float(np.max(np.abs(np.subtract(ours.losses, stock.losses)) / np.abs(stock.losses)))
    yield Check("results", "ok" if gap <= _SAME_LOSS else "FAILED", f"{_STEPS} losses are within {gap:.0e} of stock's")
    slowdown, predicted = ours.seconds / stock.seconds, timing.predicted_seconds / timing.stock_seconds
    text = _timed(card, f"{slowdown:.2f}: {1e3 * ours.seconds:.0f} ms a step against {1e3 * stock.seconds:.0f} ms")
    text += f"; {predicted:.2f} and {1e3 * timing.predicted_seconds:.0f} ms were predicted"
    yield Check("slowdown", "ok" if slowdown <= _NEAR * predicted else "note", text)


def _first_words(text: str) -> str:
    return redacted(" ".join(text.split()))[:400]


def _train(card: Card, config: tf.ConfigProto, size: model.Size, budget_bytes: int | None) -> _Run:
    graph, fetches, initializer = model.build(size)
    if budget_bytes:
        rewrite(fetches, SwapConfig(budget=budget_bytes), session_config=config)
    meter, losses, seconds = cards.PeakMeter(config), [], []
    taken_bytes = meter.in_use_bytes(card)
    with tf.Session(graph=graph, config=config) as session:
        session.run(initializer)
        meter.reset(card)
        for _ in range(_STEPS):
            start = time.perf_counter()
            losses.append(float(session.run(fetches)[1]))
            seconds.append(time.perf_counter() - start)
        sizes = meter.peak_bytes(card) - taken_bytes, meter.in_use_bytes(card) - taken_bytes
    return _Run(losses, min(seconds[_WARM_UP_STEPS:]), *sizes)
