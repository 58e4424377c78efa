"""`mtflms t5` in each mode, for real, on a tiny model."""

import ast
import json
import re
import signal
import subprocess

import pytest

from mtflms.cli import demo_task
from tests import processes
from tests.cli.t5_runs import TINY, params, run_all

OWN_TASK = """
import seqio, tensorflow as tf
from t5.evaluation import metrics

feature = seqio.Feature(seqio.SentencePieceVocabulary("spiece.model"))
rows = {"inputs": ["one two", "three"], "targets": ["1 2", "3"]}
seqio.TaskRegistry.add(
    "mine",
    seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(rows),
                             ["train", "validation"]),
    preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
    output_features={"inputs": feature, "targets": feature},
    metric_fns=[metrics.accuracy],
)
"""
SHORT_WAIT = """
import functools, tensorflow.compat.v1 as tf

tf.train.checkpoints_iterator = functools.partial(tf.train.checkpoints_iterator, timeout=0)
"""
SAVED = ["--model_dir=run", "--gin_file=run/operative_config.gin"]
API = ["--use_model_api", "--module_import=own_task", "--input_sequence_length=16", "--target_sequence_length=12"]
API_TASK = [*API, "--model_dir=api", "--mixture_or_task=mine"]
INFER = [*SAVED, "--gin_file=infer.gin", *params("input_filename='in.txt'", "output_filename='out.txt'")]
EXPORT = [*SAVED, *params("run.mode='export_infer'", "run.export_path='exported'")]
SCORE = [
    *SAVED,
    "--gin_file=score_from_file.gin",
    *params("inputs_filename='in.txt'", "targets_filename='in.txt'", "scores_filename='s'"),
]
FROM_RUN = params("run.init_checkpoint='run/model.ckpt-3'")
# The flags, and the end of the error. `run` has the steps 0 and 3, and `api` has 3 and 5.
WRONG_STEPS = {
    "at_start": ([*TINY, *FROM_RUN], 'utils.run.train_steps=6"'),
    "below_start": ([*TINY, *FROM_RUN, *params("run.train_steps=2")], 'utils.run.train_steps=5"'),
    "below_resumed": ([*TINY, "--model_dir=run", *params("run.train_steps=1")], 'utils.run.train_steps=4"'),
    "absent": ([*INFER, *params("infer_checkpoint_step=391200")], 'infer_checkpoint_step=3"'),
    "absent_in_list": ([*INFER, *params("run.eval_checkpoint_step=[3, 1]")], 'utils.run.eval_checkpoint_step=0"'),
    "not_a_step": ([*INFER, *params("infer_checkpoint_step='latest'")], 'infer_checkpoint_step=3"'),
    "all_skipped": ([*INFER, *params("get_checkpoint_iterator.skip_until=3")], 'infer_checkpoint_step=3"'),
    "no_latest": ([*INFER, "--model_dir=copied", *params("infer_checkpoint_step=-1")], 'infer_checkpoint_step=7"'),
    "absent_export": ([*EXPORT, *params("run.export_checkpoint_step=2")], 'export_checkpoint_step=3"'),
    "two_exports": ([*EXPORT, *params("run.export_checkpoint_step=[0, 3]")], 'export_checkpoint_step=3"'),
    "two_scores": ([*SCORE, *params("run.eval_checkpoint_step=[0, 3]")], 'eval_checkpoint_step=3"'),
    "api_absent": ([*API_TASK, "--mode=eval", "--checkpoint_mode=specific", "--checkpoint_steps=5,9"], "_steps=5"),
    "api_no_step": ([*API_TASK, "--mode=eval", "--checkpoint_mode=specific"], "--checkpoint_steps=5"),
    "api_below": ([*API_TASK, "--mode=train", "--train_steps=4"], "--train_steps=9"),
    "api_tuned": ([*API_TASK, "--mode=finetune", "--pretrained_model_dir=own_task", "--train_steps=1"], "_steps=3"),
}
REFUSED = ("other_model", "above_card", "too_small")
COMMANDS = {
    "run": [*TINY, *params("SwapConfig.budget=150MiB", "run.train_model_fn=@mtflms.train_model")],
    "perplexity": [
        *SAVED,
        "--gin_file=perplexity_eval.gin",
        *params("TsvTask.validation=validation.tsv", "run.dataset_split='validation'", "run.perplexity_eval_steps=2"),
    ],
    "infer": INFER,
    "score": SCORE,
    "score_dataset": [
        *SAVED,
        "--gin_file=score_from_task.gin",
        *params("TsvTask.validation=validation.tsv", "run.dataset_split='validation'", "scores_filename='all'"),
        *params("run.eval_checkpoint_step=-1"),
    ],
    "export": EXPORT,
    "other_model": [*SAVED, "--gin_file=tsv_eval.gin", *params("TsvTask.validation=validation.tsv", "d_ff=64")],
    "own_task": [
        "--module_import=own_task",
        TINY[0],
        "--gin_file=dataset.gin",
        *TINY[5:],
        *params("MIXTURE_NAME='mine'"),
    ],
    "above_card": [*TINY, *params("SwapConfig.budget=1GiB")],
    "too_small": [*TINY, *params("SwapConfig.budget=1kB")],
    "api_finetune": [*API_TASK, "--mode=finetune", "--pretrained_model_dir=own_task", "--train_steps=2"],
    "api_eval": [*API_TASK, "--mode=eval"],
    "api_predict": [*API, "--model_dir=api", "--mode=predict", "--input_file=in.txt", "--output_file=api.txt"],
}
LATER = {
    "again": [*TINY, "--model_dir=run"],
    "step_left_behind": [
        *TINY,
        *FROM_RUN,
        *params("tpu_estimator_model_fn.init_variable_filter='coder/'", "run.train_steps=1"),
        *params("TsvTask.train=odd.jsonl"),
    ],
    "following": [
        *INFER,
        *params("infer_checkpoint_step=None", "output_filename='new'"),
        "--module_import=short_wait",
    ],
    "bytes": [*TINY, "--gin_file=bytes.gin", *params("SentencePiece.model_file=None", "TsvTask.train=accents.tsv")],
    "bytes_infer": [
        "--model_dir=bytes",
        "--gin_file=bytes/operative_config.gin",
        "--gin_file=predict.gin",
        *params("input_filename='in.txt'", "output_filename='bytes.txt'"),
    ],
    "bytes_then_pieces": [*TINY, "--model_dir=bytes", *params("run.train_steps=4")],
    "pieces_then_bytes": [
        *TINY,
        "--model_dir=run",
        "--gin_file=bytes.gin",
        *params("SentencePiece.model_file=None", "run.train_steps=4"),
    ],
    "legacy_inputs": [*INFER, *params("input_filename='legacy.txt'")],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    demo_task.write(folder, examples=50)
    (folder / "own_task.py").write_text(OWN_TASK)
    (folder / "short_wait.py").write_text(SHORT_WAIT)
    (folder / "in.txt").write_bytes("one two\r\nthree\r\n\r\n".encode("utf-16"))
    (folder / "legacy.txt").write_bytes("one\nzéro\n".encode("cp1252"))
    odd = ({"input": "one " * 1_000_000, "target": "1"}, {"input": "", "target": "é"})
    (folder / "odd.jsonl").write_text("\n".join(map(json.dumps, odd)))
    (folder / "accents.tsv").write_text("schön\tgrün\n" * 20, encoding="utf-8")
    (folder / "copied").mkdir()
    (folder / "copied/model.ckpt-7.index").touch()
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    return run_all(folder, "200MiB", in_full=COMMANDS | LATER | {name: case[0] for name, case in WRONG_STEPS.items()})


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in REFUSED])
def test_each_mode_ends_well_and_quietly(runs, name):
    assert runs[name]["status"] == 0, runs[name]["stderr"]
    assert not re.search(r"(?m)^(warning|cause|fatal) \[|^[IWE]\d{4} |tf_loss|Traceback", runs[name]["stderr"])


def test_training_shows_progress_and_reports(runs):
    assert re.search(r"step 3/3  loss \d.* examples/s \(emulated\)  peak \d", runs["run"]["stderr"])
    assert runs["run"]["report"]["placement"]["verdict"] == "ok"
    assert runs["run"]["report"]["devices"][0]["budget_bytes"] == 150 << 20


def test_the_report_has_the_loss_and_the_speed_of_each_step(runs, folder):
    report = runs["run"]["report"]
    assert [(point["step"], point["batches_per_second"] is None) for point in report["progress"]] == [
        (1, True),
        (2, False),
        (3, False),
    ]
    mean = sum(point["loss"] for point in report["progress"]) / 3
    assert (f"step 3/3  loss {mean:.4g} " in runs["run"]["stderr"], report["batch_size"]) == (True, 4)


def test_a_byte_vocabulary_is_remembered_and_stock_can_load_the_config(runs, folder):
    assert (runs["bytes"]["status"], runs["bytes_infer"]["status"]) == (0, 0), runs["bytes_infer"]["stderr"]
    assert "ByteVocabulary" not in (folder / "bytes/operative_config.gin").read_text()
    assert runs["bytes_then_pieces"]["status"] == 2
    assert "a vocabulary of bytes" in runs["bytes_then_pieces"]["stderr"]


def test_characters_that_the_vocabulary_lacks_are_named(runs):
    warning = r"\[unknown_characters\] 1 of 2 examples in odd.jsonl .* such as 'é'"
    assert re.search(warning, runs["step_left_behind"]["stderr"])
    assert "unknown_characters" not in runs["bytes"]["stderr"]


def test_bytes_do_not_take_over_a_model_of_pieces(runs, folder):
    assert runs["pieces_then_bytes"]["status"] == 2
    assert "bytes is another vocabulary" in runs["pieces_then_bytes"]["stderr"]
    assert not (folder / "run/t5_vocabulary.json").exists()


@pytest.mark.parametrize(
    ("stock", "plain"), [("out.txt-3", "out.3.txt"), ("api.txt-5", "api.5.txt"), ("bytes.txt-3", "bytes.3.txt")]
)
def test_predictions_are_also_written_as_plain_text(runs, folder, stock, plain):
    literals = [ast.literal_eval(line).decode() for line in (folder / stock).read_text().splitlines()]
    assert (folder / plain).read_text("utf-8").splitlines() == [" ".join(text.splitlines()) for text in literals]
    assert len(literals) == 2


def test_our_bindings_are_kept_apart(runs, folder):
    assert not re.search("mtflms|SwapConfig|TsvTask|SentencePiece", (folder / "run/operative_config.gin").read_text())
    own = (folder / "run/mtflms/config.gin").read_text()
    assert all(line in own for line in ("budget = '150MiB'", "@mtflms.train_model", "TsvTask.train = 'train.tsv'"))


def test_each_mode_leaves_its_results(runs, folder):
    assert "neg_log_perplexity" in runs["perplexity"]["stderr"]
    assert "eval/mine/accuracy at step 5" in runs["api_eval"]["stderr"]
    for name in ("out.txt-3", "api.txt-5", "s.scores"):
        assert len((folder / name).read_text().splitlines()) == 2
    assert len((folder / "all.scores").read_text().splitlines()) == 16
    (exported,) = re.findall(r"written to: (.*)", runs["export"]["stderr"])
    assert (folder / exported / "saved_model.pb").is_file()


@pytest.mark.parametrize("name", WRONG_STEPS)
def test_a_step_that_cannot_be_is_refused_with_one_that_can(runs, name):
    stderr = runs[name]["stderr"]
    assert (runs[name]["status"], stderr.rstrip().endswith(WRONG_STEPS[name][1])) == (2, True), stderr
    assert not re.search(r"Traceback|step \d+/", stderr)


def test_a_refused_start_saves_nothing_and_an_absent_step_lists_those_there_are(runs, folder):
    assert not list((folder / "below_start").glob("model.ckpt*"))
    assert "The steps in run are: 0, 3." in runs["absent"]["stderr"]


def test_a_finished_command_run_again_says_how_to_go_on(runs):
    assert runs["again"]["status"] == 0
    assert re.search(r"\[already_trained\].*\n.*train_steps=6", runs["again"]["stderr"])


def test_a_checkpoint_whose_step_is_not_restored_starts_from_zero(runs):
    assert (runs["step_left_behind"]["status"], "step 1/1" in runs["step_left_behind"]["stderr"]) == (0, True)


def test_a_run_that_waits_for_checkpoints_says_how_to_predict_once(runs, folder):
    assert re.search(r"\[waiting_for_checkpoint\].*\n.*infer_checkpoint_step=-1", runs["following"]["stderr"])
    assert (folder / "new-3").exists()


def test_the_inputs_to_predict_from_are_decoded_strictly(runs):
    assert runs["legacy_inputs"]["status"] == 2
    assert re.search(r"legacy.txt, line 2, .*\n.*TsvTask.encoding=", runs["legacy_inputs"]["stderr"])


def test_a_checkpoint_of_another_model_is_bad_input(runs):
    assert runs["other_model"]["status"] == 2, runs["other_model"]["stderr"]
    assert "operative_config.gin" in runs["other_model"]["stderr"]
    assert runs["other_model"]["report"]["findings"] == runs["run"]["report"]["findings"]


def test_a_budget_that_cannot_be_met_stops_before_any_step(runs, folder):
    for name, status in (("above_card", 2), ("too_small", 4)):
        stderr = runs[name]["stderr"]
        assert (runs[name]["status"], "SwapConfig.budget=" in stderr) == (status, True), stderr
        assert not re.search("Traceback|In call to configurable|step 1/", stderr)
        assert not list((folder / name).glob("model.ckpt*"))


def _signal_after_first_step(folder, number):
    flags = ["--model_dir=stopped", *TINY, *params("run.train_steps=1000000", "run.save_checkpoints_steps=1000000")]
    command = processes.mtflms_command("t5", *flags, cards="200MiB")
    with subprocess.Popen(
        command,
        cwd=folder,
        env=processes.environment(),
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            first_step = next(int(match[1]) for line in child.stderr if (match := re.match(r"step (\d+)/", line)))
            child.send_signal(number)
            rest = child.stderr.read()
            return first_step, child.wait(), rest
        finally:
            child.kill()


def test_ctrl_c_saves_and_the_next_run_resumes_without_rewriting_it(folder):
    _, status, stderr = _signal_after_first_step(folder, signal.SIGINT)
    assert (status, "Traceback" in stderr) == (130, False)
    saved = int(re.findall(r"step (\d+)/", "step 1/" + stderr)[-1])
    index = folder / f"stopped/model.ckpt-{saved}.index"
    written = index.stat().st_mtime_ns
    (unfinished := folder / "stopped/model.ckpt-77777_temp").mkdir()

    first_step, status, _ = _signal_after_first_step(folder, signal.SIGKILL)
    assert (first_step, status) == (saved + 1, -signal.SIGKILL)
    assert index.stat().st_mtime_ns == written
    assert not unfinished.exists()
