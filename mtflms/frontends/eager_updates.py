"""Lets eager code, which has no plan, run an optimizer's fused op on variables of which only some are on the host."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import anonymous_name
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from mtflms import patches
from mtflms.graph.capture.function import MEANT_FOR
from mtflms.patches import Stock


def install() -> None:
    """Every eager op passes through it, so call it only once a variable is on the host."""
    patches.EAGER_OP.add(_execute)


def _execute(stock: Stock, eager: object, op_type: str, name: str | None, *args: Any) -> object:
    if not op_type.startswith(("ResourceApply", "ResourceSparseApply")):
        return stock(eager, op_type, name, *args)
    handles = {at: own for at, own in enumerate(args) if getattr(own, "dtype", None) == tf.resource}
    away = {at: own for at, own in handles.items() if hasattr(own, MEANT_FOR)}
    if len(away) in (0, len(handles)):
        return stock(eager, op_type, name, *args)
    copies, dtype = {}, get_eager_safe_handle_data(handles[0]).shape_and_type[0].dtype
    for at, handle in away.items():
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        with tf.device(getattr(handle, MEANT_FOR)):
            copies[at] = tf.raw_ops.VarHandleOp(dtype=dtype, shape=value.shape, shared_name=anonymous_name())
        tf.raw_ops.AssignVariableOp(resource=copies[at], value=value)
    result = stock(eager, op_type, name, *(copies.get(at, own) for at, own in enumerate(args)))
    for at, handle in away.items():
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.raw_ops.ReadVariableOp(resource=copies[at], dtype=dtype))
    return result
