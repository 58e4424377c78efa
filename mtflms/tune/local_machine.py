"""Measures the cards of this machine. It opens them, so it runs in a forked process."""

from __future__ import annotations

import dataclasses
import re

import tensorflow.compat.v1 as tf

from mtflms.devices import calibration, cards, probes, ranks
from mtflms.errors import ConfigError
from mtflms.planner.costs import Costs
from mtflms.planner.program import Work
from mtflms.tune.machine import FORMATS, Machine


def card_sizes() -> list[int]:
    return [card.limit_bytes for card in cards.open_cards("", tf.ConfigProto())]


def measure(count: int | None, recorded: bool) -> Machine:
    """The first `count` cards, or all of them. With `recorded`, the times of ops that earlier runs have timed count."""
    config = tf.ConfigProto(allow_soft_placement=True)
    found = cards.open_cards("", config)
    if not found:
        raise ConfigError(
            "TensorFlow finds no card here to plan for.",
            "Name one, before any `t5` or `run`: --card v100-16g or --card 12GiB. "
            "If there should be one, run `mtflms doctor`.",
        )
    if count and count > len(found):
        raise ConfigError(f"--cards is {count}, but this machine has {len(found)}.", "Name the card too, with --card.")
    used = found[:count]
    card_bytes = min(card.limit_bytes for card in used)
    costs = ranks.costs_of(used, None, cards.Session("", config), card_bytes)
    peer = costs[0].link.to_card_bytes_per_second
    if len(used) > 1:
        peer = probes.measure_peer_link("", config, used[0].name, used[1].name, card_bytes)
    model = re.search(r"name: ([^,]+)", used[0].description)
    title = "software card" if used[0].is_emulated else model[1] if model else "local card"
    slowest = max(costs, key=lambda own: own.roofline.unit_seconds["matmul"])
    timed, rows = calibration.recorded_times(used[0]) if recorded else {}, 256 if used[0].is_emulated else 1 << 17
    flop_seconds = {own: probes.measure_matmul("", config, used[0].name, card_bytes, own, rows) for own in FORMATS}

    launch = max(slowest.roofline.launch_seconds, probes.measure_mixed_launch("", config, used[0].name))

    def in_format(dtype: str) -> Costs:
        ratio, units = flop_seconds[dtype] / flop_seconds["float32"], slowest.roofline.unit_seconds
        units = {kind: seconds * (ratio if Work(kind).is_heavy else 1) for kind, seconds in units.items()}
        return Costs(
            dataclasses.replace(slowest.roofline, launch_seconds=launch, unit_seconds=units, timed=timed), slowest.link
        )

    by_format = {dtype: in_format(dtype) for dtype in FORMATS}
    return Machine(title, card_bytes, by_format, peer, len(used), is_here=True, is_emulated=used[0].is_emulated)
