"""Makes the nodes match a Program whose state lives on the host, and returns the Reading of it."""

from __future__ import annotations

from collections import defaultdict

import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import anonymous_name

from mtflms.graph.apply.editor import Editor
from mtflms.graph.nodes import Node, identity, producer
from mtflms.graph.placer import host_of
from mtflms.graph.read.reader import Reading, Site
from mtflms.graph.variables import variable_of
from mtflms.planner.program import HOST, NONE
from mtflms.planner.streaming import Origin, Streamed


def move_state(editor: Editor, reading: Reading, streamed: Streamed) -> Reading:
    mover = _Mover(editor, reading, streamed)
    sites = [mover.site(*own) for own in enumerate(streamed.origins)]
    for first, then in streamed.edges:
        editor.connect(sites[first], sites[then], streamed.program)
    return Reading(streamed.program, sites, mover.tensors)


class _Mover:
    def __init__(self, editor: Editor, reading: Reading, streamed: Streamed) -> None:
        self.editor, self.reading, self.streamed = editor, reading, streamed
        self.tensors = ["" if old == NONE else reading.tensors[old] for old in streamed.old_tensor]
        self.waiting = defaultdict(list)
        for node in editor.nodes.values():
            for name in dict.fromkeys(node.before):
                self.waiting[name].append(node.name)
        self.reads: dict[tuple[int, int], str] = {}  # By writer and position.

    def new(self, op_type: str, like: str, device: str, inputs: tuple[str, ...] = (), **attrs: object) -> Node:
        return self.editor.add(Node(f"state/{like}/{op_type}", op_type, inputs, (), device).with_attrs(**attrs))

    def site(self, index: int, origin: Origin) -> Site:
        editor, op = self.editor, self.streamed.program.ops[index]
        inputs = tuple(self.tensors[tensor] for tensor in op.inputs)
        if origin.kind == "receive":
            self.tensors[op.outputs[0]] = inputs[0]
            return Site()
        site = self.reading.sites[origin.of]
        if origin.kind == "same":
            return self._loop(index, site) if index in self.streamed.bodies else site
        if origin.kind == "moved":
            for name in editor.stacks[op.stack].members if op.type == "Stack" else filter(None, [site.node]):
                editor.to_host(name)
            return site
        if origin.kind == "update":
            if op.card == HOST:
                editor.to_host(site.node)
            return self._update(index, origin.of, editor.nodes[site.node])
        card = self.reading.program.cards[self.reading.program.ops[origin.of].card]
        device = host_of(card) if op.card == HOST else card
        if origin.kind == "assign":
            return self._assign(index, site.node, inputs, device)
        if origin.kind == "holds":
            dtype = tf.as_dtype(self.streamed.program.tensors[op.inputs[0]].dtype)
            made = editor.add(identity(f"state/{producer(inputs[0])}/held", inputs[0], dtype, device))
            editor.set_input(
                *(site.slots[origin.position] if site.slots else (site.node, origin.position)), made.output()
            )
        else:
            made = self._access("ReadVariableOp", "Identity", site.node, device, inputs)
            waits = (*editor.nodes[site.node].after, *editor.iteration(self.streamed.program))
            editor.nodes[made.name], self.reads[origin.of, origin.position] = made.waiting_for(*waits), made.name
        self.tensors[op.outputs[0]] = made.output()
        return Site(made.name)

    def _variable(self, tensor: str) -> Node:
        variable = variable_of(self.editor.nodes, tensor)
        assert variable is not None
        return variable

    def _access(self, for_resource: str, for_ref: str, like: str, device: str, inputs: tuple[str, ...]) -> Node:
        variable = self._variable(inputs[0])
        op_type, attr = (for_resource, "dtype") if variable.op == "VarHandleOp" else (for_ref, "T")
        return self.new(op_type, like, device, inputs, **{attr: variable.dtype("dtype")})

    def _assign(self, index: int, writer: str, inputs: tuple[str, ...], device: str) -> Site:
        """What waited for the writer now waits for this too, and takes its output in the place of the writer's."""
        nodes, made = self.editor.nodes, self._access("AssignVariableOp", "Assign", writer, device, inputs)
        instead = {self.tensors[output]: made.output() for output in self.streamed.program.ops[index].outputs}
        for node in map(nodes.__getitem__, self.waiting[writer]):
            taken = tuple(instead.get(tensor, tensor) for tensor in node.inputs)
            nodes[node.name] = node._replace(inputs=taken).waiting_for(made.name)
        if instead:
            self.tensors = [instead.get(tensor, tensor) for tensor in self.tensors]
        return Site(made.name)

    def _loop(self, index: int, site: Site) -> Site:
        assert site.body is not None
        program, was = self.streamed.program, self.reading.program
        op, old = program.ops[index], was.ops[self.streamed.origins[index].of]
        ends = (*(enter for enter, _ in site.slots), *site.exits)
        for end, new_tensor, old_tensor in zip(ends, op.inputs + op.outputs, old.inputs + old.outputs, strict=True):
            if program.tensors[new_tensor].card != was.tensors[old_tensor].card:
                self.editor.to_host(end)
        return site._replace(body=move_state(self.editor, site.body, self.streamed.bodies[index]))

    def _update(self, index: int, old: int, writer: Node) -> Site:
        """The writer itself changes scratch variables that hold the loaded values.

        Each is made after its read, so that none is left over in a branch that is not taken.
        """
        editor, program, card = self.editor, self.streamed.program, writer.device
        op, iteration = program.ops[index], self.editor.iteration(program)
        start = editor.gate(f"state/{writer.name}/start", card, iteration)
        slots, results = [], []
        for position, tensor in enumerate(op.inputs):
            if (old, position) not in self.reads:
                slots.append((writer.name, position))
                continue
            variable, value = self._variable(writer.inputs[position]), self.tensors[tensor]
            dtype, shape = variable.dtype("dtype"), variable.attrs["shape"]
            if variable.op == "VarHandleOp":  # An anonymous variable lives as long as its handle.
                made = self.new(
                    "VarHandleOp", writer.name, card, dtype=dtype, shape=shape, shared_name=anonymous_name()
                )
                fill = self.new("AssignVariableOp", writer.name, card, (made.output(), value), dtype=dtype)
                editor.nodes[writer.name] = editor.nodes[writer.name].waiting_for(fill.name)
                scratch = made.output()
                result = self.new("ReadVariableOp", writer.name, card, (scratch,), dtype=dtype)
            else:
                name = f"{writer.name}:{position}"
                made = self.new("TemporaryVariable", writer.name, card, dtype=dtype, shape=shape, var_name=name)
                fill = self.new("Assign", writer.name, card, (made.output(), value), T=dtype)
                scratch = fill.output()
                result = self.new("DestroyTemporaryVariable", writer.name, card, (scratch,), T=dtype, var_name=name)
            editor.nodes[made.name], editor.nodes[result.name] = (
                made.waiting_for(start.name, self.reads[old, position]),
                result.waiting_for(writer.name),
            )
            editor.set_input(writer.name, position, scratch)
            slots.append((fill.name, 1))
            results.append(result)
        for tensor, result in zip(op.outputs[-len(results) :], results, strict=True):
            self.tensors[tensor] = result.output()
        end = editor.gate(f"state/{writer.name}/end", card, iteration)
        editor.nodes[end.name] = end.waiting_for(*(result.name for result in results))
        return Site(writer.name, tuple(slots), (start.name,), (end.name,))
