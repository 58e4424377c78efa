"""On the GPU machine: makes a virtual environment of the pieces, and the variables with which to run in it."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

from benchmarks.offline import ROOT, OfflineError, pieces

PYTHON = "3.12"  # The one for which constraints-3.12.txt pins a TensorFlow with kernels for the H100.
MANIFEST = "mtflms-offline.json"


def site_of(home: Path) -> Path:
    return home / "venv" / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"


def require_this_python() -> None:
    own = sysconfig.get_python_version(), platform.system(), platform.machine()
    if own != (PYTHON, "Linux", "x86_64"):
        raise OfflineError(
            f"The pieces are for Python {PYTHON} on Linux x86_64, and this is Python {own[0]} on {own[1]} {own[2]}. "
            f"Run this with python{PYTHON}."
        )


def unpack(home: Path) -> None:
    """The environment sees none of the machine's packages. One that was cut short is never taken for whole."""
    with tempfile.TemporaryFile(dir=home if home.is_dir() else None) as archive:
        pieces.join(home / "inbox", archive)
        archive.seek(0)
        partial = home / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        with tarfile.open(fileobj=archive, mode="r:xz") as tar:
            tar.extractall(partial, iter(tar), filter="data")
    venv.create(home / "venv", clear=True, symlinks=True)
    partial.replace(site_of(home))


def packed_architecture(home: Path) -> int:
    if not (manifest := site_of(home) / MANIFEST).exists():
        raise OfflineError(f"Nothing is unpacked in {home}. Run `unpack` first.")
    return json.loads(manifest.read_text())["architecture"]


def require_card_of(architecture: int) -> None:
    """Another card would be found, and then fail at its first kernel. With no nvidia-smi, that is left to show."""
    if not shutil.which("nvidia-smi"):
        return
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    own = done.stdout.split() if done.returncode == 0 else []
    if own and str(architecture / 10) not in own:
        raise OfflineError(
            f"The pieces have kernels for compute capability {architecture / 10}, and this card's is {own[0]}. "
            f"Pack again with CAPABILITY={own[0]}."
        )


def variables(home: Path, library_path: Sequence[Path]) -> dict[str, str]:
    """The machine's own settings for Python are left out."""
    nvidia = site_of(home) / "nvidia"
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def before(name: str, *values: object, separator: str = ":") -> dict[str, str]:
        return {name: separator.join(map(str, filter(None, (*values, kept.get(name)))))}

    return {
        **kept,
        **before("LD_LIBRARY_PATH", nvidia / "cuda_runtime" / "lib", *library_path),
        **before("PATH", home / "venv" / "bin", nvidia / "cuda_nvcc" / "bin"),
        **before("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={nvidia / 'cuda_nvcc'}", separator=" "),
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
    }
