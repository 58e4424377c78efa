"""Shows shape inference what comes out of each stack: TensorFlow forgets the shape, and the value, of what goes in."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import SCOPE, Node, Nodes, behind, constant, identity, port, producer
from mtflms.graph.stacks import Access, Stack
from mtflms.graph.step import Step

_LENGTHS = ("TensorArraySizeV3", "TensorListLength")


def stand_ins(step: Step) -> tuple[list[Node], dict[str, str]]:
    """Nodes that are never run, and for each tensor that comes out of a stack, the one of theirs with its shape."""
    builder = _Builder(step.nodes)
    for stack in step.stacks:
        builder.show(stack)
    return builder.added, builder.instead


class _Builder:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes, self.added, self.instead = nodes, list[Node](), dict[str, str]()
        self.place = {name: at for at, name in enumerate(nodes)}

    def put(self, node: Node) -> str:
        self.added.append(node._replace(name=f"{SCOPE}/contents/{len(self.added)}"))
        return self.added[-1].output()

    def add(self, op_type: str, *inputs: str, **attrs: object) -> str:
        return self.put(Node("", op_type, inputs).with_attrs(**attrs))

    def number(self, value: int) -> str:
        return self.put(constant("", value, tf.int32))

    def rows(self, tensor: str, indices: str, dtype: tf.DType) -> str:
        return self.add("GatherV2", tensor, indices, self.number(0), Tparams=dtype, Tindices=tf.int32, Taxis=tf.int32)

    def show(self, stack: Stack) -> None:
        for name in stack.members:
            if self.nodes[name].op in _LENGTHS and (length := self.length(stack, name)):
                self.instead[f"{name}:0"] = self.put(identity("", length, tf.int32))
        for get in stack.gets:
            puts = [own for own in stack.puts if own.dtype == get.dtype and self.place[own.node] < self.place[get.node]]
            if puts and stack.is_mirror and not get.is_many:
                self.instead[get.tensor] = self.put(identity("", puts[0].tensor, get.dtype))
            elif puts and (like := self.like(stack, get, puts)):
                # A Select has all that is known of the shape of either input, and the value of neither.
                either = self.add("Placeholder", dtype=tf.bool, shape=tf.TensorShape([]))
                own = producer(self.put(self.nodes[get.node]._replace(after=(), device="")))
                self.instead[get.tensor] = self.add("Select", either, f"{own}:{port(get.tensor)}", like, T=get.dtype)

    def like(self, stack: Stack, get: Access, puts: list[Access]) -> str:
        if any("Split" in self.nodes[put.node].op for put in puts):
            return ""
        elements = [self.rows(put.tensor, self.number(0), put.dtype) if put.is_many else put.tensor for put in puts]
        element, node = self.add("Merge", *elements, T=get.dtype, N=len(elements)), self.nodes[get.node]
        if not get.is_many:
            return element
        if "Gather" in node.op:
            indices = node.inputs[1]
        elif length := self.length(stack, get.node):
            indices = self.add("Range", self.number(0), length, self.number(1), Tidx=tf.int32)
        else:
            return ""
        return self.rows(
            self.add("ExpandDims", element, self.number(0), T=get.dtype, Tdim=tf.int32), indices, get.dtype
        )

    def length(self, stack: Stack, asking: str) -> str:
        """The tensor that says how many elements it has, unless it grows."""
        members = [self.nodes[name] for name in stack.members if self.place[name] < self.place[asking]]
        starts = (behind(self.nodes, own.inputs[0], "Identity", "Switch") for own in members if own.inputs)
        members += [self.nodes[producer(tensor)] for tensor in starts]
        if any(own.attrs["dynamic_size"].b or own.attrs["resize_if_index_out_of_bounds"].b for own in members):
            return ""
        if any(own.op == "TensorListResize" for own in members):
            return ""
        for node in members:
            if node.op in ("TensorArrayV3", "TensorListReserve"):
                return node.inputs[node.op == "TensorListReserve"]
            if node.op == "TensorListFromTensor":
                shape = self.add("Shape", node.inputs[0], T=node.dtype("element_dtype"), out_type=tf.int32)
                return self.rows(shape, self.number(0), tf.int32)
        return ""
