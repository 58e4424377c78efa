"""What TensorFlow's kernel registry says about an op: whether a card can run it, and what stays in host memory."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tensorflow.python.framework import kernels, op_def_registry


class Kernel(NamedTuple):
    """The positions of the inputs and outputs that a card's kernel keeps in host memory."""

    host_inputs: frozenset[int]
    host_outputs: frozenset[int]


class Signature(NamedTuple):
    """`ref_inputs` are the inputs that the op may overwrite. `keys` are the attributes that pick a kernel."""

    op_def: Any
    is_stateful: bool
    ref_inputs: tuple[int, ...]
    keys: tuple[str, ...]


_kernels: dict[tuple[Any, ...], Kernel | None] = {}


@functools.cache
def signature(op_type: str) -> Signature:
    op_def = op_def_registry.get(op_type)
    if op_def is None:  # A call of a function by its name.
        return Signature(None, True, (), ())
    arguments = (*op_def.input_arg, *op_def.output_arg)
    keys = {attr.name for attr in op_def.attr if attr.type in ("type", "list(type)")}
    keys.update(argument.number_attr for argument in arguments if argument.number_attr)
    refs = tuple(position for position, argument in enumerate(op_def.input_arg) if argument.is_ref)
    return Signature(op_def, op_def.is_stateful, refs, tuple(sorted(keys)))


def gpu_kernel(node: Any) -> Kernel | None:
    """The kernel that a card would run for this NodeDef, or None if there is none for its types."""
    attr = node.attr
    key = (node.op, *[attr[name].SerializeToString() for name in signature(node.op).keys if name in attr])
    if key not in _kernels:
        _kernels[key] = _find_kernel(node)
    return _kernels[key]


def has_any_gpu_kernel(op_type: str) -> bool:
    return bool(_registered(op_type))


@functools.cache
def _registered(op_type: str) -> list[Any]:
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    usable = [kernel for kernel in found if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label]
    return sorted(usable, key=lambda kernel: (kernel.device_type != "GPU", -kernel.priority))


def _find_kernel(node: Any) -> Kernel | None:
    op_def = signature(node.op).op_def
    if op_def is None:
        return Kernel(frozenset(), frozenset())
    for kernel in _registered(node.op):
        if all(_meets(node, constraint) for constraint in kernel.constraint):
            on_host = set(kernel.host_memory_arg)
            return Kernel(_positions(node, op_def.input_arg, on_host), _positions(node, op_def.output_arg, on_host))
    return None


def _meets(node: Any, constraint: Any) -> bool:
    if constraint.name not in node.attr or not constraint.allowed_values.list.type:
        return True
    value = node.attr[constraint.name]
    return set(value.list.type if value.HasField("list") else [value.type]) <= set(constraint.allowed_values.list.type)


def _positions(node: Any, arguments: Any, names: set[str]) -> frozenset[int]:
    positions: list[int] = []
    start = 0
    for argument in arguments:
        count = 1
        if argument.number_attr:
            count = node.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        if argument.name in names:
            positions += range(start, start + count)
        start += count
    return frozenset(positions)
