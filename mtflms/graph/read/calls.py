"""Names what an op asks of its kernel. Ops with one name do the same work, and a step has few such names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import input_types, signature
from mtflms.graph.nodes import Node, Shape
from mtflms.graph.read.op_costs import Operand

MOST_VALUES = 8  # An integer input up to this size holds axes or a shape, so its value decides the work.

_NO_MATTER = frozenset({"seed", "seed2", "grad_a", "grad_b", "grad_x", "grad_y", "use_locking", "validate_shape"})


class Input(NamedTuple):
    dtype: tf.DType
    shape: Shape
    values: Shape

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}" + (f"={list(self.values)}" if self.values else "")


class Call(NamedTuple):
    """`node` is one of the ops. `bytes` are those of its inputs, outputs and temporaries together."""

    node: Node
    inputs: tuple[Input, ...]
    output_shapes: tuple[Shape, ...]
    bytes: int


class Calls(dict[str, Call]):
    """A step's, by name. A name is the same in any version of TensorFlow, and fit to be kept in a file."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}

    def name_of(self, node: Node, inputs: Sequence[Operand], outputs: Sequence[Operand], scratch_bytes: int) -> str:
        """It is empty if the work is not known."""
        attrs = {name: value for name, value in node.attrs.items() if name[0] != "_" and name not in _NO_MATTER}
        key = (node.op, *inputs, *((name, value.SerializeToString()) for name, value in attrs.items()))
        if key not in self._names:
            types, op_def = input_types(node), signature(node.op).op_def
            if op_def is None or len(types) != len(inputs) or any(own.is_measured for own in (*inputs, *outputs)):
                return ""
            given = tuple(Input(dtype, own.shape, own.values) for dtype, own in zip(types, inputs, strict=True))
            shown = {name for argument in op_def.input_arg for name in (argument.type_attr, argument.number_attr)}
            settings = sorted(  # Defaults are left out, since each version of TensorFlow adds attributes.
                f"{attr.name}={_text(attrs[attr.name])}"
                for attr in op_def.attr
                if attr.name in attrs and attr.name not in shown and attrs[attr.name] != attr.default_value
            )
            name = self._names[key] = " ".join([node.op, *map(str, given), *settings]).replace(", ", ",")
            size_bytes = scratch_bytes + sum(own.bytes for own in (*inputs, *outputs))
            self.setdefault(name, Call(node, given, tuple(own.shape for own in outputs), size_bytes))
        return self._names[key]


def _text(value: tf.AttrValue) -> str:
    kind = value.WhichOneof("value")
    if kind == "type":
        return tf.as_dtype(value.type).name
    if kind == "s":
        return value.s.decode(errors="replace")
    return " ".join(str(getattr(value, kind) if kind else "").split())
