"""One function for each upstream break. Each does nothing where the break is absent."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any


def _is_missing(name: str) -> bool:
    return name not in sys.modules and importlib.util.find_spec(name) is None


def _stand_in(name: str, **members: Any) -> None:
    module = types.ModuleType(name, "A stand-in from mtflms.compat.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(members)
    sys.modules.setdefault(name, module)


def tensor_conversion_function() -> None:
    """Mesh TF calls this function under a private name that TensorFlow 2.13 dropped."""
    import tensorflow as tf
    from tensorflow.python.framework import ops

    if not hasattr(ops, "register_tensor_conversion_function"):
        ops.register_tensor_conversion_function = tf.register_tensor_conversion_function


def pkg_resources() -> None:
    """Mesh TF and T5 find their Gin files through `pkg_resources`, which setuptools 82 dropped."""

    def resource_filename(module: str, resource: str) -> str:
        return str(Path(importlib.import_module(module).__file__ or "").parent / resource)

    if _is_missing("pkg_resources"):
        _stand_in("pkg_resources", resource_filename=resource_filename)


def tensorflow_datasets() -> None:
    """Mesh TF imports `tensorflow_datasets` without declaring it, and needs only `as_numpy` for local data."""

    def as_numpy(dataset: Any) -> Any:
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

    if _is_missing("tensorflow_datasets"):
        _stand_in("tensorflow_datasets", as_numpy=as_numpy)


def t5_without_torch() -> None:
    """`t5.models` imports its PyTorch model, and so `torch`, without declaring it."""

    class HfPyTorchModel:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise ImportError("t5.models.HfPyTorchModel needs PyTorch: pip install torch")

    if _is_missing("torch"):
        _stand_in("t5.models.hf_model", HfPyTorchModel=HfPyTorchModel)


ALL = (tensor_conversion_function, pkg_resources, tensorflow_datasets, t5_without_torch)
