"""Other people's programs, unmodified, on cards that are too small for them."""

import json

import pytest

from tests import processes
from tests.cli import bert_files

PLAIN = processes.ROOT / "tests" / "cli" / "programs" / "plain_estimator.py"
BERT = ["--bert_config_file=bert_config.json", "--output_dir=out", f"--max_seq_length={bert_files.LENGTH}"]
PRETRAINING = [*BERT, f"--max_predictions_per_seq={bert_files.MASKED}", "--num_train_steps=2", "--num_warmup_steps=1"]


@pytest.fixture
def folder(tmp_path):
    bert_files.write(tmp_path)
    bert_files.write_pretraining_records(tmp_path / "records")
    return tmp_path


def test_a_dense_estimator_trains_and_evaluates_on_a_third_of_its_peak(tmp_path):
    done = processes.run_mtflms("run", PLAIN, "dense", "--model_dir", tmp_path, cards="30MiB").expect(0)
    (device,) = bert_files.assert_swapped(tmp_path)["devices"]
    assert device["unswapped_peak_bytes"] >= 3 * device["budget_bytes"]
    assert json.loads(done.stdout)["global_step"] == 3  # Its standard output is its own.
    assert "TensorFlow 1," not in done.stderr


def test_googles_squad(folder):
    flags = ["--vocab_file=vocab.txt", "--train_file=squad.json", "--predict_file=squad.json", "--num_train_epochs=2"]
    flags += ["--do_train", "--do_predict", "--train_batch_size=16", "--max_query_length=8"]
    processes.run_mtflms("run", "-m", "bert.run_squad", *BERT, *flags, cards="20MiB", cwd=folder).expect(0)
    bert_files.assert_swapped(folder / "out")
    assert len(json.loads((folder / "out" / "predictions.json").read_text())) == 19


def test_googles_pretraining(folder):
    flags = [*PRETRAINING, "--input_file=records", "--do_train", "--train_batch_size=16"]
    processes.run_mtflms("run", "-m", "bert.run_pretraining", *flags, cards="20MiB", cwd=folder).expect(0)
    bert_files.assert_swapped(folder / "out")


@pytest.mark.parametrize("cards", [1, 2])
def test_mesh_bert_has_its_variables_on_the_cards(folder, cards):
    config = {"vocab_size": 16, "d_model": 32, "num_blocks": 1, "attention_num_heads": 4, "attention_head_size": 8}
    config |= {"feedforward_intermediate_size": 64, "max_position_embeddings": bert_files.LENGTH}
    (folder / "bert_config.json").write_text(json.dumps(config))
    flags = [*PRETRAINING, "--input_train_files=records", "--input_eval_files=records", "--mode=train_and_eval"]
    flags += [f"--mesh_shape=batch:{cards}", f"--train_batch_size={16 * cards}", "--max_eval_steps=1"]
    sizes = ",".join(["20MiB"] * cards)
    done = processes.run_mtflms("run", "-m", "mesh_tensorflow.bert.run_pretraining", *flags, cards=sizes, cwd=folder)
    done.expect(0)
    bert_files.assert_swapped(folder / "out", cards)
    assert "global_step = 2" in (folder / "out" / "eval_results_2.txt").read_text()


def test_mesh_transformer_main_keeps_its_own_gin_flags(tmp_path):
    (tmp_path / "own_data.py").write_text(OWN_DATA)
    bindings = [
        "run.model_type='lm'",
        "run.vocabulary=@own_data.Vocabulary()",
        "run.train_dataset_fn=@own_data.dataset",
        "run.sequence_length=128",
        "run.batch_size=8",
        "run.train_steps=2",
        "get_variable_dtype.activation_dtype='float32'",
        *("d_model=32", "d_ff=64", "d_kv=8", "num_heads=4", "num_layers=1"),
    ]
    flags = ["--model_dir=out", "--module_import=own_data", *(f"--gin_param={binding}" for binding in bindings)]
    own = ["--gin_param=SwapConfig.budget=12MiB", "-m", "mesh_tensorflow.transformer.main"]
    processes.run_mtflms("run", *own, *flags, cards="100MiB", cwd=tmp_path).expect(0)
    assert bert_files.assert_swapped(tmp_path / "out")["devices"][0]["budget_bytes"] == 12 << 20
    assert "SwapConfig" not in (tmp_path / "out" / "operative_config.gin").read_text()


OWN_DATA = """
import gin
import tensorflow as tf

@gin.configurable
class Vocabulary:
    vocab_size = 32

@gin.configurable
def dataset(sequence_length, **others):
    return tf.data.Dataset.from_tensors({"targets": tf.range(sequence_length["targets"]) % 30 + 2}).repeat()
"""
