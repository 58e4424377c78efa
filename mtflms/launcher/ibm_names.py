"""The names that IBM's Large Model Support and its build of TensorFlow had, for a program under `mtflms run`."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import gin
import tensorflow as tf

from mtflms import patches
from mtflms.compat.imports import stand_in
from mtflms.config import SwapConfig
from mtflms.patches import Stock

_CLASSES = ["LMS", "LMSKerasCallback", "LMSSessionRunHook"]
_FIELD = "lms_enabled"


class _Switch:
    """IBM's `lms_enabled`, one for the process. `mtflms run` plans in any case, so only turning it off has effect."""

    def __init__(self) -> None:
        self._is_on, self._is_allowed = False, SwapConfig().enabled

    def set(self, lms_enabled: object) -> None:
        self._is_on = bool(lms_enabled)
        with gin.unlock_config():
            gin.bind_parameter("mtflms.SwapConfig.enabled", self._is_on and self._is_allowed)

    def get(self) -> bool:
        return self._is_on


def install() -> None:
    """Call it once the Gin bindings are loaded, and `tf.contrib` is there if it is to be."""
    packages = ["tensorflow_large_model_support", *["tensorflow.contrib.lms"] * ("tensorflow.contrib" in sys.modules)]
    for name in (module for package in packages for module in (package, f"{package}.lms")):
        stand_in(name, __getattr__=_class, __all__=_CLASSES, __path__=[])
    switch = _Switch()
    for module in (tf.config.experimental, tf.compat.v1.config.experimental, tf.compat.v2.config.experimental):
        module.set_lms_enabled, module.get_lms_enabled = switch.set, switch.get
        module.set_lms_defrag_enabled = lambda enabled: None  # A plan allows for fragmentation.
    _add_field(switch)


def _class(name: str) -> type:
    """They are Keras callbacks, and a program that does not use them need not wait for Keras to load."""
    if name not in _CLASSES:
        raise AttributeError(f"module 'tensorflow_large_model_support' has no attribute {name!r}")
    return getattr(importlib.import_module("mtflms.tflms"), name)


def _add_field(switch: _Switch) -> None:
    """Gives `GPUOptions.Experimental` the fields that it has in IBM's build."""

    def init(stock: Stock, options: tf.compat.v1.GPUOptions.Experimental, **fields: Any) -> None:
        if _FIELD in fields:
            switch.set(fields.pop(_FIELD))
        stock(options, **fields)

    def set_field(stock: Stock, options: tf.compat.v1.GPUOptions.Experimental, name: str, value: object) -> None:
        if name == _FIELD:
            switch.set(value)
        elif name != "lms_defrag_enabled":
            stock(options, name, value)

    patches.GPU_OPTIONS_INIT.add(init)
    patches.GPU_OPTIONS_SETATTR.add(set_field)
    setattr(tf.compat.v1.GPUOptions.Experimental, _FIELD, property(lambda options: switch.get()))
