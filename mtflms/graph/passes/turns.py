"""Has a run that initializes, restores, updates or saves take one variable after another.

TensorFlow would start on all of them at once. That needs the room for every variable twice, and leaves those of a card
scattered among the holes of their temporaries, where a plan counts on free memory in one piece. So each turn waits for
the last, and a first value comes to its card from the host, when nothing else is there but the variables before it.
"""

from __future__ import annotations

from collections.abc import Collection

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import split_into_frames
from mtflms.graph.kernels import input_types
from mtflms.graph.nodes import SCOPE, Node, Nodes, behind, constant, following, inputs_first, needed_by, producer
from mtflms.graph.op_types import ASSIGNS, PLACEHOLDERS, TO_CARD, TO_HOST, VARIABLES, is_collective
from mtflms.graph.passes.transfers import ADOPTS_ITS_INPUT
from mtflms.graph.placer import host_of
from mtflms.graph.step import Step
from mtflms.graph.variables import bytes_of, is_initializer, variable_of, written_by
from mtflms.planner.state import LEAST_BYTES

_THERE_ALREADY = VARIABLES | PLACEHOLDERS | {"Const"}


def one_at_a_time(
    step: Step, host_state: Collection[str], have_values: Collection[str], spare_bytes: int, is_partial: bool
) -> Step:
    """Gives a turn to each first value, each piece of a save, and each large update that would need room of its own.

    `host_state` are the variables to keep in pinned memory. Those that `have_values` have a place on their card.
    A card has room for a second copy of one up to `spare_bytes`.
    """
    turns = _Turns(step, host_state, have_values, spare_bytes, _may_block(step, is_partial))
    for node in step.nodes.values():
        turns.take(node)
    return step.with_nodes(turns.nodes)


def _may_block(step: Step, is_partial: bool) -> set[str]:
    """What may need a later turn to come first, so that none can wait for it: it follows a queue, or a late feed."""
    queued = [name for name, node in step.nodes.items() if step.waits_at_a_queue(node)]
    return following(step.nodes, [*queued, *(step.feeds if is_partial else ())])


class _Turns:
    def __init__(
        self,
        step: Step,
        host_state: Collection[str],
        have_values: Collection[str],
        spare_bytes: int,
        may_block: set[str],
    ) -> None:
        self._spare_bytes, self._may_block = spare_bytes, may_block
        self._have_values, self._outside_loops = have_values, set(split_into_frames(step.nodes).names)
        self.step, self.nodes, self.host_state, self.last = step, dict(step.nodes), host_state, tuple[str, ...]()
        self._conditions, self._on_host = step.conditions, dict[str, str]()
        assigns = [node for node in step.nodes.values() if node.op in ASSIGNS]
        self._first = {n.name for n in assigns if is_initializer(n) or _comes_from_the_host(step.nodes, n.inputs[1])}
        # A read that races with an assignment keeps its head start. And ranks may differ in the order of their turns.
        later = {own.name for own in written_by(step.nodes, (n for n in step.nodes.values() if not is_initializer(n)))}
        reads = [
            node.name for name in later for node in step.readers[name] if node.op in ("Identity", "ReadVariableOp")
        ]
        collectives = [name for name, node in step.nodes.items() if is_collective(node.op)]
        self._seen = needed_by(step.nodes, [*reads, *collectives])

    def take(self, node: Node) -> None:
        variable = variable_of(self.step.nodes, node.inputs[0]) if node.op in ASSIGNS else None
        is_large = variable is not None and bytes_of(variable) >= LEAST_BYTES
        is_on_card = variable is not None and "GPU" in variable.device and _can_be_copied(variable.dtype("dtype"))
        is_first = node.name in self._first and (is_large or is_on_card)
        would_move = node.op == "AssignVariableOp" and is_large and is_on_card
        has_one = is_first or would_move or node.op == "SaveV2" or self._is_updated_from_the_host(node)
        if not has_one or self._conditions.of_node(node.name):
            return
        own = inputs_first([node.name], lambda name: [n for n in self.step.nodes[name].before if n not in self._seen])
        self._seen.update(own)
        if not self._outside_loops.issuperset(own):  # No edge can lead into a loop.
            return
        waiting = {name for name in own if self.step.nodes[name].op not in _THERE_ALREADY}
        for name in (name for name in own if name in waiting):
            self._hold_back(self.nodes[name], waiting)
        node = self.nodes[node.name]
        if variable and is_on_card:
            node = self._to_card(node, variable) if is_first else node
            if is_first and bytes_of(variable) > self._spare_bytes and len(self.step.readers[variable.name]) == 1:
                node = self._emptied_first(node, variable)
            elif would_move and variable.name in self._have_values:
                node = self._back_home(node, variable)
        elif variable and variable.name in self.host_state and node.op == "AssignVariableOp":
            node = self._pinned(node, variable)
        self.nodes[node.name] = node
        if node.name not in self._may_block:
            self.last = (node.name,)

    def _is_updated_from_the_host(self, node: Node) -> bool:
        """As by an optimizer whose gradients are fed."""
        written = [] if node.op in ASSIGNS or self.step.runs_a_model else written_by(self.step.nodes, [node])
        is_large = any(bytes_of(own) >= LEAST_BYTES and not own.is_on_host for own in written)
        return is_large and any(_comes_from_the_host(self.step.nodes, tensor) for tensor in node.inputs)

    def _add(self, like: Node, op_type: str, device: str, *inputs: str, **attrs: object) -> Node:
        node = Node(f"{SCOPE}/turn/{like.name}/{len(self.nodes)}", op_type, inputs, self.last, device)
        self.nodes[node.name] = node.with_attrs(**attrs)
        return self.nodes[node.name]

    def _hold_back(self, node: Node, waiting: Collection[str]) -> None:
        """A tensor crosses to another device as soon as it exists, whatever its reader waits for."""
        inputs = list(node.inputs)
        for at, (tensor, dtype) in enumerate(zip(node.inputs, input_types(node), strict=False)):
            source = self.nodes[producer(tensor)]
            is_value = not (at == 0 and node.op in ASSIGNS) and dtype != tf.resource and source.op != "Const"
            if tensor in self._on_host and node.op not in ASSIGNS:  # Or else it would have stayed on the card till now.
                inputs[at] = self._add(
                    node, "Identity", host_of(source.device), self._on_host[tensor], T=dtype
                ).output()
            elif is_value and _crosses_at_once(source, node):
                inputs[at] = self._add(node, "Identity", source.device, tensor, T=dtype).output()
        is_a_start = not node.op.endswith("Merge") and all(name not in waiting for name in node.before)
        self.nodes[node.name] = node._replace(inputs=tuple(inputs)).waiting_for(*self.last * is_a_start)

    def _to_card(self, assign: Node, variable: Node) -> Node:
        value, dtype, card = assign.inputs[1], variable.dtype("dtype"), variable.device
        source = self.nodes[producer(behind(self.nodes, value, "Identity"))]
        if source.op == "Fill" or source.is_on_host:  # One Fill may serve many variables.
            for name in {source.name, producer(value)}:
                self.nodes[name] = self.nodes[name]._replace(device=host_of(self.nodes[name].device or card))
        else:
            if value not in self._on_host:
                self._on_host[value] = self._add(assign, TO_HOST, card, value, T=dtype).output()
            value = self._on_host[value]
        load = self._add(assign, TO_CARD, card, value, T=dtype)
        adopts = {ADOPTS_ITS_INPUT: True} if assign.op == "Assign" else {}
        return assign._replace(inputs=(assign.inputs[0], load.output())).with_attrs(**adopts)

    def _emptied_first(self, assign: Node, variable: Node) -> Node:
        """With no room for both, the old value goes once the new one is ready on the host, and has the right shape."""
        dtype, card, load = variable.dtype("dtype"), variable.device, self.nodes[producer(assign.inputs[1])]
        is_checked = "validate_shape" in assign.attrs and assign.attrs["validate_shape"].b
        op, shape = ("EnsureShape", variable.attrs["shape"]) if is_checked else ("Identity", None)
        value = self._add(assign, op, host_of(card), *load.inputs, T=dtype, shape=shape)
        nothing = constant(f"{load.name}/nothing", [], dtype, card)
        self.nodes[nothing.name], assign = nothing, assign.with_attrs(validate_shape=False)
        any_shape = tf.TensorShape(None)  # Or shape inference would refuse it for a resource variable.
        nothing = self._add(assign, "PlaceholderWithDefault", card, nothing.output(), dtype=dtype, shape=any_shape)
        emptying = self._add(assign, assign.op, card, assign.inputs[0], nothing.output(), **assign.attrs)
        self.nodes[emptying.name] = emptying.waiting_for(value.name, *assign.after)
        self.nodes[load.name] = load._replace(inputs=(value.output(),)).waiting_for(emptying.name)
        return assign

    def _back_home(self, assign: Node, variable: Node) -> Node:
        """It adopts its new value's buffer, wherever that is. For a copy of it, the old one's hole is the best fit."""
        dtype, card = variable.dtype("dtype"), variable.device
        first = self._add(assign, assign.op, card, *assign.inputs, **assign.attrs)
        value = self._add(assign, "ReadVariableOp", card, assign.inputs[0], dtype=dtype)
        self.nodes[first.name], self.nodes[value.name] = first.waiting_for(*assign.after), value.waiting_for(first.name)
        copy = self._add(assign, "DeepCopy", card, value.output(), T=dtype)
        return assign._replace(inputs=(assign.inputs[0], copy.output()))

    def _pinned(self, assign: Node, variable: Node) -> Node:
        """An Assign is the one op of the host that always asks for pinned memory."""
        host, dtype, name = variable.device, variable.dtype("dtype"), f"{SCOPE}/{assign.name}"
        made = self._add(assign, "TemporaryVariable", host, dtype=dtype, shape=tf.TensorShape([0]), var_name=name)
        filled = self._add(assign, "Assign", host, made.output(), assign.inputs[1], T=dtype, validate_shape=False)
        taken = self._add(assign, "DestroyTemporaryVariable", host, filled.output(), T=dtype, var_name=name)
        return assign._replace(inputs=(assign.inputs[0], taken.output()))


def _crosses_at_once(source: Node, reader: Node) -> bool:
    if source.op in VARIABLES:
        return "GPU" in source.device and reader.is_on_host
    return source.op in PLACEHOLDERS and source.is_on_host and not reader.is_on_host and reader.op not in ASSIGNS


def _comes_from_the_host(nodes: Nodes, value: str) -> bool:
    """As what is restored or fed does, and a slice of Mesh TF's. An op that only hands it on may have no device yet."""
    return nodes[producer(behind(nodes, value, "Identity"))].is_on_host


def _can_be_copied(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex or dtype in (tf.int64, tf.bool)
