"""Gives the cards to a Mesh TF mesh whose devices are all empty strings.

Left empty, one slice shares its variables with their masters on the CPU, and several slices all land on the first card.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from mtflms import patches
from mtflms.compat.imports import when_imported
from mtflms.devices.cards import visible_count
from mtflms.errors import PlacementError
from mtflms.frontends.callers import calling_estimator
from mtflms.patches import Stock
from mtflms.runtime.process import PROCESS

if TYPE_CHECKING:
    from mesh_tensorflow import Lowering
    from mesh_tensorflow.placement_mesh_impl import PlacementMeshImpl

# The graphs whose variables were parted from their masters here, and that have no way yet to copy them back.
# One for the process, as are the wrappers that fill it: Mesh TF may be imported at any time.
_unsaved: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


@contextlib.contextmanager
def filled_in() -> Iterator[None]:
    """Holds for each mesh that an Estimator's model_fn makes. It does not import Mesh TF."""
    when_imported("mesh_tensorflow.placement_mesh_impl", _patch)
    with PROCESS.with_training_hook(_require_saving):
        yield


def _patch(module: ModuleType) -> None:
    patches.MESH_PLACEMENT_INIT.add(_init_on_cards)
    patches.MESH_COPY_TO_MASTERS.add(_copy_to_masters)


def _init_on_cards(
    stock: Stock, mesh: PlacementMeshImpl, shape: object, layout: object, devices: Sequence[str]
) -> None:
    stock(mesh, shape, layout, devices)
    caller = calling_estimator()
    if any(devices or ()) or caller.estimator is None or caller.is_export or caller.estimator.config.master:
        return
    if cards := visible_count(caller.estimator.config.session_config):
        mesh._devices = [f"gpu:{number * min(cards, mesh.size) // mesh.size}" for number in range(mesh.size)]
        if mesh.size == 1:
            _unsaved.add(tf.get_default_graph())


def _copy_to_masters(stock: Stock, lowering: Lowering) -> tf.Operation:
    _unsaved.discard(tf.get_default_graph())
    return stock(lowering)


def _require_saving(spec: tf.estimator.EstimatorSpec, batch_size: int | None) -> None:
    if tf.get_default_graph() in _unsaved:
        raise PlacementError(
            "Mesh TF's variables can be on the card only as copies, and this model_fn would never save those.",
            "Add mtf.MtfRestoreHook, and a CheckpointSaverHook with mtf.MtfCheckpointSaverListener, to its hooks.",
        )
