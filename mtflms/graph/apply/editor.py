"""The nodes of a step while a plan is being applied to them."""

from __future__ import annotations

import itertools

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import SCOPE, Node, constant
from mtflms.graph.passes.transfers import ADOPTS_ITS_INPUT
from mtflms.graph.placer import host_of
from mtflms.graph.step import Step


class Editor:
    """A step's nodes, open to change, and what has been added to them so far.

    Attributes:
        edges: The control edges to add, as (first, then, what `gate` needs for their loop).
        chains: The nodes that they put in a row, for each card and loop. A loop is named by one of its Exits.
        repeats: The original of each node that is made again.
    """

    def __init__(self, step: Step) -> None:
        self.nodes = {**step.variables, **step.nodes}
        self.edges: list[tuple[str, str, tuple[str, ...]]] = []
        self.chains: list[tuple[int, list[str]]] = []
        self.repeats: dict[str, str] = {}
        self._alive: dict[tuple[str, tuple[str, ...]], Node] = {}

    def add(self, node: Node) -> Node:
        """Gives it a fresh name in mtflms' scope."""
        wanted = f"{SCOPE}/{node.name}"
        numbered = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1)))
        node = node._replace(name=next(name for name in numbered if name not in self.nodes))
        self.nodes[node.name] = node
        return node

    def gate(self, name: str, device: str, iteration: tuple[str, ...] = ()) -> Node:
        """Adds a node that only waits, and fires even if what it waits for is dead. See Note [Edges from branches].

        In a loop, `iteration` is a node that runs once in each.
        """
        if (device, iteration) not in self._alive:
            self._alive[device, iteration] = self.add(constant("alive", 0, tf.int32, device).waiting_for(*iteration))
        alive = self._alive[device, iteration].output()
        return self.add(Node(name, "Merge", (alive,), (), device).with_attrs(T=tf.int32, N=1))

    def set_input(self, name: str, position: int, tensor: str) -> None:
        node = self.nodes[name]
        self.nodes[name] = node._replace(inputs=(*node.inputs[:position], tensor, *node.inputs[position + 1 :]))

    def to_host(self, name: str) -> None:
        """An Assign there must copy its value, so that the variable keeps its pinned buffer."""
        node = self.nodes[name].with_attrs(**{ADOPTS_ITS_INPUT: None})
        self.nodes[name] = node._replace(device=host_of(node.device))
