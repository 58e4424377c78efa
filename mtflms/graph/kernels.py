"""What TensorFlow's registries say about an op: its arguments, and which kernel a card would run."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.kernel_def_pb2 import KernelDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import kernels, op_def_registry

if TYPE_CHECKING:
    from mtflms.graph.nodes import Node


class Kernel(NamedTuple):
    """A card's kernel, with the positions of the inputs and outputs that it keeps in host memory.

    With `is_second_choice`, TensorFlow takes the CPU's kernel unless it is asked for the card's, as for an iterator.
    """

    host_inputs: frozenset[int] = frozenset()
    host_outputs: frozenset[int] = frozenset()
    is_second_choice: bool = False


class Signature(NamedTuple):
    """`ref_inputs` are the inputs that the op may overwrite. `keys` are the attributes that pick a kernel."""

    op_def: OpDef | None
    is_stateful: bool
    ref_inputs: tuple[int, ...]
    keys: tuple[str, ...]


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


def gpu_kernel(node: Node) -> Kernel | None:
    """The kernel that a card would run for the node, or None if there is none for its types."""
    return _kernel(node.op, _key_of(node))


def has_any_gpu_kernel(op_type: str) -> bool:
    return bool(_registered(op_type, ("GPU", "DEFAULT")))


def shared_inputs(node: Node) -> frozenset[int]:
    """The positions of the refs and the handles, whose owner must be on the node's own device."""
    return _shared_inputs(node.op, _key_of(node))


def input_types(node: Node) -> list[tf.DType]:
    op_def = signature(node.op).op_def
    return [tf.as_dtype(dtype) for _, dtype in _expanded(op_def.input_arg if op_def else (), node.attrs)]


def output_types(node: Node) -> list[tf.DType]:
    op_def = signature(node.op).op_def
    return [tf.as_dtype(dtype) for _, dtype in _expanded(op_def.output_arg if op_def else (), node.attrs)]


def _key_of(node: Node) -> tuple[bytes, ...]:
    return tuple([node.attrs[name].SerializeToString() for name in signature(node.op).keys])


def _attrs_of(op_type: str, key: tuple[bytes, ...]) -> dict[str, tf.AttrValue]:
    return dict(zip(signature(op_type).keys, map(tf.AttrValue.FromString, key), strict=True))


@functools.cache
def _shared_inputs(op_type: str, key: tuple[bytes, ...]) -> frozenset[int]:
    op_def = signature(op_type).op_def
    inputs = _expanded(op_def.input_arg, _attrs_of(op_type, key)) if op_def else []
    return frozenset(at for at, (argument, dtype) in enumerate(inputs) if argument.is_ref or dtype == tf.resource)


@functools.cache
def _registered(op_type: str, device_types: tuple[str, ...]) -> list[KernelDef]:
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    usable = [kernel for kernel in found if kernel.device_type in device_types and not kernel.label]
    return sorted(usable, key=lambda kernel: (device_types.index(kernel.device_type), -kernel.priority))


@functools.cache
def _kernel(op_type: str, key: tuple[bytes, ...]) -> Kernel | None:
    op_def, attrs = signature(op_type).op_def, _attrs_of(op_type, key)
    if op_def is None:
        return Kernel()
    for kernel in _registered(op_type, ("GPU", "DEFAULT")):
        if all(_meets(attrs, constraint) for constraint in kernel.constraint):
            inputs, outputs = (
                frozenset(
                    at for at, (own, _) in enumerate(_expanded(side, attrs)) if own.name in kernel.host_memory_arg
                )
                for side in (op_def.input_arg, op_def.output_arg)
            )
            return Kernel(
                inputs, outputs, any(own.priority > kernel.priority for own in _registered(op_type, ("CPU",)))
            )
    return None


def _meets(attrs: Mapping[str, tf.AttrValue], constraint: KernelDef.AttrConstraint) -> bool:
    value, allowed = attrs.get(constraint.name), constraint.allowed_values.list.type
    return not (value and allowed) or {value.type, *value.list.type} <= {0, *allowed}


def _expanded(arguments: Iterable[OpDef.ArgDef], attrs: Mapping[str, tf.AttrValue]) -> list[tuple[OpDef.ArgDef, int]]:
    """An argument and a type for each tensor. One argument may be a list of them."""
    tensors = []
    for argument in arguments:
        if argument.type_list_attr:
            types = list(attrs[argument.type_list_attr].list.type)
        else:
            count = attrs[argument.number_attr].i if argument.number_attr else 1
            types = [argument.type or attrs[argument.type_attr].type] * count
        tensors += [(argument, dtype) for dtype in types]
    return tensors


def holds_state(node: Node) -> bool:
    """Whether it stands for a variable, an iterator, a table or a queue, which all runs of a session share."""
    own = signature(node.op)
    if node.inputs or not (own.op_def and own.is_stateful) or node.op == "TemporaryVariable":
        return False
    return any(output.is_ref or output.type == tf.resource for output in own.op_def.output_arg)
