"""`mtflms plan` and `mtflms tune`, from end to end. Each command is a fork of one child, which has done the imports."""

import json

import jsonschema
import pytest

from benchmarks import forked
from benchmarks.forked import mesh, mtflms
from mtflms.cli import demo_task, planning
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.tune.command import Setting
from mtflms.units import MIB
from tests import processes
from tests.cli import bert_files
from tests.cli.t5_runs import TINY

LM = mesh(run__model_type="lm", run__sequence_length={"targets": 256})
BERT = [
    "run",
    "-m",
    "bert.run_classifier",
    "--task_name=cola",
    "--do_train",
    "--data_dir=bert",
    "--output_dir=bert/out",
]
BERT += ["--vocab_file=bert/vocab.txt", "--bert_config_file=bert/bert_config.json", "--init_checkpoint=missing.ckpt"]
PLAIN = """
import sys
import tensorflow as tf

weights = tf.Variable(tf.ones([512, 512]))

def step(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.tanh(batch @ weights))
    weights.assign_sub(tape.gradient(loss, weights))

(tf.function(step) if sys.argv[1] == "graph" else step)(tf.ones([4096, 512]))
open("trained", "w")
"""
SESSION = """
import os
import numpy as np
import tensorflow.compat.v1 as tf

os.chdir("bert")  # Its report is not to be taken for one of `plan`'s.
tf.disable_v2_behavior()
config = tf.ConfigProto(gpu_options={"allow_growth": True})
ids = tf.placeholder(tf.int32, [32, 64])
rows = tf.nn.embedding_lookup(tf.get_variable("table", [8000, 192]), ids)
update = tf.train.AdamOptimizer().minimize(tf.reduce_mean(tf.tanh(rows @ tf.get_variable("w", [192, 256]))))
with tf.control_dependencies([update]):
    step = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
with tf.Session(config=config) as session:
    session.run(tf.global_variables_initializer())
    for _ in range(2):
        session.run(step, {ids: np.arange(32 * 64).reshape(32, 64)})
"""


def _run_all():
    forked.start()
    runs = {"named": mtflms("plan", "--model=t5-tiny", "--card=t4", "--batch=2", "--length=64", "--html=plan.html")}
    runs["own"] = mtflms("plan", "--json", "--card=1MiB", "--length=256,64", "t5", "--model_dir=kept", *TINY)
    runs["large"] = mtflms("plan", "--json", "--card=8GiB", *LM)
    smallest = runs["large"].json["smallest_card_bytes"] / MIB
    runs["smallest"] = mtflms(*LM, "--model_dir=smallest", cards_mib=[smallest])
    runs["speed"] = mtflms("tune", f"--card={smallest}MiB", "--link=100MB/s", "--out=tuned.gin", *LM)
    flags = ("--json", f"--card={smallest}MiB", "--host=4MiB", "--link=1GB/s")
    runs["host"] = mtflms("plan", *flags, *LM[:-1], "--gin_file=tuned.gin")
    flags = ("--json", "--measure", "--batch=2", "--length=64")
    runs["mesh"] = mtflms("tune", *flags, *LM, cards_mib=[60, 60], link_mbps=100)
    runs["batch"] = mtflms("tune", "--json", "--goal=batch", "--card=30MiB", "--max-slowdown=1.3", "--out=flags", *BERT)
    runs["length"] = mtflms("tune", "--json", "--goal=length", "--card=60MiB", "--batch=1", *LM)
    runs |= {how: mtflms("plan", "--json", "--card=t4", "run", "plain.py", how) for how in ("graph", "eager")}
    off = ("--gin_param=SwapConfig.enabled=False", "--card=12MiB")
    runs["off"] = mtflms("plan", *off, "run", "plain.py", "graph")
    runs["session"] = mtflms("plan", "--json", "run", "session.py", cards_mib=[20])
    smallest = runs["session"].json["smallest_card_bytes"] / MIB
    runs |= {f"session on {n}": mtflms("run", "session.py", cards_mib=[n]) for n in (smallest, 28)}
    runs["no_card"] = mtflms("plan", *LM)
    return {name: list(done) for name, done in runs.items()}, _read_and_built()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    demo_task.write(folder, examples=64)
    (folder / "plain.py").write_text(PLAIN)
    (folder / "session.py").write_text(SESSION)
    (folder / "kept").mkdir()
    (folder / "kept" / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-7"\n')
    (folder / "kept" / "model.ckpt-7.index").write_text("Reading this would fail.")
    (folder / "bert").mkdir()
    bert_files.write(folder / "bert")
    config = folder / "bert" / "bert_config.json"  # Its width has the first prime that would mark a batch.
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1, "hidden_size": 4 * 53}))
    (folder / "bert" / "train.tsv").write_text("a\t1\t\tthe cat\n")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return processes.call(_run_all, cwd=folder)


@pytest.fixture(scope="module")
def runs(results):
    return {name: forked.Done(*done) for name, done in results[0].items()}


def test_a_named_model_on_a_named_card(runs, folder):
    done = runs["named"]
    assert done.status == 0, done.stderr
    for words in (
        "It fits.",
        "Tesla T4",
        "batch 2, length 64 + 16",
        "variables",
        "slowdown         1.00x",
        "smallest card",
    ):
        assert words in done.stdout
    page = (folder / "plan.html").read_text()
    assert "batch 2, length 64 + 16" in page
    assert 'href=""' not in page


def test_a_command_that_cannot_fit_exits_4_and_its_model_dir_is_neither_read_nor_written(runs, folder):
    answer = runs["own"].json
    assert (runs["own"].status, answer["fits"], answer["stock_fits"], answer["slowdown"]) == (4, False, False, None)
    assert f"--card {answer['smallest_card_bytes'] / MIB:g}MiB" in runs["own"].stderr
    assert sorted(path.name for path in (folder / "kept").iterdir()) == ["checkpoint", "model.ckpt-7.index"]


def test_the_smallest_card_trains_with_the_figures_that_were_predicted(runs, folder):
    answer, done = runs["large"].json, runs["smallest"]
    assert (answer["fits"], answer["stock_fits"], answer["report"]["action"]) == (True, True, "left_alone")
    jsonschema.validate(answer["report"], json.loads((processes.ROOT / "mtflms/report/schema.json").read_text()))
    assert (done.status, done.waited) == (0, False), done.stderr
    (device,) = json.loads((folder / "smallest/mtflms/report.json").read_text())["devices"]
    assert device["unswapped_peak_bytes"] == answer["stock_bytes"] > 1.5 * answer["smallest_card_bytes"]


def test_a_host_that_is_too_small_exits_4(runs):
    answer = runs["host"].json
    assert (runs["host"].status, answer["fits"]) == (4, False)
    assert f"--host {-(-answer['host_bytes'] // MIB)}MiB" in runs["host"].stderr
    assert answer["report"]["devices"][0]["timing"]["to_host_bytes_per_second"] == 1e9
    assert answer["slowdown"] > answer["lower_bound"] > 0


def test_a_smaller_microbatch_beats_a_slow_link_and_the_file_gives_it_to_the_next_command(runs):
    assert "A smaller microbatch beats" in runs["speed"].stdout, runs["speed"].stderr
    setting = runs["host"].json["setting"]
    assert (setting["batch"], setting["lengths"]) == (8, {"targets": 256})
    assert f"Best: batch 8, length 256, {8 // setting['microbatch']} microbatches of" in runs["speed"].stdout


def test_meshes_are_compared_with_their_traffic_and_measured(runs):
    result = runs["mesh"].json
    assert {"batch", "model"} <= {axis for row in result["tried"] for axis in row["setting"]["mesh"]}
    assert all(bool(row["traffic_seconds"]) == bool(row["setting"]["mesh"]) for row in result["tried"])
    assert {row["setting"]["batch"] for row in result["tried"]} == {2}
    measured = [row["measured_seconds"] for row in result["tried"] if row["measured_seconds"]]
    assert (len(measured), min(measured)) == (3, result["best"]["measured_seconds"])


def test_where_traffic_is_dear_one_card_alone_gets_a_search_of_its_own(runs):
    settings = [row["setting"] for row in runs["mesh"].json["tried"]]
    assert {setting["microbatch"] for setting in settings if not setting["mesh"]} == {1, 2}


def test_the_largest_batch_is_within_the_slowdown_and_becomes_berts_flag(runs, folder):
    result = runs["batch"].json
    batch = result["best"]["setting"]["batch"]
    assert batch > result["stock"]["setting"]["batch"]
    assert result["best"]["slowdown"] <= 1.3
    beyond = min(
        (row for row in result["tried"] if row["setting"]["batch"] > batch), key=lambda r: r["setting"]["batch"]
    )
    assert beyond["setting"]["batch"] <= batch * 17 // 16 + 1
    assert not beyond["fits"] or beyond["slowdown"] > 1.3
    assert f"--train_batch_size={batch}" in (folder / "flags").read_text().split("\n")
    assert not (folder / "bert" / "out").exists()


def test_the_longest_sequence_is_longer_than_stocks(runs):
    result = runs["length"].json
    assert result["best"]["setting"]["lengths"]["targets"] > result["stock"]["setting"]["lengths"]["targets"]
    assert any(not row["fits"] for row in result["tried"])


def test_a_function_is_planned_an_eager_step_is_refused_and_neither_trains(runs, folder):
    assert (runs["graph"].status, runs["graph"].json["slowdown"]) == (0, 1), runs["graph"].stderr
    assert runs["graph"].json["stock_bytes"] > 2 * 4096 * 512 * 4
    assert runs["graph"].json["report"]["devices"][0]["resident_bytes"] >= 512 * 512 * 4
    assert (runs["eager"].status, "@tf.function" in runs["eager"].stderr) == (2, True)
    assert not {"trained", "mtflms-report"} & {path.name for path in folder.iterdir()}


def test_a_session_whose_variables_do_not_fit_trains_on_its_smallest_card_and_on_a_larger_one(runs):
    assert runs["session"].json["smallest_card_bytes"] < 20 * MIB < runs["session"].json["stock_bytes"]
    assert [done.status for name, done in runs.items() if name.startswith("session")] == [0, 0, 0]


def test_with_swapping_off_only_stocks_step_counts(runs):
    assert (runs["off"].status, "Swapping is off" in runs["off"].stderr) == (4, True), runs["off"].stderr


def test_with_no_card_here_one_has_to_be_named(runs):
    assert (runs["no_card"].status, "--card v100-16g" in runs["no_card"].stderr) == (2, True)


def _figures(program):
    from mtflms.planner.costs import ASSUMED_ROOFLINE
    from mtflms.planner.estimates import stock_profile

    ops = list(program.all_ops())
    return {
        "flops": sum(trips * op.work.amount for _, op, trips in ops if op.work.is_heavy),
        "seconds": sum(trips * ASSUMED_ROOFLINE.seconds(op.work) for _, op, trips in ops),
        "peak": stock_profile(program, 0, ASSUMED_ROOFLINE).peak_bytes,
        "largest": max(own.tensors[tensor].bytes for own, op, _ in ops for tensor in op.outputs),
    }


def _read_and_built():
    setting = Setting(24, (("inputs", 384), ("targets", 96)), 4, (("model", 2),))
    flags = planning.parse(planning.parser_for("plan", "", ""), ["--card=t4", "--cards=2", *mesh()])
    with planning.opened(flags, SoftwareCards()) as (bench, _, _):
        with bench.resizable(setting, vary_lengths=True) as read:
            derived = read(setting)
        return _figures(derived.stock), _figures(bench.build(setting).stock)


def test_a_graph_that_is_read_at_other_sizes_is_like_one_that_is_built_with_them(results):
    derived, built = results[1]
    assert derived == pytest.approx(built, rel=0.03)  # Grappler folds only small tensors, so it depends on the sizes.
    assert (derived["flops"], derived["largest"]) == (pytest.approx(built["flops"], rel=1e-4), built["largest"])
