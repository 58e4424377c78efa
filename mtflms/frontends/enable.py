"""Switches mtflms on for a whole process."""

from __future__ import annotations

import functools
from typing import Any

from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms import compat
from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.frontends import first_batch, rank_cards
from mtflms.frontends.estimator import wrap_in_place
from mtflms.frontends.mesh import transformer
from mtflms.graph.session_options import ask_for_exact_chunks_early

_configs: dict[str, Any] = {}


def enable(swap: SwapConfig | None = None, placement: PlacementConfig | None = None) -> None:
    """Installs the shims, wraps every Estimator made from now on, and plans every other step that runs a model.

    A later call replaces the configs.
    """
    _configs.update(swap=checked(swap, SwapConfig, "swap"), placement=checked(placement, PlacementConfig, "placement"))
    ask_for_exact_chunks_early()
    rank_cards.install()
    compat.install()
    transformer.install(placement)
    _patch_estimator()
    first_batch.plan_everywhere(swap, placement)


@functools.cache
def _patch_estimator() -> None:
    stock = Estimator.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        wrap_in_place(self, **_configs, overrules=False)

    Estimator.__init__ = init
