"""Every function of another library that mtflms wraps, and the one mechanism that wraps them.

A Patch replaces its function once, on first use. From then on the function calls the wrappers that have been added,
the latest first, and behaves as stock while there are none. A wrapper takes what it wraps as its first argument.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

Wrapper = Callable[..., Any]


class Patch:
    """`owner` is a module, or `module:Class`. It is not imported until a wrapper is added."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self._name = owner, name
        self._wrappers: tuple[Wrapper, ...] = ()

    @functools.cached_property
    def stock(self) -> Callable[..., Any]:
        """The library's own function. Asking for it puts the patch in its place."""
        owner = pkgutil.resolve_name(self._owner)
        stock = getattr(owner, self._name)

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            call = stock
            for wrapper in self._wrappers:
                call = functools.partial(wrapper, call)
            return call(*args, **kwargs)

        setattr(owner, self._name, patched)
        return stock

    def add(self, wrapper: Wrapper) -> None:
        """Holds for the rest of the process. A wrapper that is there already is not added again."""
        _ = self.stock
        if wrapper not in self._wrappers:
            self._wrappers += (wrapper,)

    def remove(self, wrapper: Wrapper) -> None:
        self._wrappers = tuple(own for own in self._wrappers if own != wrapper)

    @contextlib.contextmanager
    def added(self, wrapper: Wrapper) -> Iterator[None]:
        self.add(wrapper)
        try:
            yield
        finally:
            self.remove(wrapper)


# Sessions and functions, whose runs go through the pipeline.
_SESSION = "tensorflow.python.client.session:BaseSession"
SESSION_INIT = Patch(_SESSION, "__init__")
SESSION_RUN = Patch(_SESSION, "run")
SESSION_DO_RUN = Patch(_SESSION, "_do_run")
SESSION_MAKE_CALLABLE = Patch(_SESSION, "make_callable")
SESSION_CALLABLE_FROM_OPTIONS = Patch(_SESSION, "_make_callable_from_options")
SESSION_PARTIAL_RUN_SETUP = Patch(_SESSION, "partial_run_setup")
FUNCTION_CALL = Patch("tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction", "_call_flat")
TAPE_GRADIENT = Patch("tensorflow.python.eager.backprop:GradientTape", "gradient")

# Estimators.
_ESTIMATOR = "tensorflow_estimator.python.estimator.estimator:Estimator"
ESTIMATOR_INIT = Patch(_ESTIMATOR, "__init__")
ESTIMATOR_TRAIN = Patch(_ESTIMATOR, "train")
ESTIMATOR_TRAIN_MODEL = Patch(_ESTIMATOR, "_train_model")
