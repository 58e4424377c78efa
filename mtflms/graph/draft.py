"""A step with its shapes, while a pass changes how it computes.

Note [Names keep their values]: a pass adds nodes, and lets an old name pass on one of theirs. So whatever fetches a
node or waits for it stays right, and what nothing needs any more is pruned.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.graph.axes import Axes, axes_of
from mtflms.graph.control_flow import is_a_pivot
from mtflms.graph.kernels import gpu_kernel, signature
from mtflms.graph.nodes import SCOPE, Node, Shape, behind, constant, identity, port, producer, reached_from, rewired
from mtflms.graph.op_types import RESHAPES, is_pure
from mtflms.graph.pivots import Pivots
from mtflms.graph.read.calls import MOST_VALUES
from mtflms.graph.read.shapes import OPAQUE_TYPES, Spec, Specs
from mtflms.graph.step import Step
from mtflms.graph.variables import variable_of, written_by

LEAST_ELEMENTS = 1 << 14  # A smaller tensor costs about as much as the launch of an op.


class Shaped(NamedTuple):
    step: Step
    specs: Specs


class NoKernelError(Exception):
    """A card has no kernel for a node that a pass would add."""


class Draft:
    """`is_open` says which nodes the user lets change. New nodes go where `at` last said."""

    def __init__(self, shaped: Shaped, is_open: Callable[[Node], bool]) -> None:
        self.shaped, self.step, self._is_open = shaped, shaped.step, is_open
        self.nodes, self.specs, self.library = dict(self.step.nodes), dict(shaped.specs), dict(self.step.library)
        self._site = Node("", "")
        self.pivot: tuple[str, ...] = ()
        self._added: dict[str, list[str]] = defaultdict(list)
        self._equal: dict[object, str] = {}
        self._instead: dict[str, str] = {}
        self._axes: dict[str, Axes | None] = {}
        self._may_change: dict[str, bool] = {}
        self._elements: dict[str, int] = {}
        self._numbers = itertools.count(len(self.specs))

    def maker(self, tensor: str) -> Node:
        return self.nodes[producer(tensor)]

    def spec(self, tensor: str) -> Spec:
        return self.specs[producer(tensor)][port(tensor)]

    def shape(self, tensor: str) -> Shape:
        return self.spec(tensor).shape or ()

    def elements(self, tensor: str) -> int:
        if tensor not in self._elements:
            self._elements[tensor] = math.prod(self.shape(tensor))
        return self._elements[tensor]

    def outputs(self, node: Node) -> list[str]:
        return [node.output(number) for number in range(len(self.specs[node.name]))]

    def value(self, tensor: str) -> np.ndarray | None:
        node = self.maker(behind(self.nodes, tensor, "Identity", "Enter"))
        return tf.make_ndarray(node.attrs["value"].tensor) if node.op == "Const" else None

    def source(self, tensor: str, *op_types: str) -> str:
        """What the tensor shows, through ops of these types that a pass may leave out."""
        while (node := self.maker(tensor)).op in op_types and self.may_skip(node):
            tensor = node.inputs[0]
        return tensor

    def axes(self, node: Node) -> Axes | None:
        if node.name not in self._axes:
            shapes = list(map(self.shape, node.inputs))
            self._axes[node.name] = axes_of(
                node, shapes, self.shape(node.output()), [*map(self._axis, node.inputs[-1:])]
            )
        return self._axes[node.name]

    def _axis(self, tensor: str) -> Shape | None:
        is_small = self.spec(tensor).dtype.is_integer and self.elements(tensor) <= MOST_VALUES
        value = self.value(tensor) if is_small else None
        return None if value is None else tuple(value.reshape(-1).tolist())

    def is_a_weight(self, tensor: str) -> bool:
        """Whether it has the axes of a variable, as its gradient and its update do."""
        return tuple(sorted(size for size in self.shape(tensor) if size != 1)) in self._weights

    @functools.cached_property
    def _weights(self) -> set[Shape]:
        shapes = (node.attrs["shape"].shape.dim for node in self.step.variables.values())
        return {tuple(sorted(dim.size for dim in dims if dim.size != 1)) for dims in shapes}

    @functools.cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        """Of each tensor, in every run, before the pass."""
        readers = defaultdict(list)
        for node in self.step.running.values():
            for tensor in dict.fromkeys(node.inputs):
                readers[tensor].append(node)
        return readers

    @functools.cached_property
    def awaited(self) -> set[str]:
        """The nodes that have to run even if nothing reads them."""
        return {*self.step.ends, *(name for node in self.step.running.values() for name in node.after)}

    def may_change(self, node: Node) -> bool:
        """Whether it is plain arithmetic on a card, on shapes that are the same in every run."""
        if node.name not in self._may_change:
            self._may_change[node.name] = self._is_plain(node)
        return self._may_change[node.name]

    def _is_plain(self, node: Node) -> bool:
        if not (node.inputs and is_pure(node.op) and self._is_open(node)) or node.name in self._in_conditions:
            return False
        if node.name in self.step.running and self.pivots.of(node.name) is None:
            return False
        if node.name in self.step.running and self._is_ordered_by_a_constant(node):
            return False
        specs = (*self.specs[node.name], *map(self.spec, node.inputs))
        is_plain = all(own.is_fixed and own.shape is not None and 0 not in own.shape for own in specs)
        return (
            is_plain and not any(own.dtype in OPAQUE_TYPES for own in specs) and not self._reads(node, self._unsettled)
        )

    def _is_ordered_by_a_constant(self, node: Node) -> bool:
        """Of the edges from an effect to an op and to its axes, Grappler keeps the second. A pass would lose that."""
        nodes = self.step.nodes
        constants = [own for own in map(nodes.__getitem__, map(producer, node.inputs)) if own.op == "Const"]
        awaited = [name for own in constants for name in own.after if not is_a_pivot(nodes, nodes[name])]
        if not awaited:
            return False

        def effects_of(names: Iterable[str]) -> int:
            return functools.reduce(int.__or__, (self.step.effects.get(name, 0) for name in names), 0)

        return bool(effects_of(awaited) & ~effects_of(name for name in node.before if nodes[name].op != "Const"))

    def may_skip(self, node: Node) -> bool:
        """Whether a later op may read its inputs in its place."""
        return not node.after and self.may_change(node) and not self._reads(node, self._written)

    def _reads(self, node: Node, variables: set[str]) -> bool:
        shown = (variable_of(self.nodes, tensor) for tensor in node.inputs if variables)
        return any(own and own.name in variables for own in shown)

    def _changed_by(self, nodes: Iterable[Node]) -> set[str]:
        return {own.name for own in written_by(self.nodes, nodes) if own.op != "VarHandleOp"}

    @functools.cached_property
    def _written(self) -> set[str]:
        return self._changed_by(self.step.running.values())

    @functools.cached_property
    def _unsettled(self) -> set[str]:
        """The ref variables that change while activations are still in use. It matters just when they are read."""
        large = (t for t in self.readers if self.elements(t) >= LEAST_ELEMENTS and not self.is_a_weight(t))
        starts = [node.name for tensor in large for node in self.readers[tensor] if is_pure(node.op)]
        nodes = self.step.nodes
        return self._changed_by(map(nodes.__getitem__, reached_from(starts, lambda name: nodes[name].before)))

    @functools.cached_property
    def _in_conditions(self) -> set[str]:
        """What a loop's condition needs also runs when its body does not."""
        nodes = self.step.nodes

        def inside(name: str) -> list[str]:
            return [] if nodes[name].op.endswith(("Merge", "Enter")) else nodes[name].before

        return reached_from([name for name, node in nodes.items() if node.op == "LoopCond"], inside)

    @functools.cached_property
    def pivots(self) -> Pivots:
        def size(tensor: str) -> float:
            own = self.spec(tensor)
            return math.inf if own.shape is None or own.dtype in OPAQUE_TYPES else self.elements(tensor)

        return Pivots(self.step, lambda name: self.outputs(self.nodes[name]), size)

    def at(self, node: Node) -> None:
        """What is added from now on helps to compute this node of the step: on its device, in its loop and branch."""
        self._site, self.pivot = node, ()
        if tensor := self.pivots.of(node.name) or self.pivots.of_its_loop(node.name):
            name, spec = f"{producer(tensor)}/{SCOPE}_pivot_{port(tensor)}", self.spec(tensor)
            if name not in self.nodes:
                self.nodes[name], self.specs[name] = (
                    identity(name, tensor, spec.dtype, self.maker(tensor).device),
                    (spec,),
                )
                self._added[producer(tensor)].append(name)
            self.pivot = (name,)

    def within(self, pivot: Sequence[str]) -> tuple[str, ...]:
        """Constants wait for `pivot` from now on, which puts them in its loop. Returns the last one."""
        was, self.pivot = self.pivot, tuple(pivot)
        return was

    def put(self, node: Node, *specs: Spec) -> Node:
        """Adds it under a name of its own, on the present device."""
        node = node._replace(name=f"{node.name or self._site.name}/{SCOPE}_{next(self._numbers)}")
        node = node._replace(device=self._site.device).with_attrs(_output_shapes=None, _class=None)
        if not gpu_kernel(node):
            raise NoKernelError(node.op)
        self.nodes[node.name], self.specs[node.name] = node, specs
        self._added[self._site.name].append(node.name)
        return node

    def add(
        self, op_type: str, inputs: Sequence[str], shape: Shape, dtype: tf.DType | None = None, /, **attrs: object
    ) -> str:
        """The types of its inputs are filled in. It has the first one's, unless `dtype` is given."""
        key = (op_type, *inputs, self._site.device, self._site.after, repr(attrs))
        if key not in self._equal:
            node = Node("", op_type, tuple(inputs), self._site.after)
            made = fixed(dtype or self.spec(inputs[0]).dtype, shape)
            self._equal[key] = self.put(node.with_attrs(**self._types(op_type, inputs) | attrs), made).output()
        return self._equal[key]

    def _types(self, op_type: str, inputs: Sequence[str]) -> dict[str, object]:
        op_def = signature(op_type).op_def
        assert op_def is not None
        found: dict[str, object] = {}
        for argument, tensor in zip(op_def.input_arg, inputs, strict=False):
            found |= {argument.type_attr: self.spec(tensor).dtype, argument.number_attr: len(inputs)}
        return {name: value for name, value in found.items() if name}

    def like(self, node: Node, inputs: Sequence[str], shapes: Sequence[Shape]) -> Node:
        """Adds the same op, for other inputs."""
        specs = (fixed(own.dtype, shape) for own, shape in zip(self.specs[node.name], shapes, strict=True))
        return self.put(node._replace(inputs=tuple(inputs), after=self._site.after), *specs)

    def constant(self, value: object, dtype: tf.DType = tf.int32) -> str:
        array = np.asarray(value, dtype.as_numpy_dtype)
        key = (array.tobytes(), array.shape, dtype, self._site.device, self.pivot)
        if key not in self._equal:
            node = constant("", array, dtype).waiting_for(*self.pivot)
            self._equal[key] = self.put(node, fixed(dtype, array.shape)).output()
        return self._equal[key]

    def reshape(self, tensor: str, shape: Shape) -> str:
        if self.shape(tensor) != shape:
            tensor = self.source(tensor, *RESHAPES)
        return tensor if self.shape(tensor) == shape else self.add("Reshape", [tensor, self.constant(shape)], shape)

    def cast(self, tensor: str, dtype: tf.DType) -> str:
        is_so = self.spec(tensor).dtype == dtype
        return tensor if is_so else self.add("Cast", [tensor], self.shape(tensor), dtype, DstT=dtype)

    def binary(self, op_type: str, first: str, second: str, dtype: tf.DType | None = None) -> str:
        return self.add(op_type, [first, second], np.broadcast_shapes(self.shape(first), self.shape(second)), dtype)

    def arranged(self, tensor: str, labels: Sequence[str], wanted: Sequence[str]) -> str:
        """With its axes in the `wanted` order. Those of length 1 come and go as need be."""
        sizes = {label: size for label, size in zip(labels, self.shape(tensor), strict=True) if size != 1}
        order = [label for label in wanted if label in sizes]
        if order != list(sizes):
            axes = self.constant([list(sizes).index(label) for label in order])
            source = self.reshape(tensor, tuple(sizes.values()))
            tensor = self.add("Transpose", [source, axes], tuple(sizes[label] for label in order))
        return self.reshape(tensor, tuple(sizes.get(label, 1) for label in wanted))

    def replace(self, old: str, new: str) -> None:
        """See Note [Names keep their values]."""
        node, new = self.maker(old), self.reshape(new, self.shape(old))
        if self.pivot and not self._shares_the_condition(new):  # Or it might be alive in a branch that is not taken.
            new = self.put(identity("", new, self.spec(new).dtype, after=self.pivot), self.spec(new)).output()
        self._instead[old] = new
        self._axes.pop(node.name, None)
        if len(self.specs[node.name]) == 1:
            self.nodes[node.name] = identity(node.name, new, self.spec(old).dtype, node.device, node.after)

    def _shares_the_condition(self, tensor: str) -> bool:
        old, conditions = self.step.running, self.step.conditions
        wanted = conditions.of_node(self._site.name)
        new = reached_from([producer(tensor)], lambda name: () if name in old else self.nodes[name].before)
        given = [tensor, *(own for name in new if name not in old for own in self.nodes[name].inputs)]
        return any(producer(own) in old and conditions.of_tensor(own) >= wanted for own in given)

    @property
    def has_changed(self) -> bool:
        return bool(self._instead)

    @property
    def replaced(self) -> set[str]:
        return set(map(producer, self._instead))

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Nodes of the step, each after its inputs."""
        return sorted(names, key=self._places.__getitem__)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.step.nodes)}

    def each(self, *op_types: str) -> Iterator[Node]:
        """The step's nodes of these types that may change, with the Draft `at` each."""
        for node in self.step.running.values():
            if node.op in op_types and self.may_change(node):
                self.at(node)
                yield node

    def finish(self) -> Shaped:
        """It is the very one that came in, if nothing has changed."""
        if not self._instead:
            return self.shaped
        placed = (own for name in self.step.nodes for own in (*self._added.get(name, ()), name))
        nodes = {name: self.nodes[name] for name in placed}
        ends = set(self.step.results)
        instead = {old: new for old, new in self._instead.items() if old not in ends and not self.maker(old).after}
        return Shaped(
            dataclasses.replace(self.step, library=self.library).with_nodes(rewired(nodes, instead)), self.specs
        )


def fixed(dtype: tf.DType, shape: Shape) -> Spec:
    return Spec(dtype, tuple(shape), len(shape), is_fixed=True)
