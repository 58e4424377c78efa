"""Makes plannable the all-reduces between the replicas of one step, as under MirroredStrategy.

Each ends only when its partners on the other cards have started, which no edge shows. So each is made to wait for the
inputs of all. A strategy also packs all gradients into one tensor first. Where that is too much for a card, they are
packed and added on the host.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import ON_HOST_BY_PLAN, SCOPE, Node, behind, identity, producer, reached_from
from mtflms.graph.op_types import names
from mtflms.graph.placer import host_of
from mtflms.graph.read.shapes import Specs
from mtflms.graph.step import Step

_JOINT = ("NcclAllReduce", "CollectiveReduce", "CollectiveGather")
_PACKING = names("Identity ConcatV2 Split SplitV RealDiv")
_MOST_SHARE = 1 / 8  # A pack, its sum and the ring's own copy then take most of the half that a step always has.


def join(step: Step, specs: Specs, budget_bytes: int) -> tuple[Step, Specs]:
    """Also returns the Specs with those of the new nodes."""
    nodes, specs, groups = dict(step.nodes), dict(specs), list(_partners(step))
    for partners in groups:
        first, spec = partners[0], specs[partners[0].name][0]
        is_sum = first.attrs["reduction"].s == b"sum" or (first.attrs["merge_op"].s, first.attrs["final_op"].s) == (
            b"Add",
            b"Id",
        )
        terms = tuple(own.inputs[0] for own in partners)
        if is_sum and math.prod(spec.shape or ()) * spec.dtype.size > _MOST_SHARE * budget_bytes:
            total = Node(f"{SCOPE}/all_reduce/{first.name}", "AddN", terms, (), host_of(first.device))
            nodes[total.name], specs[total.name] = total.with_attrs(T=spec.dtype, N=len(terms)), (spec,)
            nodes |= {own.name: identity(own.name, total.output(), spec.dtype, "", own.after) for own in partners}
            nodes |= {
                name: nodes[name]._replace(device=total.device).with_attrs(**{ON_HOST_BY_PLAN: True})
                for name in _packing(step, specs, partners)
            }
        else:
            nodes |= {own.name: nodes[own.name].waiting_for(*map(producer, terms)) for own in partners}
    return step.with_nodes(nodes) if groups else step, specs


def _partners(step: Step) -> Iterator[list[Node]]:
    """Where a key is fed, as a strategy's are, the n-th such op on each card belongs to the n-th on the others."""
    groups, turns = defaultdict(list), Counter[tuple[object, ...]]()
    for node in (node for node in step.nodes.values() if node.op.startswith(_JOINT)):
        size, group, key = _keys(step, node)
        turns[group, key, node.device] += 1
        groups[size, node.op, group, key, turns[group, key, node.device]].append(node)
    for (size, *_), partners in groups.items():
        if size == len(partners) > 1 and len({step.conditions.of_node(own.name) for own in partners}) == 1:
            yield partners


def _keys(step: Step, node: Node) -> list[object]:
    """The size of its group, the group's key and its own. One that is fed is None."""
    if node.op == "NcclAllReduce":
        return [node.attrs["num_devices"].i, 0, node.attrs["shared_name"].s]
    if node.op.endswith("V2"):
        return [_number(step, tensor) for tensor in node.inputs[1:4]]
    return [node.attrs[name].i for name in ("group_size", "group_key", "instance_key")]


def _number(step: Step, tensor: str) -> int | None:
    node = step.nodes[producer(behind(step.nodes, tensor, "Identity"))]
    return tf.make_ndarray(node.attrs["value"].tensor).item() if node.op == "Const" else None


def _packing(step: Step, specs: Specs, partners: list[Node]) -> set[str]:
    """The partners, and the ops around them that only make or cut a tensor of their size."""
    shape = specs[partners[0].name][0].shape

    def neighbours(name: str) -> list[str]:
        before = [
            step.nodes[producer(own)] for own in step.nodes[name].inputs if specs[producer(own)][0].shape == shape
        ]
        after = step.readers[name] if specs[name][0].shape == shape else []
        return [own.name for own in (*before, *after) if own.op in _PACKING]

    return reached_from([own.name for own in partners], neighbours)
