"""A Step: our own copy of what one run of a Session, or one call of a function, computes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context

from mtflms.graph.control_flow import Conditions, Frame, masks_behind, split_into_frames
from mtflms.graph.nodes import SCOPE, Node, Nodes, needed_by, producer, pruned, reached_from
from mtflms.graph.op_types import (
    BATCH_SOURCES,
    GIVERS,
    TAKERS,
    VARIABLES,
    is_product,
    is_pure,
    runs_a_function,
    written_inputs,
)
from mtflms.graph.stacks import Stack, stacks_of

Library = Mapping[str, FunctionDef]

LOOPS_OVER_A_DATASET = "ReduceDataset"
# When these run makes no difference to any other op.
_APART = (*VARIABLES, "ReadVariableOp", "ResourceGather", "Random", "TruncatedNormal", "Assert")


@dataclass(frozen=True, eq=False)
class Step:
    """Every stage takes one and makes another. The names of its feeds, results, targets and extras never change.

    Attributes:
        nodes: Each after its inputs, and otherwise in the order in which the program made them.
        source: The user's graph. It is only ever asked for what a NodeDef lacks: shapes that were set, and tracebacks.
        feeds: The nodes whose values a run supplies.
        results: The tensors that a run returns.
        targets: The nodes that it runs besides.
        extras: Tensors that some runs fetch as well, such as summaries.
        variables: All of the graph's, as they were made. Those that the step does not use take up room too.
        culprits: For a node on the host, the one that asked for that, or that has no kernel for a card.
        has_static_feeds: Whether Grappler trusts the shapes of the feeds, as it does those of a function's arguments.
    """

    nodes: Nodes
    library: Library
    source: tf.Graph
    feeds: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    variables: Nodes = field(default_factory=dict)
    culprits: Nodes = field(default_factory=dict)
    has_static_feeds: bool = False

    @property
    def ends(self) -> list[str]:
        """The nodes that every run asks for."""
        return [*self.targets, *map(producer, self.results)]

    @property
    def fetched(self) -> list[str]:
        """The nodes that any run may ask for."""
        return [*self.ends, *map(producer, self.extras)]

    @cached_property
    def running(self) -> Nodes:
        """The nodes without those that only the extras need."""
        needed = needed_by(self.nodes, self.ends) if self.extras else self.nodes.keys()
        return {name: node for name, node in self.nodes.items() if name in needed}

    @cached_property
    def top(self) -> Frame:
        """The loops of the running nodes."""
        return split_into_frames(self.running)

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.nodes)

    @cached_property
    def effects(self) -> Mapping[str, int]:
        """For each running node, a bit for each op that it waits for, or is, and whose order matters.

        That of a step's only batch does not, nor that of a draw's own counter.
        """
        impure = [node for node in self.running.values() if not (is_pure(node.op) or node.op.startswith(_APART))]
        sources = [node.name for node in impure if node.op.startswith(BATCH_SOURCES + GIVERS)]
        apart = sources if len(sources) == 1 else []
        acting = [
            n.name for n in impure if n.inputs and n.name not in apart and not n.name.startswith(f"{SCOPE}/draw/")
        ]
        return masks_behind(self.running, self.top, acting)

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        """For each node, those that read one of its outputs."""
        readers = defaultdict(list)
        for node in self.nodes.values():
            for tensor in node.inputs:
                readers[producer(tensor)].append(node)
        return readers

    @cached_property
    def stacks(self) -> list[Stack]:
        return stacks_of(self.nodes)

    def waits_at_a_queue(self, node: Node) -> bool:
        """Whether it may wait, through no edge, for another op of the step."""
        return node.op.startswith(GIVERS + TAKERS) and self._gives

    @cached_property
    def _gives(self) -> bool:
        return any(node.op.startswith(GIVERS) for node in self.running.values())

    def is_a_form_of(self, other: Step) -> bool:
        """Whether it runs all of the other's targets, or where that has none, returns one of its results."""
        return set(other.targets) <= set(self.ends) if other.targets else not set(other.ends).isdisjoint(self.ends)

    def with_nodes(self, nodes: Nodes) -> Step:
        """They are put in order, and those that no fetch needs are dropped."""
        return dataclasses.replace(self, nodes=pruned(nodes, self.fetched))

    def without_extras(self) -> Step:
        return dataclasses.replace(self, nodes=self.running, extras=())

    def as_graph_def(self, nodes: Iterable[Node] | None = None) -> tf.GraphDef:
        """The step, or other `nodes` that call its functions."""
        nodes = list(self.nodes.values() if nodes is None else nodes)
        graph_def = tf.GraphDef(node=[node.as_def() for node in nodes], versions=self.source.graph_def_versions)
        graph_def.library.function.extend(self.library[name] for name in sorted(called_by(nodes, self.library)))
        return graph_def

    def source_op(self, name: str) -> tf.Operation | None:
        try:
            return self.source.get_operation_by_name(name)
        except (KeyError, ValueError):
            return None

    def holds(self, node: Node, is_wanted: Callable[[str], object]) -> bool:
        """Whether running the node runs an op of a wanted type. An input pipeline's functions do not count."""
        if is_wanted(node.op):
            return True
        if not runs_a_function(node.op) and node.op != LOOPS_OVER_A_DATASET:
            return False
        bodies = (self.library[name] for name in functions_of(node, self.library))
        return any(self.holds(Node.of(inner), is_wanted) for body in bodies for inner in body.node_def)

    @cached_property
    def runs_a_model(self) -> bool:
        """Whether a product or a convolution depends on a variable."""
        learned: set[str] = set()
        for node in self.running.values():
            if node.op in VARIABLES or not learned.isdisjoint(map(producer, node.inputs)):
                if self.holds(node, is_product):
                    return True
                learned.add(node.name)
        return False

    @property
    def mode(self) -> Literal["train", "eval", "infer"]:
        """Training writes a variable that a product needs. Evaluation writes only others: its metrics."""
        nodes = self.running

        def sources(name: str) -> list[str]:
            return list(map(producer, nodes[name].inputs))

        def through_views(name: str) -> list[str]:
            return sources(name)[:1] if nodes[name].op.endswith(("Identity", "Enter", "Switch")) else []

        writers = [node for node in nodes.values() if self.holds(node, written_inputs)]
        written = [name for node in writers for name in sources(node.name)[: 1 if written_inputs(node.op) else None]]
        weighty = reached_from([name for name, node in nodes.items() if self.holds(node, is_product)], sources)
        if any(nodes[name].op in VARIABLES for name in weighty & reached_from(written, through_views)):
            return "train"
        return "eval" if writers else "infer"


def library_of(graph: tf.Graph) -> dict[str, FunctionDef]:
    with context.graph_mode():  # Or an imported function joins the eager context, where its name may be taken.
        return {name: function.cached_definition for name, function in graph._functions.items()}


def functions_of(node: Node, library: Library) -> Iterator[str]:
    """The functions that the node names."""
    if node.op in library:
        yield node.op
    elif library:
        for value in node.attrs.values():
            yield from (own.name for own in (value.func, *value.list.func) if own.name in library)


def called_by(nodes: Iterable[Node], library: Library) -> set[str]:
    """The functions that the nodes may come to run, with the other implementations that Grappler may choose."""
    interfaces = {name: own.attr["api_implements"].s for name, own in library.items() if "api_implements" in own.attr}

    def called(name: str) -> list[str]:
        others = [other for other, interface in interfaces.items() if interface == interfaces.get(name)]
        return others + [own for node in library[name].node_def for own in functions_of(Node.of(node), library)]

    return reached_from([name for node in nodes for name in functions_of(node, library)], called)
