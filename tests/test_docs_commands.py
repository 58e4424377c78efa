"""Runs the commands that the manual shows, with stand-ins for the user's files and tiny models for the named ones."""

import gzip
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import forked
from mtflms.cli import demo_task
from tests import processes
from tests.cli.t5_runs import TINY
from tests.cli.test_t5_modes import OWN_TASK
from tests.test_docs import PAGES, command_lines

# The tutorials' tests run these pages' commands. The self-test has its own, and `...` stands for flags left out.
TESTED_ELSEWHERE = ("tutorial-t5.md", "tutorial-bert.md", "convert.md")
SMALLER = {"t5-3b": "t5-tiny", "t5-large": "t5-tiny", "512": "32", "128": "2"}
SMALLER |= {"--gin_file=models/t5.1.0.small.gin": "--gin_file=models/t5-tiny.gin"}
BRIEF = ["--gin_param=utils.run.train_steps=1", "--gin_param=utils.run.sequence_length={'inputs': 16, 'targets': 12}"]
PROGRAM = """\
import sys
import tensorflow as tf

def model_fn(features, mode):
    loss = tf.reduce_mean(tf.square(tf.compat.v1.layers.dense(features, 64)))
    update = tf.compat.v1.train.AdamOptimizer().minimize(loss, tf.compat.v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

tf.estimator.Estimator(model_fn, "out").train(lambda: tf.data.Dataset.from_tensors(tf.ones([64, 64])).repeat(), steps=3)
"""
LOG = "ResourceExhaustedError: OOM when allocating tensor with shape[8,512] and type float by allocator GPU_0_bfc\n"
LINES = list(
    dict.fromkeys(
        shlex.join(words)
        for page in PAGES
        if page.name not in TESTED_ELSEWHERE
        for words in command_lines(page)
        if words[:1] == ["mtflms"] and {"...", "selftest", "convert"}.isdisjoint(words)
    )
)


def _run(words):
    """A fork has its cards already, so a command that makes its own, or looks at the machine, gets a new process."""
    if words[0] == "doctor" or words[0].startswith("--softgpu"):
        done = processes.run_mtflms(*words)
    elif words[0] == "verify":
        done = processes.run_mtflms(*words, cards="64MiB")
    else:
        done = forked.mtflms(*words, cards_mib=[] if words[0] in ("plan", "tune") else [13_000])
    return done.status, done.stdout, done.stderr


def _run_all():
    forked.start()
    results = {}
    for number, line in enumerate(LINES):
        words = [SMALLER.get(word, word) for word in shlex.split(line)[1:]]
        shutil.copytree("files", str(number))
        os.chdir(str(number))
        sys.path.insert(0, str(Path.cwd()))
        results[line] = _run(words + BRIEF * ("t5" in words))
        os.chdir(os.pardir)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    files = tmp_path_factory.mktemp("manual") / "files"
    demo_task.write(files, examples=16)
    includes = [f"include {flag.partition('=')[2]!r}" for flag in TINY if flag.startswith("--gin_file")]
    bindings = ["TsvTask.train = 'train.tsv'", "SentencePiece.model_file = 'spiece.model'"]
    (files / "model.gin").write_text("\n".join([*includes, *bindings]))
    (files / "my_tasks.py").write_text(OWN_TASK.replace('"mine"', '"my_task"'))
    (files / "train.py").write_text(PROGRAM)
    (files / "own-command").write_text(f"#!{sys.executable}\n{PROGRAM}")
    (files / "own-command").chmod(0o755)
    (files / "train.log").write_text(LOG)
    (files / "train.log.gz").write_bytes(gzip.compress(LOG.encode()))
    return processes.call(_run_all, cwd=files.parent, env={"PATH": f"{files}{os.pathsep}{os.environ['PATH']}"})


@pytest.mark.parametrize("line", LINES)
def test_the_command_works(results, line):
    status, stdout, stderr = results[line]
    assert "Traceback" not in stderr
    if "train.log" in line:
        assert (status, "device_oom" in stdout) == (1, True)
    elif "doctor" in line and "--codes" not in line:  # The tests hide any real card.
        assert (status, "gpu_hidden" in stdout) == (1, True)
    else:
        assert status == 0, stderr[-4000:]
