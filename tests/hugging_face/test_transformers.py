"""There and back, judged by Transformers itself. It downloads three published models. `pytest -s` shows the figures."""

import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from tests import processes
from tests.cli import bert_files
from tests.cli.t5_runs import params
from tests.convert import tiny
from tests.hugging_face import ours

PYTHON = os.environ["MTFLMS_TRANSFORMERS_PYTHON"]
TOLERANCE = 1e-3
LENGTH = 24
PAIRS = [("the quick brown fox", "a lazy dog"), ("five wizards box over the dog", "the fox jumps")]
ADDED = ["{", "}", "<", "\\", "<hl>", "New York", "gradient", "mtflms"], ["<sep>", "[E1]"]
MARKED = [("a <hl> fox<sep>{dog}", "{ fox }"), ("mtflms in New York", "a<b")]
ACCENTED = [("sehr schön so", "grün ü"), ("the fox", "été")]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def theirs(function, *args):
    script = Path(__file__).with_name("theirs.py")
    processes.run([PYTHON, script, function, json.dumps(args)], env={"PYTHONPATH": None}).expect(0)
    return json.loads(Path("theirs.json").read_text())


def mtflms(*words, cards=None):
    return processes.run_mtflms(*words, cards=cards).expect(0)


def there_and_back(model, architecture):
    printed = mtflms("convert", model, "pretrained").stdout
    mtflms("convert", "--to", "hf", "pretrained", "back")
    found = theirs("compare", model, "back")
    print(f"\n{model}: {found}")
    assert (found["class"], found["differing"], found["faults"]) == (architecture, [], [])
    return [shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("  mtflms ")]


def assert_agree(found, wanted):
    assert found["ids"] == wanted["ids"]
    gap = np.abs(np.subtract(found["logits"], wanted["logits"])).max()
    print(f"logits differ by {gap:.1e}")
    assert gap < TOLERANCE < np.std(wanted["logits"]) / 10


@pytest.mark.parametrize("model", ["mt5", "byt5", "added", "google-t5/t5-small", "google/flan-t5-small"])
def test_t5(model):
    is_tiny, pairs = model in ("mt5", "byt5"), {"byt5": ACCENTED, "added": MARKED}.get(model, PAIRS)
    if model == "added":
        theirs("add_tokens", "google-t5/t5-small", model, ADDED[0], [])
    if is_tiny:
        theirs("save_tiny", model, model)
    if model == "mt5":
        Path("mt5/spiece.model").write_bytes(tiny.sentencepiece_model(has_sentinels=True, model_type="unigram"))
    _, fine_tune = there_and_back(model, f"{'M' * (model == 'mt5')}T5ForConditionalGeneration")
    Path("train.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs) * 40, encoding="utf-8")
    Path("inputs.txt").write_text("".join(f"{source}\n" for source, _ in pairs), encoding="utf-8")
    steps = 150 if is_tiny else 12
    settings = params(f"run.sequence_length={LENGTH}", "run.batch_size=2", f"run.train_steps={steps}")
    mtflms(
        *fine_tune,
        *settings,
        *params("constant_learning_rate.learning_rate=0.01", "TsvTask.header=False"),
        cards="1GiB",
    )
    saved = ["--model_dir=pretrained-tuned", "--gin_file=pretrained-tuned/operative_config.gin"]
    files = params("input_filename='inputs.txt'", "output_filename='outputs.txt'")
    mtflms("t5", *saved, "--gin_file=predict.gin", *files, cards="1GiB")
    mtflms("convert", "--to", "hf", "pretrained-tuned", "tuned")

    assert theirs("compare", model, "tuned")["differing"]
    results = theirs("run_t5", "tuned", pairs, LENGTH)
    for found, wanted in zip(results, processes.call(ours.run_t5, "pretrained-tuned", pairs), strict=True):
        assert_agree(found, wanted)
    greedy = Path(f"outputs.{steps}.txt").read_text("utf-8").splitlines()
    print(f"greedy output: {greedy}")
    assert [result["greedy"] for result in results] == greedy
    assert all(greedy)


def test_a_t5_that_transformers_has_saved_keeps_its_vocabulary():
    theirs("save_again", "google-t5/t5-small", "saved")
    assert not Path("saved/spiece.model").exists()
    there_and_back("saved", "T5ForConditionalGeneration")
    mtflms("convert", "google-t5/t5-small", "original")
    lines = (processes.ROOT / "docs/benchmarks.md").read_text().splitlines() + [source for source, _ in ACCENTED]
    rebuilt, original = (SentencePieceProcessor(f"{folder}/spiece.model") for folder in ("pretrained", "original"))
    assert rebuilt.encode(lines) == original.encode(lines)
    assert theirs("run_t5", "back", ACCENTED, LENGTH) == theirs("run_t5", "saved", ACCENTED, LENGTH)


def lines_with_added_tokens():
    texts = [(processes.ROOT / name).read_text() for name in ("docs/t5.md", "mtflms/report/page/parts.html.j2")]
    marks = "[E1] a<sep>b <extra_id_0>, <extra_id_99> <</s> New  York, New Yorker <hl><hl"
    return [*"".join(texts).splitlines(), marks]


def test_tokens_added_to_a_t5_are_read_as_there_and_go_back():
    theirs("add_tokens", "google-t5/t5-small", "saved", *ADDED)
    there_and_back("saved", "T5ForConditionalGeneration")
    wanted = theirs("tokenize", "saved", lines := lines_with_added_tokens())
    assert processes.call(ours.tokenize, "pretrained", lines) == [wanted[0]] * 2
    assert theirs("tokenize", "back", lines) == wanted
    assert len({own for ids in wanted[0] for own in ids if own >= 32100}) > 7


def test_tokens_added_to_a_bert_go_back():
    theirs("add_tokens", "google-bert/bert-base-uncased", "saved", *ADDED)
    mtflms("convert", "saved", "pretrained")
    mtflms("convert", "--to", "hf", "pretrained", "back")
    wanted = theirs("tokenize", "saved", lines := lines_with_added_tokens())
    assert theirs("tokenize", "back", lines) == wanted
    assert len({own for ids in wanted[0] for own in ids if own >= 30522}) > 3


def test_bert_base_as_a_classifier():
    (fine_tune,) = there_and_back("google-bert/bert-base-uncased", "BertForPreTraining")
    Path("data").mkdir()
    Path("data/train.tsv").write_text("a\t1\t\tThe cat sat on the mat.\nb\t0\t\tmat the on sat cat the\n" * 12)
    mtflms(*fine_tune, "--max_seq_length=16", "--train_batch_size=4", "--num_train_epochs=1", cards="2GiB")
    assert "AutoModelForSequenceClassification" in mtflms("convert", "--to", "hf", "pretrained-tuned", "tuned").stdout
    text = "A Café's dog sat on the unmatted mat."
    wanted = processes.call(ours.run_bert, "run_classifier", "pretrained-tuned", "pretrained", text)
    assert_agree(theirs("run_bert", "tuned", text), wanted)


def test_a_tiny_bert_on_squad():
    bert_files.write(Path())
    files = ["--vocab_file=vocab.txt", "--bert_config_file=bert_config.json", "--train_file=squad.json"]
    sizes = ["--max_seq_length=32", "--max_query_length=8", "--train_batch_size=4", "--learning_rate=0.01"]
    mtflms("run", "-m", "bert.run_squad", *files, *sizes, "--do_train", "--output_dir=out", cards="100MiB")
    mtflms("convert", "--to", "hf", "out", "tuned")
    text = "Who sat? The cat."
    assert_agree(theirs("run_bert", "tuned", text), processes.call(ours.run_bert, "run_squad", "out", ".", text))


def test_the_tutorials_last_step_runs_in_transformers():
    (code,) = re.findall(r"```python\n(.*?)```", (processes.ROOT / "docs/tutorial-t5.md").read_text(), re.DOTALL)
    mtflms("convert", "google-t5/t5-small", "tuned")
    mtflms("convert", "--to", "hf", "tuned", "tuned-hf")
    assert processes.run([PYTHON, "-c", code], env={"PYTHONPATH": None}).expect(0).stdout.strip()
