"""Which library a loader's complaint is really about, and the command that supplies it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mtflms.doctor.codes import install_cuda

_FILE = r"[\w+-]{1,40}\.(?:so(?:\.\d{1,3}){0,3}|dll)"
_PREPEND = 'export LD_LIBRARY_PATH="{}:$LD_LIBRARY_PATH"'
_LINK = 'mkdir -p ~/lib && ln -sf "{}" ~/lib/{} && ' + _PREPEND.format("$HOME/lib")
_CURES = {
    r"libcuda\.so$": f"On WSL: {_PREPEND.format('/usr/lib/wsl/lib')}. Elsewhere, link it to the driver's: "
    + _LINK.format("$(ldconfig -p | awk '/libcuda.so.1 .*64/ {print $NF; exit}')", "libcuda.so"),
    r"libnvrtc\.so$": "Link that name to the versioned file in CUDA's folder: "
    + _LINK.format("FOLDER/libnvrtc.so.VERSION", "libnvrtc.so"),
    r"zlibwapi": "cuDNN 8 needs zlib on Windows: put the 64-bit zlibwapi.dll in a folder that is on PATH.",
    r"libz\.so": "Install zlib (Ubuntu: sudo apt-get install zlib1g).",
    r"libnccl": "conda install -c conda-forge nccl && " + _PREPEND.format("$CONDA_PREFIX/lib"),
    # Windows does not say whether the file itself is missing, or one that it needs.
    r"cudnn_\w+64_8\.dll": "Put cuDNN's bin folder on PATH. If it is there, the file that is missing is zlibwapi.dll, "
    "which cuDNN 8 needs: put the 64-bit one on PATH too.",
}


def absent(wanted: str) -> str:
    """A pattern for the squeezed text that follows "Could not load library", if that goes on with a `wanted` one.

    Its group is the file that the loader could not open, which may be one that the wanted library needs.
    """
    return rf"(?={wanted})(?:{_FILE}[.;](?:dl)?error:(?={_FILE}:cannotopen))?({_FILE})"


def cure(libraries: Sequence[str]) -> str:
    """Returns how to get these library files."""
    cures, of_cuda = [], []
    for name in libraries:
        if known := next((fix for pattern, fix in _CURES.items() if re.match(pattern, name.lower())), None):
            cures.append(known)
        elif re.match(r"(?:lib)?(?:cu|nv|roc|hip|miopen)", name.lower()):
            of_cuda.append(name)
        else:
            cures.append(f"Install the package that has {name} (Ubuntu: apt-file search {name}).")
    return " Also: ".join(dict.fromkeys([install_cuda(of_cuda)] * bool(of_cuda or not cures) + cures))
