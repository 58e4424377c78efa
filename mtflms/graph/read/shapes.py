"""Has TensorFlow infer each tensor's type and shape. An open dimension is never guessed: it follows from an input's."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from mtflms.graph.control_flow import is_loop_merge, is_loop_switch
from mtflms.graph.kernels import input_types, output_types
from mtflms.graph.nodes import (
    SCOPE,
    Node,
    Nodes,
    Shape,
    behind,
    constant,
    identity,
    port,
    producer,
    reached_from,
    rewired,
)
from mtflms.graph.op_types import MERGES, NEXT_ITERATIONS, is_input, names
from mtflms.graph.read import bounds, contents
from mtflms.graph.read.trips import Trips
from mtflms.graph.step import Step

OPAQUE_TYPES = (tf.string, tf.resource, tf.variant)

_ROUNDS = 12
_REGROUPED = names("Add AddV2 Sub Mul Div RealDiv Maximum Minimum")  # Grappler may reuse their names for other shapes.
_SLICES = ("Slice", "StridedSlice")
_BATCH_NORMS = ("FusedBatchNormV3", "_FusedBatchNormEx")


class Spec(NamedTuple):
    """`shape` is None unless all of it is known. `rank` is -1 if not even that is.

    Attributes:
        trips: For a loop's condition, how often it can be true, if that is known.
        elements: How many to count for a tensor that has no shape. See Note [Measured sizes].
        is_fixed: Whether it has just this shape in every run, and not at most.
    """

    dtype: tf.DType
    shape: Shape | None
    rank: int
    trips: int | None = None
    elements: int = 0
    is_fixed: bool = False

    @property
    def is_unsized(self) -> bool:
        return self.shape is None and self.dtype not in OPAQUE_TYPES


Specs = Mapping[str, tuple[Spec, ...]]  # Those of each node's outputs.


def infer(step: Step, known: Mapping[str, Shape], ranks: int = 1, is_hopeful: bool = False) -> Specs:
    """`known` are the largest shapes of inputs, by tensor. Raises ValueError if they do not fit together.

    Where a size depends on the data, it is the most that it can be; or if `is_hopeful`, left open. `ranks` is how many
    processes an allgather joins.
    """
    hints = {name: tf.TensorShape(shape) for name, shape in known.items() if producer(name) in step.nodes}
    for node in (node for node in step.nodes.values() if node.op in ("OptionalGetValue", "IteratorGetNext")):
        parts = [
            part_of(behind(step.nodes, node.inputs[0], "Identity", "Switch"), at)
            for at in range(len(output_types(node)))
        ]
        hints |= {node.output(at): tf.TensorShape(known[part]) for at, part in enumerate(parts) if part in known}
    inputs = [node for node in step.nodes.values() if is_input(node.op)]
    hints = _as_set_by_the_program(step, inputs) | hints
    # A batch normalization's reserve has no shape, and next to no bytes.
    hints |= {n.output(5): tf.TensorShape([0]) for n in step.nodes.values() if n.op in _BATCH_NORMS}
    whole, (step, found) = step, _without_impossible_branches(step, hints)
    barred = set(bounds.BY_THE_DATA if is_hopeful else ())
    for attempt in range(_ROUNDS):
        unsized = [step.nodes[name] for name, own in found.specs.items() if any(spec.is_unsized for spec in own)]
        counted = found.by_counters(unsized)
        most = {n: shape for own in unsized if own.op not in barred for n, shape in found.bounds(own, ranks).items()}
        more = {name: tf.TensorShape(shape) for name, shape in (most | counted).items()}
        more |= {
            n: own
            for n, own in _as_set_by_the_program(step, unsized if not attempt else []).items()
            if own.is_fully_defined() or n not in more
        }
        more = {n: own for n, own in more.items() if not (n in found.hints and found.hints[n].is_fully_defined())}
        growing = found.changing(may_be_open=not more)
        if not (more or growing):
            break
        try:
            found = found.knowing(
                more, growing, [name for name in most.keys() - counted if name in more and not _is_set(step, name)]
            )
        except ValueError:  # The largest of each need not fit together. Then one kind after the other is measured.
            kinds = {step.nodes[producer(name)].op for name in most} - barred
            if not (culprit := next((kind for kind in (*bounds.BY_THE_DATA, *sorted(kinds)) if kind in kinds), None)):
                raise
            barred.add(culprit)
    trips = found.trips()
    conditions = (node for node in step.nodes.values() if node.op == "LoopCond")
    unused = [node for name, node in whole.nodes.items() if name not in step.nodes]
    nothing = {node.name: tuple(Spec(dtype, (0,), 1) for dtype in output_types(node)) for node in unused}
    changing = reached_from(found.sources_of_change(), lambda name: [reader.name for reader in step.readers[name]])
    specs = {
        n: own if n in changing else tuple(s._replace(is_fixed=True) for s in own) for n, own in found.specs.items()
    }
    return nothing | specs | {node.name: (Spec(tf.bool, (), 0, trips.of(node)),) for node in conditions}


def _without_impossible_branches(step: Step, hints: Mapping[str, tf.TensorShape]) -> tuple[Step, _Inferred]:
    """A branch that is chosen by an input's rank may make no sense for these inputs. Then it is not the one taken."""
    while True:
        try:
            return step, _Inferred(step, hints)
        except ValueError as error:
            conditions, named = step.conditions, re.search(r"\{\{node (\S+?)\}\}", str(error))
            branch = {
                own
                for own in conditions.of_node(named[1] if named else "")
                if step.nodes[producer(own[0])].op != "LoopCond"
            }
            if not branch:
                raise
            nodes = {name: node for name, node in step.nodes.items() if not branch <= conditions.of_node(name)}
            for name, node in nodes.items():
                live = tuple(own for own in node.inputs if not branch <= conditions.of_tensor(own))
                nodes[name] = node._replace(inputs=live, after=tuple(filter(nodes.__contains__, node.after)))
                if len(live) < len(node.inputs):
                    nodes[name] = nodes[name].with_attrs(N=len(live))
            step, hints = (
                dataclasses.replace(step, nodes=nodes),
                {n: own for n, own in hints.items() if producer(n) in nodes},
            )


def _is_set(step: Step, tensor: str) -> bool:
    op = step.source_op(producer(tensor))
    return op is not None and port(tensor) < len(op.outputs) and op.outputs[port(tensor)].shape.is_fully_defined()


def part_of(holder: str, number: int) -> str:
    """The name under which the shape of one tensor in an optional, or of one that an iterator gives, is known."""
    return f"{producer(holder)}/part:{number}"


def partial_shapes(step: Step, tensors: Sequence[str]) -> list[tf.TensorShape]:
    found = _Inferred(step, {})
    return [found.tensor(name).shape for name in tensors]


def _as_set_by_the_program(step: Step, nodes: Sequence[Node]) -> dict[str, tf.TensorShape]:
    """What `set_shape` says is in no NodeDef. It no longer holds for a node that Grappler has changed."""
    is_laid_out = any("-LayoutOptimizer" in name for name in step.nodes)
    found: dict[str, tf.TensorShape] = {}
    for node in nodes:
        op = step.source_op(node.name)
        if op is not None and op.type == node.op and node.op not in _REGROUPED:
            has_own_layout = not is_laid_out or is_input(node.op) or "PyFunc" in node.op
            outputs = (tensor for tensor in op.outputs if has_own_layout or tensor.shape.rank not in (4, 5))
            found |= {tensor.name: tensor.shape for tensor in outputs if tensor.shape.rank is not None}
    return found


class _Inferred:
    """Imports one iteration of each loop, with both sides of each branch.

    `growing` has the shapes of the loop variables that change from one iteration to the next, and `counters` has values
    for some others. Both are by their Merges. The shapes of the `bounded` nodes are only the most that they can be.
    """

    def __init__(
        self,
        step: Step,
        hints: Mapping[str, tf.TensorShape],
        growing: Mapping[str, tf.TensorShape] | None = None,
        bounded: Collection[str] = (),
        counters: Mapping[str, float] | None = None,
    ) -> None:
        self._step, self.hints, self._growing = step, hints, growing or {}
        nodes = {name: _straightened(step.nodes, node) for name, node in step.nodes.items()}
        for name, shape in self._growing.items():
            nodes[name] = Node(name, "Placeholder").with_attrs(dtype=step.nodes[name].dtype(), shape=shape)
        nodes |= {name: constant(name, value, step.nodes[name].dtype()) for name, value in (counters or {}).items()}
        self._bounded = bounded
        self._loose = reached_from(bounded, lambda name: [reader.name for reader in step.readers[name]])
        for name in self._loose:
            nodes |= {node.name: node for node in _with_unknowns(nodes[name], self._loose)}
        added, instead = contents.stand_ins(step)
        switches = [node for node in step.nodes.values() if node.op in ("Switch", "_SwitchN")]
        widths = {node.name: node.attrs["num_outs"].i or 2 for node in switches}
        self._instead = instead | {
            f"{name}:{n}": f"{name}:0" for name, width in widths.items() for n in range(1, width)
        }
        nodes = rewired(nodes | {node.name: node for node in added}, self._instead)
        _hint(nodes, {self._instead.get(name, name): shape for name, shape in hints.items()}, self._growing)
        with tf.Graph().as_default() as self._graph:
            tf.import_graph_def(step.as_graph_def(nodes.values()), name="")
        specs = {op.name: tuple(map(_spec, op.outputs)) for op in self._graph.get_operations()}
        for tensor, other in instead.items():
            own = list(specs[producer(tensor)])
            own[port(tensor)] = specs[producer(other)][0]
            specs[producer(tensor)] = tuple(own)
        for name in self._growing:
            specs[name] += (Spec(tf.int32, (), 0),)
        self.specs = {name: specs[name] * widths.get(name, 1) for name in step.nodes}

    def tensor(self, name: str) -> tf.Tensor:
        return self._graph.get_tensor_by_name(self._instead.get(name, name))

    def value(self, name: str) -> float | None:
        tensor = self.tensor(name)
        value = try_evaluate_constant(tensor) if tensor.shape.num_elements() == 1 else None
        return None if value is None else value.item()

    def knowing(
        self, more: Mapping[str, tf.TensorShape], growing: Mapping[str, tf.TensorShape], bounded: Collection[str]
    ) -> _Inferred:
        nodes = [name for name in map(producer, bounded) if self._step.nodes[name].op in bounds.BY_THE_DATA]
        return _Inferred(self._step, {**self.hints, **more}, {**self._growing, **growing}, [*self._bounded, *nodes])

    def by_counters(self, nodes: Sequence[Node]) -> dict[str, Shape]:
        """For slices that follow a loop's counter, the largest of their shapes in a few of its iterations."""
        slices = [node for node in nodes if node.op in _SLICES and self._has_sized_inputs(node)]
        samples = self.trips().samples() if slices else {}
        values = [dict(zip(samples, own, strict=True)) for own in zip(*samples.values(), strict=True)]
        try:
            each = [_Inferred(self._step, self.hints, self._growing, self._bounded, own).specs for own in values]
        except ValueError:
            return {}
        shapes = {node.output(): [specs[node.name][0].shape or () for specs in each] for node in slices}
        return {name: tuple(map(max, *own)) for name, own in shapes.items() if own and all(own)}

    def trips(self) -> Trips:
        return Trips(self._step, self.value, self._loose)

    def _has_sized_inputs(self, node: Node) -> bool:
        return all(self.specs[producer(tensor)][port(tensor)].shape is not None for tensor in node.inputs)

    def bounds(self, node: Node, ranks: int) -> dict[str, Shape]:
        if not (node.inputs and self._has_sized_inputs(node)) or is_loop_merge(self._step.nodes, node):
            return {}
        shapes = [self.specs[producer(tensor)][port(tensor)].shape or () for tensor in node.inputs]
        if node.op == "Merge" and len(set(map(len, shapes))) > 1:  # Then its branch is chosen by a rank.
            shapes = [
                shape for shape, tensor in zip(shapes, node.inputs, strict=True) if self._may_come(tensor)
            ] or shapes
        known = [self.tensor(node.output(at))._shape_tuple() for at in range(len(self.specs[node.name]))]
        return {node.output(at): own for at, own in bounds.most_of(node, shapes, known, ranks, self.value).items()}

    def _may_come(self, tensor: str) -> bool:
        deciders = (own for own in self._step.conditions.of_tensor(tensor) if self.tensor(own[0]).dtype == tf.bool)
        return all(
            self.value(name) in (None, taken)
            for name, taken in deciders
            if self._step.nodes[producer(name)].op != "LoopCond"
        )

    def changing(self, may_be_open: bool) -> dict[str, tf.TensorShape]:
        """The loop variables that the body makes larger, or with `may_be_open`, of a size that is not known."""
        found = {}
        for merge in (node for node in self._step.nodes.values() if is_loop_merge(self._step.nodes, node)):
            (first, *_), (second,) = self.specs[merge.name], self.specs[producer(merge.inputs[1])]
            if first.shape is not None and first.dtype not in OPAQUE_TYPES and merge.name not in self._growing:
                shapes = [self.tensor(tensor).shape for tensor in merge.inputs]
                is_open = second.shape is None and may_be_open and not self._is_kept(merge)
                if is_open or math.prod(second.shape or ()) > max(1, math.prod(first.shape)):
                    found[merge.name] = shapes[0].most_specific_compatible_shape(shapes[1])
        return found

    def sources_of_change(self) -> Iterator[str]:
        """The nodes whose shapes may differ from run to run, or from one iteration to the next, of themselves."""
        step = self._step
        hinted = (producer(n) for n, own in self.hints.items() if own.is_fully_defined() and not _is_set(step, n))
        yield from (name for name in hinted if step.nodes[name].op not in _BATCH_NORMS)
        yield from (producer(get.tensor) for stack in step.stacks for get in stack.gets)
        for merge in (node for node in step.nodes.values() if node.op in MERGES):
            shapes = {self.specs[producer(tensor)][port(tensor)].shape for tensor in merge.inputs}
            if merge.name in self._growing or (len(shapes) > 1 and not self._is_kept(merge)):
                yield merge.name

    def _is_kept(self, merge: Node) -> bool:
        """Whether the program itself says that a loop variable's shape never changes."""
        op = self._step.source_op(merge.name)
        return op is not None and op.outputs[0].shape.is_fully_defined()


def _spec(tensor: tf.Tensor) -> Spec:
    shape = tensor._shape_tuple()
    is_open = shape is None or None in shape
    return Spec(tensor.dtype.base_dtype, None if is_open else shape, -1 if shape is None else len(shape))


def _with_unknowns(node: Node, loose: Collection[str]) -> list[Node]:
    """Hides, behind a Merge, the values that would make its result look smaller than it can be."""
    inputs, added = list(node.inputs), []
    for at in bounds.AGAINST.get(node.op, ()):
        if producer(inputs[at]) in loose and (dtype := input_types(node)[at]).is_integer:
            added.append(Node(f"{node.name}/{SCOPE}_{at}", "Merge", (inputs[at],)).with_attrs(T=dtype, N=1))
            inputs[at] = added[-1].output()
    return [*added, node._replace(inputs=tuple(inputs))]


def _hint(nodes: dict[str, Node], hints: Mapping[str, tf.TensorShape], but: Collection[str]) -> None:
    by_node: dict[str, dict[int, tf.TensorShape]] = {}
    for tensor, shape in hints.items():
        by_node.setdefault(producer(tensor), {})[port(tensor)] = shape
    for name in by_node.keys() - but:
        count = max(len(output_types(nodes[name])), max(by_node[name]) + 1)
        listed = [by_node[name].get(number, tf.TensorShape(None)).as_proto() for number in range(count)]
        nodes[name] = nodes[name].with_attrs(_output_shapes=tf.AttrValue(list=tf.AttrValue.ListValue(shape=listed)))


def _straightened(nodes: Nodes, node: Node) -> Node:
    """TensorFlow infers less through control flow than is so, and nothing through a loop."""
    node = node.with_attrs(_class=None) if "_class" in node.attrs else node
    if is_loop_merge(nodes, node):
        first = next(tensor for tensor in node.inputs if nodes[producer(tensor)].op not in NEXT_ITERATIONS)
        if node.dtype() not in OPAQUE_TYPES:  # It stays a Merge, or else the first value would be taken for all.
            return Node(node.name, node.op, (first,), attrs=node.attrs).with_attrs(N=1)
        return identity(node.name, first, node.dtype())
    if node.op == "Exit" and node.dtype() == tf.variant:  # Only the body shows what a list holds.
        switch = nodes[producer(behind(nodes, node.inputs[0], "Identity"))]
        if is_loop_switch(nodes, switch) and is_loop_merge(nodes, merge := nodes[producer(switch.inputs[0])]):
            return identity(node.name, merge.inputs[1], tf.variant)
    if node.op in ("Switch", "_SwitchN", "Enter", "Exit", "NextIteration"):
        return identity(node.name, node.inputs[0], node.dtype())
    return node._replace(after=(), device="") if node.after or node.device else node
