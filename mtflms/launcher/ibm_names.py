"""The names that IBM's Large Model Support and its build of TensorFlow had, for a program under `mtflms run`."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import gin
import tensorflow as tf

from mtflms.compat.imports import stand_in
from mtflms.config import SwapConfig

_CLASSES = ["LMS", "LMSKerasCallback", "LMSSessionRunHook"]
_FIELD = "lms_enabled"


class _Switch:
    """IBM's was one for the process as well. `mtflms run` plans in any case, so only switching it off does anything."""

    def __init__(self) -> None:
        self._is_on, self._is_allowed = False, SwapConfig().enabled

    def set(self, lms_enabled: bool) -> None:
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
    _add_field(tf.compat.v1.GPUOptions.Experimental, switch)


def _class(name: str) -> Any:
    """They are Keras callbacks, and a program that does not use them need not wait for Keras to load."""
    if name not in _CLASSES:
        raise AttributeError(f"module 'tensorflow_large_model_support' has no attribute {name!r}")
    return getattr(importlib.import_module("mtflms.tflms"), name)


def _add_field(message: Any, switch: _Switch) -> None:
    stock_init, stock_set = message.__init__, message.__setattr__

    @functools.wraps(stock_init)
    def init(self: Any, **fields: Any) -> None:
        if _FIELD in fields:
            switch.set(fields.pop(_FIELD))
        stock_init(self, **fields)

    def set_field(self: Any, name: str, value: Any) -> None:
        if name == _FIELD:
            switch.set(value)
        elif name != "lms_defrag_enabled":
            stock_set(self, name, value)

    message.__init__, message.__setattr__ = init, set_field
    setattr(message, _FIELD, property(lambda self: switch.get()))
