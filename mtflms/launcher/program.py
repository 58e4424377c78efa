"""A user's Python program: a file, a module or a console script, run in this process as `python` would run it."""

from __future__ import annotations

import builtins
import os
import runpy
import shlex
import shutil
import sys
import sysconfig
import types
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mtflms.compat import tf1_names
from mtflms.errors import ConfigError

_HEAD_BYTES = 1024


@dataclass(frozen=True)
class Program:
    """The program that `mtflms run` is given.

    Attributes:
        name: The path or the module, as `sys.argv[0]` or `-m` has it.
        source: The file that runs first.
        home: What `sys.path` starts with.
        packages: The installed packages that are the program's own code, and not its libraries.
    """

    name: str
    is_module: bool
    source: Path
    home: str
    packages: frozenset[str] = frozenset()

    @classmethod
    def from_module(cls, name: str) -> Program:
        search_path = [str(Path.cwd()), *sys.path]
        source = tf1_names.module_file(f"{name}.__main__", search_path) or tf1_names.module_file(name, search_path)
        if source is None or source.stem == "__init__":
            fix = "Check the name, or install its package."
            if name.partition(".")[0] == "bert":
                fix = "pip install bert-tensorflow, and name one of its programs, such as bert.run_classifier."
            elif name.endswith(".py"):
                fix = f"For a file, drop -m: mtflms run {shlex.quote(name)}"
            raise ConfigError(f"There is no module {name!r} to run.", fix)
        return cls(name, True, source, search_path[0], frozenset([name.partition(".")[0]]))

    @classmethod
    def from_path(cls, name: str) -> Program:
        """A name with no folder in it may be a command. Those that were installed beside mtflms come first."""
        if os.path.exists(name):  # noqa: PTH110 (unlike Path.exists, it takes a name that is too long)
            path = Path(name).absolute()
            if path.is_dir() or zipfile.is_zipfile(path):
                if path.is_dir() and not (path / "__main__.py").is_file():
                    raise ConfigError(f"{name} is a folder with no __main__.py.", "Name a Python file in it.")
                return cls(name, False, path / "__main__.py", str(path))
            _require_python(path, is_command=False)
            return cls(name, False, path, str(path.resolve().parent))
        command = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
        if command is None:
            raise ConfigError(f"There is no file or command {name!r}.", "Check the path. For a module, put -m first.")
        path = Path(command).absolute()
        _require_python(path, is_command=True)
        tree = tf1_names.parse(path)
        imported = {module.partition(".")[0] for module in tf1_names.imports(tree)} if tree else set()
        return cls(command, False, path, str(path.resolve().parent), frozenset(imported - sys.stdlib_module_names))

    def tf1_use(self) -> tf1_names.Use | None:
        """A name in its source that only TensorFlow 1 has. This imports TensorFlow."""
        module = self.name + ".__main__" * (self.source.stem == "__main__") if self.is_module else "__main__"
        return tf1_names.first_use(self.source, module, self.packages, [self.home, *sys.path[1:]])

    def run(self, args: Sequence[str]) -> None:
        sys.argv[:] = [self.name, *args]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = self.home
        if self.is_module:
            # `tf.app.run` looks for `main` in `sys.modules["__main__"]`.
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        elif str(self.source.parent) == self.home == str(Path(self.name).absolute()):
            runpy.run_path(self.name, run_name="__main__")
        else:  # runpy would leave `__file__` relative, which breaks a program that changes its folder.
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            vars(module).update(__file__=str(self.source), __builtins__=builtins, __cached__=None)
            exec(compile(self.source.read_bytes(), self.source, "exec", dont_inherit=True), vars(module))


def _require_python(path: Path, is_command: bool) -> None:
    if not path.is_file():
        return  # A pipe can be read only once.
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    if path.name.startswith("python") and b"\0" in head:
        raise ConfigError("`mtflms run` takes the place of `python`.", f"Drop the word {path.name}.")
    if path.suffix == ".py" and b"\0" in head:
        raise ConfigError(f"Python cannot read {path}, which is not UTF-8 text.", "Save it as UTF-8.")
    # Where the interpreter's path is long, pip starts a script with /bin/sh, which then starts Python.
    names_python = b"python" in head.partition(b"\n")[0] or b"'''exec'" in head
    is_other = not names_python if head.startswith(b"#!") else is_command or path.suffix in (".sh", ".ipynb")
    if b"\0" in head or (is_other and path.suffix != ".py"):
        raise ConfigError(f"{path} is not a Python program.", "Put `mtflms run` where it starts Python.")
