"""`mtflms t5` in each mode, for real, on a tiny model."""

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
SAVED = ["--model_dir=run", "--gin_file=run/operative_config.gin"]
API = ["--use_model_api", "--module_import=own_task", "--input_sequence_length=16", "--target_sequence_length=12"]
API_TASK = [*API, "--model_dir=api", "--mixture_or_task=mine"]
REFUSED = ("other_model", "above_card", "too_small")
COMMANDS = {
    "run": [*TINY, *params("SwapConfig.budget=150MiB", "run.train_model_fn=@mtflms.train_model")],
    "perplexity": [
        *SAVED,
        "--gin_file=perplexity_eval.gin",
        *params("TsvTask.validation=validation.tsv", "run.dataset_split='validation'", "run.perplexity_eval_steps=2"),
    ],
    "infer": [*SAVED, "--gin_file=infer.gin", *params("input_filename='in.txt'", "output_filename='out.txt'")],
    "score": [
        *SAVED,
        "--gin_file=score_from_file.gin",
        *params("inputs_filename='in.txt'", "targets_filename='in.txt'", "scores_filename='s'"),
        *params("run.eval_checkpoint_step=-1"),
    ],
    "score_dataset": [
        *SAVED,
        "--gin_file=score_from_task.gin",
        *params("TsvTask.validation=validation.tsv", "run.dataset_split='validation'", "scores_filename='all'"),
        *params("run.eval_checkpoint_step=-1"),
    ],
    "export": [*SAVED, *params("run.mode='export_infer'", "run.export_path='exported'")],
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    demo_task.write(folder, examples=50)
    (folder / "own_task.py").write_text(OWN_TASK)
    (folder / "in.txt").write_bytes("one two\r\nthree\r\n\r\n".encode("utf-16"))
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    return run_all(folder, "200MiB", in_full=COMMANDS)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in REFUSED])
def test_each_mode_ends_well_and_quietly(runs, name):
    assert runs[name]["status"] == 0, runs[name]["stderr"]
    assert not re.search(r"(?m)^(warning|cause|fatal) \[|^[IWE]\d{4} |tf_loss|Traceback", runs[name]["stderr"])


def test_training_shows_progress_and_reports(runs):
    assert re.search(r"step 3/3  loss \d.* examples/s \(emulated\)  peak \d", runs["run"]["stderr"])
    assert runs["run"]["report"]["placement"]["verdict"] == "ok"
    assert runs["run"]["report"]["devices"][0]["budget_bytes"] == 150 << 20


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
    assert list(folder.glob("exported/*/saved_model.pb"))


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
