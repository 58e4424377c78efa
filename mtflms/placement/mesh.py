"""Checks a Mesh TF mesh against the cards that are there, and chooses one where the user has not. Plain data only."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mtflms.findings import Finding, gin_flag

Shape = tuple[tuple[str, int], ...]  # Each axis of the mesh, with its size.

_DEVICE = re.compile(r"(?i)(/?job:localhost)?(/?replica:0)?(/?task:0)?/?(device:)?(?P<type>[gc]pu)(:(?P<index>\d+))?")


@dataclass(frozen=True)
class Mesh:
    shape: Shape = ()
    devices: tuple[str, ...] = ("",)

    @property
    def shape_text(self) -> str:
        """The shape as Mesh TF reads it, such as 'batch:2,model:2'."""
        return ",".join(f"{axis}:{size}" for axis, size in self.shape)


@dataclass(frozen=True)
class Model:
    """What a mesh has to suit.

    Attributes:
        layout: The mesh axis over which each tensor dimension is split.
        sizes: The known sizes of each tensor dimension. A batch that is given per replica has none.
        owner: The configurable whose `mesh_shape` and `mesh_devices` a fix should bind.
    """

    layout: Mapping[str, str]
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    owner: str = "utils.run"


def slices(shape: Shape) -> int:
    return math.prod(size for _, size in shape)


def choose(model: Model, cards: int) -> Mesh:
    """Returns a mesh over as many cards as the model divides among, with as much of it data-parallel as can be."""
    shape = next(shape for count in range(max(cards, 1), 0, -1) if (shape := _shape_for(model, count)) is not None)
    return Mesh(shape, _first_cards(slices(shape)))


def complete(model: Model, cards: int, shape: Shape, devices: Sequence[str]) -> Mesh:
    """Fills in an empty shape, empty devices, or both. The result may still fail `check`."""
    named = any(devices)
    if not shape and not named:
        return choose(model, cards)
    if not shape:
        shape = _shape_for(model, len(devices)) or ()
    if not named:
        return Mesh(shape, _first_cards(slices(shape)))
    # TensorFlow puts an op with no device on the first card.
    return Mesh(shape, tuple(device or "gpu:0" for device in devices))


def check(model: Model, cards: int, mesh: Mesh, devices_were_named: bool = True) -> Finding | None:
    """Returns the first thing that is wrong with a mesh on a machine with one card or more."""
    problem = structural_fault(model, mesh) or _placement_fault(model, cards, mesh, devices_were_named)
    if problem is None:
        return None
    code, message = problem
    # Keep as much of what the user asked for as works.
    kept_shape = Mesh(mesh.shape, _first_cards(slices(mesh.shape)))
    kept_devices = complete(model, cards, (), mesh.devices) if devices_were_named else kept_shape
    options = (m for m in (kept_shape, kept_devices) if _works(model, cards, m))
    return Finding(code, "fatal", message, flags(model, next(options, choose(model, cards))))


def structural_fault(model: Model, mesh: Mesh) -> tuple[str, str] | None:
    """The code and message of a fault that stops Mesh TF from building the model at all."""
    if slices(mesh.shape) != len(mesh.devices):
        if not mesh.shape:
            return "mesh_mismatch", f"The model and the batch do not divide among {len(mesh.devices)} mesh_devices."
        return "mesh_mismatch", (
            f"mesh_shape {mesh.shape_text!r} has {slices(mesh.shape)} slice(s), "
            f"but mesh_devices names {len(mesh.devices)} device(s)."
        )
    if uneven := _uneven(model, mesh.shape):
        return "mesh_mismatch", f"{uneven} in mesh_shape {mesh.shape_text!r}."
    return None


def flags(model: Model, mesh: Mesh) -> str:
    """The flags that ask for this mesh."""
    shape = gin_flag(f"{model.owner}.mesh_shape", mesh.shape_text)
    return f"{shape} {gin_flag(f'{model.owner}.mesh_devices', list(mesh.devices))}"


def _works(model: Model, cards: int, mesh: Mesh) -> bool:
    return not (structural_fault(model, mesh) or _placement_fault(model, cards, mesh, True))


def _placement_fault(model: Model, cards: int, mesh: Mesh, devices_were_named: bool) -> tuple[str, str] | None:
    here = "this machine has " + ("one card, gpu:0" if cards == 1 else f"{cards} cards, gpu:0 to gpu:{cards - 1}")
    if not devices_were_named and slices(mesh.shape) > cards:
        return "mesh_mismatch", f"mesh_shape {mesh.shape_text!r} has {slices(mesh.shape)} slices, but {here}."
    used = []
    for device in mesh.devices:
        match = _DEVICE.fullmatch(device)
        if not match and re.match(r"/?job:", device):
            continue  # Another machine's, which cannot be counted from here.
        if match and match["type"].lower() == "cpu":
            return "op_on_cpu", f"mesh_devices puts a slice of the model on {device!r}, although {here}."
        if not match or int(match["index"] or 0) >= cards:
            return "mesh_device_missing", f"mesh_devices names {device!r}, but {here}."
        used.append(int(match["index"] or 0))
    if len(set(used)) < min(len(used), cards):
        shared, idle = max(used, key=used.count), min(set(range(cards)) - set(used))
        return (
            "mesh_devices_shared",
            f"mesh_devices puts {used.count(shared)} slices on gpu:{shared}, while gpu:{idle} is idle.",
        )
    for axis, size in mesh.shape:
        if size > 1 and axis not in model.layout.values():
            return "mesh_mismatch", (
                f"The layout splits nothing over the axis {axis!r} of mesh_shape {mesh.shape_text!r}, so {size} "
                f"cards would do the same work. Its axes are: {', '.join(sorted(set(model.layout.values())))}."
            )
    return None


def _shape_for(model: Model, count: int) -> Shape | None:
    data_axis = model.layout.get("batch")
    model_axis = next((model.layout[name] for name in ("heads", "d_ff", "vocab") if name in model.layout), None)
    for replicas in (n for n in range(count, 0, -1) if count % n == 0):
        axes = [(axis, size) for axis, size in ((data_axis, replicas), (model_axis, count // replicas)) if size > 1]
        shape = tuple((axis, size) for axis, size in axes if axis)
        if len(dict(shape)) == len(axes) and not _uneven(model, shape):
            return shape
    return None


def _uneven(model: Model, shape: Shape) -> str:
    for dimension, sizes in model.sizes.items():
        axis = model.layout.get(dimension, "")
        ways = dict(shape).get(axis, 1)
        for size in sizes:
            if size % ways:
                return f"The dimension {dimension}={size} does not divide by the axis {axis}:{ways}"
    return ""


def _first_cards(count: int) -> tuple[str, ...]:
    return tuple(f"gpu:{index}" for index in range(count))
