"""Lets all copies of a step go on with one sequence of random numbers, which is the one that stock draws.

Note [Seeded draws]: a seeded random op keeps its place in its sequence in its kernel, so each copy of it would start
from the beginning, and repeat dropout's masks. A session's copies share the op itself. That cannot be done in a loop
or a function. There it becomes the stateless op of the same distribution, and its place is kept in a counter on the
host. Both forms use Philox, and skip 256 blocks for each number.

The draw of a large mask is stateless in every copy, since only then can it be made again, or in slices. One with no
seed takes a new key each time.

Rarer ops, like a shuffle or a sampler, have no such form. There, a later copy gets another seed, so nothing repeats.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from weakref import WeakKeyDictionary

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import signature
from mtflms.graph.nodes import SCOPE, Node, constant, producer, reached_from
from mtflms.graph.op_types import COMPARISONS
from mtflms.graph.placer import host_of
from mtflms.graph.step import Step

_START = "_mtflms_start"  # On a counter: its first value. For a draw, that is Philox's counter and key.
_PHILOX = 1
_RESEEDING_SHIFT = 32  # Programs' own seeds have 31 bits.
_LARGE_MASK = 1 << 17
_SCALING = ("Identity", "Cast", "Mul", "Add", "AddV2")
_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
# A draw's form may not change, whatever its graph gains later: each form has its own place in the sequence.
_is_a_mask: WeakKeyDictionary[tf.Graph, dict[str, bool]] = WeakKeyDictionary()


def is_seeded(node: Node) -> bool:
    has_seed = "seed" in node.attrs and (node.attrs["seed"].i or node.attrs["seed2"].i)
    return bool(has_seed and node.inputs) and signature(node.op).is_stateful


def reseeded(node: Node, times: int) -> Node:
    return node.with_attrs(seed2=node.attrs["seed2"].i ^ times << _RESEEDING_SHIFT)


def count_draws(step: Step, among: Collection[str], scope: str) -> Step:
    """Steps with the same `scope` share their counters."""
    nodes: dict[str, Node] = {}
    for name, node in step.nodes.items():
        is_counted = (name in among and node.op in _STATELESS and is_seeded(node)) or _draws_a_large_mask(step, node)
        nodes |= {own.name: own for own in (_counted(node, scope) if is_counted else [node])}
    return step.with_nodes(nodes) if len(nodes) > len(step.nodes) else step


def _draws_a_large_mask(step: Step, node: Node) -> bool:
    if node.op != "RandomUniform":
        return False
    answer = _is_large_and_compared(step, node)
    return _is_a_mask.setdefault(step.source, {}).setdefault(node.name, answer) if is_seeded(node) else answer


def _is_large_and_compared(step: Step, node: Node) -> bool:
    """In any run of its graph. An initializer's numbers are compared with nothing."""
    shape = step.nodes[producer(node.inputs[0])]
    if shape.op == "Const" and tf.make_ndarray(shape.attrs["value"].tensor).prod() < _LARGE_MASK:
        return False

    def readers(name: str) -> dict[str, str]:
        op = step.source_op(name)
        anywhere = {own.name: own.type for tensor in (op.outputs if op else ()) for own in tensor.consumers()}
        return anywhere | {own.name: own.op for own in step.readers.get(name, ())}

    scaled = reached_from([node.name], lambda name: [own for own, op in readers(name).items() if op in _SCALING])
    return any(op in COMPARISONS | {"Floor"} for name in scaled for op in readers(name).values())


def counters_of(step: Step) -> dict[str, Node]:
    """By the name that they are shared under. Each must be given its `first_value` before any step reads it."""
    return {node.attrs["shared_name"].s.decode(): node for node in step.nodes.values() if _START in node.attrs}


def counter(shared_name: str, start: Sequence[int]) -> Node:
    """A variable of mtflms' own on the host, which outlives each plan."""
    first, shape = tf.AttrValue(list=tf.AttrValue.ListValue(i=start)), tf.TensorShape([len(start)])
    return Node("counter", "VarHandleOp").with_attrs(
        dtype=tf.int64, shape=shape, shared_name=shared_name, **{_START: first}
    )


def first_value(counter: Node) -> list[int]:
    return list(counter.attrs[_START].list.i)


def _counted(draw: Node, scope: str) -> Iterator[Node]:
    host, shape_type = host_of(draw.device), draw.dtype()
    added: list[Node] = []

    def add(op_type: str, name: str, inputs: Sequence[str] = (), **attrs: object) -> str:
        return put(Node(name, op_type, tuple(inputs)).with_attrs(**attrs))

    def put(node: Node) -> str:
        """What reads nothing waits for the first op, which puts it in the same loop and branch as the draw."""
        after = draw.after if not added else () if node.inputs else (added[0].name,)
        added.append(node._replace(name=f"{SCOPE}/draw/{draw.name}/{node.name}", device=host, after=after))
        return added[-1].output()

    shape, *bounds = draw.inputs
    sides = add("Cast", "sides", [shape], SrcT=shape_type, DstT=tf.int64)
    zero, one, two, three = (put(constant(f"number_{n}", [n], tf.int32)) for n in range(4))
    algorithm = put(constant("algorithm", _PHILOX, tf.int32))
    if is_seeded(draw):
        size = add("Prod", "size", [sides, zero], T=tf.int64, Tidx=tf.int32)
        notes = put(counter(f"{scope}/{draw.name}", [0, draw.attrs["seed2"].i, draw.attrs["seed"].i]))
        drawn = add("Bitcast", "drawn", [size], T=tf.int64, type=tf.uint64)
        words = add("RngReadAndSkip", "skip", [notes, algorithm, drawn])
    else:
        limits = [put(constant(name, n, tf.int64)) for name, n in (("least", 0), ("most", tf.int64.max))]
        words = add("RandomUniformInt", "words", [three, *limits], T=tf.int32, Tout=tf.int64)
    state = add("Bitcast", "state", [words], T=tf.int64, type=tf.uint64)
    place = add("Slice", "place", [state, zero, two], T=tf.uint64, Index=tf.int32)
    key = add("Slice", "key", [state, two, one], T=tf.uint64, Index=tf.int32)
    stateless = Node(draw.name, _STATELESS[draw.op], (shape, key, place, algorithm, *bounds), draw.after, draw.device)
    yield from (*added, stateless.with_attrs(dtype=draw.dtype("Tout" if bounds else "dtype"), Tshape=shape_type))
