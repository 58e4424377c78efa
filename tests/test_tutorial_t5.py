"""Runs the tutorial's own commands, with a tiny model for the download and fewer, shorter steps."""

import ast
import re
import shlex

from safetensors.numpy import load_file

from mtflms.cli.main import main
from tests import processes
from tests.cli.t5_runs import run_all
from tests.convert import tiny

SMALLER = {"'inputs': 512, 'targets': 128": "'inputs': 16, 'targets': 12", "train_steps=200": "train_steps=4"}
SMALLER |= {"outputs.200.txt": "outputs.4.txt"}


def commands():
    text = (processes.ROOT / "docs" / "tutorial-t5.md").read_text()
    for large, small in SMALLER.items():
        assert large in text
        text = text.replace(large, small)
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


def test_the_tutorial_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    download, *lines, reading, way_back = commands()
    weights = tiny.t5_weights(tiny.T5)
    (tmp_path / "google-t5").mkdir()
    tiny.save(tmp_path / "google-t5/t5-small", tiny.T5, weights)  # A folder of that name comes before the Hub.
    assert main(shlex.split(download)[1:]) == 0
    runs = {}
    for number, line in enumerate(lines):
        if line.startswith("mtflms t5 "):
            runs[f"line {number}"] = shlex.split(line)[2:]
        else:
            processes.run(["sh", "-c", line]).expect(0)

    results = list(run_all(tmp_path, "200MiB", in_full=runs).values())
    assert [result["status"] for result in results] == [0] * 3, results
    assert "eval/tsv/sequence_accuracy at step 4" in results[1]["stderr"]
    predicted = ast.literal_eval((tmp_path / "outputs.txt-4").read_text()).decode()
    assert processes.run(["sh", "-c", reading]).expect(0).stdout == predicted + "\n"

    assert main(shlex.split(way_back)[1:]) == 0
    tuned = load_file("tuned-hf/model.safetensors")
    assert set(tuned) == set(weights)
    assert 0 < abs(tuned["shared.weight"] - weights["shared.weight"]).max() < 0.05
