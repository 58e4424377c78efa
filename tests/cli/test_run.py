"""What a program keeps under `mtflms run`, and what it is told."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mtflms.cli.main import main
from tests import processes

TELL = "import json, sys, __main__; print(json.dumps([sys.argv, __name__, __main__.__file__, sys.path[0]]))\n"
ESTIMATOR = """
import tensorflow as tf
def train(model_fn, folder):
    tf.estimator.Estimator(model_fn, folder).train(lambda: tf.data.Dataset.from_tensors(1.0), steps=1)
"""
FILES = {
    "folder/tell.py": TELL,
    "package/__init__.py": "",
    "package/__main__.py": TELL,
    "bin/own-command": f"#!{sys.executable}\n{TELL}",
    "text.py": "raise SystemExit('no data')",
    "bug.py": ESTIMATOR + "train(lambda features, mode: 1 / 0, 'bug')",
    "cleared.py": ESTIMATOR
    + "import gin, mtflms; gin.clear_config(); tf.estimator.Estimator(lambda features: 0, 'cleared')\n"
    + "print(mtflms.SwapConfig().budget)",
    "unsaved.py": ESTIMATOR
    + """
import mesh_tensorflow as mtf
def model_fn(features, mode):
    print(mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""]).devices)
    return tf.estimator.EstimatorSpec(mode, loss=features, train_op=tf.no_op())
train(model_fn, 'unsaved')
""",
    "old.py": "import old_helper, tensorflow as tf; print(tf.executing_eagerly(), old_helper.NAMES)",
    "old_helper.py": """
import tensorflow as tf
from tensorflow import flags
from tensorflow.train import AdamOptimizer
from tensorflow.contrib.layers import layer_norm
import tensorflow.logging as logging
import tensorflow.nn.rnn_cell
from tensorflow.gfile import Exists
from tensorflow.flags import FLAGS
from tensorflow.layers import dense
assert FLAGS is flags.FLAGS and dense is tf.layers.dense
assert Exists(__file__) and logging is tf.logging and tensorflow.nn.rnn_cell is tf.nn.rnn_cell
normalized = layer_norm(tf.constant([[1.0, 3.0]]))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    NAMES = [v.op.name for v in tf.global_variables()], session.run(normalized).round(3).tolist()
""",
    "slim.py": "import tensorflow as tf\ntf.contrib.layers.batch_norm",
    "slim_import.py": "from tensorflow.contrib import slim",
    "slim_module.py": "import tensorflow.contrib.rnn",
}
# In this order: TensorFlow 1 cannot be turned off again.
COMMANDS = {
    "file": ["folder/tell.py", "--tf1", "--", "-m", "a b"],
    "module": ["-m", "package", "--help"],
    "command": ["own-command", "--gin_param=x"],
    "text": ["text.py"],
    "bug": ["bug.py"],
    "cleared": ["--gin_param", "SwapConfig.budget=12MiB", "cleared.py"],
    "unsaved": ["unsaved.py"],
    "as tf2": ["--tf2", "old.py"],
    "old": ["old.py"],
    "tf.contrib.layers.batch_norm": ["slim.py"],
    "tf.contrib.slim": ["slim_import.py"],
    "tf.contrib.rnn": ["slim_module.py"],
}


def _run_all():
    os.environ["PATH"] += os.pathsep + str(Path("bin").absolute())
    results = {}
    for name, argv in COMMANDS.items():
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            results[name] = [main(["run", *argv]), out.getvalue(), err.getvalue()]
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "bin/own-command").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def ran(folder):
    results = processes.call(_run_all, cards="50MiB", cwd=folder)
    return {name: processes.Finished(*result) for name, result in results.items()}


def test_each_kind_of_program_sees_what_python_would_show_it(ran, folder):
    tell, module, command = (
        str(folder / name) for name in ("folder/tell.py", "package/__main__.py", "bin/own-command")
    )
    seen = {name: json.loads(ran[name].expect(0).stdout) for name in ("file", "module", "command")}
    assert seen["file"] == [COMMANDS["file"], "__main__", tell, str(folder / "folder")]
    assert seen["module"] == [[module, "--help"], "__main__", module, str(folder)]
    assert seen["command"] == [[command, "--gin_param=x"], "__main__", command, str(folder / "bin")]


def test_a_program_without_an_estimator_is_told(ran):
    assert "[no_estimator]" in ran["file"].stderr
    assert "[no_estimator]" not in ran["cleared"].stderr


def test_its_own_failures_look_as_they_do_under_python(ran, folder):
    assert ran["text"].expect(1).stderr == "no data\n"
    trace = ran["bug"].expect(1).stderr.partition("Traceback (most recent call last):\n")[2]
    assert trace.startswith(f'  File "{folder / "bug.py"}"')
    assert "ZeroDivisionError" in json.loads((folder / "bug/mtflms/report.json").read_text())["findings"][0]["message"]


def test_the_budget_outlives_a_cleared_gin_config(ran):
    assert ran["cleared"].expect(0).stdout == "12MiB\n"


def test_a_mesh_is_not_moved_to_the_card_if_that_would_lose_its_training(ran):
    assert ran["unsaved"].expect(3).stdout == "['gpu:0']\n"
    assert "MtfCheckpointSaverListener" in ran["unsaved"].stderr


def test_a_local_module_makes_it_tensorflow_1(ran):
    assert ran["old"].expect(0).stdout == "False (['LayerNorm/beta', 'LayerNorm/gamma'], [[-1.0, 1.0]])\n"
    assert "for tf.flags in" in ran["old"].stderr
    assert "old_helper.py, line 3, uses tf.flags" in ran["as tf2"].expect(2).stderr
    assert "--tf1" in ran["as tf2"].stderr


@pytest.mark.parametrize("symbol", [name for name in COMMANDS if name.startswith("tf.")])
def test_a_symbol_that_the_shims_lack_is_named(ran, symbol):
    assert f"uses {symbol}, which mtflms does not supply" in ran[symbol].expect(2).stderr
    assert "Traceback" not in ran[symbol].stderr


def test_it_keeps_its_streams_signals_and_exit_status(tmp_path):
    (tmp_path / "waits.py").write_text(
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "os.write(2, b'INFO: its own line\\n')\n"
        "print(input().upper(), flush=True)\n"
        "time.sleep(600)\n"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = processes.mtflms_command("run", "waits.py")
    with subprocess.Popen(command, cwd=tmp_path, env=processes.environment(), text=True, **pipes) as child:
        print("hello", file=child.stdin, flush=True)
        echoed = child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        _, stderr = child.communicate()
    assert (echoed, child.returncode) == ("HELLO\n", 7)
    assert "INFO: its own line\n" in stderr


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ([], "no program"),
        (["absent.py"], "no file or command 'absent.py'"),
        (["x" * 5000], "no file or command"),
        (["-m", "absent.module"], "no module 'absent.module'"),
        (["-m", "train.py"], "drop -m"),
        (["-m", ".train"], "no module"),
        (["python", "train.py"], "takes the place of `python`"),
        (["job.sh"], "not a Python program"),
        (["wide.py"], "UTF-8"),
        (["."], "no __main__.py"),
        (["--tf1", "--tf2", "train.py"], "not allowed with"),
        (["--softgpu=1GiB", "train.py"], "before the command"),
        (["--gin_param=SwapConfig.budgte=1", "train.py"], "SwapConfig.budget"),
        (["--gin_param=Optimizer.rate=1", "train.py"], "own flags go after it"),
        (["--gin_file=absent.gin", "train.py"], "absent.gin"),
    ],
)
def test_bad_input_is_refused_before_the_program_starts(tmp_path, monkeypatch, capsys, argv, words):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("raise AssertionError")
    Path("wide.py").write_text("pass", encoding="utf-16")
    Path("job.sh").write_text("#!/bin/sh\npython train.py\n")
    assert main(["run", *argv]) == 2
    assert words in capsys.readouterr().err
