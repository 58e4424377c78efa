"""Predicts where TensorFlow's placer will put each op, from requests, kernels, types and colocation groups."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import gpu_kernel, signature
from mtflms.graph.op_facts import RUNS_A_FUNCTION
from mtflms.planner.program import HOST

_RESOURCE = tf.resource.as_datatype_enum


@functools.lru_cache(maxsize=1024)
def card_named(device: str, cards: tuple[str, ...]) -> int | None:
    """The card that soft placement gives a request for `device`, or None if the request leaves it open."""
    wanted = tf.DeviceSpec.from_string(device)
    if wanted.device_type not in (None, "GPU"):
        return HOST
    if wanted.device_type is None and wanted.job is None and wanted.task is None:
        return None
    specs = [tf.DeviceSpec.from_string(card) for card in cards]
    in_task = [n for n, spec in enumerate(specs) if wanted.job in (None, spec.job) and wanted.task in (None, spec.task)]
    exact = [n for n in in_task if wanted.device_index in (None, specs[n].device_index)]
    return (exact or in_task or [HOST])[0]


@dataclass
class Placer:
    """The devices of one graph's ops.

    Attributes:
        nodes: Each op's NodeDef.
        card: Each op's card, or HOST. Where nothing decides it, it is absent, and TensorFlow takes the first card.
        culprit: For each op on the host, the op of its group that asked for that or has no kernel for a card.
    """

    cards: tuple[str, ...]
    nodes: dict[Any, Any] = field(default_factory=dict)
    card: dict[Any, int] = field(default_factory=dict)
    culprit: dict[Any, Any] = field(default_factory=dict)
    group: dict[Any, Any] = field(default_factory=dict)

    def place(self, ops: Sequence[Any], given: Mapping[Any, int]) -> None:
        """Adds all ops of a graph. `given` holds the cards of a function's arguments."""
        nodes = {op: op.node_def for op in ops}
        self.nodes.update(nodes)
        self._join_groups(nodes)
        decided: dict[Any, int] = {}
        culprits: dict[Any, Any] = {}
        for op, node in nodes.items():
            leader = self.group.get(op, op)
            card = given[op] if op in given else card_named(node.device, self.cards) if node.device else None
            if op not in given and (not self.cards or gpu_kernel(node) is None):
                decided[leader], culprits[leader] = HOST, op
            elif card is not None and leader not in decided:
                decided[leader] = card
                culprits[leader] = op
        for op in nodes:
            leader = self.group.get(op, op)
            if leader in decided:
                self.card[op] = decided[leader]
                if decided[leader] == HOST:
                    self.culprit[op] = culprits[leader]

    def _join_groups(self, nodes: Mapping[Any, Any]) -> None:
        """Ops share a device if they ask to, or if a variable's ref or handle runs between them."""
        parent: dict[Any, Any] = {}

        def leader(op: Any) -> Any:
            while (above := parent.setdefault(op, op)) is not op:
                parent[op] = parent[above]
                op = above
            return op

        by_name = {node.name: op for op, node in nodes.items()}
        for op, node in nodes.items():
            partners = [
                op.inputs[position].op for position in signature(node.op).ref_inputs if position < len(op.inputs)
            ]
            if "_class" in node.attr:
                partners += [by_name.get(name.decode().removeprefix("loc:@")) for name in node.attr["_class"].list.s]
            if node.op not in RUNS_A_FUNCTION and _RESOURCE in op._input_types:
                partners += [tensor.op for tensor in op.inputs if tensor.dtype == tf.resource]
            for partner in filter(None, partners):
                parent[leader(op)] = leader(partner)
        self.group.update({op: leader(op) for op in list(parent)})
