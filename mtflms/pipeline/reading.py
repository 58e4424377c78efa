"""Sizes and reads a prepared step, and says what in it cannot be counted."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.config import SwapConfig
from mtflms.devices import ranks
from mtflms.devices.cards import Card
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.graph.capture import input_pipelines
from mtflms.graph.draft import Shaped
from mtflms.graph.ibm_options import Limits
from mtflms.graph.nodes import Shape, needed_by, port, producer
from mtflms.graph.op_types import BATCH_SOURCES, is_input, is_product
from mtflms.graph.passes import replicas, sizes, sums
from mtflms.graph.read import shapes
from mtflms.graph.read.calls import Calls
from mtflms.graph.read.convolutions import Backend
from mtflms.graph.read.loops import read_step
from mtflms.graph.read.reader import Context, Reading
from mtflms.graph.step import LOOPS_OVER_A_DATASET, Step
from mtflms.pipeline import planning
from mtflms.planner import fit
from mtflms.planner.program import Program
from mtflms.planner.state import LEAST_BYTES


class Stage(NamedTuple):
    """What one of the passes that need shapes has done."""

    name: str
    before: Shaped
    after: Shaped


class Read(NamedTuple):
    """A step as the planner sees it, for inputs of one size. `context.step` has the nodes that the Reading names.

    Attributes:
        stock: The Program before the `stages`, if there are any.
        fixed: The shapes of open inputs, if it is right for just these and for no smaller ones.
    """

    context: Context
    reading: Reading
    watch: sizes.Watch | None = None
    stages: tuple[Stage, ...] = ()
    stock: Program | None = None
    fixed: Mapping[str, Shape] | None = None

    @property
    def program(self) -> Program:
        return self.reading.program

    @classmethod
    def of(cls, context: Context) -> Read:
        context = dataclasses.replace(context, unsized=[])
        return cls(context, read_step(context, ranks.fusion_buffers()))

    def resized(self, resize: Callable[[Shape], Shape]) -> Read:
        """It cannot run, since its constants are those of the old sizes."""

        def of(spec: shapes.Spec) -> shapes.Spec:
            trips = spec.trips and resize((spec.trips,))[0]
            return spec._replace(shape=spec.shape and resize(spec.shape), trips=trips)

        specs = {name: tuple(map(of, own)) for name, own in self.context.specs.items()}
        return Read.of(dataclasses.replace(self.context, specs=specs, is_resized=True))

    def for_inputs(self, known: Mapping[str, Shape]) -> Read:
        return Read.of(dataclasses.replace(self.context, specs=_specs(self.context.step, known), calls=Calls()))

    def with_copying(self, op_types: frozenset[str]) -> Read:
        return Read.of(dataclasses.replace(self.context, copying=op_types)) if op_types else self

    @property
    def has_unsized_products(self) -> bool:
        unsized = set(self.context.unsized)
        products = ((own, op) for own, op, _ in self.reading.program.all_ops() if unsized and op.work.is_heavy)
        return any(own.tensors[tensor].name in unsized for own, op in products for tensor in op.outputs)

    def measuring(self, measured: Mapping[str, int], is_hopeful: bool, scope: str) -> Read:
        """Until it has been measured, a tensor of unknown size counts as the largest other one, or as a small one."""
        context, program = self.context, self.reading.program
        if not context.unsized:
            return self
        largest_bytes = max(fit.largest_bytes(program, card) for card in range(len(program.cards)))
        guess = max(LEAST_BYTES, 0 if is_hopeful else largest_bytes) // tf.float32.size
        step, specs, watch = sizes.watch(context.step, context.specs, context.unsized, measured, guess, scope)
        return Read.of(dataclasses.replace(context, step=step, specs=specs))._replace(watch=watch)


def read(
    step: Step,
    known: Mapping[str, Shape],
    cards: Sequence[Card],
    swap: SwapConfig | None,
    limits: Limits,
    is_hopeful: bool = False,
) -> Read:
    """With no `swap`, the step is going to run as it is."""
    step, specs = sums.in_pairs(step, _specs(step, known, is_hopeful))
    step = sums.carried_first(step)
    if swap:
        step, specs = replicas.join(step, specs, min(planning.budget_bytes(card, swap) for card in cards))
    names = tuple(card.name for card in cards)
    return Read.of(Context(step, specs, names, _backend(cards), swap.exclude if swap else (), limits))


def _specs(step: Step, known: Mapping[str, Shape], is_hopeful: bool = False) -> shapes.Specs:
    try:
        return shapes.infer(step, known, ranks.place().size, is_hopeful)
    except ValueError as error:
        raise ConfigError(
            f"The inputs' shapes do not fit together: {str(error).splitlines()[0]}",
            "Give every input that shares a dimension the same value for it in SwapConfig.shapes.",
        ) from None


def _backend(cards: Sequence[Card]) -> Backend:
    if cards and cards[0].is_emulated:
        return "eigen"
    if tf.test.is_built_with_rocm():
        return "miopen"
    return "cudnn" if cards and cards[0].description else "unknown"


def inputs_of(step: Step) -> dict[str, tf.TensorShape]:
    """The shape that the program declares for each tensor that comes into a captured step."""
    found = {}
    for node in (node for node in step.running.values() if is_input(node.op)):
        if node.op == "Placeholder" and node.dtype("dtype") != tf.variant:  # What a variant holds is measured.
            found[node.output()] = tf.TensorShape(node.attrs["shape"].shape)
        if op := step.source_op(node.name):
            found |= {
                tensor.name: tensor.shape for tensor in op.outputs if tensor.dtype not in (tf.resource, tf.variant)
            }
    return found


def with_fixed_inputs(step: Step, known: Mapping[str, Shape]) -> Step:
    """The captured step for just these shapes, so that Grappler works out all that follows from them."""
    nodes = dict(step.nodes)
    for name, shape in known.items():
        if (node := nodes[producer(name)]).op == "Placeholder":
            nodes[node.name] = node.with_attrs(shape=tf.TensorShape(shape), _output_shapes=None)
        else:
            listed = copy.deepcopy(node.attrs["output_shapes"])
            listed.list.shape[port(name)].CopyFrom(tf.TensorShape(shape).as_proto())
            nodes[node.name] = node.with_attrs(output_shapes=listed, _output_shapes=None)
    return dataclasses.replace(step, nodes=nodes, has_static_feeds=True)


def from_pipelines(step: Step) -> dict[str, Shape]:
    """The largest batches, where the ops of an input pipeline show them."""
    ops = (step.source_op(name) for name, node in step.running.items() if is_input(node.op))
    found: dict[str, Shape] = {}
    for op in filter(None, ops):
        declared, is_optional = input_pipelines.declared_batch(op), op.type.endswith("AsOptional")
        if not all(shape.is_fully_defined() for shape in declared):
            for number, (own, largest) in enumerate(zip(declared, input_pipelines.largest_batch(op), strict=True)):
                if largest.is_fully_defined() and not own.is_fully_defined():
                    names = [shapes.part_of(tensor.name, number) for tensor in (*op.outputs, *op.inputs) if is_optional]
                    found |= dict.fromkeys(names or [op.outputs[number].name], tuple(largest.as_list()))
    return found


def largest_shapes(
    step: Step,
    seen: Mapping[str, Shape],
    given: Mapping[str, Sequence[int]],
    features: Mapping[str, tf.Tensor],
    batch_size: int | None,
    is_strict: bool,
) -> dict[str, Shape]:
    """The shapes to plan for: those of the batch at hand or of the pipeline, or larger ones that the user has `given`.

    A program may have several steps. Only with `is_strict` must each name that is given be one of this step's.
    """
    inputs, largest = inputs_of(step), from_pipelines(step) | dict(seen)
    batches = (
        [name for name, shape in inputs.items() if shape.rank and shape.as_list()[0] is None] if batch_size else []
    )
    rows = next((largest[name][0] for name in batches if name in largest), None)
    for name in batches:
        if name in largest and largest[name][0] == rows:
            largest[name] = (max(largest[name][0], batch_size or 0), *largest[name][1:])
        elif name not in largest and inputs[name][1:].is_fully_defined():
            largest[name] = (batch_size or 0, *inputs[name].as_list()[1:])
    tensors = {name: name for name in inputs} | {
        producer(name): name for name in inputs if f"{producer(name)}:1" not in inputs
    }
    tensors |= {name: tensor.name for name, tensor in features.items() if is_strict or tensor.name in inputs}
    for name, shape in given.items():
        if name not in tensors and is_strict:
            raise ConfigError(
                f"SwapConfig.shapes names {name!r}, which is no input.", f"Choose from {sorted(tensors)}."
            )
        if name in tensors:
            declared = features[name].shape if name in features else inputs[tensors[name]]
            if not declared.is_compatible_with(shape):
                raise ConfigError(
                    f"SwapConfig.shapes gives {name!r} the shape {list(shape)}, but the graph says {declared}.",
                    "Give the whole shape, with the largest value in each open place.",
                )
            own = seen.get(tensors[name], tuple(shape))
            largest[tensors[name]] = tuple(map(max, shape, own)) if len(own) == len(shape) else own
    return largest


def require_input_shapes(
    captured: Step, context: Context, known: Mapping[str, Shape], features: Mapping[str, tf.Tensor]
) -> None:
    """Raises ConfigError if a tensor has no size because an input has none."""
    nodes, name_of = context.step.nodes, {tensor.name: name for name, tensor in features.items()}
    behind = needed_by(nodes, map(producer, context.unsized))
    read = {tensor for name in behind for tensor in nodes[name].inputs}.union(context.unsized)
    unknown = {
        name_of.get(name, name): shape
        for name, shape in inputs_of(captured).items()
        if name in read and name not in known and not shape.is_fully_defined()
        if nodes[producer(name)].op != "PlaceholderWithDefault"
    }
    if unknown:
        template = {
            name: ["N" if size is None else size for size in (shape.as_list() if shape else [None])]
            for name, shape in unknown.items()
        }
        raise ConfigError(
            f"The graph leaves the shape of {', '.join(unknown)} open, and memory cannot be planned without it.",
            "Put the largest value in place of each N: " + gin_flag("SwapConfig.shapes", template).replace("'N'", "N"),
            code="unknown_shape",
        )


def require_matches(captured: Step, context: Context, swap: SwapConfig) -> None:
    names = [*captured.nodes, *context.step.nodes]
    if idle := next((own for own in swap.exclude if not any(map(re.compile(own).search, names))), None):
        scopes = sorted({name.partition("/")[0] for name in captured.nodes if name.count("/") > 1})
        raise ConfigError(
            f"SwapConfig.exclude has {idle!r}, which matches no op of the step.",
            f"Correct it or take it out. The step's scopes include {', '.join(scopes[:8]) or names[0]}.",
        )


def doubts(read: Read) -> list[Finding]:
    if read.watch is None:
        return []
    first, *others = read.watch.counted
    message = (
        f"The size of {first}{f' and of {len(others)} more tensors' * bool(others)} depends on the data. Each step "
        "measures it, and the next one gets a new plan if it has grown."
    )
    return [Finding("sizes_measured", "harmless", message)]


def require_in_sight(captured: Step, context: Context) -> None:
    """Raises ConfigError if the model runs where no plan can reach it, or takes batches whose size cannot be seen."""
    step = context.step
    for node in step.running.values():
        if node.op == LOOPS_OVER_A_DATASET and step.holds(node, is_product):
            raise ConfigError(
                f"The model runs inside {node.name} ({node.op}), which no plan can see into.",
                "Make one step a tf.function, and write the loop over the dataset in Python.",
                code="step_hidden",
            )
    for node in (step.nodes[name] for name in needed_by(step.nodes, map(producer, context.unsized))):
        is_open = node.op.startswith(BATCH_SOURCES) and any(spec.shape is None for spec in context.specs[node.name])
        if is_open and node.name not in captured.nodes:
            raise ConfigError(
                f"The step takes batches of an open shape at {node.name}, where their size cannot be seen.",
                "Take one batch for each call, or batch with drop_remainder=True.",
                code="step_hidden",
            )
