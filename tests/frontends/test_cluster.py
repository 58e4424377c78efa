"""A Mesh TF transformer on a `model:2` mesh over two processes, with a card in each."""

import sys

import pytest

from mtflms.units import MIB
from tests import loopback, processes
from tests.frontends.cluster import CARD_MIB

pytestmark = pytest.mark.skipif(not loopback.is_possible(), reason="it needs `unshare --net --map-root-user`")
CARDS = [f"/job:worker/replica:0/task:{task}/device:GPU:0" for task in (0, 1)]


@pytest.fixture(scope="module")
def found():
    return processes.run(loopback.isolated(sys.executable, "-m", "tests.frontends.cluster", "0", "{}")).answer


def test_it_trains_as_stock_does_on_half_of_its_peak(found):
    assert found["ours"]["results"] == pytest.approx(found["stock"]["results"], rel=1e-5)
    for ours, stock in zip(found["ours"]["cards"], found["stock"]["cards"], strict=True):
        assert 0 < ours["peak_bytes"] <= ours["limit_bytes"] == CARD_MIB * MIB <= stock["peak_bytes"] / 2
        assert ours["memory_wait_ns"] == 0


def test_each_task_swaps_to_its_own_host(found):
    assert {tuple(pair) for pair in found["swapping"]["copies"]} == {(card, card) for card in CARDS}


def test_the_network_carries_what_it_does_for_stock(found):
    swapped_bytes = min(device["to_host_bytes"] for device in found["swapping"]["report"]["devices"])
    extra_bytes = found["swapping"]["network_bytes"] - found["stock"]["network_bytes"]
    assert found["stock"]["network_bytes"] > MIB
    assert abs(extra_bytes) < swapped_bytes / 10


def test_the_report_knows_each_tasks_card(found):
    report = found["ours"]["report"]
    assert (report["placement"]["verdict"], report["placement"]["basis"], report["findings"]) == ("ok", "step", [])
    assert [(d["name"], d["emulated"], d["budget_bytes"]) for d in report["devices"]] == [
        (card, True, CARD_MIB * MIB) for card in CARDS
    ]


def test_two_tasks_on_one_machine_share_its_memory(found):
    assert found["ours"]["report"]["host_budget_bytes"] == pytest.approx(
        0.95 * min(found["free_bytes"]) / 2, abs=400 * MIB
    )
    assert len(set(found["machines"])) == 1
    assert found["process_ids"][0] != found["process_ids"][1]


def test_a_host_that_is_too_small_is_named(found):
    assert found["short_host"]["code"] == "host_does_not_fit"
    assert "host memory in /job:worker/replica:0/task:0" in found["short_host"]["message"]


def test_a_task_with_no_card_is_named(found):
    assert found["no_card"]["code"] == "mesh_device_missing"
    assert "no card in /job:worker/replica:0/task:2" in found["no_card"]["message"]
    assert str(CARDS[::-1]) in found["no_card"]["fix"]  # The task that the session went to comes first.


def test_rewrite_says_that_a_cluster_needs_the_hook(found):
    assert "SwapHook" in found["rewrite"]["fix"]
