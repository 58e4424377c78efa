"""Tokens that were added in Transformers, there and back."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms import saved_vocabulary
from mtflms.cli.main import main
from mtflms.convert import added_tokens
from mtflms.convert.conversion import Conversion
from mtflms.convert.source import Settings, Source
from mtflms.errors import ConfigError
from mtflms.saved_vocabulary import AddedToken
from tests.convert import tiny
from tests.convert.test_command import here  # noqa: F401
from tests.convert.test_export import export, refusal

pytestmark = pytest.mark.usefixtures("here")

FIRST = tiny.PIECES + 100
BUILT_IN = {0: "<pad>", 2: "<unk>", FIRST - 1: "<extra_id_0>"}


def entry(content):
    return {"content": content, "special": content.startswith("<"), "normalized": not content.startswith("<")}


FILES = {
    "tokenizer_config.json": lambda own: {"added_tokens_decoder": {at: entry(own[at]) for at in own}},
    "tokenizer.json": lambda own: {"added_tokens": [entry(own[at]) | {"id": at} for at in reversed(own)]},
    "added_tokens.json": lambda own: {own[at]: at for at in own},
}


def t5_with(tmp_path, tokens, file="tokenizer_config.json", config=tiny.T5):
    model = tiny.save(tmp_path / "hf", config, tiny.t5_weights(config))
    (model / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<hl>"]}')
    (model / file).write_text(json.dumps(FILES[file](tokens)))
    return model


def bert_with(tmp_path, *contents):
    model, count = tiny.save(tmp_path / "hf", tiny.BERT, tiny.bert_weights()), len(tiny.TOKENS) - len(contents)
    (model / "vocab.txt").write_text("\n".join(tiny.TOKENS[:count]), encoding="utf-8")
    tokens = {0: "[PAD]"} | dict(enumerate(contents, count))
    (model / "tokenizer.json").write_text(json.dumps(FILES["tokenizer.json"](tokens)))
    return model


def listed(tokenizer):
    return {int(at): (own["content"], own["special"]) for at, own in tokenizer["added_tokens_decoder"].items()}


@pytest.mark.parametrize("file", FILES)
def test_a_t5_keeps_them_from_any_file(tmp_path, file):
    assert main(["convert", str(t5_with(tmp_path, BUILT_IN | {FIRST: "{", FIRST + 1: "<hl>"}, file)), "ours"]) == 0
    assert saved_vocabulary.read(tmp_path / "ours").added == (
        AddedToken(FIRST, "{"),
        AddedToken(FIRST + 1, "<hl>", special=True, normalized=False),
    )
    assert listed(export(tmp_path)[2]) == {FIRST: ("{", False), FIRST + 1: ("<hl>", True)}


def test_a_vocabulary_that_would_move_them_is_not_exported(tmp_path, capsys):
    assert main(["convert", str(t5_with(tmp_path, {FIRST: "{"})), "ours"]) == 0
    (tmp_path / "other.model").write_bytes(tiny.sentencepiece_model(has_sentinels=True))
    assert "not its place" in refusal(tmp_path, capsys, "--vocab", "other.model")


def test_what_transformers_lists_for_every_t5_adds_nothing(tmp_path):
    assert main(["convert", str(t5_with(tmp_path, BUILT_IN | {300: "<extra_id_7>"})), "ours"]) == 0
    assert saved_vocabulary.read(tmp_path / "ours") is None
    assert "added_tokens_decoder" not in export(tmp_path)[2]


def test_a_bert_gets_a_line_for_each_and_keeps_them(tmp_path, capsys):
    assert main(["convert", str(bert_with(tmp_path, "covid", "<e1>")), "ours"]) == 0
    assert "split otherwise: 'covid', '<e1>'" in capsys.readouterr().err
    assert (tmp_path / "ours/vocab.txt").read_text().split() == [*tiny.TOKENS[:10], "covid", "<e1>"]
    assert listed(export(tmp_path)[2]) == {10: ("covid", False), 11: ("<e1>", True)}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda at: t5_with(at, {FIRST + 1: "{"}), "'{' with the id 141, which is not its place"),
        (lambda at: t5_with(at, {5: "{"}), "'{' with the id 5, which is not its place"),
        (lambda at: t5_with(at, {n: f"t{n}" for n in range(FIRST, 257)}), "(?s)room for 256.*resize_token_embeddings"),
        (lambda at: t5_with(at, {n: f"t{n}" for n in range(FIRST, FIRST + 30_001)}), "(?s)30,001 added.*at most"),
        (lambda at: t5_with(at, {FIRST: ""}), "damaged list"),
        (lambda at: t5_with(at, {FIRST: "{", FIRST + 1: "{"}), "'{' with the id 141, which is not its place"),
        (lambda at: t5_with(at, {259: "<extra_id_0>", 260: "<hl>"}, config=tiny.BYT5), "bytes has no place: '<hl>'"),
        (lambda at: bert_with(at, "a\nb"), "line break"),
    ],
)
def test_what_cannot_be_kept_is_refused(tmp_path, make, expected):
    with pytest.raises(ConfigError, match=expected):
        Conversion.prepare(str(make(tmp_path)), tmp_path / "ours")


def test_a_token_that_must_be_a_whole_word_is_refused(tmp_path):
    tokens = {"added_tokens_decoder": {FIRST: {"content": "ing", "single_word": True}}}
    ((model := t5_with(tmp_path, {})) / "tokenizer_config.json").write_text(json.dumps(tokens))
    with pytest.raises(ConfigError, match=r"single_word.*'ing'"):
        Conversion.prepare(str(model), tmp_path / "ours")


def test_any_list_is_read_or_refused(tmp_path):
    leaves = st.none() | st.booleans() | st.integers(-1, 4) | st.sampled_from(["", "a", "b", "c", "\ud800", "\0", []])
    entries = leaves | st.dictionaries(st.sampled_from(["content", "special", "x"]), leaves)

    @settings(derandomize=True, deadline=None, database=None, max_examples=300)
    @given(st.dictionaries(st.sampled_from(["-1", "0", "1", "2", "3", "9", "x"]), entries, max_size=2))
    def check(by_id):
        try:
            config = Settings({"added_tokens_decoder": by_id}, "config")
            added = added_tokens.of(Source(str(tmp_path)), config, ["a"], 3, lambda token: False)
        except ConfigError as error:
            assert error.finding.fix
        else:
            tokens = {0: "a"} | {own.id: own.content for own in added}
            assert (list(tokens), len(set(tokens.values()))) == (list(range(len(tokens))), len(tokens))

    check()
