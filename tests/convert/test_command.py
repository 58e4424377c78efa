"""`mtflms convert` as a user meets it: what it prints, what it refuses, and what it leaves behind."""

import hashlib
import http.server
import json
import os
import shlex
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.cli.main import main
from mtflms.convert.conversion import Conversion
from mtflms.convert.folder import staged
from mtflms.errors import ConfigError
from tests.convert import tiny
from tests.convert.graphs import variables
from tests.processes import run_mtflms, run_python

BERT_FILES = {
    "checkpoint",
    "bert_model.ckpt.index",
    "bert_model.ckpt.data-00000-of-00001",
    "bert_config.json",
    "vocab.txt",
    "tokenizer_config.json",
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def bert(here):
    return tiny.save(here / "hf", tiny.BERT, tiny.bert_weights())


def refusal(capsys, model="./hf", folder="out"):
    """The message of a conversion that ends with exit status 2, and leaves the working directory as it was."""
    before = sorted(os.walk("."))
    assert main(["convert", model, folder]) == 2
    assert sorted(os.walk(".")) == before
    message = capsys.readouterr().err
    assert "fix: " in message
    return message


def printed_commands(output):
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  mtflms ")]


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("folder", ["new/deep/out", "empty", "empty/"])
def test_it_shows_progress_and_fills_a_new_or_empty_folder(bert, here, capsys, folder):
    (here / "empty").mkdir()
    (bert / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert main(["convert", "hf", folder]) == 0
    out, err = capsys.readouterr()
    assert names(here / folder) == BERT_FILES
    assert "converting: 100%" in err
    assert {"--do_lower_case=false", f"--vocab_file={folder.rstrip('/')}/vocab.txt"} < set(printed_commands(out)[0])


def test_the_printed_commands_fine_tune_and_run_a_t5(here, capsys):
    weights = tiny.t5_weights(tiny.FLAN)
    tiny.save(here / "hf", tiny.FLAN, weights)
    assert main(["convert", "hf", "my t5"]) == 0
    infer, fine_tune = printed_commands(capsys.readouterr().out)
    (here / "inputs.txt").write_text("the fox\n")
    (here / "train.tsv").write_text("the quick fox\ta lazy dog\n" * 20)
    small = ["utils.run.sequence_length={'inputs': 16, 'targets': 16}", "utils.run.batch_size=2", "run.train_steps=1"]
    for command in (infer, fine_tune):
        run_mtflms(*command, *(f"--gin_param={binding}" for binding in small), cards="200MiB").expect(0)
    assert len((here / "outputs.txt-1").read_text().splitlines()) == 1
    tuned = variables(here / "my t5-tuned")
    assert tuned["global_step"] == 1
    assert 0 < abs(tuned["shared/embedding"] - weights["shared.weight"]).max() < 0.01


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "roberta", "architectures": ["RobertaForMaskedLM"]}, "roberta, RobertaForMaskedLM"),
        ({"model_type": "t5", "architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"model_type": "t5", "relative_attention_max_distance": 256}, "relative_attention_max_distance = 256"),
        ({"model_type": "t5", "vocab_size": 10}, "has 40 pieces"),
        ({"position_embedding_type": "relative_key"}, 'position_embedding_type = "relative_key"'),
        ({"hidden_size": "wide"}, 'hidden_size = "wide"'),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,000"),
        ({"num_hidden_layers": 3}, "no tensor bert.encoder.layer.2."),
        ({"num_hidden_layers": 1}, "leaves no place"),
        ({"intermediate_size": 25}, "[24, 16], and its config.json calls for [25, 16]"),
        ({"vocab_size": 5}, "has room for 5"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(bert, capsys, change, expected):
    (bert / "config.json").write_text(json.dumps(tiny.BERT | change))
    assert expected in refusal(capsys)


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[" * 100_000, "nested too deeply"),
        ("spiece.model", None, "has no spiece.model"),
        ("spiece.model", "version 1 of a Git LFS pointer", "not a SentencePiece model"),
        ("spiece.model", "", "not a SentencePiece model"),
        ("model.safetensors.index.json", None, "has no model.safetensors"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "not a file beside it"),
        ("model-1.safetensors", None, "has no model-1.safetensors"),
        ("model-1.safetensors", "cut short", "not a whole safetensors file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_missing_or_damaged_file_is_named(here, capsys, file, content, expected):
    path = tiny.save(here / "hf", tiny.T5, tiny.t5_weights(tiny.T5), shards=2) / file
    path.unlink()
    if content is not None:
        path.write_text(content)
    assert expected in refusal(capsys)


@pytest.mark.parametrize(("values", "expected"), [(np.float32([0, np.nan]), "NaN"), (np.int8([0, 1]), "I8")])
def test_a_bad_last_tensor_leaves_nothing(here, capsys, values, expected):
    tiny.save(here / "hf", tiny.BERT, tiny.bert_weights() | {"cls.seq_relationship.bias": values})
    assert expected in refusal(capsys)


@pytest.mark.parametrize(
    ("model", "folder", "expected"),
    [
        ("hf", "hf", "is in use"),
        ("hf", "hf/vocab.txt", "is in use"),
        ("hf", "hf/vocab.txt/out", "Not a directory"),
        ("hf", "ram://out", "not a local folder"),
        ("./absent", "out", "neither a folder nor a name"),
        ("hf/model.safetensors", "out", "neither a folder nor a name"),
    ],
)
def test_bad_paths_are_refused(bert, capsys, model, folder, expected):
    assert expected in refusal(capsys, model, folder)


def test_two_conversions_never_share_a_folder(bert, here, capsys):
    with staged(here / "out", 0) as stage:
        (stage / "first").touch()
        assert "Another conversion" in refusal(capsys)
    assert names(here / "out") == {"first"}


def test_a_folder_that_fills_meanwhile_is_not_overwritten(bert, here):
    (here / "out").mkdir()
    with pytest.raises(ConfigError, match="in use"):
        Conversion.prepare("hf", here / "out").write(lambda _: (here / "out" / "vocab.txt").write_text("mine"))
    assert [path.read_text() for path in (here / "out").iterdir()] == ["mine"]


def test_a_disk_that_is_too_small_is_refused_at_once(here):
    with pytest.raises(ConfigError, match="free"), staged(here / "out", 1 << 60):
        pass
    assert names(here) == set()


def test_after_a_kill_there_is_no_folder_and_the_next_try_works(bert, here):
    code = """
        import os, pathlib, signal
        from mtflms.convert.folder import staged
        with staged(pathlib.Path("out"), 0) as stage:
            (stage / "part-0.index").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    run_python(code, cwd=here).expect(-signal.SIGKILL)
    assert not (here / "out").exists()
    assert main(["convert", "hf", "out"]) == 0
    assert (names(here), names(here / "out")) == ({"hf", "out"}, BERT_FILES)


def test_any_config_is_converted_or_refused(bert, here):
    values = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.just({}))
    keys = st.sampled_from(sorted({*tiny.BERT, *tiny.FLAN, "hidden_act", "dense_act_fn", "dropout_rate"}))

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([tiny.BERT, tiny.T5]), st.dictionaries(keys, values, max_size=2))
    def check(config, change):
        (bert / "config.json").write_text(json.dumps(config | change))
        try:
            conversion = Conversion.prepare("hf", here / "out")
        except ConfigError as error:
            assert error.finding.fix
        else:
            assert conversion.parameters == sum(value.size for value in tiny.bert_weights().values())

    check()


@pytest.fixture
def hub(bert):
    """A stand-in for the Hub on the loopback, with one model, me/bert. Yields a child's environment."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            known, path = self.path.startswith("/me/bert/resolve/"), bert / self.path.rpartition("/")[2]
            found = known and path.is_file()
            body = path.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            headers = (
                {"ETag": hashlib.sha256(body).hexdigest()}
                if found
                else {"X-Error-Code": "EntryNotFound" if known else "RepoNotFound"}
            )
            for name, value in (headers | {"X-Repo-Commit": "0" * 40, "Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cache = bert.parent / "cache"
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1", "HF_HOME": cache} | {
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": None,
            "HF_TOKEN": None,
        }
        server.shutdown()


def test_a_name_is_fetched_from_the_hub(hub, here):
    assert "no such model" in run_mtflms("convert", "me/other", "out", env=hub).expect(2).stderr
    code = """
        import pathlib
        from mtflms.convert.conversion import Conversion
        answer(Conversion.prepare("me/bert", pathlib.Path("out")).tensors.read("cls.predictions.bias"))
    """
    assert run_python(code, env=hub).answer == tiny.bert_weights()["cls.predictions.bias"].tolist()
