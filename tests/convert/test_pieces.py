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
FIRST = [["<pad>", 0], ["</s>", 0], ["<unk>", 0]]
MODELS = {"T5": {}, "mT5": {"has_sentinels": True, "has_bytes": True}}
seeded = settings(derandomize=True, deadline=None, database=None)


def as_tokenizer(content, extra_ids=0):
    model = ModelProto.FromString(content)
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    sentinels = [[f"<extra_id_{number}>", 0.0] for number in reversed(range(extra_ids))]
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
        "model": {
            "type": "Unigram",
            "byte_fallback": model.trainer_spec.byte_fallback,
            "vocab": [[own.piece, own.score] for own in model.pieces] + sentinels,
        },
    }


def read(folder, tokenizer):
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return pieces.of(Source(str(folder)))


def loaded(folder, tokenizer):
    return read(folder, tokenizer).processor


def sequence(*types):
    return {"normalizer": {"type": "Sequence", "normalizers": [{"type": own} for own in types]}}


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


def test_extra_spaces_stay_where_the_tokenizer_keeps_them(tmp_path, tokenizer):
    own = loaded(tmp_path, tokenizer | {"pre_tokenizer": METASPACE})
    assert own.decode(own.encode("the  fox")) == "the  fox"


def test_normalizers_that_sentencepiece_has_built_in_are_taken(tmp_path, tokenizer):
    found = read(tmp_path, tokenizer | sequence("Nmt", "NFKC"))
    assert (found.processor.encode("the\t\uff46ox"), found.warnings) == (found.processor.encode("the fox"), [])


@pytest.mark.parametrize("types", [(), ("NFKC",)])
def test_a_vocabulary_that_reads_no_tab_as_a_space_gets_a_warning(tmp_path, tokenizer, types):
    (warning,) = read(tmp_path, tokenizer | sequence(*types)).warnings
    assert "reads a tab or a line break as a space" in warning


def test_bytes_are_fallen_back_on_only_if_the_tokenizer_does(tmp_path):
    own = as_tokenizer(tiny.sentencepiece_model(model_type="unigram", **MODELS["mT5"]))
    own["model"]["byte_fallback"] = False
    assert loaded(tmp_path, own).encode("\u00e9")[-1] == 2


def test_sentinels_among_the_pieces_take_the_space_before_them(tmp_path, tokenizer):
    vocab = [*FIRST, ["<extra_id_0>", 0], *tokenizer["model"]["vocab"][3:]]
    own = loaded(tmp_path, tokenizer | {"model": {"vocab": vocab}})
    assert own.encode("the <extra_id_0> fox") == [*own.encode("the"), 3, *own.encode("fox")]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (sequence("Lowercase"), "has Lowercase, which"),
        (sequence("NFKC", "Precompiled"), "has NFKC then Precompiled, which"),
        ({"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}}, "has Replace, which"),
        ({"pre_tokenizer": None}, "has no Metaspace"),
        ({"model": {"type": "BPE"}}, "has a BPE model"),
        ({"model": {"vocab": [FIRST[1], FIRST[0], FIRST[2]]}}, "other first tokens than <pad>, </s>, <unk>"),
        ({"model": {"vocab": FIRST + [["a", -1]] * 2}}, "not a SentencePiece model"),
        ({"model": {"vocab": [*FIRST, "a"]}}, "does not hold a T5's tokenizer"),
    ],
)
def test_what_sentencepiece_cannot_do_is_named(tmp_path, tokenizer, change, expected):
    with pytest.raises(ConfigError, match=expected):
        loaded(tmp_path, tokenizer | change)


def test_any_file_is_read_or_refused(tmp_path, tokenizer):
    keys = st.sampled_from(["type", "vocab", "byte_fallback", "normalizers", "pretokenizers", "precompiled_charsmap"])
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
