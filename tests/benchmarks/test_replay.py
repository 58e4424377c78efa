"""Replays each file in benchmarks/recordings with no card. Of a file's steps it takes the one that is built soonest."""

import copy
import json

import pytest

from tests import processes

RECORDINGS = sorted((processes.ROOT / "benchmarks" / "recordings").glob("*.json"))
each_recording = pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)


def smallest_step(recording):
    return min(recording["steps"].items(), key=lambda item: item[1]["kernels"])


def replay_all():
    from benchmarks import replay

    answers = {}
    for path in RECORDINGS:
        recording = replay.load(path)
        workload, _ = smallest_step(recording)
        slow_ops, slow_link, stale = (copy.deepcopy(recording) for _ in range(3))
        for op in slow_ops["steps"][workload]["ops"].values():
            op["host_seconds"] *= 2
            op["card_seconds"] *= 2
        for way in ("to_host", "to_card"):
            slow_link["link"][f"{way}_bytes_per_second"] /= 100
        stale["steps"][workload]["ops"] = {}
        own = replay.Replay(recording, workload)
        roomy = own.plan(1 << 40)
        half = roomy.peak_bytes // 2
        answers[path.stem] = {
            "roomy": roomy._asdict(),
            "half": own.plan(half)._asdict(),
            "swapping": own.plan(half, recompute=False)._asdict(),
            "slow link": replay.Replay(slow_link, workload).plan(half, recompute=False)._asdict(),
            "slow ops": replay.Replay(slow_ops, workload).plan(1 << 40)._asdict(),
        }
        with pytest.raises(replay.ConfigError, match="Record it again"):
            replay.Replay(stale, workload)
    with pytest.raises(replay.ConfigError, match="not a recording"):
        replay.load(processes.ROOT / "Makefile")
    return answers


@pytest.fixture(scope="module")
def replayed():
    return processes.call(replay_all)


def test_a_recording_is_named_emulated_if_it_is():
    assert RECORDINGS
    for path in RECORDINGS:
        assert path.name.startswith("emulated") == json.loads(path.read_text())["card"]["emulated"], path


@each_recording
def test_the_predicted_step_is_made_of_the_recorded_op_times(path, replayed):
    _, step = smallest_step(json.loads(path.read_text()))
    recorded_seconds = sum(op["count"] * op["card_seconds"] for op in step["ops"].values())
    plans = replayed[path.stem]
    assert plans["slow ops"]["seconds"] - plans["roomy"]["seconds"] == pytest.approx(recorded_seconds, rel=0.1)


@each_recording
def test_half_the_memory_gets_a_plan_that_fits(path, replayed):
    roomy, half = replayed[path.stem]["roomy"], replayed[path.stem]["half"]
    assert half["peak_bytes"] <= roomy["peak_bytes"] / 2
    assert half["to_host_bytes"] + half["recomputed_bytes"] > 0 == roomy["to_host_bytes"] + roomy["recomputed_bytes"]
    assert half["seconds"] > half["stock_seconds"]


@each_recording
def test_a_plan_that_swaps_pays_the_recorded_copy_times(path, replayed):
    least_seconds_a_byte = 1 / json.loads(path.read_text())["link"]["to_host_bytes_per_second"]
    usual, slow = replayed[path.stem]["swapping"], replayed[path.stem]["slow link"]
    assert slow["seconds"] >= 100 * least_seconds_a_byte * slow["to_host_bytes"] > 0
    assert slow["seconds"] > usual["seconds"]
