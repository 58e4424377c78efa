"""Gives the cards to a Mesh TF mesh whose devices are all empty strings.

Left empty, one slice shares its variables with their masters on the CPU, and several slices all land on the first card.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.compat.imports import when_imported
from mtflms.devices.cards import visible_count
from mtflms.errors import PlacementError
from mtflms.frontends import extra_hooks
from mtflms.frontends.callers import calling_estimator

# The graphs whose variables were parted from their masters here, and that have no way yet to copy them back.
_unsaved: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def filled_in() -> Iterator[None]:
    """Holds for each mesh that an Estimator's model_fn makes. It does not import Mesh TF."""
    _patch_when_imported()
    with extra_hooks.added(_require_saving):
        yield


@functools.cache
def _patch_when_imported() -> None:
    when_imported("mesh_tensorflow.placement_mesh_impl", _patch)


def _patch(module: Any) -> None:
    stock_init, stock_copy = module.PlacementMeshImpl.__init__, module.mtf.Lowering.copy_slices_to_masters

    @functools.wraps(stock_init)
    def init(self: Any, shape: Any, layout: Any, devices: Any) -> None:
        stock_init(self, shape, layout, devices)
        caller = calling_estimator()
        if any(devices or ()) or caller.estimator is None or caller.is_export or caller.estimator.config.master:
            return
        if cards := visible_count(caller.estimator.config.session_config):
            self._devices = [f"gpu:{number * min(cards, self.size) // self.size}" for number in range(self.size)]
            if self.size == 1:
                _unsaved.add(tf.get_default_graph())

    @functools.wraps(stock_copy)
    def copy_slices_to_masters(self: Any) -> Any:
        _unsaved.discard(tf.get_default_graph())
        return stock_copy(self)

    module.PlacementMeshImpl.__init__, module.mtf.Lowering.copy_slices_to_masters = init, copy_slices_to_masters


def _require_saving(spec: Any, batch_size: int | None) -> None:
    if tf.get_default_graph() in _unsaved:
        raise PlacementError(
            "Mesh TF's variables can be on the card only as copies, and this model_fn would never save those.",
            "Add mtf.MtfRestoreHook, and a CheckpointSaverHook with mtf.MtfCheckpointSaverListener, to its hooks.",
        )
