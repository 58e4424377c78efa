"""Reading text with the tokens that were added in Transformers. `make test-transformers` compares it with theirs."""

import copy
import dataclasses

import gin
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms import compat, saved_vocabulary
from mtflms.errors import ConfigError
from mtflms.saved_vocabulary import MAX_ADDED_TOKENS, AddedToken, SavedVocabulary
from tests.convert import tiny

compat.install()

import seqio  # noqa: E402

from mtflms.frontends.t5 import task  # noqa: E402
from mtflms.frontends.t5 import vocabulary as choosing  # noqa: E402
from mtflms.frontends.t5.added_tokens import WithAddedTokens  # noqa: E402

FIRST = tiny.PIECES + 2
CONTENTS = ["<", "<hl>", "a.*(", "\\", "New York", "\n", "\u00e9"]
ADDED = tuple(AddedToken(number, content) for number, content in enumerate(CONTENTS, FIRST))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("pretrained") / "spiece.model"
    path.write_bytes(tiny.sentencepiece_model())
    path.with_name(saved_vocabulary.FILE_NAME).write_bytes(SavedVocabulary(extra_ids=2, added=ADDED).to_json())
    return str(path)


@pytest.fixture(scope="module")
def vocabulary(path):
    return copy.deepcopy(WithAddedTokens(path, 2, ADDED))


def test_text_is_cut_at_the_longest_token_and_at_sentinels(path, vocabulary):
    stock = seqio.SentencePieceVocabulary(path, 2)
    ids = vocabulary.encode("the<hl>fox <<extra_id_0> dog</s>")
    assert ids == [*stock.encode("the"), FIRST + 1, *stock.encode("fox"), FIRST, FIRST - 1, *stock.encode("dog"), 1]
    assert vocabulary.decode(ids) == "the<hl> fox< <extra_id_0> dog"
    assert vocabulary.decode_tf(tf.constant([ids])).numpy()[0].decode() == vocabulary.decode(ids)
    assert vocabulary.vocab_size == stock.vocab_size


def test_a_graph_encodes_as_python_does(vocabulary):
    words = st.sampled_from([*CONTENTS, "the", "fox", " ", "<extra_id_1>", "<h", "New"])
    one, many = (
        tf.function(vocabulary.encode_tf, input_signature=[tf.TensorSpec(shape, tf.string)]) for shape in ([], [None])
    )

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.lists(st.lists(words | st.text(max_size=2)).map("".join), min_size=1, max_size=3))
    def check(texts):
        wanted = [vocabulary.encode(text) for text in texts]
        assert (one(texts[0]).numpy().tolist(), many(texts).to_list()) == (wanted[0], wanted)

    check()
    assert vocabulary.encode_tf(tf.constant([["<", "\\"]])).to_list() == [[[FIRST], [FIRST + 3]]]


def test_as_many_as_are_allowed_are_found(path):
    added = [AddedToken(FIRST + number, f"{number * 7919:x}-token") for number in range(MAX_ADDED_TOKENS)]
    ids = WithAddedTokens(path, 2, added).encode_tf(f"{added[-1].content} {added[5].content}")
    assert ids.numpy().tolist() == [added[-1].id, added[5].id]


@pytest.mark.parametrize("extra_ids", [1, 3])
def test_another_number_of_sentinels_would_move_them(path, extra_ids):
    with pytest.raises(ConfigError, match="'<' at the id 42"):
        WithAddedTokens(path, extra_ids, ADDED)


def test_a_run_takes_them_from_its_start_and_keeps_them(path, tmp_path, monkeypatch):
    start, notes = path.rpartition("/")[0], []
    monkeypatch.setattr(choosing.journal, "note", notes.append)
    chooser = choosing.Chooser(str(tmp_path), (str(tmp_path), start), None, None, False)
    for name, content in chooser.files_to_keep().items():
        (tmp_path / name).write_bytes(content)
    later = dataclasses.replace(chooser, folders=(str(tmp_path),))
    assert (later.choose().encode("<hl>"), notes) == ([FIRST + 1], [])

    with pytest.raises(ConfigError, match="goes with added tokens"):
        dataclasses.replace(later, bound_vocabulary=seqio.SentencePieceVocabulary(path, 2)).files_to_keep()
    assert [note.code for note in notes] == ["added_tokens_unused"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"input": "a\\tfox", "target": "a < dog\\r\\nbox"}'),
        ("a.csv", 'input,target\n"a\tfox","a < dog\r\nbox"'),
    ],
)
def test_a_table_keeps_an_added_line_break_and_a_right_prediction_equals_its_target(path, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    gin.bind_parameter("TsvTask.validation", str(tmp_path / name))
    chooser = choosing.Chooser(str(tmp_path), (path.rpartition("/")[0],), None, None, False)
    task.register_if_named("tsv", "validation", False, chooser, tmp_path / "copies")
    try:
        registered = seqio.TaskRegistry.get("tsv")
        (example,) = registered.get_dataset(None, "validation", shuffle=False).as_numpy_iterator()
    finally:
        seqio.TaskRegistry.remove("tsv")
        gin.clear_config()
    assert (example["inputs_pretokenized"], example["targets_pretokenized"]) == (b"a fox", b"a < dog\nbox")
    assert FIRST + CONTENTS.index("\n") in example["targets"]
    target = registered.postprocess_fn(example["targets_pretokenized"].decode(), example=example, is_target=True)
    assert target == chooser.choose().decode(example["targets"].tolist())
