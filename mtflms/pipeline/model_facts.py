"""What an Estimator's spec, and the Mesh TF lowering inside it, say about a model. No plan rests on it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from mtflms.report.model import Mode

if TYPE_CHECKING:
    from mesh_tensorflow import Lowering

_HOOK_FIELDS = ("training_chief_hooks", "training_hooks", "evaluation_hooks", "prediction_hooks")


@dataclass(frozen=True)
class ModelFacts:
    """`features` are the input tensors by name."""

    mode: Mode = "train"
    features: Mapping[str, tf.Tensor] = field(default_factory=dict)
    lowering: Lowering | None = None

    @classmethod
    def of(cls, spec: tf.estimator.EstimatorSpec, features: object = None, labels: object = None) -> ModelFacts:
        named: dict[object, object] = {}
        for default, group in (("features", features), ("labels", labels)):
            named.update(group if isinstance(group, Mapping) else {default: group})
        lowerings = [hook._lowering for hook in hooks_of(spec) if hasattr(hook, "_lowering")]
        tensors = {str(name): tensor for name, tensor in named.items() if isinstance(tensor, tf.Tensor)}
        return cls(spec.mode, tensors, lowerings[0] if lowerings else None)

    @property
    def is_mesh(self) -> bool:
        """Whether Gin's `utils.run` bindings shape this model."""
        return self.lowering is not None and "mesh_tensorflow.transformer.utils" in sys.modules

    @property
    def masters(self) -> frozenset[str]:
        """The variables on the host that only mirror their slices. See Note [Masters].

        There are none if more than the restore hook copies them down: that may be to go back to their old values.
        """
        laid_out = self.lowering.variables.items() if self.lowering else ()
        mirrored = {variable: own for variable, own in laid_out if not getattr(own, "slice_is_master", True)}
        if any(
            len(own.copy_master_to_slices._control_outputs) > 1 or "cpu" not in variable.master_device.lower()
            for variable, own in mirrored.items()
        ):
            return frozenset()
        return frozenset(name for own in mirrored for name in getattr(own, "original_names", [own.name]))

    @property
    def lengths(self) -> dict[str, int]:
        shapes = {name: self.features[name].shape for name in ("inputs", "targets") if name in self.features}
        return {name: shape.as_list()[-1] for name, shape in shapes.items() if shape.is_fully_defined() and shape.rank}

    @property
    def sequences_at_once(self) -> int | None:
        """The sequences in one microbatch on one card."""
        if self.lowering is None:
            return None
        sizes = [
            size
            for tensor in self.lowering.tensors
            for dim, size in zip(
                tensor.shape.dims, self.lowering.mesh_impl(tensor).slice_shape(tensor.shape), strict=True
            )
            if dim.name == "batch"
        ]
        return min(sizes, default=None)

    def dimensions(self) -> dict[str, str]:
        """Mesh TF's dimensions and their layout, such as 'batch=8, heads=4/model', by TensorFlow's tensor name."""
        if self.lowering is None:
            return {}
        described: dict[object, str] = {}
        names = {}
        for tensor, laid_out in self.lowering.tensors.items():
            key = (tensor.mesh, *tensor.shape.dims)
            if key not in described:
                impl = self.lowering.mesh_impl(tensor)
                axes = [impl.tensor_dimension_to_mesh_axis(dim) for dim in tensor.shape.dims]
                described[key] = ", ".join(
                    f"{dim.name}={dim.size}" + ("" if axis is None else f"/{impl.shape.dims[axis].name}")
                    for dim, axis in zip(tensor.shape.dims, axes, strict=True)
                )
            for piece in getattr(getattr(laid_out, "laid_out_input", laid_out), "tensor_list", ()):
                if hasattr(piece, "op"):
                    names[piece.name] = described[key]
        return names


def hooks_of(spec: tf.estimator.EstimatorSpec) -> list[tf.train.SessionRunHook]:
    return [hook for name in _HOOK_FIELDS for hook in getattr(spec, name, None) or ()]
