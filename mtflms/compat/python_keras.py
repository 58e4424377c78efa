"""Gives a program the Keras behind `tf.keras` when it imports `tensorflow.python.keras`.

The two were one until TensorFlow 2.6. What is left under that name is an old copy with its own session and settings,
whose models no longer train. TensorFlow's own modules still get it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import types
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from mtflms import patches
from mtflms.compat import tf1_names
from mtflms.patches import Stock

_NAME = "tensorflow.python.keras"


class _View(types.ModuleType):
    """Has the names of its sources. For a name that several have, the first one counts."""

    _sources: tuple[object, ...]

    def __init__(self, name: str, *sources: object, **own: object) -> None:
        super().__init__(name)
        vars(self).update(own, _sources=sources, __all__=[n for n in dir(sources[0]) if n[0] != "_"])

    def __getattr__(self, name: str) -> object:
        found = [getattr(source, name) for source in self._sources if hasattr(source, name)]
        is_keras = self.__name__.startswith(_NAME) and name[0] != "_"
        if is_keras and (not found or isinstance(found[0], types.ModuleType)):
            with contextlib.suppress(ModuleNotFoundError):
                return _view(f"{self.__name__}.{name}")
        if not found:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return found[0]


@functools.cache
def _view(name: str) -> _View:
    """The public module, and behind it the private one, which has such names as `set_session`."""
    parts = name.split(".")[3:]
    keras = tf.keras if tf.compat.v1.executing_eagerly_outside_functions() else tf.compat.v1.keras
    sources = []
    with contextlib.suppress(AttributeError):
        sources.append(functools.reduce(getattr, parts, keras))
    with contextlib.suppress(ModuleNotFoundError):
        sources.append(importlib.import_module(".".join([keras.Model.__module__.partition(".")[0], "src", *parts])))
    if not sources:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return _View(name, *sources)


def install(packages: Collection[str] = ()) -> None:
    """Redirects these imports in the program's local modules, and in `packages`."""

    def import_(
        stock: Stock,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        is_inside = f"{name}.".startswith(f"{_NAME}.")
        asks = is_inside or (name == "tensorflow.python" and "keras" in (fromlist or ()))
        if level or not (asks and globals and _is_the_programs(globals, packages)):
            return stock(name, globals, locals, fromlist, level)
        if is_inside and fromlist:
            return _view(name)
        python = _View("tensorflow.python", importlib.import_module("tensorflow.python"), keras=_view(_NAME))
        return python if fromlist else _View("tensorflow", stock("tensorflow", globals), python=python)

    patches.IMPORT.add(import_)


def _is_the_programs(names: dict[str, Any], packages: Collection[str]) -> bool:
    package, file = str(names.get("__name__")).partition(".")[0], names.get("__file__")
    return package in ("__main__", *packages) or not file or not tf1_names.is_installed(Path(file))
