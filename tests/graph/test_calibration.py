"""The cache of a card's costs."""

import json
import math
from pathlib import Path
from unittest import mock

import tensorflow.compat.v1 as tf

from mtflms.devices import calibration, cards, probes
from tests.graph import models
from tests.graph.child import Child

child = Child("256MiB")
DAMAGE = {
    "cut short": lambda text: text[: len(text) // 2].encode(),
    "binary": lambda text: b"\xff\x00\xfe" * 99,
    "a figure missing": lambda text: json.dumps(dict(list(json.loads(text).items())[1:])).encode(),
    "not numbers": lambda text: json.dumps(dict.fromkeys(json.loads(text), float("nan"))).encode(),
}


@child.cases(DAMAGE)
def rebuilt(damage):
    config = models.on_cards("0")
    (card,) = cards.open_cards("", config)
    contents = {
        "roofline": json.dumps(dict.fromkeys(("launch", "glance", *probes.KINDS), 1e-12)),
        "link-1": json.dumps({"to_host": 1e9, "to_card": 1e9, "latency": 1e-5}),
    }
    with mock.patch.object(calibration, "cache_dir", Path.cwd):
        paths = {name: calibration._path(name, card) for name in contents}
        for name, path in paths.items():
            path.write_bytes(DAMAGE[damage](contents[name]))
        calibration.roofline_of(card, "", config, card.limit_bytes)
        calibration.link_of([card], "", config, card.limit_bytes)
    return [(json.loads(contents[name]), json.loads(path.read_text())) for name, path in paths.items()]


def test_a_damaged_file_is_measured_and_written_again(rebuilt):
    for before, after in rebuilt:
        assert after.keys() == before.keys()
        assert all(value > 0 for value in after.values())


@child.cases(("busy", "idle"))
def stored(name):
    """What is used of figures whose quick probe was far slower, or far faster, than it is now."""
    config = models.on_cards("0")
    (card,) = cards.open_cards("", config)
    figures = dict.fromkeys(("launch", *probes.KINDS), 1.0) | {"glance": 1e-6 if name == "busy" else 1e-15}
    with mock.patch.object(calibration, "cache_dir", Path.cwd):
        calibration._path("roofline", card).write_text(json.dumps(figures))
        return name, calibration.roofline_of(card, "", config, card.limit_bytes).unit_seconds["matmul"]


def test_figures_are_kept_unless_they_were_taken_on_a_busy_card(stored):
    name, matmul_seconds = stored
    assert (matmul_seconds == 1.0) == (name == "idle")


def test_a_real_card_without_tf32_has_figures_of_its_own(monkeypatch):
    card = cards.Card("/device:GPU:0", 1, "device: 0, name: NVIDIA H100")
    usual = calibration._path("roofline", card)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert calibration._path("roofline", card) != usual


@child.case
def products():
    """For each size of probe: the FLOPs that it claims, those of its products, and their narrowest side."""
    found = []
    for rows in (64, 256, 2048, 8192, 131072):
        with tf.Graph().as_default() as graph:
            kernel, claimed = probes._kernels(rows)["matmul"]
            kernel(tf.placeholder(tf.float32, [rows, 512]))
        (first, *others) = [op for op in graph.get_operations() if op.type == "MatMul"]
        sides = [*first.inputs[0].shape.as_list(), first.outputs[0].shape.as_list()[1]]
        found.append((claimed, 2 * (1 + len(others)) * math.prod(sides), min(sides)))
    return found


def test_a_probe_does_the_arithmetic_that_it_claims(products):
    assert [claimed for claimed, _, _ in products] == [done for _, done, _ in products]


def test_the_probe_of_a_fast_card_is_wide_enough_to_be_bound_by_arithmetic(products):
    assert products[-1][2] >= 1024
