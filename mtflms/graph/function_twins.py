"""Runs a twin in the place of a `tf.function` that is called eagerly. See Note [Twins]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from mtflms.graph import flatten, seeded, session_options, strategies, surgery, twin, walk
from mtflms.graph.twin import Recipe, Runner, Twin

_HOST = "/device:CPU:0"


def intercept_calls(stand_in: Callable[[Any, list[Any]], list[Any] | None]) -> None:
    """`stand_in` gets each concrete function and all its arguments. It returns the flat results, or None to decline."""
    stock = ConcreteFunction._call_flat

    @functools.wraps(stock)
    def call(self: Any, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        # Under a tape, a function is only the forward part of eager code.
        if context.executing_eagerly() and not record.could_possibly_record():
            results = stand_in(self, [*tensor_inputs, *captured_inputs])
            if results is not None:
                return self.function_type.pack_output(results)
        return stock(self, tensor_inputs, captured_inputs)

    ConcreteFunction._call_flat = call


def calling_device() -> str:
    return context.context().device_name


class FunctionStep:
    """The values of a run are the function's arguments, and then the batch that it would take from an iterator."""

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        self._graph, self._stock, self._attrs = function.graph, function._inference_function, dict(function._attrs)
        self._library = {name: own.cached_definition for name, own in self._graph._functions.items()}
        self._device = calling_device()
        self._arguments = [_argument(*pair) for pair in zip(self._graph.inputs, arguments, strict=True)]
        self._position = {tensor.op: position for position, tensor in enumerate(self._graph.inputs)}
        self._pulls: list[Any] = []
        for op in self._graph.get_operations():
            is_first = all(before in self._pulls for before in op.control_inputs)
            if op.type == "IteratorGetNext" and op.inputs[0].op in self._position and is_first:
                self._pulls.append(op)

    def runs_a_model(self) -> bool:
        own = [op.node_def for op in self._graph.get_operations() if op not in self._position]
        return twin.runs_a_model(flatten.in_order([*self._arguments, *own]), self._library)

    def values(self, arguments: Sequence[Any]) -> list[Any]:
        values = list(arguments)
        for op in self._pulls:
            iterator = arguments[self._position[op.inputs[0].op]]
            types, shapes = [tensor.dtype for tensor in op.outputs], [tensor.shape for tensor in op.outputs]
            with tf.device(iterator.device):
                values += tf.raw_ops.IteratorGetNext(iterator=iterator, output_types=types, output_shapes=shapes)
        return values

    def session(self) -> tuple[str, Any]:
        return "", tf.ConfigProto.FromString(context.context().function_call_options.config_proto_serialized)

    def strategy(self) -> Any:
        return strategies.maker_of(self._graph.variables)

    def may_vary(self) -> bool:
        given = [*self._graph.inputs, *(tensor for op in self._pulls for tensor in op.outputs)]
        return any(tensor.dtype == tf.bool or not tensor.shape.is_fully_defined() for tensor in given)

    def recipe(self) -> Recipe:
        batches = {
            tensor.name: twin.placeholder(f"{op.name}/batch_{tensor.value_index}", tensor, _HOST)
            for op in self._pulls
            for tensor in op.outputs
        }
        inputs = [*self._arguments, *batches.values()]
        own = [
            tf.NodeDef(name=op.name, op="NoOp") if op in self._pulls else twin.node_with_shapes(op)
            for op in walk.as_made(self._graph.get_operations())
            if op not in self._position
        ]
        for node in own:
            node.device = node.device or self._device
        return Recipe(
            [*inputs, *own],
            self._library,
            self._graph.graph_def_versions,
            [node.name for node in inputs],
            [tensor.name for tensor in self._graph.outputs],
            [op.name for op in self._graph.control_outputs],
            {name: f"{node.name}:0" for name, node in batches.items()},
            is_compiled=flatten.COMPILED in self._attrs and self._attrs[flatten.COMPILED].b,
        )

    def new_graph(self) -> Any:
        return func_graph.FuncGraph(f"{self._graph.name}_{surgery.SCOPE}")

    def start(self, counters: Sequence[seeded.Counter]) -> None:
        seeded.initializers(counters)

    def stock_runner(self) -> Runner:
        if not self._pulls:
            return functools.partial(_run, self._stock, None)
        return self.runner_of(twin.build(self.recipe(), self.new_graph(), None), is_planned=False)

    def runner_of(self, twin: Twin, is_planned: bool) -> Runner:
        if not is_planned:
            return functools.partial(_run, self._define(twin, self._attrs), None)
        config = session_options.protect(self.session()[1])
        return functools.partial(_run, self._define(twin, {}), context.FunctionCallOptions(config_proto=config))

    def _define(self, twin: Twin, attrs: dict[str, Any]) -> Any:
        graph = twin.step.graph
        names = [node.name for node in self._arguments]
        names += [f"{op.name}/batch_{tensor.value_index}" for op in self._pulls for tensor in op.outputs]
        graph.inputs = [graph.get_tensor_by_name(f"{name}:0") for name in names]
        graph.outputs = list(twin.results)
        graph.control_outputs = [op for op in twin.step.targets if op not in {tensor.op for tensor in twin.results}]
        for tensor in graph.inputs:
            if tensor.op.type == "VarHandleOp":
                surgery.clear_attr(tensor.op, "shape")  # It would be taken for the shape of the handle.
        for name, called in graph._functions.items():  # Only the program's own are known to the runtime.
            if not context.context().has_function(name):
                context.context().add_function_def(called.cached_definition)
        return atomic_function.from_func_graph(f"__{graph.name}_{ops.uid()}", graph, attrs)


def _argument(tensor: Any, value: Any) -> Any:
    """The node that stands for an argument. One that is on a card already is counted twice, which is safe."""
    if tensor.dtype != tf.resource:
        return twin.placeholder(tensor.op.name, tensor, _HOST)
    held = get_eager_safe_handle_data(value) or get_eager_safe_handle_data(tensor)
    if not (held and held.is_set and held.shape_and_type):
        return twin.placeholder(tensor.op.name, tensor, value.device)
    dtype, shape = tf.as_dtype(held.shape_and_type[0].dtype), tf.AttrValue(shape=held.shape_and_type[0].shape)
    return surgery.node_of("VarHandleOp", tensor.op.name, value.device, dtype=dtype, shape=shape)


def _run(function: Any, call_options: Any, values: Sequence[Any], options: Any, metadata: Any) -> list[Any]:
    with _called_with(call_options), _graphs_collected(metadata):
        return list(function.call_flat(*values) or ())


@contextlib.contextmanager
def _called_with(call_options: Any) -> Iterator[None]:
    eager = context.context()
    before = eager.function_call_options
    eager.function_call_options = call_options or before
    try:
        yield
    finally:
        eager.function_call_options = before


@contextlib.contextmanager
def _graphs_collected(metadata: Any) -> Iterator[None]:
    """Fills in the partition graphs of a function that runs for the first time."""
    if metadata is None:
        yield
        return
    eager = context.context()
    eager.enable_graph_collection()
    try:
        yield
        for function in eager.export_run_metadata().function_graphs:
            metadata.partition_graphs.extend(function.partition_graphs)
    finally:
        eager.disable_graph_collection()
