"""One function for each break in Mesh TF, T5 and Gin. Each does nothing where the break is absent."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from mtflms.compat.imports import is_missing, stand_in

if TYPE_CHECKING:
    from tensorflow.compat.v1.data import Dataset


def tensor_conversion_function() -> None:
    """Mesh TF calls this function under a private name that TensorFlow 2.13 dropped."""
    import tensorflow as tf
    from tensorflow.python.framework import ops

    if not hasattr(ops, "register_tensor_conversion_function"):
        ops.register_tensor_conversion_function = tf.register_tensor_conversion_function


def pkg_resources() -> None:
    """Setuptools 82 dropped it. Mesh TF and T5 find their Gin files with it, and TensorFlow Hub compares versions."""

    def resource_filename(module: str, resource: str) -> str:
        return str(Path(importlib.import_module(module).__file__ or "").parent / resource)

    if is_missing("pkg_resources"):
        stand_in("pkg_resources", resource_filename=resource_filename, parse_version=Version)


def distutils_version() -> None:
    """`gin.tf` compares versions with `distutils`, which Python 3.12 dropped and only setuptools brings back."""
    if is_missing("distutils"):
        stand_in("distutils", __path__=[])
        stand_in("distutils.version", LooseVersion=Version)


def tpu_estimator_modules() -> None:
    """Mesh TF imports two of Estimator's modules through aliases that left TensorFlow with it."""
    for name in ("tpu_config", "tpu_estimator"):
        if is_missing(alias := f"tensorflow.python.tpu.{name}"):
            sys.modules[alias] = importlib.import_module(f"tensorflow_estimator.python.estimator.tpu.{name}")


def tensorflow_datasets() -> None:
    """Mesh TF imports `tensorflow_datasets` without declaring it, and needs only `as_numpy` for local data."""

    def as_numpy(dataset: Dataset) -> Iterator[object]:
        import tensorflow.compat.v1 as tf

        if tf.executing_eagerly():
            yield from dataset.as_numpy_iterator()
            return
        iterator = tf.data.make_initializable_iterator(dataset)
        element = iterator.get_next()
        with tf.Session(graph=iterator.initializer.graph, config=tf.ConfigProto(device_count={"GPU": 0})) as session:
            session.run(iterator.initializer)
            try:
                while True:
                    yield session.run(element)
            except tf.errors.OutOfRangeError:
                return

    if is_missing("tensorflow_datasets"):
        stand_in("tensorflow_datasets", as_numpy=as_numpy)


def t5_without_torch() -> None:
    """`t5.models` imports its PyTorch model, and so `torch`, without declaring it."""

    class HfPyTorchModel:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise ImportError("t5.models.HfPyTorchModel needs PyTorch: pip install torch")

    if is_missing("torch"):
        stand_in("t5.models.hf_model", HfPyTorchModel=HfPyTorchModel)


ALL = (
    tensor_conversion_function,
    pkg_resources,
    distutils_version,
    tpu_estimator_modules,
    tensorflow_datasets,
    t5_without_torch,
)
