"""A graph as plain values: a Node for each op, by name. A tensor is named as in TensorFlow, 'node:port'."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from sys import intern
from typing import NamedTuple, TypeVar

import tensorflow.compat.v1 as tf

from mtflms.graph.op_types import NEXT_ITERATIONS

SCOPE = "mtflms"  # What the name of each node that mtflms adds starts with.
ON_HOST_BY_PLAN = "_mtflms_on_host"  # Marks one of the program's own nodes that a pass has moved there.
_SHARED, _SHARED_BYTES = 4096, 1024

Item = TypeVar("Item", bound=Hashable)
Shape = tuple[int, ...]


class Attrs(dict[str, tf.AttrValue]):
    """An attribute that is not set reads as zero, False or empty, as it does in a NodeDef. Never change one."""

    def __missing__(self, name: str) -> tf.AttrValue:
        return tf.AttrValue()


class Node(NamedTuple):
    """`inputs` are tensors. `after` are the nodes that it waits for through control edges."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    device: str = ""
    attrs: Attrs = Attrs()

    @classmethod
    def of(cls, node: tf.NodeDef) -> Node:
        names = list(node.input)
        inputs = tuple([intern(name if ":" in name else f"{name}:0") for name in names if name[0] != "^"])
        after = tuple([intern(name[1:]) for name in names[len(inputs) :]])
        return cls(intern(node.name), intern(node.op), inputs, after, intern(node.device), _attrs_of(node))

    def as_def(self) -> tf.NodeDef:
        inputs = [*self.inputs, *[f"^{name}" for name in self.after]]
        return tf.NodeDef(name=self.name, op=self.op, input=inputs, device=self.device, attr=self.attrs)

    @property
    def before(self) -> list[str]:
        """The nodes that it waits for, through edges of either kind."""
        return [*map(producer, self.inputs), *self.after]

    @property
    def is_on_host(self) -> bool:
        return "CPU" in self.device

    @property
    def is_channels_first(self) -> bool:
        return self.attrs["data_format"].s.startswith(b"NC")

    @property
    def partners(self) -> list[str]:
        """The nodes whose device it asks to share."""
        names = self.attrs["_class"].list.s if "_class" in self.attrs else ()
        return [name.decode().removeprefix("loc:@") for name in names]

    def output(self, number: int = 0) -> str:
        return f"{self.name}:{number}"

    def dtype(self, attr: str = "T") -> tf.DType:
        return tf.as_dtype(self.attrs[attr].type)

    def with_attrs(self, **values: object) -> Node:
        """Each value is a DType, a TensorShape, a bool, an int, a str or an AttrValue. None takes the attribute out."""
        attrs = Attrs({name: value for name, value in self.attrs.items() if name not in values})
        attrs.update({name: _attr_value(value) for name, value in values.items() if value is not None})
        return self._replace(attrs=attrs)

    def waiting_for(self, *names: str) -> Node:
        return self._replace(after=tuple(dict.fromkeys((*self.after, *names))))


Nodes = Mapping[str, Node]


def _attrs_of(node: tf.NodeDef) -> Attrs:
    """Nodes share what is alike. The NodeDef's own values would keep its memory, and that of its whole GraphDef."""
    encoded = tuple([(name, value.SerializeToString()) for name, value in node.attr.items()])
    is_small = all(len(value) <= _SHARED_BYTES for _, value in encoded)
    return (_shared_attrs if is_small else _shared_attrs.__wrapped__)(encoded)


@functools.lru_cache(_SHARED)
def _shared_attrs(encoded: tuple[tuple[str, bytes], ...]) -> Attrs:
    decode = {True: _shared_value, False: tf.AttrValue.FromString}
    return Attrs({intern(name): decode[len(value) <= _SHARED_BYTES](value) for name, value in encoded})


_shared_value = functools.lru_cache(_SHARED)(tf.AttrValue.FromString)


def _attr_value(value: object) -> tf.AttrValue:
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.base_dtype.as_datatype_enum)
    if isinstance(value, tf.TensorShape):
        return tf.AttrValue(shape=value.as_proto())
    if isinstance(value, int):
        return tf.AttrValue(b=value) if isinstance(value, bool) else tf.AttrValue(i=value)
    return tf.AttrValue(s=value.encode()) if isinstance(value, str) else value


def producer(tensor: str) -> str:
    return tensor.rpartition(":")[0]


def port(tensor: str) -> int:
    return int(tensor[tensor.rindex(":") + 1 :])


def constant(name: str, value: object, dtype: tf.DType, device: str = "") -> Node:
    tensor = tf.AttrValue(tensor=tf.make_tensor_proto(value, dtype))
    return Node(name, "Const", device=device).with_attrs(dtype=dtype, value=tensor)


def identity(name: str, tensor: str, dtype: tf.DType, device: str = "", after: Iterable[str] = ()) -> Node:
    return Node(name, "Identity", (tensor,), tuple(after), device).with_attrs(T=dtype)


def behind(nodes: Nodes, tensor: str, *op_types: str) -> str:
    """The tensor that `tensor` passes on, through any number of ops of these types."""
    while (node := nodes[producer(tensor)]).op in op_types:
        tensor = node.inputs[0]
    return tensor


def rewired(nodes: Nodes, instead: Mapping[str, str]) -> dict[str, Node]:
    """Gives the readers of each tensor in `instead` the other one."""

    def final(tensor: str) -> str:
        while tensor in instead:
            tensor = instead[tensor]
        return tensor

    return {
        name: node if instead.keys().isdisjoint(node.inputs) else node._replace(inputs=tuple(map(final, node.inputs)))
        for name, node in nodes.items()
    }


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    """The node in a graph where some nodes, and perhaps itself, have the new `names`."""
    inputs = tuple([names.get(own := producer(tensor), own) + tensor[len(own) :] for tensor in node.inputs])
    if "_class" in node.attrs:
        group = tf.AttrValue.ListValue(s=[f"loc:@{names.get(name, name)}".encode() for name in node.partners])
        node = node.with_attrs(_class=tf.AttrValue(list=group))
    after = tuple([names.get(name, name) for name in node.after])
    return node._replace(name=names.get(node.name, node.name), inputs=inputs, after=after)


def reached_from(items: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """`items`, their neighbours, and so on."""
    reached = set(items)
    stack = list(reached)
    while stack:
        for other in neighbours(stack.pop()):
            if other not in reached:
                reached.add(other)
                stack.append(other)
    return reached


def inputs_first(items: Iterable[Item], inputs: Callable[[Item], list[Item]]) -> list[Item]:
    """`items` and all that they need, each after its inputs, and otherwise in the order given."""
    seen: set[Item] = set()
    order = []
    for item in items:
        if item in seen:
            continue
        seen.add(item)
        if seen.issuperset(before := inputs(item)):  # Most are in order already.
            order.append(item)
            continue
        stack = [(item, iter(before))]
        while stack:
            for other in stack[-1][1]:
                if other not in seen:
                    seen.add(other)
                    stack.append((other, iter(inputs(other))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def needed_by(nodes: Nodes, names: Iterable[str]) -> set[str]:
    """The nodes that running these runs."""
    return reached_from(names, lambda name: nodes[name].before)


def following(nodes: Nodes, names: Iterable[str]) -> set[str]:
    """These, and the nodes that wait for one of them."""
    waiting = defaultdict(list)
    for node in nodes.values():
        for name in node.before:
            waiting[name].append(node.name)
    return reached_from(names, waiting.__getitem__)


def forward_inputs(nodes: Nodes, name: str) -> list[str]:
    """What a node waits for, but for the edge that closes a loop."""
    node = nodes[name]
    if not node.op.endswith("Merge"):
        return node.before
    return [other for other in node.before if nodes[other].op not in NEXT_ITERATIONS]


def pruned(nodes: Nodes, wanted: Iterable[str]) -> dict[str, Node]:
    """What `wanted` needs, each node after its inputs, and otherwise in the order of `nodes`."""
    needed = needed_by(nodes, wanted)
    order = inputs_first(filter(needed.__contains__, nodes), functools.partial(forward_inputs, nodes))
    return {name: nodes[name] for name in order}
