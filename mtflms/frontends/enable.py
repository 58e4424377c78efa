"""Switches mtflms on for a whole process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms import compat, patches
from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.frontends import functions, sessions
from mtflms.frontends.estimator import wrap_in_place
from mtflms.frontends.mesh import transformer
from mtflms.runtime.process import PROCESS


def enable(swap: SwapConfig | None = None, placement: PlacementConfig | None = None) -> None:
    """Installs the shims, wraps every Estimator made from now on, and plans every other step that runs a model.

    A later call replaces the configs, and with them the plans of Keras models, functions and sessions.
    """
    PROCESS.swap, PROCESS.placement = (
        checked(swap, SwapConfig, "swap"),
        checked(placement, PlacementConfig, "placement"),
    )
    PROCESS.is_enabled, PROCESS.version = True, PROCESS.version + 1
    sessions.watch_all()
    functions.install()
    compat.install()
    transformer.install()
    patches.ESTIMATOR_INIT.add(_wrapping)


def _wrapping(stock: Callable[..., None], estimator: Estimator, *args: Any, **kwargs: Any) -> None:
    stock(estimator, *args, **kwargs)
    wrap_in_place(estimator, PROCESS.swap, PROCESS.placement, overrules=False)
