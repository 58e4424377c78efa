"""Finds the step in a graph, by its structure and never by a name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.graph.nodes import inputs_first, reached_from
from mtflms.graph.op_types import BATCH_SOURCES, NEXT_ITERATIONS, has_effect, is_product, written_inputs


class Fetches(NamedTuple):
    """What one `session.run` asks of the user's graph: ops to run, and tensors to return."""

    graph: tf.Graph
    targets: tuple[tf.Operation, ...]
    results: tuple[tf.Tensor, ...]

    @classmethod
    def of(cls, fetches: object, graph: tf.Graph | None = None) -> Fetches:
        """Takes whatever `session.run` takes."""
        leaves = [leaf for leaf in tf.nest.flatten(fetches, expand_composites=True) if leaf is not None]
        graph = graph or next((leaf.graph for leaf in leaves if hasattr(leaf, "graph")), tf.get_default_graph())
        try:
            elements = list(dict.fromkeys(graph.as_graph_element(leaf).name for leaf in leaves))
        except (TypeError, ValueError, KeyError, NotImplementedError) as error:
            raise ConfigError(f"That is not a step of one graph: {error}", "Pass graph-mode ops and tensors.") from None
        if not elements:
            raise ConfigError("There is no step to plan.", "Pass the train op, and the tensors fetched with it.")
        found = [graph.as_graph_element(name) for name in elements]
        targets = tuple(element for element in found if isinstance(element, tf.Operation))
        return cls(graph, targets, tuple(element for element in found if not isinstance(element, tf.Operation)))

    def ops(self) -> list[tf.Operation]:
        """All that the run needs."""
        return as_made(reached_from([*self.targets, *(tensor.op for tensor in self.results)], inputs_of))

    def with_losses(self) -> Fetches:
        """Adds the graph's losses that are computed from this step's batch, since they are fetched with it."""
        own = set(self.ops())
        losses = [
            loss
            for loss in self.graph.get_collection(tf.GraphKeys.LOSSES)
            if not any(
                has_effect(op.type) or op.type == "Placeholder" for op in reached_from([loss.op], inputs_of) - own
            )
        ]
        return Fetches.of([self.targets, self.results, losses], self.graph)


def inputs_of(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs] + op.control_inputs


def as_made(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """`ops` in the order in which the model made them, but each after its inputs."""
    made = sorted(ops, key=lambda op: op._id)
    return inputs_first(made, lambda op: [other for other in inputs_of(op) if other.type not in NEXT_ITERATIONS])


def find_update(graph: tf.Graph) -> tf.Operation:
    """Returns the op that runs the most changes of state that depend on the model, like a train op does."""
    variables = graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES) + graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)
    initializers = {variable.initializer for variable in variables}
    computed: dict[tf.Operation, bool] = {}  # Whether an input or a product of matrices lies behind the op.
    updates: dict[tf.Operation, int] = {}  # A bit for each change behind it that is computed in that way.
    counters: dict[tf.Operation, int] = {}  # And one for each other change.
    bit = 1
    for op in as_made(graph.get_operations()):
        before = [other for other in inputs_of(op) if other in computed]
        starts = op.type.startswith(BATCH_SOURCES) or is_product(op.type)
        computed[op] = starts or any(computed[other] for other in before)
        for masks in (updates, counters):
            masks[op] = functools.reduce(operator.or_, {masks[other] for other in before} or [0])
        if op not in initializers and written_inputs(op.type):
            (updates if computed[op] else counters)[op] |= bit
            bit <<= 1
    best = max(updates, key=lambda op: (updates[op].bit_count(), counters[op].bit_count()), default=None)
    if best is None or not updates[best]:
        raise ConfigError("The graph has no op that trains or evaluates.", "Name it: SwapHook(train_op=...).")
    return best
