import re

import pytest

from mtflms.cli import demo_task
from mtflms.cli.main import main
from tests import processes
from tests.cli.t5_runs import TINY, params
from tests.cli.test_run_programs import PLAIN

# The kind of fault that a wrong swap-in would be: one op of the backward pass reads another tensor of the same shape.
BROKEN = f"""
import runpy
from mtflms.runtime.own_session import OwnSession

def install(self, step, *args, stock=OwnSession.install, **kwargs):
    for node in [node for node in step.nodes.values() if node.op == "ReluGrad"][-1:]:
        step = step.with_nodes({{**step.nodes, node.name: node._replace(inputs=node.inputs[:1] * 2)}})
    return stock(self, step, *args, **kwargs)

OwnSession.install = install
runpy.run_path({str(PLAIN)!r})
"""


def test_a_convolutional_estimator_trains_like_stock_on_a_third_of_its_peak(tmp_path):
    done = processes.run_mtflms(
        "verify", "--steps=2", "run", PLAIN, "conv", "--model_dir=out", cards="69MiB", cwd=tmp_path
    )
    assert "the runs agree" in done.expect(0).stdout
    assert float(re.search(r"stock needs ([\d.]+) MiB.* on the CPU", done.stderr)[1]) >= 3 * 69
    assert not list(tmp_path.iterdir())


def test_a_broken_rewrite_is_caught(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    command = ["verify", "--steps=1", "run", "--gin_param=SwapConfig.budget=40MiB", "broken.py", "dense"]
    done = processes.run_mtflms(*command, cards="200MiB", cwd=tmp_path).expect(1)
    assert "dense/kernel" in done.stdout
    assert "differs\n" not in done.stdout  # After one step, only the weights can tell.
    assert "CPU" not in done.stdout + done.stderr


def test_a_program_with_no_estimator_is_refused_before_it_trains_or_saves(tmp_path):
    (tmp_path / "fit.py").write_text(
        "import numpy as np, tensorflow as tf\n"
        "model = tf.keras.Sequential([tf.keras.layers.Dense(2)])\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(np.ones((4, 3)), np.ones((4, 2)))\n"
        "model.save_weights('model.weights.h5')\n"
    )
    done = processes.run_mtflms("verify", "run", "fit.py", cards="64MiB", cwd=tmp_path).expect(2)
    assert "only an Estimator" in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["fit.py"]


def test_t5_with_dropout_agrees_and_its_model_dir_is_untouched(tmp_path):
    demo_task.write(tmp_path, examples=50)
    (tmp_path / "out").mkdir()
    (tmp_path / "spiece.model").rename(tmp_path / "out" / "spiece.model")
    flags = [flag for flag in TINY if "SentencePiece" not in flag]
    flags += params("run.sequence_length={'inputs': 128, 'targets': 64}", "dropout_rate=0.1", "num_layers=1")
    flags += params("run.batch_size=8", "SwapConfig.budget=16MiB")
    done = processes.run_mtflms("verify", "t5", "--model_dir=out", *flags, cards="200MiB", cwd=tmp_path).expect(0)
    assert "the runs agree" in done.stdout
    assert "nothing was rewritten" not in done.stdout
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["spiece.model"]


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ([], "no `t5` or `run` command"),
        (["demo"], "no `t5` or `run` command"),
        (["t5"], "no flags"),
        (["run", "absent.py"], "absent.py"),
        (["--steps=0", "run", "x"], "--steps"),
        (["--steps=many", "run", "x"], "--steps"),
        (["--tolerance=nan", "run", "x"], "--tolerance"),
    ],
)
def test_bad_input_is_refused_at_once(capsys, argv, words):
    assert main(["verify", *argv]) == 2
    assert words in capsys.readouterr().err
