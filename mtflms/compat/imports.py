"""Supplies modules that are missing, and patches others when they are imported, which they may never be."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def is_missing(name: str) -> bool:
    return name not in sys.modules and importlib.util.find_spec(name) is None


def stand_in(name: str, **members: object) -> None:
    """Makes `name` importable, as a module with only these members."""
    module = ModuleType(name, "A stand-in from mtflms.compat.")
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if sys.modules.setdefault(name, module) is module and parent in sys.modules:
        setattr(sys.modules[parent], child, module)


@functools.cache
def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Calls `patch(module)` now if the module is imported, else right after it is. Asking twice is as asking once."""
    if sys.modules.get(name) is not None:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch, self._is_searching = name, patch, False

    def find_spec(self, fullname: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec, spec.loader, self._patch)
        return spec


class _PatchingLoader(importlib.abc.Loader):
    """Stands in for a module's own loader until the module is run, and then patches the module."""

    def __init__(self, spec: ModuleSpec, loader: importlib.abc.Loader, patch: Callable[[ModuleType], None]) -> None:
        self._spec, self._loader, self._patch = spec, loader, patch

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._patch(sys.modules.get(self._spec.name, module))  # It may have put a wrapper in its own place.
