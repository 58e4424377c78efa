"""Gives TensorFlow 2.16 and later what it dropped: `tf.estimator`, and the layers of `tf.compat.v1`.

They come from the packages tensorflow-estimator and tf-keras, on first use. No name that works is changed.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from mtflms.compat.imports import is_missing, stand_in, when_imported
from mtflms.errors import ConfigError

_EMBEDDING_OPTIMIZERS = (
    "Adagrad",
    "Adam",
    "Ftrl",
    "Momentum",
    "ProximalAdagrad",
    "RMSProp",
    "StochasticGradientDescent",
)


def prefer_keras_2() -> None:
    """Makes `tf.keras` the Keras that Estimator works with, unless the user chose. Call it before TensorFlow loads."""
    if "tensorflow" not in sys.modules and _keras_is_3() and not is_missing("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


def restore(tf: ModuleType) -> None:
    """Does nothing to a TensorFlow that has Estimator, or to a stray module of that name."""
    if "estimator" in vars(tf) or "compat" not in vars(tf):
        return
    _export_names()
    _distribute_coordinator()
    _tpu_modules()
    _attach(tf, version=2)
    # `import tensorflow.compat.v1` runs that package's source again, so each exists under two names.
    for root in ("tensorflow", "tensorflow._api.v2"):
        for version in (1, 2):
            for parent in ("", ".compat.v1", ".compat.v2"):
                when_imported(f"{root}{parent}.compat.v{version}", functools.partial(_attach, version=version))


def _keras_is_3() -> bool:
    folder = _folder("keras")
    return folder is not None and (folder / "_tf_keras").is_dir()


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _attach(module: ModuleType, version: int) -> None:
    from tensorflow.python.util.lazy_loader import LazyLoader

    def attach(owner: ModuleType, name: str, source: str) -> None:
        package, *parents, _ = source.split(".")
        if folder := _folder(package):
            setattr(owner, name, LazyLoader(name, vars(owner), source))
            # For `from tensorflow.estimator import`.
            owner.__path__ = [str(folder.joinpath(*parents)), *owner.__path__]

    attach(module, "estimator", f"tensorflow_estimator.python.estimator.api._v{version}.estimator")
    if version == 1:  # With Keras 3 these two are there, and each of their members raises.
        attach(module, "layers", "tf_keras.api._v1.keras.__internal__.legacy.layers")
        attach(module.nn, "rnn_cell", "tf_keras.api._v1.keras.__internal__.legacy.rnn_cell")


def _export_names() -> None:
    """Estimator's decorators record its public names under a key that TensorFlow no longer has."""
    from tensorflow.python.util import tf_export

    key = tf_export.ESTIMATOR_API_NAME = "estimator"
    for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        names = (f"_{key}_api_{kind}{suffix}" for kind in ("names", "constants"))
        table.setdefault(key, tf_export._Attributes(*names))


def _distribute_coordinator() -> None:
    """Estimator imports this module always, and needs it only for a tf.distribute strategy."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(
            "Estimator's train_distribute, eval_distribute and experimental_distribute need TensorFlow 2.15.",
            "Drop the strategy, or on Python 3.11: pip install 'tensorflow==2.15.1' 'tf-keras<2.16'",
            code="version_mismatch",
        )

    if is_missing(name := "tensorflow.python.distribute.estimator_training"):
        stand_in(name, init_run_config=refuse, should_run_distribute_coordinator=lambda config: False)


def _tpu_modules() -> None:
    """TPUEstimator, which Mesh TF and BERT use on any device, imports these, and calls them only on a TPU."""
    optimizers = {f"{name}Parameters": type(f"{name}Parameters", (), {}) for name in _EMBEDDING_OPTIMIZERS}
    for name, members in {"tpu_embedding": optimizers, "tpu_embedding_gradient": {}, "session_support": {}}.items():
        if is_missing(module := f"tensorflow.python.tpu.{name}"):
            stand_in(module, **members)
