"""The way in for a `tf.function` that is called eagerly, and so for Keras in TensorFlow 2."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from mtflms import patches
from mtflms.devices import cards
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.frontends import eager_variables, host_inputs, keras_steps, strategies
from mtflms.graph import optimize
from mtflms.graph.capture import function as capture
from mtflms.graph.capture.session_graph import feed_name
from mtflms.graph.ibm_options import Limits
from mtflms.graph.nodes import Shape
from mtflms.graph.read.shapes import part_of
from mtflms.pipeline.prepare import Preparation
from mtflms.runtime import journal, own_function
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS
from mtflms.runtime.runner import Run, Runner

_CALLS = "_mtflms_calls"
_EAGER = Finding(
    "eager_not_planned",
    "warning",
    "This program computes gradients eagerly, op by op. That has no graph to plan, so nothing of it is swapped.",
    "Put @tf.function on the training step, with its GradientTape inside. In Keras, compile with run_eagerly=False.",
)


def install() -> None:
    """No function is planned until `enable` or `plan_functions` asks for it."""
    patches.FUNCTION_CALL.add(_call)
    patches.TAPE_GRADIENT.add(_gradient)
    eager_variables.install()
    host_inputs.install()
    keras_steps.install()


def plan_functions(limits: Limits, model: object = None) -> None:
    """Plans each function that uses the weights of this Keras model; with no model, any."""
    if model is None:
        PROCESS.functions = limits
    else:
        PROCESS.models[model] = limits
    PROCESS.version += 1


def _gradient(stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    if tf.executing_eagerly() and (PROCESS.is_enabled or PROCESS.functions or PROCESS.models):
        PROCESS.trains_eagerly = True
        journal.note(_EAGER)
    return stock(*args, **kwargs)


def _call(
    stock: Callable[..., object],
    function: ConcreteFunction,
    tensor_inputs: list[tf.Tensor],
    captured_inputs: list[tf.Tensor],
) -> object:
    # Under a tape, a function is only the forward part of eager code.
    if PROCESS.version and context.executing_eagerly() and not record.could_possibly_record():
        by_device, device = vars(function).setdefault(_CALLS, {}), context.context().device_name
        key = (
            device,
            *(hasattr(tensor, capture.MEANT_FOR) for tensor in tensor_inputs),
        )  # A variable may be an argument.
        if key not in by_device:
            by_device[key] = _Calls(device)
        results = by_device[key].run(function, [*tensor_inputs, *captured_inputs])
        if results is not None:
            return function.function_type.pack_output(results)
    elif context.executing_eagerly() and any(hasattr(own, capture.MEANT_FOR) for own in captured_inputs):
        _require_no_xla(function)
    return stock(function, tensor_inputs, captured_inputs)


def _require_no_xla(function: ConcreteFunction) -> None:
    if optimize.is_compiled(function._attrs):
        raise ConfigError(
            f"XLA is to compile {function.graph.name} under an eager tape, and one of its variables is on the host.",
            "Put @tf.function on the whole training step, or keep all variables on the card: "
            + gin_flag("SwapConfig.offload_state", False),
            code="eager_not_planned",
        )


class _Calls:
    """The calls of one concrete function on one device."""

    def __init__(self, device: str) -> None:
        self._device, self._job, self._version = device, Job(), 0
        self._run: Run | None = None
        self._is_step = False

    def run(self, function: ConcreteFunction, arguments: list[tf.Tensor]) -> list[tf.Tensor] | None:
        """Returns None if the call is left to stock."""
        if self._version != PROCESS.version:
            self._follow_the_process(function, arguments)
            is_wanted = bool(self._run and _needs_a_plan(self._run) and self._job.settings.swaps)
            self._is_step = is_wanted and not strategies.stands_in_the_way(self._job, function.graph.variables)
            self._version = PROCESS.version
        if not (self._run and self._is_step):
            return None
        self._functions.follow_set_seed()
        batches = [tensor for op, position in self._pulls for tensor in _next_batch(op, arguments[position])]
        values = dict(zip(self._run.step.feeds, [*arguments, *batches], strict=True))
        parts = {name: shape for op, _ in self._pulls for name, shape in _parts(op, values).items()}

        def stock(options: tf.RunOptions | None, metadata: tf.RunMetadata | None) -> list[tf.Tensor]:
            return own_function.call(function._inference_function, arguments, metadata)

        return self._runner.run(self._run, values, None if self._pulls else stock, None, None, parts)

    def _follow_the_process(self, function: ConcreteFunction, arguments: Sequence[tf.Tensor]) -> None:
        limits = _limits_for(function)
        self._job.swaps, self._job.limits = bool(limits), limits or Limits()
        if self._run or not self._job.settings.swaps:
            return
        graph, imagined = function.graph, cards.imagined()
        step = capture.capture(graph, arguments, self._device, imagined[0].name if imagined else "")
        on_host = (
            own.name for own, value in zip(graph.inputs, arguments, strict=True) if hasattr(value, capture.MEANT_FOR)
        )
        self._run = Run(step, optimize.is_compiled(function._attrs), frozenset(on_host))
        if _needs_a_plan(self._run):
            config = tf.ConfigProto.FromString(context.context().function_call_options.config_proto_serialized)
            position = {tensor.op: at for at, tensor in enumerate(graph.inputs)}
            self._pulls = [(op, position[op.inputs[0].op]) for op in capture.batches_taken_first(graph)]
            self._functions = own_function.OwnFunctions(config)
            preparation = Preparation(cards.open_cards("", config), config, self._job.draws_scope, shares_ops=False)
            self._runner = Runner(self._job, preparation, cards.Session("", config), self._functions.install)


def _needs_a_plan(run: Run) -> bool:
    """Without one, all of its variables on the host would cross to the card at once."""
    return run.step.runs_a_model or bool(run.on_host and not cards.imagined())


def _structure(op: tf.Operation) -> dict[str, list[object]]:
    return {name: op.get_attr(name) for name in ("output_types", "output_shapes")}


def _next_batch(op: tf.Operation, iterator: tf.Tensor) -> list[tf.Tensor]:
    with tf.device(iterator.device):
        return tf.nest.flatten(getattr(tf.raw_ops, op.type)(iterator=iterator, **_structure(op)))


def _parts(op: tf.Operation, values: Mapping[str, tf.Tensor]) -> dict[str, Shape]:
    """A strategy takes each replica's batch as an optional, since the last may be missing."""
    if op.type == "IteratorGetNext":
        return {}
    name = feed_name(op.outputs[0])
    with tf.device(values[name].device):
        shapes = [tuple(size or 0 for size in tf.TensorShape(own)) for own in op.get_attr("output_shapes")]
        if tf.raw_ops.OptionalHasValue(optional=values[name]):
            shapes = [tuple(own.shape) for own in tf.raw_ops.OptionalGetValue(optional=values[name], **_structure(op))]
    # Once all are missing, the step asks the iterator itself, for its error.
    return {
        part_of(holder, at): shape for holder in (f"{name}:0", op.inputs[0].name) for at, shape in enumerate(shapes)
    }


def _limits_for(function: ConcreteFunction) -> Limits | None:
    own = {id(variable.handle) for variable in function.variables if hasattr(variable, "_handle")}
    for model, limits in PROCESS.models.items():
        # Keras 3 wraps its variables.
        weights = [getattr(weight, "_value", weight) for weight in model.weights] if model.built else []  # type: ignore[attr-defined]
        if any(id(getattr(weight, "_handle", None)) in own for weight in weights):
            return limits
    return PROCESS.functions
