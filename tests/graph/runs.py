"""What a run in a child hands back, and what every run within a budget must show."""

import dataclasses

import pytest

from mtflms import softgpu
from mtflms.units import MIB

BUDGET_BYTES = 16 * MIB
CARDS = "16MiB,256MiB"  # Ours runs on the first, and stock on the second.
SMALL, LARGE = "0", "1"
STEPS = 5


def summary(report):
    """A Report without its long lists."""
    devices = [
        dataclasses.replace(d, unswapped_curve=(), planned_curve=(), tensors=(), spans=()) for d in report.devices
    ]
    placement = dataclasses.replace(report.placement, work=())
    return dataclasses.asdict(dataclasses.replace(report, devices=tuple(devices), placement=placement, command=()))


def counters(cards):
    return [softgpu.stats(int(card))._asdict() for card in cards.split(",")]


def alarms(report):
    return [finding["code"] for finding in report["findings"] if finding["severity"] != "harmless"]


class FitsAndAgrees:
    """Give it a `pair` fixture: stock's run and ours, each with `results` and `cards`, and ours with a `report`."""

    def test_the_results_are_those_of_stock(self, pair):
        assert pair["ours"]["results"] == pytest.approx(pair["stock"]["results"], rel=1e-4)

    def test_it_fits_where_stock_would_not(self, pair):
        for ours, stock in zip(pair["ours"]["cards"], pair["stock"]["cards"], strict=True):
            assert 0 < ours["peak_bytes"] <= BUDGET_BYTES < stock["peak_bytes"]

    def test_nothing_waits_for_memory(self, pair):
        assert {card["memory_wait_ns"] for card in pair["ours"]["cards"]} == {0}

    def test_tensors_move_or_are_recomputed(self, pair):
        report = pair["ours"]["report"]
        if report["mode"] != "train":
            assert report["action"] in ("rewritten", "ordered")
            return
        for device, card in zip(report["devices"], pair["ours"]["cards"], strict=True):
            assert device["to_host_bytes"] + device["recomputed_bytes"] > 0
            assert card["to_host_bytes"] >= device["to_host_bytes"]

    def test_a_real_step_is_checked_and_raises_no_alarm(self, pair):
        report = pair["ours"]["report"]
        assert (report["placement"]["verdict"], report["placement"]["basis"], report["findings"]) == ("ok", "step", [])

    def test_the_reported_peak_is_the_allocators(self, pair):
        for device, card in zip(pair["ours"]["report"]["devices"], pair["ours"]["cards"], strict=True):
            assert card["peak_bytes"] / 2 < device["measured_peak_bytes"] <= BUDGET_BYTES
