"""On a machine with a network: installs mtflms's dependencies for the GPU machine, shrinks them, and cuts them up."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.offline import ROOT, OfflineError, fatbins, pieces, stage
from benchmarks.offline.environment import MANIFEST, PYTHON

# TensorFlow is built for CUDA 12. A later runtime has other structures, so that one travels. So do ptxas and libdevice,
# with which TensorFlow compiles some kernels on first use. The large libraries are the GPU machine's own.
_CUDA = ("nvidia-cuda-runtime-cu12==12.9.79", "nvidia-cuda-nvcc-cu12==12.9.86")
_NEVER_LOADED = (
    "bin",
    "clang",
    "libclang-*",
    "numpy/**/tests",
    "scipy/**/tests",
    "h5py/tests",
    "nvidia/*/include",
    "nvidia/*/lib/*.a",
    "nvidia/cuda_nvcc/nvvm/lib64",
    "tensorflow/compiler/mlir/stablehlo/*.so",
    "tensorflow/xla_aot_runtime_src",
    "*.dist-info/RECORD",
)
_TOOLS = {"strip": "apt-get install binutils", "xz": "apt-get install xz-utils"}


def pack(folder: Path, architecture: int, piece_bytes: int, level: int) -> list[Path]:
    """Returns the pieces. TensorFlow's headers stay behind in `folder`, for a rehearsal's software card."""
    for tool, cure in _TOOLS.items():
        if not shutil.which(tool):
            raise OfflineError(f"Packing needs {tool}. Install it: {cure}")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        site, archive = Path(scratch, "site"), Path(scratch, "site.tar.xz")
        with stage("download"):
            _install(site)
        with stage("shrink"):
            shutil.rmtree(folder / "tensorflow-headers", ignore_errors=True)
            (site / "tensorflow" / "include").rename(folder / "tensorflow-headers")
            _shrink(site, architecture)
            (site / MANIFEST).write_text(json.dumps({"architecture": architecture}))
        with stage("compress"):
            _compress(site, archive, level)
        return pieces.split(archive, folder, piece_bytes)


def _install(site: Path) -> None:
    """Copies, since the files are then edited in place, and a link would carry that into uv's cache."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--target={site}", "--link-mode=copy"]
    command += [f"--python-version={PYTHON}", "--python-platform=x86_64-manylinux_2_28", "--only-binary=:all:"]
    command += ["--requirements=pyproject.toml", f"--constraints=constraints-{PYTHON}.txt", *_CUDA]
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        raise OfflineError("uv could not install the wheels; see above. Pack with `make offline-pack`, on a network.")


def _shrink(site: Path, architecture: int) -> None:
    for path in [path for pattern in _NEVER_LOADED for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    # Only TensorFlow's: strip can break a library that auditwheel has patched, as it has those of other wheels.
    libraries = sorted((site / "tensorflow").rglob("*.so*"))
    subprocess.run(["strip", "--strip-unneeded", *libraries], check=True)
    for library in libraries:
        fatbins.keep_only(architecture, library)


def _compress(site: Path, archive: Path, level: int) -> None:
    """Python's lzma has one thread. The x86 filter makes calls in machine code compress better."""
    command = ["xz", "--threads=0", "--block-size=256MiB", "--x86", f"--lzma2=preset={level}"]
    with (
        archive.open("wb") as file,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file) as xz,
        tarfile.open(fileobj=xz.stdin, mode="w|", bufsize=1 << 16) as tar,
    ):
        tar.add(site, ".")
    if xz.returncode:
        raise OfflineError(f"xz ended with status {xz.returncode}. See that {archive.parent} has 4 GiB free.")
