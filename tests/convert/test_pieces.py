"""A T5 whose only vocabulary is a tokenizer.json."""

import base64
import json

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mtflms import saved_vocabulary
from mtflms.cli.main import main
from mtflms.convert import pieces
from mtflms.convert.source import Source
from mtflms.errors import ConfigError
from tests.convert import tiny

SPACE = "\u2581"
METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always"}
MODELS = {"T5": {}, "mT5": {"has_sentinels": True, "has_bytes": True}}
seeded = settings(derandomize=True, deadline=None, database=None)


def as_tokenizer(content, extra_ids=0):
    model = ModelProto.FromString(content)
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    sentinels = [[f"<extra_id_{number}>", 0.0] for number in reversed(range(extra_ids))]
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
        "model": {"type": "Unigram", "unk_id": 2, "vocab": [[p.piece, p.score] for p in model.pieces] + sentinels},
    }


def loaded(folder, tokenizer):
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return pieces.load(*pieces.of(Source(str(folder))))


@pytest.fixture(scope="module")
def tokenizer():
    return as_tokenizer(tiny.sentencepiece_model(model_type="unigram"))


@pytest.mark.parametrize("family", MODELS)
def test_text_is_split_and_joined_as_by_the_original(tmp_path, family):
    content = tiny.sentencepiece_model(model_type="unigram", **MODELS[family])
    original = sentencepiece.SentencePieceProcessor(model_proto=content)
    rebuilt = loaded(tmp_path, as_tokenizer(content, extra_ids=3 * (family == "T5")))
    assert (len(rebuilt), pieces.has_sentinels(rebuilt)) == (len(original), family == "mT5")
    words = st.sampled_from(["the", "fox", " ", "  ", "\t", "\uff46ox", "</s>", " <extra_id_0>", "<0x41>"])

    @seeded
    @given(st.lists(words | st.text(max_size=3)).map("".join))
    def check(text):
        ids = original.encode(text)
        assert (rebuilt.encode(text), rebuilt.decode(ids)) == (ids, original.decode(ids))

    check()


def test_the_folder_gets_a_spiece_model_and_the_number_of_sentinels(tmp_path):
    content, model = tiny.sentencepiece_model(model_type="unigram"), tmp_path / "hf"
    (tiny.save(model, tiny.T5, tiny.t5_weights(tiny.T5)) / "spiece.model").unlink()
    (model / "tokenizer.json").write_text(json.dumps(as_tokenizer(content, extra_ids=7)))
    (model / "tokenizer_config.json").write_text('{"extra_ids": 7}')
    assert main(["convert", str(model), str(tmp_path / "out")]) == 0
    written = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "out/spiece.model"))
    assert written.encode("a lazy fox") == sentencepiece.SentencePieceProcessor(model_proto=content).encode(
        "a lazy fox"
    )
    assert saved_vocabulary.read(tmp_path / "out").extra_ids == 7


@pytest.mark.parametrize("setting", [{"prepend_scheme": "never"}, {"add_prefix_space": False}])
def test_a_tokenizer_that_adds_no_space_gets_none(tmp_path, tokenizer, setting):
    own = loaded(tmp_path, tokenizer | {"pre_tokenizer": METASPACE | setting})
    assert "".join(own.encode("the fox", out_type=str)) == f"the{SPACE}fox"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}}, "has Lowercase, which"),
        ({"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}}, "has Replace, which"),
        ({"pre_tokenizer": None}, "has no Metaspace"),
        ({"model": {"type": "BPE"}}, "has a BPE model"),
        ({"model": {"unk_id": 0}}, "unk_id other than 2"),
        ({"model": {"unk_id": 2, "vocab": [["a", 0]] * 5}}, "not a SentencePiece model"),
        ({"model": {"unk_id": 2, "vocab": []}}, "does not hold a T5's tokenizer"),
    ],
)
def test_what_sentencepiece_cannot_do_is_named(tmp_path, tokenizer, change, expected):
    with pytest.raises(ConfigError, match=expected):
        loaded(tmp_path, tokenizer | change)


def test_any_file_is_read_or_refused(tmp_path, tokenizer):
    keys = st.sampled_from(["type", "vocab", "unk_id", "normalizers", "pretokenizers", "precompiled_charsmap"])
    leaves = st.none() | st.integers() | st.floats() | st.sampled_from(["Sequence", "Precompiled", "", "\ud800", 2])
    values = st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner), max_leaves=9
    )

    @seeded
    @given(st.sampled_from(sorted(tokenizer)), keys, values)
    def check(part, key, value):
        try:
            own = loaded(tmp_path, tokenizer | {part: tokenizer[part] | {key: value}})
        except ConfigError as error:
            assert error.finding.fix
        else:
            assert (own.pad_id(), own.eos_id(), own.unk_id()) == (0, 1, 2)

    check()
