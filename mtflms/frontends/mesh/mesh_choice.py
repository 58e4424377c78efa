"""Settles the mesh of a Mesh TF transformer off TPU: the user's if it suits the cards, else one that does."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import gin

from mtflms.config import PlacementConfig
from mtflms.errors import PlacementError
from mtflms.findings import Finding
from mtflms.frontends.mesh import mesh_model
from mtflms.gin_support import gin_loading, gin_state
from mtflms.placement import mesh as checks
from mtflms.placement.mesh import Mesh, Model
from mtflms.runtime import card_checks, journal

_SHAPE, _DEVICES = "utils.run.mesh_shape", "utils.run.mesh_devices"
_TOPOLOGY, _MODEL_WAYS = "utils.tpu_mesh_shape.tpu_topology", "utils.tpu_mesh_shape.model_parallelism"


def settle(arguments: Mapping[str, Any], owner: str, placement: PlacementConfig) -> Mesh:
    """Returns the mesh for these arguments of `utils.get_estimator`, or raises."""
    model = mesh_model.describe(arguments, owner)
    shape = mesh_model.read_shape(arguments["mesh_shape"], owner)
    devices = mesh_model.read_devices(arguments["mesh_devices"], owner)
    return _checked(model, _count_cards(devices, placement), shape, devices, placement)


def settle_for_run(arguments: Mapping[str, Any], given: Mapping[str, object], placement: PlacementConfig) -> Mesh:
    """The same for `utils.run`, whose mesh may be a TPU's or a past run's. `given` holds what its caller passed."""
    model = mesh_model.describe(arguments, "utils.run")
    devices = mesh_model.read_devices(arguments["mesh_devices"], model.owner)
    cards = _count_cards(devices, placement)
    value = arguments["mesh_shape"]
    if gin_state.refers_to(value, "tpu_mesh_shape"):
        value = _instead_of_tpu_mesh(model, cards, len(devices) if any(devices) else cards)
    shape = mesh_model.read_shape(None if value is gin.REQUIRED else gin_state.evaluated(value), model.owner)
    own_shape = () if "mesh_shape" not in given and is_inherited(_SHAPE) else shape
    own_devices = () if "mesh_devices" not in given and is_inherited(_DEVICES) else devices
    if (own_shape, own_devices) != (shape, devices):
        past = checks.complete(model, cards, shape, devices)
        # A past run's mesh is kept if it can be, and gives way to any part of one that is asked for now.
        if own_shape or own_devices or not cards or checks.check(model, cards, past):
            mesh = _checked(model, cards, own_shape, own_devices, placement)
            if not (own_shape or own_devices) and checks.slices(shape) > 1:
                _note_replaced(f"The operative config's mesh {past.shape_text!r} does not suit this run", model, mesh)
            return mesh
    return _checked(model, cards, shape, devices, placement)


def _count_cards(devices: tuple[str, ...], placement: PlacementConfig) -> int:
    """A mesh over a cluster's tasks needs no card here. Its own are checked once the session can see them."""
    is_remote = devices and all(re.match(r"/?job:(?!localhost\b)", device) for device in devices)
    return len(devices) if is_remote else card_checks.count_cards(placement)


def _checked(
    model: Model, cards: int, shape: checks.Shape, devices: tuple[str, ...], placement: PlacementConfig
) -> Mesh:
    mesh = checks.complete(model, cards, shape, devices)
    finding = checks.check(model, max(cards, 1), mesh, devices_were_named=any(devices))
    if finding and checks.structural_fault(model, mesh):
        raise PlacementError(finding.message, finding.fix, code=finding.code)  # It cannot run anywhere.
    if not cards:
        return Mesh(mesh.shape, devices if any(devices) else ("",) * len(mesh.devices))
    if finding:
        card_checks.on_fault(finding, placement)
        if not any(devices):
            return Mesh(mesh.shape, tuple(f"gpu:{index % cards}" for index in range(len(mesh.devices))))
    elif not shape and not any(devices) and len(mesh.devices) < cards:
        message = f"The batch and the model divide among only {len(mesh.devices)} of the {cards} cards."
        journal.note(Finding("mesh_mismatch", "warning", message, f"Make the batch a multiple of {cards}."))
    return mesh


def _instead_of_tpu_mesh(model: Model, cards: int, slices: int) -> object:
    """Returns the shape that the bindings of `tpu_mesh_shape` ask for by hand. Nothing else is wanted off TPU."""
    topology, ways = gin_state.value_of(_TOPOLOGY), gin_state.value_of(_MODEL_WAYS, 1)
    if topology is not None and is_inherited(_TOPOLOGY):
        if cards:
            _note_replaced(f"The operative config is for a {topology} TPU", model, None)
    elif topology is not None:
        try:
            return gin_state.evaluated(gin_state.value_of(_SHAPE))
        except Exception as error:  # It fails in many ways, for one by reading a flag that only TPU programs define.
            message = f"mesh_shape is a TPU's, of topology {topology!r}, but this machine has {cards} card(s)."
            raise PlacementError(
                message, checks.flags(model, checks.choose(model, cards)), code="mesh_mismatch"
            ) from error
    if type(ways) is not int or ways < 2 or is_inherited(_MODEL_WAYS):
        return None
    return [(axis, size) for axis, size in (("batch", slices // ways), ("model", ways)) if size > 1]


def is_inherited(binding: str) -> bool:
    """Whether the binding comes from the operative config of a past run."""
    if origin := gin_loading.origin_of(gin_state.key_of(binding)):
        return origin.is_operative
    # Gin parsed it, and keeps no origins. Only an operative config spells out these defaults.
    spelled_out = ("utils.tpu_mesh_shape.ensemble_parallelism", "utils.run.autostack", "utils.run.iterations_per_loop")
    return (
        binding in (_TOPOLOGY, _MODEL_WAYS) and set(map(gin_state.key_of, spelled_out)) <= gin_state.bindings().keys()
    )


def _note_replaced(reason: str, model: Model, mesh: Mesh | None) -> None:
    fix = f"Nothing. To choose the mesh, bind {model.owner}.mesh_shape and {model.owner}.mesh_devices."
    instead = f"{', '.join(mesh.devices) or 'the CPU'}" if mesh else "the cards that are here"
    journal.note(Finding("gin_stale_config", "warning", f"{reason}, so the model runs on {instead}.", fix))
