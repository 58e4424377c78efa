"""The second of two ranks on a machine, as far as that needs no Horovod. tests/horovod has the real thing."""

import os
import re
import threading
import types
from pathlib import Path
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import mtflms
from mtflms import softgpu
from mtflms.devices import host_memory, ranks
from mtflms.devices.cards import Card
from mtflms.graph.nodes import needed_by
from mtflms.graph.read import loops
from mtflms.planner.costs import ASSUMED_LINK
from mtflms.runtime import journal
from mtflms.runtime.job import Job
from mtflms.units import MIB
from tests import processes
from tests.graph import models, runs
from tests.graph.child import Child, refusal

SECOND_RANK = {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2", "HOROVOD_LOCAL_RANK": "1", "HOROVOD_LOCAL_SIZE": "2"}
OWN = "1"
child = Child("256MiB,16MiB", SECOND_RANK)


@child.case
def trained():
    """It comes first, while no card is open."""
    model = mtflms.wrap_estimator(models.estimator("run", OWN))
    free_bytes = host_memory._free_ram("", b"", "/job:localhost/replica:0/task:0")[1]
    model.train(lambda: models.batches().map(lambda batch: batch), steps=1)
    return {
        "opened": [card for card in (0, 1) if softgpu.stats(card)],
        "files": sorted(path.name for path in Path("run/mtflms").glob("report*")),
        "host_share": journal.latest().host_budget_bytes / free_bytes,
        "alarms": runs.alarms(runs.summary(journal.latest())),
    }


def test_an_input_pipeline_opens_only_the_card_that_the_estimator_pins(trained):
    assert (trained["opened"], trained["alarms"]) == ([1], [])


def test_a_rank_has_its_own_report_and_its_share_of_the_host(trained):
    assert trained["files"] == ["report.rank1.html", "report.rank1.json"]
    assert trained["host_share"] == pytest.approx(0.95 / 2 - 0.05, abs=0.05)


def test_in_graph_mode_an_input_pipeline_opens_no_card_before_the_session_does():
    code = """
        import tensorflow.compat.v1 as tf
        import mtflms
        from mtflms import softgpu
        opened = lambda: [card for card in (0, 1) if softgpu.stats(card)]
        tf.disable_eager_execution()
        mtflms.SwapHook()
        tf.data.Dataset.range(3).map(lambda number: number + 1)
        early = opened()
        tf.Session(config=tf.ConfigProto(gpu_options={"visible_device_list": "1"}))
        pinned = opened()
        answer([early, pinned, [device.device_type for device in tf.Session().list_devices()].count("GPU")])
    """
    assert processes.run_python(code, cards="8MiB,8MiB", env=SECOND_RANK).answer == [[], [1], 2]


def planned(swap, build=models.mlp, config=None):
    with tf.Graph().as_default():
        return runs.summary(mtflms.rewrite(build(), swap, session_config=config))


@child.case
def links():
    reports = [planned(mtflms.SwapConfig("16MiB", link_bandwidth=speed)) for speed in ("auto", "3GB/s")]
    return [report["devices"][0]["timing"]["to_host_bytes_per_second"] for report in reports]


def test_ranks_divide_the_link_unless_the_user_has_given_a_share(links):
    assert links == [ASSUMED_LINK.to_host_bytes_per_second / 2, 3e9]


@child.case
def unpinned():
    return refusal(planned, mtflms.SwapConfig()), runs.alarms(planned(mtflms.SwapConfig(), config=models.on_cards("")))


def test_a_rank_with_no_card_of_its_own_is_told_how_to_pin_one(unpinned):
    assert unpinned[0]["code"] == "rank_not_pinned"
    assert "visible_device_list" in unpinned[0]["fix"]
    assert unpinned[1] == ["rank_not_pinned"]


def reduced_step():
    """TensorFlow's own allreduce stands where Horovod's would, in a `tf.cond` as that does, and on the card."""

    def allreduce(gradient, key):
        keys = {"group_size": 2, "group_key": 1, "instance_key": key, "ordering_token": []}
        return tf.cond(
            tf.constant(True),
            lambda: tf.raw_ops.CollectiveReduceV2(input=gradient, merge_op="Add", final_op="Div", **keys),
            lambda: gradient,
            name=f"reduce_{key}",
        )

    loss, _ = models.network(models.next_points())
    optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
    pairs = [(allreduce(own, key), variable) for key, (own, variable) in enumerate(optimizer.compute_gradients(loss))]
    return [optimizer.apply_gradients(pairs), loss]


def _key_in(name):
    return int(re.search(r"reduce_(\d+)", name)[1])


@child.cases([1, 2])
def waits(version):
    """For each of two ranks and each allreduce, the allreduces that it waits for in the final graph."""
    found = []
    for budget, link in (("9MiB", "0.1GB/s"), ("20MiB", "20GB/s")):
        with models.behaviour(version), tf.Graph().as_default() as graph:
            mtflms.rewrite(reduced_step(), mtflms.SwapConfig(budget, link_bandwidth=link))
        nodes = Job.of(graph).declared.step.nodes
        ops = sorted((name for name, node in nodes.items() if node.op == "CollectiveReduceV2"), key=_key_in)
        found.append([[ops.index(other) for other in needed_by(nodes, [op]) & {*ops} - {op}] for op in ops])
    return found


def test_on_every_rank_an_allreduce_waits_only_for_those_of_later_layers(waits):
    for rank in waits:
        assert len(rank) == models.LAYERS + 2
        assert all(other > own for own, others in enumerate(rank) for other in others)


def test_small_gradients_are_all_under_way_at_once(waits):
    assert waits == [[[]] * (models.LAYERS + 2)] * 2


@child.case
def fusion():
    resident = [planned(mtflms.SwapConfig("20MiB"), reduced_step)["devices"][0]["resident_bytes"]]
    with mock.patch.object(loops, "FUSED_COLLECTIVES", ("CollectiveReduce",)):
        default = refusal(planned, mtflms.SwapConfig("20MiB"), reduced_step)
        for size, streams in ((4 * MIB, ""), (MIB, "3")):
            with mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD=str(size), HOROVOD_NUM_NCCL_STREAMS=streams):
                resident.append(planned(mtflms.SwapConfig("20MiB"), reduced_step)["devices"][0]["resident_bytes"])
    return resident, default["code"]


def test_a_fusion_buffer_on_the_card_is_counted_for_each_stream(fusion):
    (without, with_one, with_three), code = fusion
    assert (with_one - without, with_three - without, code) == (4 * MIB, 3 * MIB, "does_not_fit")


@child.case
def retries():
    class Peek(tf.train.SessionRunHook):
        def begin(self):
            found.append(Job.of(tf.get_default_graph()).is_wrapped)
            raise StopIteration

    found = []
    for size in ("2", "1"):
        with mock.patch.dict(os.environ, HOROVOD_SIZE=size, HOROVOD_LOCAL_SIZE=size), pytest.raises(StopIteration):
            mtflms.wrap_estimator(models.estimator("run", OWN)).train(models.batches, [Peek()])
    return found


def test_only_a_rank_that_is_alone_may_start_again_after_running_out_of_memory(retries):
    assert retries == [False, True]


@child.case
def other_strategy():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["/gpu:0"])
    config = models.run_config("run", OWN).replace(train_distribute=strategy)
    model = mtflms.wrap_estimator(tf.estimator.Estimator(models.model_fn, config=config))

    def step():
        with strategy.scope():
            weight = tf.get_variable("weight", [8, 8])
        return tf.matmul(weight, weight)

    return refusal(model.train, models.batches, steps=1), refusal(planned, mtflms.SwapConfig("16MiB"), step)


def test_another_strategy_is_refused_by_name_with_what_to_use_instead(other_strategy):
    for error in other_strategy:
        assert (error["type"], error["code"]) == ("ConfigError", "strategy_refused")
        assert "under CentralStorageStrategy," in error["message"]
        assert "Horovod" in error["fix"]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, (1, 1, 0)),
        (SECOND_RANK, (2, 2, 1)),
        (
            {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_SIZE": " 4 ", "OMPI_COMM_WORLD_LOCAL_RANK": "3"},
            (16, 4, 3),
        ),
        ({"HOROVOD_SIZE": "two", "MPI_LOCALNRANKS": "2"}, (2, 2, 0)),
    ],
)
def test_the_launcher_says_where_a_rank_is(variables, place):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert ranks.place() == place


@settings(derandomize=True, max_examples=100)
@given(st.dictionaries(st.sampled_from(sorted(SECOND_RANK)), st.text("0123456789-²٣ x.", max_size=5)))
def test_any_environment_gives_a_place(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        place = ranks.place()
    assert place.size >= place.local_size >= 1


def test_cards_share_a_link_if_they_hang_off_one_root_port(tmp_path):
    devices = tmp_path / "bus"
    devices.mkdir()
    tree = {
        "0000:00:01.0/0000:01:00.0/0000:02:08.0/0000:03:00.0": "0x030200",
        "0000:00:01.0/0000:01:00.0/0000:02:10.0/0000:04:00.0": "0x030000",
        "0000:00:01.0/0000:01:00.0/0000:02:10.0/0000:04:00.1": "0x040300",  # That card's audio.
        "0000:00:02.0/0000:0b:00.0": "0x030200",
        "0000:00:07.0": "0x030200",  # As in a virtual machine.
    }
    for path, kind in tree.items():
        (folder := tmp_path / "pci0000:00" / path).mkdir(parents=True)
        (folder / "vendor").write_text("0x10de\n")
        (folder / "class").write_text(kind + "\n")
        (devices / folder.name).symlink_to(folder)
    found = [
        ranks.cards_on_link(Card("", 0, f"device: 0, name: V100, pci bus id: {bus}, compute capability: 7.0"), devices)
        for bus in ("0000:03:00.0", "0000:04:00.0", "0000:0B:00.0", "0000:00:07.0", "0000:99:00.0")
    ]
    assert found == [2, 2, 1, None, None]


def test_ranks_take_turns_at_the_probes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(ranks, "place", lambda: types.SimpleNamespace(local_size=2))
    events = []

    def second():
        with ranks.in_turn():
            events.append("second")

    with ranks.in_turn():
        (other := threading.Thread(target=second)).start()
        other.join(0.2)
        events.append("first")
    other.join()
    assert events == ["first", "second"]
