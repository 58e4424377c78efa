"""Copies Steps out of the graph of a Session."""

from __future__ import annotations

import collections
import dataclasses
import uuid
from collections.abc import Collection, Sequence

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import holds_state
from mtflms.graph.nodes import Node, producer, pruned, reached_from
from mtflms.graph.op_types import PLACEHOLDERS, VARIABLES, is_product
from mtflms.graph.placer import Groups
from mtflms.graph.step import Step, library_of

# What hooks fetch beside a step.
_WATCHED = (tf.GraphKeys.SUMMARIES, tf.GraphKeys.SUMMARY_OP, tf.GraphKeys.LOSSES, tf.GraphKeys.GLOBAL_STEP)
_GLOBAL_STEP_READ = "global_step_read_op_cache"


def feed_name(tensor: tf.Tensor) -> str:
    """The Placeholder that takes a fed tensor's place in a Step."""
    return tensor.op.name if tensor.op.type in PLACEHOLDERS else f"{tensor.op.name}/fed_{tensor.value_index}"


def placeholder(name: str, tensor: tf.Tensor) -> Node:
    return Node(name, "Placeholder").with_attrs(dtype=tensor.dtype, shape=tensor.shape)


def _users(op: tf.Operation) -> list[tf.Operation]:
    users = [*(user for tensor in op.outputs for user in tensor.consumers()), *op._control_outputs]
    return [user for user in users if "Initialized" not in user.type and user.type != "NoOp"]


class SessionGraph:
    """A graph's nodes as one session sees them. Like a session, it takes in the new ones at each run."""

    def __init__(self, graph: tf.Graph, cards: tuple[str, ...], frees_variables: bool = False) -> None:
        self.graph, self.cards, self.version = graph, cards, 0
        self._nodes: dict[str, Node] = {}
        self._groups = Groups(cards, frees_variables)
        self._id = uuid.uuid4().hex

    def capture(
        self,
        targets: Sequence[tf.Operation],
        results: Sequence[tf.Tensor],
        feeds: Collection[tf.Tensor] | None,
        with_extras: bool = False,
    ) -> Step:
        """With no `feeds`, they are the placeholders that the run needs. Unneeded feeds are left out."""
        self._catch_up()
        stand_ins = {tensor.name: placeholder(feed_name(tensor), tensor) for tensor in feeds or ()}
        nodes = collections.ChainMap({node.name: node for node in stand_ins.values()}, self._nodes)

        def fed(node: Node) -> Node:
            if stand_ins.keys().isdisjoint(node.inputs):
                return node
            return node._replace(inputs=tuple(stand_ins[t].output() if t in stand_ins else t for t in node.inputs))

        def before(name: str) -> list[str]:
            return fed(nodes[name]).before

        names = tuple(stand_ins[t.name].output() if t.name in stand_ins else t.name for t in results)
        step = Step({}, library_of(self.graph), self.graph, (), names, tuple(op.name for op in targets))
        needed = reached_from(step.ends, before)
        extras = []
        for extra in self._watched() if with_extras else ():
            more = reached_from([producer(extra)], lambda name: set(before(name)) - needed) - needed  # noqa: B023
            if extra not in (*names, *stand_ins) and not any(step.holds(nodes[name], is_product) for name in more):
                extras.append(extra)
                needed |= more
        for name in needed:
            if holds_state(nodes[name]):  # A session places it once, with all that the graph has by then.
                self._groups.fix(nodes[name])
        own = {name: node for name, node in nodes.maps[0].items() if name in needed}
        own |= {n: self._placed(fed(node)) for n, node in self._nodes.items() if n in needed and n not in own}
        first_card = self.cards[0] if self.cards else "/device:CPU:0"
        variables = [self._placed(node) for node in self._nodes.values() if node.op in VARIABLES]
        fed_names = {node.name for node in stand_ins.values()}
        return dataclasses.replace(
            step,
            nodes=pruned(own, own),
            feeds=tuple(n for n, node in own.items() if n in fed_names or (feeds is None and node.op == "Placeholder")),
            extras=tuple(extras),
            variables={node.name: node._replace(device=node.device or first_card) for node in variables},
            culprits=self._groups.culprits(name for name in own if name in self._nodes),
        )

    def _catch_up(self) -> None:
        if self.version != (version := self.graph.version):
            new = [Node.of(op.node_def) for op in self.graph.get_operations()[len(self._nodes) :]]
            self._nodes |= {node.name: node for node in new}
            self._groups.add(new, library_of(self.graph))
            self.version = version

    def _watched(self) -> list[str]:
        items = [item for key in (*_WATCHED, _GLOBAL_STEP_READ) for item in self.graph.get_collection(key)]
        tensors = [self.graph.as_graph_element(item) for item in items if tf.is_tensor(item)]
        # An evaluation counts its steps, and reads the count, with ops that are in no collection.
        counters = [getattr(own, "_primary", own).op for own in self.graph.get_collection(tf.GraphKeys.EVAL_STEP)]
        tensors += [
            tensor
            for op in sorted(reached_from(counters, _users), key=lambda op: op.name)
            for tensor in op.outputs
            if op.inputs
        ]
        fetchable = (t for t in tensors if self.graph.is_fetchable(t.op) and t.op._control_flow_context is None)
        return list(dict.fromkeys(tensor.name for tensor in fetchable))

    def _placed(self, node: Node) -> Node:
        if "_class" in node.attrs:
            node = node.with_attrs(_class=None)
        if node.after and holds_state(node) and "shared_name" in node.attrs and not node.attrs["shared_name"].s:
            # Its control inputs make it a part of each step, so the steps can share only what lies behind its name.
            node = node.with_attrs(shared_name=node.name if node.op in VARIABLES else f"{node.name}_{self._id}")
        return node._replace(device=self._groups.device_of(node.name))
