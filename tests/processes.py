"""Runs child processes on software cards. A process has one set of cards, so each size needs its own."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 900

_RESULT = "result of the child: "
_PRELUDE = """\
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.compat.removed import prefer_keras_2
prefer_keras_2()
SoftwareCards.from_flags({cards!r}, {link!r}).install()
from tests.processes import answer
"""


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: str
    stderr: str

    def expect(self, status=0):
        """Fails, showing the child's output, unless it ended with `status`."""
        assert self.status == status, f"exit {self.status}, not {status}\n{self.stdout[-3000:]}\n{self.stderr[-8000:]}"
        return self

    @property
    def answer(self):
        """What a child that ended well last passed to `answer`."""
        lines = [line for line in self.expect(0).stdout.splitlines() if line.startswith(_RESULT)]
        return json.loads(lines[-1].removeprefix(_RESULT))


def answer(value):
    """In a child: hands `value` to the test, as JSON."""
    print("\n" + _RESULT + json.dumps(value, default=lambda array: array.tolist()), flush=True)


def environment(**overrides):
    """A child's environment: no real card, no metadata server, fixed hashes. None removes a variable."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    values = {**os.environ, "NO_GCE_CHECK": "true", "PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": "-1"}
    values |= {"PYTHONPATH": path, **overrides}
    return {name: str(value) for name, value in values.items() if value is not None}


def run(command, *, cwd=None, env=None, timeout=TIME_LIMIT_SECONDS):
    """Runs any command to its end. `env` holds overrides."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        check=False,
    )
    return Finished(done.returncode, done.stdout, done.stderr)


def mtflms_command(*args, cards=None, link=None):
    """The words of `mtflms [--softgpu CARDS] ARGS`, where `cards` is such as '120MiB,120MiB'."""
    flags = [f"--{name}={value}" for name, value in (("softgpu", cards), ("softgpu-link", link)) if value]
    return [sys.executable, "-m", "mtflms", *flags, *map(str, args)]


def run_mtflms(*args, cards=None, link=None, **options):
    """Runs the command line."""
    return run(mtflms_command(*args, cards=cards, link=link), **options)


def run_python(code, *args, cards=None, link=None, **options):
    """Runs source text once the cards are installed. It can call `answer(value)`, and has `args` in `sys.argv`."""
    source = _PRELUDE.format(cards=cards, link=link) + textwrap.dedent(code)
    return run([sys.executable, "-c", source, *args], **options)


def run_program(path, *args, **options):
    """Runs a Python file as `__main__` once the cards are installed."""
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return run_python(code, path, *args, **options)


def call(function, *args, **options):
    """Returns `function(*args)` from a child with cards. Arguments and result travel as JSON.

    The function must be at the top level of a module under tests/.
    """
    code = f"""
        import importlib, json, sys
        answer(importlib.import_module({function.__module__!r}).{function.__name__}(*json.loads(sys.argv[1])))
    """
    return run_python(code, json.dumps(args, default=str), **options).answer
