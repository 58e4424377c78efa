"""`mtflms convert --to hf`. That Transformers agrees is checked by `make test-transformers`."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from mtflms import saved_vocabulary
from mtflms.cli.main import main
from mtflms.convert import checkpoint, shards
from mtflms.convert.export import Export
from mtflms.convert.recipe import Given
from mtflms.errors import ConfigError
from mtflms.gin_support.gin_files import PRESETS
from tests.convert import tiny
from tests.convert.graphs import variables
from tests.convert.test_command import here, names  # noqa: F401

pytestmark = pytest.mark.usefixtures("here")

# The traits of Google's first releases: scoped bindings, names that are gone, and the stack's older settings.
RELEASED_CONFIG = """
import t5.data.long_gone
rate = 0.2
encoder/make_layer_stack.layers = [@layers.SelfAttention, @layers.DenseReluDense]
decoder/DenseReluDense.dropout_rate = %rate
encoder/DenseReluDense.dropout_rate = %rate
decoder/LayerStack.dropout_rate = %rate
encoder/LayerStack.dropout_rate = %rate
run.vocabulary = \\
    @t5.data.long_gone.SentencePieceVocabulary()
SentencePieceVocabulary.extra_ids = 5
"""


def convert(tmp_path, config):
    """Returns the weights, which are then in the folder `ours`."""
    weights = tiny.bert_weights() if config["model_type"] == "bert" else tiny.t5_weights(config)
    assert main(["convert", str(tiny.save(tmp_path / "hf", config, weights)), "ours"]) == 0
    return weights


def rewrite(folder, values, name="model.ckpt-9"):
    for path in folder.glob("*.ckpt*"):
        path.unlink()
    checkpoint.write(folder / name, values.items())


def export(tmp_path, *flags, model="ours"):
    """Returns the tensors, the config and the tokenizer's settings."""
    shutil.rmtree("back", ignore_errors=True)
    assert main(["convert", "--to", "hf", *flags, model, "back"]) == 0
    back = tmp_path / "back"
    tensors = {name: value for path in back.glob("*.safetensors") for name, value in load_file(path).items()}
    return tensors, *(json.loads((back / name).read_text()) for name in ("config.json", "tokenizer_config.json"))


def refusal(tmp_path, capsys, *flags, model="ours"):
    shutil.rmtree("back", ignore_errors=True)
    before = names(tmp_path)
    assert main(["convert", "--to", "hf", *flags, model, "back"]) == 2
    assert names(tmp_path) == before
    return capsys.readouterr().err.rpartition("mtflms: ")[2]


@pytest.mark.parametrize(
    ("config", "tokenizer"),
    [
        (tiny.T5, {"extra_ids": 100, "eos_token": "</s>", "model_max_length": 512}),
        (tiny.FLAN | {"vocab_size": 47, "feed_forward_proj": "gated-silu"}, {"extra_ids": 7}),
        (tiny.MT5, {"extra_ids": 0}),
        (tiny.BYT5, {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 125}),
        (tiny.BERT, {"do_lower_case": True, "model_max_length": 20}),
    ],
)
def test_there_and_back_changes_nothing(tmp_path, monkeypatch, config, tokenizer):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    weights = convert(tmp_path, config)
    tensors, found_config, found_tokenizer = export(tmp_path)
    np.testing.assert_equal(tensors, weights)
    assert config.items() <= found_config.items()
    assert tokenizer.items() <= found_tokenizer.items()
    for name in names(tmp_path / "back") & {"spiece.model", "vocab.txt"}:
        assert (tmp_path / "back" / name).read_bytes() == (tmp_path / "hf" / name).read_bytes()
    places = json.loads((tmp_path / "back/model.safetensors.index.json").read_text())["weight_map"]
    for file in set(places.values()):
        held = load_file(tmp_path / "back" / file)
        assert set(held) == {name for name in weights if places[name] == file}
        assert sum(value.nbytes for value in held.values()) <= max(value.nbytes for value in weights.values())
    assert len({path.stat().st_mode for path in (tmp_path / "back").iterdir()}) == 1


def test_a_checkpoint_like_googles_first(tmp_path, capsys):
    weights = convert(tmp_path, tiny.T5)
    ours = tmp_path / "ours"
    renamed = {
        re.sub(r"coder/rms_", "coder/final_layer_", name).replace("rms_", "layer_"): value.astype(ml_dtypes.bfloat16)
        for name, value in variables(ours).items()
    }
    rewrite(ours, renamed)
    (ours / "checkpoint").unlink()
    (ours / "operative_config.gin").write_text(RELEASED_CONFIG)
    (ours / "spiece.model").rename("elsewhere.model")
    assert "--vocab FILE" in refusal(tmp_path, capsys)
    tensors, config, tokenizer = export(tmp_path, "--vocab", "elsewhere.model")
    np.testing.assert_equal(tensors, {k: v.astype(ml_dtypes.bfloat16).astype(np.float32) for k, v in weights.items()})
    assert (config["dropout_rate"], tokenizer["extra_ids"]) == (0.2, 5)
    assert "is a bpe model" in capsys.readouterr().err


def test_the_tokenizer_is_the_models_own_and_cuts_at_its_length(tmp_path, capsys):
    convert(tmp_path, tiny.T5 | {"vocab_size": 384})
    assert "bytes is another vocabulary" in refusal(tmp_path, capsys, "--vocab=bytes")
    with (tmp_path / "ours/operative_config.gin").open("a") as file:
        file.write("\nrun.sequence_length = {'inputs': 4096, 'targets': 64}\n")
    assert export(tmp_path)[2]["model_max_length"] == 4096


def test_the_sentinels_that_a_run_of_the_first_release_bound_are_kept(tmp_path):
    convert(tmp_path, tiny.T5)
    (tmp_path / "ours/mtflms").mkdir()
    (tmp_path / "ours/mtflms/config.gin").write_text("SentencePiece.extra_ids = 50\nSwapConfig.budget = None\n")
    assert export(tmp_path)[2]["extra_ids"] == 50


@pytest.mark.parametrize("is_lowercase", [False, True])
def test_casing_comes_back_whatever_the_vocabulary_suggests(tmp_path, capsys, is_lowercase):
    model = tiny.save(tmp_path / "hf", tiny.BERT, tiny.bert_weights())
    (model / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": is_lowercase, "strip_accents": True}))
    assert main(["convert", str(model), "ours"]) == 0
    assert ("strip_accents=True" in capsys.readouterr().err) != is_lowercase
    assert export(tmp_path)[2]["do_lower_case"] == is_lowercase


@pytest.mark.parametrize(
    ("config", "is_exact"),
    [(tiny.FLAN, False), (tiny.FLAN | {"dense_act_fn": "gelu"}, True), (tiny.T5, False)],
)
def test_an_exact_gelu_is_warned_of(tmp_path, capsys, config, is_exact):
    convert(tmp_path, config)
    assert ("exact GELU" in capsys.readouterr().err) == is_exact


def test_the_latest_checkpoint_of_this_folder_is_taken_unless_one_is_named(tmp_path):
    convert(tmp_path, tiny.T5)
    values = variables("ours")
    for step in (10, 9):
        checkpoint.write(
            tmp_path / f"ours/model.ckpt-{step}",
            (values | {"encoder/rms_norm/scale": np.full(128, step, np.float32)}).items(),
        )

    def step(model):
        return export(tmp_path, model=model)[0]["encoder.final_layer_norm.weight"][0]

    (tmp_path / "ours/checkpoint").write_text('model_checkpoint_path: "/where/it/was/model.ckpt-9"\n')
    assert (step("ours"), step("ours/model.ckpt-10"), step("ours/model.ckpt-10.index")) == (9, 10, 10)
    (tmp_path / "ours/checkpoint").unlink()
    assert step("ours") == 10


def test_a_setting_that_transformers_lacks_is_refused_by_name(tmp_path, capsys):
    convert(tmp_path, tiny.FLAN)
    path = tmp_path / "ours/operative_config.gin"
    text = path.read_text()
    for binding in (
        "run.model_type = 'lm'",
        "decoder/SelfAttention.fold_scaling_into_initializer = False",
        "unit_scaling_convention.value = True",
        "encoder/Unitransformer.sinusoid_positional_embedding = True",
        "SelfAttention.relative_attention_type = 'bias'",
        "DenseReluDense.activation = ['linear', 'gelu']",
        "decoder/DenseReluDense.activation = 'relu'",
        "decoder/sublayer_rms_norm.epsilon = 0.5",
        "EncDecAttention.num_heads = 4",
        "LayerStack.sublayers_per_layer = [@sublayer_call_layer, @sublayer_residual, @sublayer_rms_norm]",
        "encoder/make_layer_stack.layers = [@LocalSelfAttention, @DenseReluDense]",
    ):
        path.write_text(f"{text}\n{binding}\n")
        message = refusal(tmp_path, capsys)
        assert ("[unsupported_model]" in message, binding.rpartition("/")[2] in message) == (True, True), message


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"decoder/block_000/adapter/kernel": np.ones(2, np.float32)}, "no place: decoder/block_000/adapter/kernel"),
        ({"decoder/rms_norm/scale": np.ones(2, np.float32)}, "has the shape [2]"),
        ({"decoder/rms_norm/scale": np.full(128, np.nan, np.float32)}, "NaN"),
        ({"decoder/rms_norm/scale": np.ones(128, np.int32)}, "of type int32"),
    ],
)
def test_a_variable_that_cannot_go_is_named(tmp_path, capsys, change, expected):
    convert(tmp_path, tiny.T5)
    rewrite(tmp_path / "ours", variables("ours") | change)
    assert expected in refusal(tmp_path, capsys)


def test_a_model_that_has_lost_its_softmax_is_not_taken_for_a_tied_one(tmp_path, capsys):
    convert(tmp_path, tiny.FLAN)
    rewrite(tmp_path / "ours", {name: value for name, value in variables("ours").items() if "logits" not in name})
    assert "no variable decoder/logits/kernel" in refusal(tmp_path, capsys)


@pytest.mark.parametrize("has_bytes", [False, True])
def test_a_vocabulary_that_falls_back_on_bytes_is_warned_of(tmp_path, capsys, has_bytes):
    convert(tmp_path, tiny.T5 | {"vocab_size": 400})
    (tmp_path / "ours/spiece.model").write_bytes(tiny.sentencepiece_model(model_type="unigram", has_bytes=has_bytes))
    export(tmp_path)
    assert ("spells rare characters in bytes" in capsys.readouterr().err) == has_bytes


def test_wrong_paths_and_flags_and_damaged_files_are_refused(tmp_path, capsys):
    convert(tmp_path, tiny.T5)
    for model, flags, expected in (
        ("hf", [], "drop --to hf"),
        ("absent", [], "neither a folder nor a checkpoint"),
        ("ours/model.ckpt-5", [], "ours has model.ckpt-1."),
        ("ram://model", [], "not on this machine"),
        ("ours", ["--revision=main"], "Drop --revision"),
        ("ours", ["--do_lower_case=true"], "is for BERT"),
        ("ours", ["--vocab=bytes"], "has room for 256"),
        ("ours", ["--vocab=hf/vocab.txt"], "not a SentencePiece model"),
        ("ours", ["--config=hf/config.json"], "line 1"),
        ("ours", [f"--config={PRESETS}/finetune.gin"], "does not describe a whole model"),
    ):
        assert expected in refusal(tmp_path, capsys, *flags, model=model)
    assert main(["convert", "ours", "back"]) == 2
    assert "fix: mtflms convert --to hf ours back" in capsys.readouterr().err
    for pattern in ("*.data-*", "*.index"):
        (path,) = (tmp_path / "ours").glob(pattern)
        path.write_bytes(path.read_bytes()[:100])
        assert "not a whole checkpoint" in refusal(tmp_path, capsys)


@pytest.mark.parametrize(
    ("scope", "outputs", "architecture", "head"),
    [
        ("", 3, "BertForSequenceClassification", "classifier"),
        ("cls/squad/", 2, "BertForQuestionAnswering", "qa_outputs"),
    ],
)
def test_berts_head_goes_along_and_its_files_are_found_by_the_report(tmp_path, scope, outputs, architecture, head):
    convert(tmp_path, tiny.BERT)
    kernel = np.arange(outputs * 16, dtype=np.float32).reshape(outputs, 16)
    values = {name: value for name, value in variables("ours").items() if not name.startswith("cls/")}
    values |= {f"{scope}output_weights": kernel, f"{scope}output_bias": np.ones(outputs, np.float32)}
    (tmp_path / "tuned/mtflms").mkdir(parents=True)
    rewrite(tmp_path / "tuned", values | {f"{name}/adam_m": value for name, value in values.items()})
    command = [
        "mtflms",
        "run",
        "-m",
        "bert.x",
        "--vocab_file",
        "ours/vocab.txt",
        "--nodo_lower_case",
        "--task_name=MNLI",
    ]
    command += ["--bert_config_file=ours/bert_config.json"]
    (tmp_path / "tuned/mtflms/report.json").write_text(json.dumps({"command": command}))
    tensors, config, tokenizer = export(tmp_path, model="tuned")
    np.testing.assert_equal(tensors[f"{head}.weight"], kernel)
    assert (config["architectures"], config["hidden_act"], tokenizer["do_lower_case"]) == (
        [architecture],
        "gelu_new",
        False,
    )
    assert ("bert.pooler.dense.weight" in tensors) == (head == "classifier")
    assert config.get("id2label", {}).get("1") == ("entailment" if head == "classifier" else None)


def test_a_bert_of_stocks_needs_its_files_named_and_an_unknown_head_is_left_out(tmp_path, capsys):
    convert(tmp_path, tiny.BERT)
    values = {name: value for name, value in variables("ours").items() if not name.startswith("cls/")}
    (tmp_path / "tuned").mkdir()
    rewrite(tmp_path / "tuned", values | {"crf/transitions": np.ones(2, np.float32)})
    assert "--config FILE" in refusal(tmp_path, capsys, model="tuned")
    flags = ["--config=ours/bert_config.json", "--vocab=ours/vocab.txt", "--do_lower_case=False"]
    tensors, config, tokenizer = export(tmp_path, *flags, model="tuned")
    assert (config["architectures"], tokenizer["do_lower_case"]) == (["BertModel"], False)
    assert "pooler.dense.weight" in tensors
    assert "no head like it: crf/transitions." in capsys.readouterr().err
    for change, expected in (({"num_hidden_layers": 1}, "bert/encoder/layer_1/"), ({"hidden_act": "mish"}, '"mish"')):
        (tmp_path / "ours/bert_config.json").write_text(json.dumps(tiny.BERT | {"type_vocab_size": 2} | change))
        assert expected in refusal(tmp_path, capsys, *flags, model="tuned")


def test_any_config_and_any_record_of_the_vocabulary_is_read_or_refused(tmp_path):
    convert(tmp_path, tiny.T5)
    text = (tmp_path / "ours/operative_config.gin").read_text()
    keys = st.sampled_from([*re.findall(r"(?m)^([\w./]+) =", text), "SentencePiece.extra_ids", "include", "x"])
    values = st.sampled_from(
        ["%x", "[%x]", "@a/b.c()", "{[]: 1}", "[[]]", "-3", "1e999", "None", "'relu'", "(", "True"]
    )
    fields = st.dictionaries(st.sampled_from(["is_bytes", "extra_ids", "x"]), st.booleans() | st.integers() | st.none())

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(keys, values | st.text(max_size=4), max_size=2), st.none() | fields | st.lists(st.none()))
    def check(bindings, record):
        extra = "".join(f"{key} = {value}\n" for key, value in bindings.items())
        (tmp_path / "ours/operative_config.gin").write_text(text + extra, encoding="utf-8")
        (tmp_path / "ours" / saved_vocabulary.FILE_NAME).unlink(missing_ok=True)
        if record is not None:
            (tmp_path / "ours" / saved_vocabulary.FILE_NAME).write_text(json.dumps(record))
        try:
            recipe = Export.prepare("ours", tmp_path / "back", Given()).recipe
        except ConfigError as error:
            assert error.finding.fix
        else:
            assert {weight.sources[0] for weight in recipe.weights} == set(tiny.t5_weights(tiny.T5))
            assert 0 <= recipe.documents["tokenizer_config.json"]["extra_ids"] <= 256 - tiny.PIECES

    check()
