"""Runs Steps in the place of a `tf.function`, each as a function of its own, which is freed with its plan."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction, from_func_graph
from tensorflow.python.framework import func_graph, ops

from mtflms.findings import Finding
from mtflms.graph.nodes import SCOPE, Node, port, producer
from mtflms.graph.passes import loop_devices, seeded
from mtflms.graph.step import Step
from mtflms.runtime import collective_names
from mtflms.runtime.sequences import Sequences


class OwnFunctions:
    """The copies of one concrete function. `config` is what it is called with."""

    def __init__(self, config: tf.ConfigProto) -> None:
        config = copy.deepcopy(config)
        config.allow_soft_placement = config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._options = context.FunctionCallOptions(config_proto=config)
        self._sequences = Sequences()
        self._generator: object = None  # Python's, which the eager context makes anew for each seed.

    def install(self, step: Step) -> Defined:
        step, counters, findings = self._sequences.continued_by(loop_devices.tell_each(step))
        _start(counters)
        feeds = [name for name in step.feeds if name in step.nodes and step.nodes[name].op != "Const"]
        nodes, names = collective_names.settled(step.nodes)
        graph = func_graph.FuncGraph(f"{step.source.name}_{SCOPE}")
        with graph.as_default(), graph.device(None):
            tf.import_graph_def(step.as_graph_def(map(_unfolded, nodes)), name="")
        graph.inputs = [graph.get_tensor_by_name(f"{name}:0") for name in feeds]
        graph.outputs = [
            graph.get_tensor_by_name(f"{names.get(producer(t), producer(t))}:{port(t)}") for t in step.results
        ]
        graph.control_outputs = [graph.get_operation_by_name(names.get(name, name)) for name in step.targets]
        for tensor in (tensor for tensor in graph.inputs if tensor.op.type == "VarHandleOp"):
            tensor.op._clear_attr("shape")  # It would be taken for the shape of the handle.
        for name, called in graph._functions.items():  # Only the program's own are known to the runtime.
            if not context.context().has_function(name):
                context.context().add_function_def(called.cached_definition)
        variables = [step.nodes[name] for name in feeds if name in step.variables]
        is_planned = any(name.startswith(f"{SCOPE}/nursery/") for name in step.nodes)
        scattered = [
            node for node in variables if is_planned and "GPU" in node.device and node.dtype("dtype").is_floating
        ]
        return Defined(
            from_func_graph(f"__{graph.name}_{ops.uid()}", graph, {}), feeds, self._options, findings, scattered
        )

    def follow_set_seed(self) -> None:
        """`tf.random.set_seed` drops the kernels of all functions, so that their sequences start again."""
        if (generator := getattr(context.context(), "_rng", None)) is not self._generator:
            self._generator = generator
            _start(self._sequences.counters.values())


@dataclass
class Defined:
    function: AtomicFunction
    feeds: Sequence[str]
    options: context.FunctionCallOptions
    findings: Sequence[Finding]
    scattered: Sequence[Node]  # Variables to repack before the first call.

    def run(
        self,
        asked: Step,
        values: Mapping[str, tf.Tensor],
        options: tf.RunOptions | None,
        metadata: tf.RunMetadata | None,
    ) -> list[tf.Tensor]:
        if self.scattered:
            with ThreadPoolExecutor(1) as pool:  # Ctrl-C must not stop it while a variable is empty.
                pool.submit(_repack, [(values[node.name], node.dtype("dtype")) for node in self.scattered]).result()
            self.scattered = ()
        eager = context.context()
        before, eager.function_call_options = eager.function_call_options, self.options
        try:
            return call(self.function, [values[name] for name in self.feeds], metadata)
        finally:
            eager.function_call_options = before


def call(function: AtomicFunction, arguments: Sequence[tf.Tensor], metadata: tf.RunMetadata | None) -> list[tf.Tensor]:
    with contextlib.nullcontext() if metadata is None else _graphs_collected(metadata):
        return list(function.call_flat(*arguments) or ())


def _repack(variables: Sequence[tuple[tf.Tensor, tf.DType]]) -> None:
    """Makes the card's free memory one piece, as a plan expects. The variables lie among their initializers' holes."""
    variables = [(handle, dtype) for handle, dtype in variables if tf.raw_ops.VarIsInitializedOp(resource=handle)]
    with tf.device("/cpu:0"):
        values = [
            tf.raw_ops.DeepCopy(x=tf.raw_ops.ReadVariableOp(resource=own, dtype=dtype)) for own, dtype in variables
        ]
        try:
            for handle, dtype in variables:
                # One that has been looked up in would take a copy of its value, and leave a hole below itself.
                tf.raw_ops.DisableCopyOnRead(resource=handle)
                tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([0], dtype))
        finally:
            for (handle, _), value in sorted(
                zip(variables, values, strict=True), key=lambda own: -own[1].shape.num_elements()
            ):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _unfolded(node: Node) -> Node:
    """A function's executor folds large constants, which then stay on the card. It skips ops with this list."""
    return node.with_attrs(_scoped_allocator=tf.AttrValue(list={})) if "GPU" in node.device and node.inputs else node


def _start(counters: Iterable[Node]) -> None:
    for counter in counters:
        with tf.device(counter.device):
            value = tf.constant(seeded.first_value(counter), tf.int64)
            handle = tf.raw_ops.VarHandleOp(
                dtype=tf.int64, shape=value.shape, shared_name=counter.attrs["shared_name"].s
            )
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


@contextlib.contextmanager
def _graphs_collected(metadata: tf.RunMetadata) -> Iterator[None]:
    """Fills in the partition graphs of a function that runs for the first time."""
    eager = context.context()
    eager.enable_graph_collection()
    try:
        yield
        for function in eager.export_run_metadata().function_graphs:
            metadata.partition_graphs.extend(function.partition_graphs)
    finally:
        eager.disable_graph_collection()
