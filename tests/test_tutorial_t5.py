"""Runs the tutorial's own commands, with a tiny model for the download and fewer, shorter steps."""

import re
import shlex

from mtflms.cli import demo_task
from tests import processes
from tests.cli.t5_runs import TINY, params, run_all

SMALLER = {"'inputs': 512, 'targets': 128": "'inputs': 16, 'targets': 12", "train_steps=200": "train_steps=4"}


def commands():
    text = (processes.ROOT / "docs" / "tutorial-t5.md").read_text()
    for large, small in SMALLER.items():
        assert large in text
        text = text.replace(large, small)
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


def test_the_tutorial_works(tmp_path):
    download, *lines, last = commands()
    assert download.startswith("mtflms convert")
    demo_task.write(tmp_path / "start", examples=50)
    start = params("TsvTask.train=start/train.tsv", "SentencePiece.model_file=start/spiece.model", "run.train_steps=1")
    runs = {"pretrained": [*TINY, *start]}
    for number, line in enumerate(lines):
        if line.startswith("mtflms t5 "):
            runs[f"line {number}"] = shlex.split(line)[2:]
        else:
            processes.run(["sh", "-c", line], cwd=tmp_path).expect(0)

    results = list(run_all(tmp_path, "200MiB", in_full=runs).values())
    assert [result["status"] for result in results] == [0] * 4, results
    _, training, evaluation, _ = (result["stderr"] for result in results)
    assert "step 2/4" in training  # It went on from the pretrained checkpoint.
    assert "eval/tsv/sequence_accuracy at step 4" in evaluation
    assert re.fullmatch(r"b['\"].*\n", processes.run(["sh", "-c", last], cwd=tmp_path).expect(0).stdout)
