"""Finds the step in a graph, by its structure and never by a name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.graph import walk


@dataclass(frozen=True)
class Step:
    """What one `session.run` fetches: ops to run, and tensors to return."""

    graph: Any
    targets: tuple[Any, ...]
    results: tuple[Any, ...]

    @classmethod
    def of(cls, fetches: Any, graph: Any = None) -> Step:
        """Takes whatever `session.run` takes."""
        leaves = [leaf for leaf in tf.nest.flatten(fetches, expand_composites=True) if leaf is not None]
        graph = graph or next((leaf.graph for leaf in leaves if hasattr(leaf, "graph")), tf.get_default_graph())
        try:
            elements = [graph.as_graph_element(leaf) for leaf in leaves]
        except (TypeError, ValueError, KeyError, NotImplementedError) as error:
            raise ConfigError(f"That is not a step of one graph: {error}", "Pass graph-mode ops and tensors.") from None
        if not elements:
            raise ConfigError("There is no step to plan.", "Pass the train op, and the tensors fetched with it.")
        results = tuple(element for element in elements if not isinstance(element, tf.Operation))
        return cls(graph, tuple(dict.fromkeys(getattr(element, "op", element) for element in elements)), results)

    @cached_property
    def ops(self) -> list[Any]:
        return walk.as_made(walk.needed_by(self.targets))

    def with_losses(self) -> Step:
        """Adds the graph's losses that are computed from this step's batch, since they are fetched with it."""
        own = set(self.ops)
        losses = [
            loss
            for loss in self.graph.get_collection(tf.GraphKeys.LOSSES)
            if own.issuperset(op for op in walk.needed_by([loss.op]) if walk.has_effect(op) or op.type == "Placeholder")
        ]
        return Step(
            self.graph, tuple(dict.fromkeys([*self.targets, *(loss.op for loss in losses)])), (*self.results, *losses)
        )

    def watched(self) -> list[Any]:
        """The step's ops that a fetched tensor, a loss or a summary needs. See Note [Other fetches]."""
        own = set(self.ops)
        keys = (tf.GraphKeys.SUMMARIES, tf.GraphKeys.LOSSES)
        observers = [item.op for key in keys for item in self.graph.get_collection(key) if hasattr(item, "op")]
        reached = walk.needed_by(observers, lambda op: [] if op in own else walk.inputs_of(op))
        return [result.op for result in self.results] + sorted(reached & own, key=lambda op: op.name)


def find_update(graph: Any) -> Any:
    """Returns the op that runs the most changes of state that depend on the model, like a train op does."""
    variables = graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES) + graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)
    initializers = {variable.initializer for variable in variables}
    computed: dict[Any, bool] = {}  # Whether an input or a product of matrices lies behind the op.
    updates: dict[Any, int] = {}
    counters: dict[Any, int] = {}
    bits = _bits()
    for op in walk.as_made(graph.get_operations()):
        before = [other for other in walk.inputs_of(op) if other in computed]
        starts = op.type.startswith((*walk.BATCH_SOURCES, "MatMul", "BatchMatMul", "Einsum", "Conv"))
        computed[op] = starts or any(computed[other] for other in before)
        updates[op] = _union(updates[other] for other in before)
        counters[op] = _union(counters[other] for other in before)
        if op not in initializers and walk.written_inputs(op):
            (updates if computed[op] else counters)[op] |= next(bits)
    best = max(updates, key=lambda op: (updates[op].bit_count(), counters[op].bit_count()), default=None)
    if best is None or not updates[best]:
        raise ConfigError("The graph has no op that trains or evaluates.", "Name it: SwapHook(train_op=...).")
    return best


def _bits() -> Any:
    bit = 1
    while True:
        yield bit
        bit <<= 1


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union = union | mask if union else mask
    return union
