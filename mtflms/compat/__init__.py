"""Makes Mesh TF, T5 and `tf.estimator` importable on the installed TensorFlow."""

from __future__ import annotations

__all__ = ["install"]


def install() -> None:
    """Applies each shim that this environment needs. Call it before importing Mesh TF or T5; twice is harmless."""
    from mtflms.compat import shims

    for shim in shims.ALL:
        shim()
