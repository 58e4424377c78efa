"""Has XLA compile the stretches of cheap ops between products, each as one op that a plan can move or repeat around.

A node joins the stretch of the readers that need it first. So what only the backward pass needs is compiled with that,
and every edge between two stretches leads to one of a lower *level*, which leaves no cycle.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from mtflms.graph.control_flow import Conditions, Frame
from mtflms.graph.draft import Draft
from mtflms.graph.kernels import signature
from mtflms.graph.nodes import SCOPE, Node, port, producer
from mtflms.graph.op_types import ALIASES, COMPILED_CALL, ELEMENTWISE, REDUCTIONS, RESHAPES, XLA_SCRATCH, names
from mtflms.graph.read.calls import MOST_VALUES
from mtflms.graph.variables import variable_of

_FUSED = (
    ELEMENTWISE | REDUCTIONS | RESHAPES | names("Transpose BroadcastTo Tile Softmax LogSoftmax BiasAdd BiasAddGrad")
)
_MOST_NODES = 96
_MOST_OPERANDS = 6  # In times its largest tensor. All are on the card at once.

# The bytes that a function needs on a device beside its arguments and results. None if XLA cannot compile it.
Scratch = Callable[[FunctionDef, Sequence[tf.TensorSpec], Sequence[tf.TensorSpec], str], int | None]


@dataclass(eq=False)
class _Stretch:
    """Its nodes, last first, and the bytes of each tensor that goes in or comes out."""

    level: int
    place: object
    nodes: list[Node] = field(default_factory=list)
    operands: dict[str, int] = field(default_factory=dict)


def compile_stretches(draft: Draft, most_bytes: int, scratch_of: Scratch) -> None:
    """No stretch's operands take more than `most_bytes`."""
    conditions = draft.step.conditions
    stretches = [
        own
        for frame in (draft.step.top, *draft.step.top.loops)
        for own in _stretches(draft, frame, conditions, most_bytes)
    ]
    for stretch in stretches:
        if sum(node.op not in ALIASES for node in stretch.nodes) > 1:
            _compile(draft, stretch.nodes[::-1], scratch_of)


def _is_folded(draft: Draft, tensor: str) -> bool:
    return draft.elements(tensor) <= MOST_VALUES and draft.value(tensor) is not None


def _may_fuse(draft: Draft, node: Node) -> bool:
    """A card keeps int32 on its host. What shows a variable has to stay with it, wherever that comes to live."""
    if node.op not in _FUSED or node.after or node.name in draft.awaited or not draft.may_change(node):
        return False
    given = [tensor for tensor in node.inputs if not _is_folded(draft, tensor)]
    is_on_card = all(draft.spec(tensor).dtype != tf.int32 for tensor in (*given, node.output()))
    has_axes = node.op in ELEMENTWISE | {"BiasAdd"} or given == [node.inputs[0]]
    return bool(given) and is_on_card and has_axes and not variable_of(draft.nodes, node.output())


def _stretches(draft: Draft, frame: Frame, conditions: Conditions, most_bytes: int) -> Iterator[_Stretch]:
    needed_by: dict[str, list[tuple[int, _Stretch | None]]] = defaultdict(list)
    for member in reversed(frame.members):
        starts, ends = (member.enters, member.exits) if isinstance(member, Frame) else ([member], [member])
        users = [own for name in ends for own in needed_by[name]]
        level, stretch = max((own for own, _ in users), default=0), None
        if isinstance(member, str) and _may_fuse(draft, node := draft.nodes[member]):
            place = node.device, conditions.of_node(member)
            first, *others = dict.fromkeys(own for its, own in users if its == level or node.op in ALIASES)
            if first and not others and first.place == place and _takes(draft, first, node, users, most_bytes):
                stretch = first
            elif node.op not in ALIASES:
                yield (stretch := _Stretch(level + 1, place))
                _takes(draft, stretch, node, users, most_bytes)
        for name in (before for start in starts for before in draft.nodes[start].before):
            needed_by[name].append((stretch.level if stretch else level + 1, stretch))


def _takes(
    draft: Draft, stretch: _Stretch, node: Node, users: Sequence[tuple[int, _Stretch | None]], most_bytes: int
) -> bool:
    """Adds the node, unless the stretch would grow too large."""
    operands = stretch.operands | {
        t: draft.elements(t) * draft.spec(t).dtype.size for t in (*node.inputs, node.output())
    }
    most_bytes = min(most_bytes, _MOST_OPERANDS * max(operands.values()))
    if all(own is stretch for _, own in users):
        del operands[node.output()]
    if stretch.nodes and (len(stretch.nodes) >= _MOST_NODES or sum(operands.values()) > most_bytes):
        return False
    stretch.nodes.append(node)
    stretch.operands = operands
    return True


def _compile(draft: Draft, nodes: Sequence[Node], scratch_of: Scratch) -> None:
    inside = {node.name for node in nodes}
    given = dict.fromkeys(tensor for node in nodes for tensor in node.inputs if producer(tensor) not in inside)
    inputs = [tensor for tensor in given if not _is_folded(draft, tensor)]
    outputs = [n.output() for n in nodes if any(reader.name not in inside for reader in draft.readers[n.output()])]
    function = _function(draft, nodes, inputs, outputs)
    taken, made = ([tf.TensorSpec(draft.shape(t), draft.spec(t).dtype) for t in own] for own in (inputs, outputs))
    if (scratch_bytes := scratch_of(function, taken, made, nodes[0].device)) is None:
        return

    def types(specs: Sequence[tf.TensorSpec]) -> tf.AttrValue:
        return tf.AttrValue(list={"type": [own.dtype.as_datatype_enum for own in specs]})

    draft.at(nodes[-1])
    called = tf.AttrValue(func={"name": function.signature.name})
    call = Node("", COMPILED_CALL, tuple(inputs), draft.pivot).with_attrs(
        Tconstants=types([]),
        Targs=types(taken),
        Nresources=0,
        Tresults=types(made),
        function=called,
        **{XLA_SCRATCH: scratch_bytes},
    )
    call = draft.put(call, *map(draft.spec, outputs))
    draft.nodes[call.name] = call.with_attrs(
        _output_shapes=tf.AttrValue(list={"shape": [own.shape.as_proto() for own in made]})
    )
    draft.library[function.signature.name] = function
    for number, tensor in enumerate(outputs):
        draft.replace(tensor, call.output(number))


def _function(draft: Draft, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]) -> FunctionDef:
    """It is named for what it computes, so that layers which are alike are compiled once."""
    function, known = FunctionDef(), {tensor: f"given_{number}" for number, tensor in enumerate(inputs)}

    def add(node: Node, tensor: str) -> None:
        name, op_def = f"node_{len(function.node_def)}", signature(node.op).op_def
        assert op_def is not None
        attrs = {key: value for key, value in node.attrs.items() if key[0] != "_"}
        function.node_def.add(name=name, op=node.op, input=[known[own] for own in node.inputs], attr=attrs)
        known[tensor] = f"{name}:{op_def.output_arg[port(tensor)].name}:0"

    for node in nodes:
        for tensor in (own for own in node.inputs if own not in known):
            value = tf.AttrValue(tensor=tf.make_tensor_proto(draft.value(tensor), draft.spec(tensor).dtype))
            add(Node("", "Const").with_attrs(dtype=draft.spec(tensor).dtype, value=value), f"{producer(tensor)}:0")
        add(node, node.output())
    for tensor in inputs:
        function.signature.input_arg.add(name=known[tensor], type=draft.spec(tensor).dtype.as_datatype_enum)
    for number, tensor in enumerate(outputs):
        function.signature.output_arg.add(name=f"made_{number}", type=draft.spec(tensor).dtype.as_datatype_enum)
        function.ret[f"made_{number}"] = known[tensor]
    content = function.SerializeToString(deterministic=True) + repr(list(map(draft.shape, inputs))).encode()
    function.signature.name = f"{SCOPE}_stretch_{hashlib.sha256(content).hexdigest()[:16]}"
    return function
