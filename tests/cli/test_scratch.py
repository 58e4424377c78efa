import os
import shutil
from pathlib import Path

from mtflms.errors import ConfigError
from tests import processes


def _try_to_change_a_model_dir():
    import tensorflow as tf

    from mtflms import compat

    compat.install()
    from mtflms.launcher.scratch import Scratch

    given = ["--output_dir=runs/old", "--data_dir=data", "--model-dir", "new"]
    args = Scratch(Path("scratch/dirs")).take_over("run", given)
    attempts = {
        "rmtree": lambda: shutil.rmtree("runs", ignore_errors=True),
        "remove": lambda: os.unlink("runs/old/model.ckpt-5.index"),  # noqa: PTH108
        "rename": lambda: Path("runs/old").rename("runs/older"),
        "write": lambda: Path("runs/old/notes.txt").write_text("lost"),
        "gfile write": lambda: tf.io.gfile.GFile("runs/old/notes.txt", "w").write("lost"),
        "gfile rmtree": lambda: tf.io.gfile.rmtree("runs"),
        "elsewhere": lambda: Path("cache.txt").write_text("kept"),
        "stand-in": lambda: Path(args[0].partition("=")[2], "notes.txt").write_text("other"),
    }
    allowed = []
    for name, attempt in attempts.items():
        try:
            attempt()
            allowed.append(name)
        except ConfigError:
            continue
    return args, allowed


def test_a_program_cannot_change_a_model_dir(tmp_path):
    files = {"checkpoint": "state", "model.ckpt-5.index": "index", "notes.txt": "notes"}
    (tmp_path / "runs/old").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "runs/old" / name).write_text(text)

    args, allowed = processes.call(_try_to_change_a_model_dir, cwd=tmp_path)

    stand_ins = tmp_path / "scratch/dirs"
    assert args == [f"--output_dir={stand_ins}/0", "--data_dir=data", "--model-dir", f"{stand_ins}/1"]
    assert allowed == ["elsewhere", "stand-in"]
    assert (stand_ins / "0/model.ckpt-5.index").read_text() == "index"
    assert {file.name: file.read_text() for file in (tmp_path / "runs/old").iterdir()} == files
