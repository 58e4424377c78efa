"""Measures the cards of this machine. It opens them, so it runs in a forked process."""

from __future__ import annotations

import re

import tensorflow.compat.v1 as tf

from mtflms.devices import cards, probes, ranks
from mtflms.errors import ConfigError
from mtflms.tune.machine import Machine


def card_sizes() -> list[int]:
    return [card.limit_bytes for card in cards.open_cards("", tf.ConfigProto())]


def measure(count: int | None) -> Machine:
    """The first `count` cards, or all of them."""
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
    return Machine(
        title, card_bytes, {"float32": slowest}, peer, len(used), is_here=True, is_emulated=used[0].is_emulated
    )
