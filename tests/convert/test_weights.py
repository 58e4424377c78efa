"""A converted model computes what the original does."""

import json

import ml_dtypes
import numpy as np
import pytest

from mtflms import saved_vocabulary
from mtflms.convert import checkpoint
from mtflms.convert.conversion import Conversion
from mtflms.saved_vocabulary import SavedVocabulary
from tests.convert import graphs, tiny
from tests.processes import call


def convert(tmp_path, name, config, weights, shards=1):
    Conversion.prepare(str(tiny.save(tmp_path / f"{name}-hf", config, weights, shards)), tmp_path / name).write()
    return tmp_path / name


def test_mesh_tf_computes_the_same_logits_after_the_folder_moves(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 200_000)
    flan_from_transformers_5 = tiny.FLAN | {"tie_word_embeddings": True, "scale_decoder_outputs": False}
    cases = [(tiny.T5, np.float32, 1), (tiny.FLAN, ml_dtypes.bfloat16, 3), (flan_from_transformers_5, np.float16, 1)]
    cases += [(tiny.MT5 | {"tie_word_embeddings": True, "transformers_version": "5.0.0"}, np.float32, 1)]
    inputs, targets = np.random.default_rng(1).integers(2, 140, size=(2, 24)).tolist()
    folders, expected = [], []
    for number, (config, dtype, shards) in enumerate(cases):
        weights = {name: value.astype(dtype) for name, value in tiny.t5_weights(config).items()}
        folders.append(convert(tmp_path, str(number), config, weights, shards).rename(tmp_path / f"moved-{number}"))
        expected.append(tiny.t5_logits(config, weights, inputs, targets))
    assert len(list(folders[0].glob("*.data-*"))) > 1
    for found, wanted in zip(call(graphs.t5_logits, folders, inputs, targets), expected, strict=True):
        assert wanted.std() > 0.05
        np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_googles_bert_computes_the_same_probabilities(tmp_path):
    weights, ids, types = tiny.bert_weights(), [2, 5, 4, 3, 8, 9, 3], [0, 0, 0, 0, 1, 1, 1]
    results = call(graphs.bert_log_probabilities, convert(tmp_path, "bert", tiny.BERT, weights), ids, types)
    for found, wanted in zip(results, tiny.bert_log_probabilities(weights, ids, types), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "renames"),
    [
        (tiny.T5, {"shared.": "decoder.embed_tokens."}),
        (tiny.BERT, {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}),
        (tiny.BERT, {"bert.": "", "predictions.bias": "predictions.decoder.bias"}),
    ],
)
def test_other_names_for_the_same_tensors_give_the_same_checkpoint(tmp_path, config, renames):
    weights = renamed = tiny.bert_weights() if config is tiny.BERT else tiny.t5_weights(config)
    for old, new in renames.items():
        renamed = {name.replace(old, new): value for name, value in renamed.items()}
    plain, other = convert(tmp_path, "plain", config, weights), convert(tmp_path, "other", config, renamed)
    np.testing.assert_equal(graphs.variables(other), graphs.variables(plain))


def test_a_task_head_is_left_out_and_a_missing_pooler_is_named(tmp_path):
    weights = {name: value for name, value in tiny.bert_weights().items() if "pooler" not in name}
    weights |= {"classifier.weight": np.ones((3, 16), np.float32), "bert.embeddings.position_ids": np.arange(20)}
    dropped, absent = Conversion.prepare(str(tiny.save(tmp_path / "hf", tiny.BERT, weights)), tmp_path / "o").warnings()
    assert dropped.endswith(": classifier.weight.")
    assert absent.endswith(": bert/pooler/dense/kernel, bert/pooler/dense/bias.")


def test_sentinels_never_outnumber_the_embeddings_spare_rows(tmp_path):
    config = tiny.T5 | {"vocab_size": tiny.PIECES + 7}
    folder = convert(tmp_path, "t5", config, tiny.t5_weights(config))
    assert saved_vocabulary.read(folder) == SavedVocabulary(extra_ids=7)


@pytest.mark.parametrize("form", ["utf-8-sig", "utf-16", "tokenizer.json"])
def test_berts_text_files_are_read_as_people_save_them(tmp_path, form):
    model = tiny.save(tmp_path / "hf", tiny.BERT, tiny.bert_weights())
    if form == "tokenizer.json":
        (model / "vocab.txt").unlink()
        vocabulary = {token: tiny.TOKENS.index(token) for token in sorted(tiny.TOKENS)}
        (model / form).write_text(json.dumps({"model": {"type": "WordPiece", "vocab": vocabulary}}))
    else:
        for path in (model / "vocab.txt", model / "config.json"):
            path.write_text(path.read_text("utf-8").replace("\n", " \n") + "\n ", encoding=form, newline="\r\n")
    files = Conversion.prepare(str(model), tmp_path / "out").recipe.files
    assert files["vocab.txt"].split("\n") == [*tiny.TOKENS, ""]
    assert json.loads(files["bert_config.json"])["hidden_size"] == 16


@pytest.mark.parametrize("has_a_head", [False, True])
def test_an_embedding_that_stands_in_for_an_unscaled_head_is_warned_of(tmp_path, has_a_head):
    config = tiny.FLAN | {"tie_word_embeddings": True, "scale_decoder_outputs": False}
    weights = {name: own for name, own in tiny.t5_weights(config).items() if has_a_head or "lm_head" not in name}
    warnings = Conversion.prepare(str(tiny.save(tmp_path / "hf", config, weights)), tmp_path / "out").warnings()
    assert ["no lm_head" in own for own in warnings] == [True] * (not has_a_head)
