"""Looks for each GPU library as TensorFlow's loader would. It loads them, so it runs in a child process."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Library(NamedTuple):
    """`elsewhere` is a folder that has it, off the loader's path. `siblings` are the files of its other versions."""

    name: str
    error: str = ""
    elsewhere: str = ""
    siblings: Sequence[str] = ()
    needed_by: str = ""  # The library that TensorFlow wants, if that one is there and this one is what it lacks.


def find_libraries(names: Sequence[str], tensorflow_folder: str) -> list[Library]:
    # TensorFlow's RUNPATH names the folders of NVIDIA's wheels.
    wheels = sorted(Path(tensorflow_folder).parent.glob("nvidia/*/lib"))
    return [_find(name, wheels) for name in names]


def _find(name: str, wheels: list[Path]) -> Library:
    errors = []
    for candidate in (name, *_files(wheels, name)):
        try:
            ctypes.CDLL(str(candidate))
            return Library(name)
        except OSError as error:
            errors.append(str(error))
    lacked = re.match(r"([^/:\s]+): cannot open shared object file", errors[-1])
    if lacked and lacked[1] != name:
        return _where_else(lacked[1], errors[-1], wheels)._replace(needed_by=name)
    return _where_else(name, errors[-1], wheels)


def _where_else(name: str, error: str, wheels: list[Path]) -> Library:
    searched = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder] + wheels
    usual = [folder for folder in _usual_folders() if folder not in searched]
    versions = _files([*searched, *usual, *_cached_folders()], name.partition(".so")[0] + ".so.*")
    siblings = {path.name: str(path) for path in reversed(versions) if not f"{path.name}.".startswith(f"{name}.")}
    elsewhere = next((str(path.parent) for path in _files(usual, name)), "")
    return Library(name, error, elsewhere, sorted(siblings.values()))


def _files(folders: Iterable[Path], pattern: str) -> list[Path]:
    return [path for folder in folders if os.access(folder, os.R_OK | os.X_OK) for path in sorted(folder.glob(pattern))]


def _usual_folders() -> list[Path]:
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "ROCM_PATH", "CONDA_PREFIX") if os.environ.get(name)]
    homes += [Path(sys.prefix), *_files([Path("/usr/local"), Path("/opt")], "cuda*"), *_files([Path("/opt")], "rocm*")]
    return [home / folder for home in homes for folder in ("lib64", "lib")]


def _cached_folders() -> list[Path]:
    ldconfig = shutil.which("ldconfig") or shutil.which("/sbin/ldconfig")
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout if ldconfig else b""
    return sorted({Path(line.split(" => ")[1]).parent for line in os.fsdecode(listing).splitlines() if " => " in line})
