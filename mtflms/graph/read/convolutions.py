"""The temporaries of a convolution or a product, which depend on its kernel and on the library behind it.

Note [Workspaces]: a library picks its algorithm in the first step, among those whose workspace it can get just then,
and keeps it. On a card that the plan has filled it gets none: it picks a slow one for good, or a 3D convolution finds
none at all. So the plan keeps that room free while the op runs.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import Literal, NamedTuple

from mtflms.units import MIB

Backend = Literal["cudnn", "miopen", "eigen", "unknown"]  # A software card runs the CPU's kernels, which are Eigen's.

_REDZONES_BYTES = 16 * MIB  # While it times the algorithms, TensorFlow guards each buffer on both sides.
_CUBLASLT_BYTES = 32 * MIB  # What NVIDIA advises for Hopper, and more than for the cards before it.
_EIGEN_2D_BYTES = 30 * MIB
_EIGEN_3D_OVERHEAD = 26  # From so many times the size of its operands, the kernel does without unfolding.
_LEVEL_3_CACHE = 194  # glibc's _SC_LEVEL3_CACHE_SIZE, which Python has no name for.


class Convolution(NamedTuple):
    """Sizes are bytes. `unfolded` is one image, with a row for each place of the window."""

    makes: Literal["result", "images", "weights"]
    images: int
    weights: int
    result: int
    batch: int
    unfolded: int
    dimensions: int
    is_depthwise: bool
    is_pointwise: bool  # One tap with no stride, which is a product of matrices.
    changes_layout: bool
    is_padded_unevenly: bool

    @property
    def largest(self) -> int:
        return max(self.images, self.weights, self.result)


def temporaries(conv: Convolution, backend: Backend) -> tuple[int, ...]:
    """The buffers that are alive together, beside the op's inputs and output."""
    if backend == "unknown":
        return max((own(conv) for own in (_cudnn, _eigen)), key=sum)
    return _BACKENDS[backend](conv)


def product_temporaries(result_bytes: int, backend: Backend) -> tuple[int, ...]:
    """cuBLAS has a workspace of its own. cuBLASLt, where it is asked for, takes one from TensorFlow's pool.

    Its algorithms that split a long sum keep partial results there.
    """
    if backend == "eigen" or os.environ.get("TF_USE_CUBLASLT", "").lower() not in ("1", "true"):
        return ()
    return (_within("TF_CUBLAS_WORKSPACE_LIMIT_IN_MB", max(_CUBLASLT_BYTES, result_bytes)),)


def _within(setting: str, size_bytes: int) -> int:
    limit = os.environ.get(setting, "").strip()
    return min(size_bytes, int(limit) * MIB) if limit.isdecimal() else size_bytes


def _copies(conv: Convolution) -> tuple[int, ...]:
    """TensorFlow gives the library channels-first operands, and padding that is the same on both sides."""
    return (conv.weights, *(conv.images, conv.result) * conv.changes_layout, *(conv.images,) * conv.is_padded_unevenly)


def _cudnn(conv: Convolution) -> tuple[int, ...]:
    if conv.is_depthwise or conv.is_pointwise:  # TensorFlow's own kernels, and cuBLAS.
        return (conv.weights,)
    workspace = _within("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", conv.largest)
    timed_output = getattr(conv, conv.makes)
    return (*_copies(conv), timed_output + _REDZONES_BYTES, workspace + _REDZONES_BYTES)


def _miopen(conv: Convolution) -> tuple[int, ...]:
    if conv.is_depthwise or conv.is_pointwise:
        return (conv.weights,)
    return (*_copies(conv), max(conv.largest, conv.unfolded))


def _eigen(conv: Convolution) -> tuple[int, ...]:
    """A product keeps partial results. A gradient unfolds as many images as fill a cache, even beyond the batch.

    Only the gradient of a 3D convolution's images makes an exception for a batch of one.
    """
    if conv.makes == "result" or conv.is_depthwise:
        return (conv.result, conv.weights)
    cache_bytes = _EIGEN_2D_BYTES if conv.dimensions == 2 else level_3_cache_bytes()
    is_alone = conv.dimensions == 3 and conv.batch == 1 and conv.makes == "images"
    at_once = 1 if is_alone else math.ceil(cache_bytes / (conv.result // conv.batch + conv.weights + conv.unfolded))
    unfolded = at_once * conv.unfolded
    if conv.dimensions == 3 and unfolded >= _EIGEN_3D_OVERHEAD * (conv.images + conv.weights + conv.result):
        return (conv.weights,)
    return (unfolded, conv.weights)


@functools.cache
def level_3_cache_bytes() -> int:
    try:
        return max(os.sysconf(_LEVEL_3_CACHE), 2 * MIB)
    except (OSError, ValueError, AttributeError):
        return 32 * MIB


_BACKENDS: dict[str, Callable[[Convolution], tuple[int, ...]]] = {"cudnn": _cudnn, "miopen": _miopen, "eigen": _eigen}
