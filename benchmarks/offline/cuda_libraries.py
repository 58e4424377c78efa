"""Finds the CUDA libraries that a machine already has, and offers them under the names that TensorFlow opens.

TensorFlow's wheel links to none of them. It opens each by name, looks its functions up one by one, and ignores every
GPU if one library is missing. So a link under CUDA 12's name lets it use CUDA 13's, such as PyTorch's.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# The versions that will do, first the one that TensorFlow asks for (`cuda_config.h` in its wheel).
_VERSIONS = {
    "libcublas": (12, 13),
    "libcublasLt": (12, 13),
    "libcudnn": (9,),
    "libcufft": (11, 12),
    "libcusolver": (11, 12),
    "libcusparse": (12,),
}


def usual_folders() -> list[Path]:
    """The loader's path, NVIDIA's wheels in this Python, the toolkits, and the loader's cache."""
    folders = [Path(name) for name in os.environ.get("LD_LIBRARY_PATH", "").split(":") if name]
    folders += [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CONDA_PREFIX")]
    homes += map(str, sorted(Path("/usr/local").glob("cuda*")))
    folders += [Path(home, name) for home in homes if home for name in ("lib64", "lib")]
    if ldconfig := shutil.which("ldconfig") or shutil.which("/sbin/ldconfig"):
        listing = subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout
        folders += [Path(path).parent for path in re.findall(r"x86-64.* => (.*/libcu.*)", os.fsdecode(listing))]
    return [folder.resolve() for folder in folders]


def find(folders: Sequence[Path]) -> dict[str, Path | None]:
    """For each name that TensorFlow opens, the file to use. A version of its own goes before an earlier folder."""
    found = {}
    for name, versions in _VERSIONS.items():
        candidates = (folder / f"{name}.so.{version}" for version in versions for folder in folders)
        found[f"{name}.so.{versions[0]}"] = next((path for path in candidates if os.access(path, os.R_OK)), None)
    return found


def link(found: dict[str, Path | None], folder: Path) -> list[Path]:
    """Returns the loader's path. The files' own folders are on it, for what they load. Commands may do this at once."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: path for name, path in found.items() if path}
    for name in found.keys() - paths.keys():
        (folder / name).unlink(missing_ok=True)
    for name, path in paths.items():
        (new := folder / f"{name}.{os.getpid()}").symlink_to(path)
        new.replace(folder / name)
    return [folder, *dict.fromkeys(path.parent for path in paths.values())]
