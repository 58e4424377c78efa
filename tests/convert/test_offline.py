"""Converting with HF_HUB_OFFLINE=1, from a cache that is laid out as each way of filling it leaves it."""

import json
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from mtflms.convert.conversion import Conversion
from mtflms.errors import ConfigError
from tests.convert import tiny

COMMIT = "0123456789" * 4
ASKED_FOR = ("model.safetensors", "model.safetensors.index.json", "tokenizer_config.json", "vocab.txt")
with_listing = pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="an older client")
# Single downloads, by mtflms or Transformers, mark what is absent. snapshot_download lists all files, or did nothing.
RECORDS = ["markers", pytest.param("listing", marks=with_listing), "nothing"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tiny.save(tmp_path / "model", tiny.BERT, tiny.bert_weights(), shards=3)


def fill_cache(model, record, left_out=(), ref="main"):
    repository = Path(constants.HF_HUB_CACHE, "models--me--bert")
    files = {path.name: path for path in model.iterdir()}
    contents = {f"refs/{ref}": COMMIT}
    if record == "markers":
        contents |= {f".no_exist/{COMMIT}/{name}": "" for name in ASKED_FOR if name not in files}
    if record == "listing":
        listed = {name: {"size": path.stat().st_size, "blob_id": COMMIT} for name, path in files.items()}
        contents[f"trees/{COMMIT}.json"] = json.dumps({"format_version": 1, "files": listed})
    for name, text in contents.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    for name in files.keys() - set(left_out):
        (repository / "snapshots" / COMMIT / name).symlink_to(files[name])


def prepare(revision=None):
    return Conversion.prepare("me/bert", Path("out"), revision)


@pytest.mark.parametrize("record", RECORDS)
def test_a_sharded_model_with_no_tokenizer_settings_converts(model, record):
    fill_cache(model, record)
    conversion = prepare()
    assert all((conversion.tensors.read(name) == values).all() for name, values in tiny.bert_weights().items())
    assert any("tokenizer_config.json" in text for text in conversion.warnings()) == (record == "nothing")


@pytest.mark.parametrize("record", RECORDS)
def test_either_vocabulary_will_do_and_cached_settings_count(model, record):
    vocabulary = {token: number for number, token in enumerate(tiny.TOKENS)}
    (model / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    (model / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    fill_cache(model, record, left_out=["vocab.txt"], ref="refs/pr/1")
    for revision in ("refs/pr/1", COMMIT):
        recipe = prepare(revision).recipe
        assert recipe.files["vocab.txt"].split("\n")[:-1] == list(tiny.TOKENS)
        assert recipe.title.endswith(" cased")


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize("file", ["config.json", "vocab.txt", "model.safetensors.index.json", "model-1.safetensors"])
def test_a_file_that_the_cache_lacks_is_named_with_the_way_to_get_it(model, record, file):
    fill_cache(model, record, left_out=[file])
    with pytest.raises(ConfigError, match=rf"(?s)HF_HUB_OFFLINE is set.*{file}.*hf download me/bert"):
        prepare()


@with_listing
def test_settings_that_are_known_to_exist_are_never_guessed(model):
    (model / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    fill_cache(model, "listing", left_out=["tokenizer_config.json"])
    with pytest.raises(ConfigError, match=r"has no tokenizer_config\.json"):
        prepare()
