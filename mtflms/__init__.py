"""Trains BERT- and T5-scale models on GPUs that are too small for them.

Importing this package registers its Gin bindings, and does not import TensorFlow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import gin

from mtflms import compat
from mtflms.config import PlacementConfig, SwapConfig
from mtflms.errors import ConfigError, DoesNotFitError, MtflmsError, PlacementError
from mtflms.version import __version__

if TYPE_CHECKING:
    from mtflms.frontends.enable import enable
    from mtflms.frontends.estimator import wrap_estimator, wrap_model_fn
    from mtflms.frontends.hooks import PlacementHook, SwapHook
    from mtflms.frontends.rewrite import rewrite

__all__ = [
    "ConfigError",
    "DoesNotFitError",
    "MtflmsError",
    "PlacementConfig",
    "PlacementError",
    "PlacementHook",
    "SwapConfig",
    "SwapHook",
    "__version__",
    "compat",
    "enable",
    "rewrite",
    "train_model",
    "wrap_estimator",
    "wrap_model_fn",
]

_NEEDS_TENSORFLOW = {
    "PlacementHook": "hooks",
    "SwapHook": "hooks",
    "enable": "enable",
    "rewrite": "rewrite",
    "wrap_estimator": "estimator",
    "wrap_model_fn": "estimator",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TENSORFLOW:
        raise AttributeError(f"module 'mtflms' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mtflms.frontends.{_NEEDS_TENSORFLOW[name]}"), name)


def train_model(estimator: Any, *args: Any, **kwargs: Any) -> None:
    """Mesh TF's `train_model` on a wrapped estimator. Bind it with `run.train_model_fn=@mtflms.train_model`."""
    compat.install()
    stock = importlib.import_module("mesh_tensorflow.transformer.utils").train_model
    stock(__getattr__("wrap_estimator")(estimator), *args, **kwargs)


gin.external_configurable(train_model, module="mtflms")
