"""Makes the graph that will run: the step that was read, with a plan's copies, repeats and edges.

Note [Edges from branches]: an op in a branch that is not taken is dead, and so is all that waits for it. A Merge alone
takes no notice. So an edge to an op that may run when the first does not goes through one. A ControlTrigger would not
do: the executor's constant folding looks through it, and hands the dead edge on.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.graph.apply.editor import Editor
from mtflms.graph.apply.homes import keep_in_place
from mtflms.graph.apply.loop_ends import wait_for_bodies
from mtflms.graph.apply.state import move_state
from mtflms.graph.control_flow import Conditions
from mtflms.graph.nodes import SCOPE, Node, constant, identity, producer, pruned
from mtflms.graph.op_types import ENTERS, SWITCHES, TAKES_ROOM, TO_CARD, TO_HOST
from mtflms.graph.placer import host_of
from mtflms.graph.read.reader import Reading, Site
from mtflms.graph.step import Step
from mtflms.planner.edits import Edits, NewOp
from mtflms.planner.nursery import Nursery
from mtflms.planner.program import HOST
from mtflms.planner.streaming import Streamed

_COPIES = {"to_host": TO_HOST, "to_card": TO_CARD}
_NO_XLA = {"_XlaCompile": False, "_XlaScope": None, "_XlaSeparateCompiledGradients": None}


class Applied(NamedTuple):
    """The final step, with what `check` needs as a start. It verifies both. See Editor."""

    step: Step
    chains: list[tuple[int, list[str]]]
    repeats: Mapping[str, str]


def apply(step: Step, reading: Reading, edits: Edits, streamed: Streamed | None) -> Applied:
    """With state on the host, `edits` are those of `streamed.program`."""
    editor = Editor(step)
    _Rewriter(editor, move_state(editor, reading, streamed) if streamed else reading).apply(edits)
    _keep_switches_on_host(editor)
    nodes, order = editor.nodes, pruned(editor.nodes, editor.nodes)
    conditions, gates = Conditions(order), {}
    for first, then, iteration in editor.edges:
        if nodes[then].op != "Merge" and not conditions.of_node(first) <= conditions.of_node(then):
            if first not in gates:  # See Note [Edges from branches].
                gates[first] = editor.gate(f"after/{first}", nodes[first].device, iteration).waiting_for(first)
                nodes[gates[first].name] = gates[first]
            first = gates[first].name
        nodes[then] = nodes[then].waiting_for(first)
    wait_for_bodies(editor, pruned(nodes, step.ends))
    # A cluster's buffers could not be counted, so XLA may compile none of it, whatever the session's options say.
    marks = Node("", "").with_attrs(**_NO_XLA).attrs
    final = {name: _without_xla(node, marks) for name, node in nodes.items()}
    variables = {name: nodes[name] for name in step.variables}
    return Applied(dataclasses.replace(step, variables=variables).with_nodes(final), editor.chains, editor.repeats)


def _keep_switches_on_host(editor: Editor) -> None:
    """TensorFlow moves a Switch to the device of its input, and that of a copy to the host is the card."""
    for node in [node for node in editor.nodes.values() if node.op in SWITCHES and node.device == host_of(node.device)]:
        if editor.nodes[producer(node.inputs[0])].op == TO_HOST:
            held = editor.add(identity(f"on_host/{node.name}", node.inputs[0], node.dtype(), node.device))
            editor.set_input(node.name, 0, held.output())


def _without_xla(node: Node, marks: Mapping[str, tf.AttrValue]) -> Node:
    node = node.with_attrs(**_NO_XLA) if "_XlaScope" in node.attrs else node
    return node._replace(attrs=type(node.attrs)({**node.attrs, **marks}))


class _Rewriter:
    """Applies the Edits of one Program: the top level, or a loop's body."""

    def __init__(self, editor: Editor, reading: Reading) -> None:
        self.editor, self.program = editor, reading.program
        self.sites, self.tensors = list(reading.sites), list(reading.tensors)
        self._entered: dict[str, Node] = {}
        self._walls: dict[str, list[str]] = {}

    def apply(self, edits: Edits) -> None:
        editor, sites = self.editor, self.sites
        for new in edits.new_ops:
            self._add(new)
        for (index, position), tensor in edits.inputs.items():
            name, at = sites[index].slots[position] if sites[index].slots else (sites[index].node, position)
            editor.set_input(name, at, self.tensors[tensor])
        for chain in edits.chains.values():
            for op in (op for op in chain if op < len(self.program.ops) and self.program.ops[op].writes):
                sites[op] = keep_in_place(editor, self.program, op, sites[op], op == chain[-1])
        for first, then in edits.edges:
            editor.connect(sites[first], sites[then], self.program)
        editor.chains += [(card, list(self._links(chain))) for card, chain in edits.chains.items()]
        for index, inside in edits.bodies.items():
            body = sites[index].body
            assert body is not None
            _Rewriter(editor, body).apply(inside)
            for enter, _ in sites[index].slots:  # Iterations that overlap would each hold a microbatch's activations.
                editor.nodes[enter] = editor.nodes[enter].with_attrs(parallel_iterations=1)

    def _links(self, chain: list[int]) -> Iterator[str]:
        for site in map(self.sites.__getitem__, chain):
            yield from site.exits[:1] if site.body else (*(site.entries or [site.node]), *site.exits)

    def _nursery(self, nursery: Nursery, card: str) -> Site:
        """See Note [Nursery]."""
        shape = self.editor.add(constant("nursery/shape", [nursery.slot_bytes // tf.float32.size], tf.int32, card))
        block = Node("", TAKES_ROOM, (shape.output(),), device=card).with_attrs(dtype=tf.float32)
        row: list[Node] = []
        for _ in range(2 * nursery.slots + 1):
            row.append(
                self.editor.add(
                    block._replace(name=f"nursery/{len(self.editor.nodes)}", after=tuple(own.name for own in row[-1:]))
                )
            )
        self._walls[card] = [own.output() for own in row[::2]]
        end = self._holding("nursery/slots", [own.output() for own in row[1::2]], tf.float32, card, row[-1].name)
        return Site(end.name, entries=(row[0].name,), exits=(end.name,))

    def _holding(self, name: str, tensors: Sequence[str], dtype: tf.DType, card: str, *after: str) -> Node:
        """It launches nothing."""
        node = Node(name, "ShapeN", tuple(tensors), after, card)
        return self.editor.add(node.with_attrs(T=dtype, N=len(tensors), out_type=tf.int64))

    @property
    def _iteration(self) -> tuple[str, ...]:
        return self.editor.iteration(self.program)

    def _add(self, new: NewOp) -> None:
        editor, inputs = self.editor, tuple(self.tensors[tensor] for tensor in new.inputs)
        if new.kind == "repeat":
            old = editor.nodes[self.sites[new.of].node]
            device = host_of(old.device) if new.card == HOST else self.program.cards[new.card]
            site = Site(editor.add(old._replace(name=f"again/{old.name}", inputs=inputs, device=device)).name)
            editor.repeats[site.node] = old.name
        elif new.kind == "barrier":
            site = Site(editor.gate(f"barrier/{len(editor.nodes)}", self.program.cards[new.card], self._iteration).name)
        elif new.kind == "nursery":
            site = self._nursery(new.nursery, self.program.cards[new.card])
        elif new.kind == "nursery end":
            card = self.program.cards[new.card]
            site = Site(self._holding("nursery/walls", self._walls[card], tf.float32, card).name)
        else:
            site = Site(self._moving(new, inputs[0]).name)
        self.sites.append(site)
        self.tensors += (f"{site.node}:{number}" for number in range(len(new.outputs)))
        like = self.program.ops[new.of].outputs if new.kind == "repeat" else new.inputs
        self._dtypes += [self._dtypes[tensor] for tensor in like[: len(new.outputs)]]

    def _moving(self, new: NewOp, tensor: str) -> Node:
        editor, card, dtype = self.editor, self.program.cards[new.card], self._dtypes[new.inputs[0]]
        source = editor.nodes[producer(tensor)]
        if dtype == tf.resource:  # The Program has one tensor for a variable, and for what is read from it.
            dtype = source.dtype("dtype" if source.op == "ReadVariableOp" else "T")
        name = f"{new.kind}/{source.name.removeprefix(f'{SCOPE}/to_host/').removeprefix(f'{SCOPE}/')}"
        if new.kind == "release":
            return self._holding(name, [tensor], dtype, card)
        if new.kind == "receive":  # TensorFlow copies its output.
            return editor.add(identity(name, tensor, dtype, source.device, self._iteration))
        if new.kind != "to_host" and source.op in ENTERS:
            # TensorFlow moves an Enter to the device of its only reader, which would load it for the whole loop.
            if tensor not in self._entered:
                self._entered[tensor] = editor.add(identity("on_host", tensor, dtype, host_of(card), self._iteration))
            tensor = self._entered[tensor].output()
        if new.kind == "await":  # It takes its input in host memory, as the load does, and so from the same receive.
            return editor.add(Node(name, "_HostCast", (tensor,), (), card).with_attrs(SrcT=dtype, DstT=dtype))
        return editor.add(Node(name, _COPIES[new.kind], (tensor,), (), card).with_attrs(T=dtype))

    @functools.cached_property
    def _dtypes(self) -> list[tf.DType]:
        return [tf.as_dtype(tensor.dtype) for tensor in self.program.tensors]
