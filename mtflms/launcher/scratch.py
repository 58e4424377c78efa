"""Keeps a program that is being verified or planned out of its own model_dir."""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms import patches
from mtflms.errors import ConfigError
from mtflms.patches import Stock
from mtflms.runtime.process import PROCESS
from mtflms.units import MIB

_FOLDER_FLAG = re.compile(r"--?(model|output|out|train|checkpoint|ckpt|save|job|log|export)[-_]?dir")
_CHECKPOINT_PART = re.compile(r".*\.(index|meta|data-\d+-of-\d+)")
_COPIED_BYTES = 64 * MIB
_WRITING = os.O_WRONLY | os.O_RDWR
# TensorFlow's file functions, and the positions of the paths that they change.
_TF_WRITERS = {
    patches.FILE_OPEN_TO_WRITE: (0,),
    patches.FILE_WRITE: (0,),
    patches.FILE_DELETE: (0,),
    patches.FILE_DELETE_TREE: (0,),
    patches.FILE_RENAME: (0, 1),
    patches.FILE_COPY: (1,),
}


class Scratch:
    """Stand-ins for a program's output folders, under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._stand_ins: dict[Path | None, Path] = {}

    def take_over(self, command: str, args: Sequence[str]) -> list[str]:
        """Returns the arguments with which to run `mtflms COMMAND` in this process, which it changes for good."""
        words = self._redirected(args)
        if command == "t5" and words == list(args):
            words.insert(0, f"--model_dir={self._stand_in_for(None)}")
        PROCESS.report_dir = self._stand_in_for(None)
        patches.ESTIMATOR_INIT.add(self._init_estimator)
        self._guard()
        return words

    def _init_estimator(self, stock: Stock, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        stock(estimator, *args, **kwargs)
        estimator._config = estimator._config.replace(model_dir=self._stand_in_for(estimator.model_dir))
        estimator._model_dir = estimator._config.model_dir

    def _redirected(self, args: Sequence[str]) -> list[str]:
        """Returns `args` with a stand-in for the value of each flag such as --model_dir."""
        words = list(args)
        for number, word in enumerate(args):
            flag, equals, value = word.partition("=")
            if _FOLDER_FLAG.fullmatch(flag) and value:
                words[number] = f"{flag}={self._stand_in_for(value)}"
            elif _FOLDER_FLAG.fullmatch(flag) and not equals and number + 1 < len(args):
                words[number + 1] = self._stand_in_for(args[number + 1])
        return words

    def _stand_in_for(self, folder: str | None) -> str:
        """A folder from which training resumes as it would from `folder`. For a remote one, it is empty."""
        source = Path(folder).resolve() if folder and "://" not in folder else None
        if source and source.is_relative_to(self._root):
            return str(source)
        if source not in self._stand_ins:
            target = self._stand_ins[source] = self._root / str(len(self._stand_ins))
            target.mkdir(parents=True)
            for file in source.iterdir() if source and source.is_dir() else ():
                _mirror(file, target / file.name)
        return str(self._stand_ins[source])

    def _guard(self) -> None:
        """From now on nothing saves checkpoints, summaries come here, and a change to a model_dir is refused."""
        for patch in patches.SAVER_CALLBACKS:
            patch.add(lambda *args, **kwargs: None)
        events = self._root / "events"
        patches.EVENT_WRITER_INIT.add(lambda stock, writer, logdir, *a, **k: stock(writer, events, *a, **k))
        for patch in _TF_WRITERS:
            patch.add(functools.partial(self._write_checked, patch))
        sys.addaudithook(self._audit)

    def _write_checked(self, patch: patches.Patch, stock: Stock, *args: Any, **kwargs: Any) -> object:
        for position in _TF_WRITERS[patch]:
            self._check(args[position], whole_tree=patch is patches.FILE_DELETE_TREE)
        return stock(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and args[2] & _WRITING) or (event == "os.remove" and args[1] == -1):
            self._check(args[0], whole_tree=False)
        elif event == "shutil.rmtree":
            self._check(args[0], whole_tree=True)
        elif event == "os.rename":
            self._check(args[0], whole_tree=True)
            self._check(args[1], whole_tree=False)

    def _check(self, name: str | bytes | Path | int, whole_tree: bool) -> None:
        if isinstance(name, int) or "://" in os.fsdecode(name):
            return
        given = Path(os.fsdecode(name)).absolute()
        path = given.parent.resolve() / given.name
        if path.is_relative_to(self._root.parent):
            return
        is_in_one = (path.parent / "checkpoint").is_file() or any(
            map(path.is_relative_to, filter(None, self._stand_ins))
        )
        if is_in_one or (whole_tree and path.is_dir() and any(file.is_file() for file in path.rglob("checkpoint"))):
            raise ConfigError(
                f"The program would change {path}, and this command never touches a model_dir.",
                "Let it take that folder from --model_dir or --output_dir, which are given a scratch folder.",
            )


def _mirror(file: Path, target: Path) -> None:
    """Only checkpoints are linked, which nothing writes to: a write to any other link would reach the original."""
    if not file.is_file() or ".tfevents." in file.name:
        return
    if _CHECKPOINT_PART.fullmatch(file.name):
        target.symlink_to(file)
    elif file.stat().st_size <= _COPIED_BYTES:
        shutil.copyfile(file, target)
