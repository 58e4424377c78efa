"""Runs the tutorial's own commands, with a tiny model for the download, on a card too small for it."""

import json
import re
import shlex

import pytest
from safetensors.numpy import load_file

from mtflms.cli.main import main
from tests import processes
from tests.cli import bert_files


def commands():
    text = (processes.ROOT / "docs" / "tutorial-bert.md").read_text()
    assert "--max_seq_length=256" in text
    blocks = re.findall(r"```sh\n(.*?)```", text.replace("=256", f"={bert_files.LENGTH}"), re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


def test_the_tutorial_works(tmp_path, monkeypatch):
    import tensorflow as tf

    download, *preparation, training, last, way_back = commands()
    assert download.startswith("mtflms convert")
    (tmp_path / "pretrained").mkdir()
    bert_files.write(tmp_path / "pretrained")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        bias = tf.compat.v1.get_variable("bert/pooler/dense/bias", initializer=[0.25] * bert_files.WIDTH)
        session.run(bias.initializer)
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "pretrained" / "bert_model.ckpt"))
    for line in preparation:
        processes.run(["sh", "-c", line], cwd=tmp_path).expect(0)

    done = processes.run_mtflms(*shlex.split(training)[1:], cards="20MiB", cwd=tmp_path).expect(0)

    assert "running as TensorFlow 1, for tf.contrib" in done.stderr
    reports = [json.loads(path.read_text()) for path in (tmp_path / "tuned" / "mtflms").glob("report*.json")]
    assert {report["mode"] for report in reports} == {"train", "eval", "infer"}
    assert all(report["placement"]["verdict"] == "ok" for report in reports)
    assert not [finding for report in reports for finding in report["findings"]]  # The open batch size was found.
    bert_files.assert_swapped(tmp_path / "tuned")
    warm = tf.train.load_variable(str(tmp_path / "tuned"), "bert/pooler/dense/bias")
    assert warm == pytest.approx(0.25, abs=0.01)
    assert (warm != 0.25).any()
    results = processes.run(["sh", "-c", last], cwd=tmp_path).expect(0).stdout
    assert re.search(r"(?s)eval_accuracy = .*global_step = 4\n.*(0\.\d+\t0\.\d+\n){2}\Z", results)

    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(way_back)[1:]) == 0
    tensors = load_file("tuned-hf/model.safetensors")
    assert (tensors["bert.pooler.dense.bias"] == warm).all()
    assert (tensors["classifier.weight"] == tf.train.load_variable("tuned", "output_weights")).all()
