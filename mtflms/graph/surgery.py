"""The few private TensorFlow calls that change a graph in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops.control_flow_util_v2 import create_new_tf_function

SCOPE = "mtflms"
PROTECTION = "_grappler_do_not_remove"
_RELAXED = "_grappler_relax_allocator_constraints"


@contextlib.contextmanager
def editing(graph: Any) -> Iterator[None]:
    """Opens a graph, even a finalized one, with none of the caller's scopes in force."""
    finalized = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph._colocate_with_for_gradient(None, None, ignore_existing=True):
            yield
    finally:
        if finalized:
            graph.finalize()


def new_op(graph: Any, node: Any, inputs: Sequence[Any], after: Sequence[Any] = (), like: Any = None) -> Any:
    """Adds `node` exactly as it is, under a fresh name, in the same loop as the op `like`."""
    node.name = graph.unique_name(f"{SCOPE}/{node.name}", mark_as_used=True).removeprefix(graph.get_name_scope() + "/")
    c_op = ops._create_c_op(graph, node, list(inputs), list(after), extract_traceback=False)
    op = graph._create_op_from_tf_operation(c_op, compute_device=False)
    op._set_control_flow_context(like._get_control_flow_context() if like is not None else None)
    return op


def node_of(op_type: str, name: str, device: str, **attrs: Any) -> Any:
    """Each attribute is a DType or an AttrValue."""
    node = tf.NodeDef(op=op_type, name=name, device=device)
    for attr, value in attrs.items():
        is_type = isinstance(value, tf.DType)
        node.attr[attr].CopyFrom(tf.AttrValue(type=value.base_dtype.as_datatype_enum) if is_type else value)
    return node


def copy_of(op: Any, name: str, device: str) -> Any:
    """The NodeDef of `op` with no inputs, and free of its colocation group."""
    node = op.node_def
    node.name, node.device = name, device
    del node.input[:]
    if "_class" in node.attr:
        del node.attr["_class"]
    return node


def set_input(op: Any, position: int, tensor: Any) -> None:
    op._update_input(position, tensor)


def add_edge(first: Any, then: Any) -> None:
    then._add_control_input(first)


def set_control_inputs(op: Any, controls: Sequence[Any]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(controls))


def set_attr(op: Any, name: str, **value: Any) -> None:
    """`value` is the one field of an AttrValue."""
    op._set_attr(name, tf.AttrValue(**value))


def clear_attr(op: Any, name: str) -> None:
    op._clear_attr(name)


def set_function(op: Any, attr: str, name: str) -> None:
    op._set_func_attr(attr, name)


def protect(op: Any) -> None:
    set_attr(op, PROTECTION, b=True)


def let_adopt_its_input(assign: Any) -> None:
    if _RELAXED not in assign.node_def.attr:  # An op that a session has run may not be changed.
        set_attr(assign, _RELAXED, b=True)


def set_device(op: Any, device: str) -> None:
    op._set_device(device)


def leave_group(op: Any) -> None:
    clear_attr(op, "_class")


def run_one_iteration_at_a_time(op: Any) -> None:
    set_attr(op, "parallel_iterations", i=1)


def replace_body(loop: Any, body: Any) -> None:
    """A function cannot change once it is defined, so the edited body is defined under a new name, for each plan."""
    body.name = f"{body.name}_{SCOPE}_{ops.uid()}"
    body.outer_graph = loop.graph
    set_function(loop, "body", create_new_tf_function(body))


def host_of(device: str) -> str:
    """The CPU of the task that `device` is in."""
    return tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()
