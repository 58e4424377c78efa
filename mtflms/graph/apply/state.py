"""Makes the nodes match a Program whose state lives on the host, and returns the Reading of it."""

from __future__ import annotations

from collections import defaultdict

import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import anonymous_name

from mtflms.graph.apply.editor import Editor
from mtflms.graph.nodes import Node, identity, producer
from mtflms.graph.placer import host_of
from mtflms.graph.read.reader import Reading, Site
from mtflms.planner.program import NONE
from mtflms.planner.state import Origin, Streamed


def move_state(editor: Editor, reading: Reading, streamed: Streamed) -> Reading:
    mover = _Mover(editor, reading, streamed)
    return Reading(streamed.program, [mover.site(*own) for own in enumerate(streamed.origins)], mover.tensors)


class _Mover:
    def __init__(self, editor: Editor, reading: Reading, streamed: Streamed) -> None:
        self.editor, self.reading, self.streamed = editor, reading, streamed
        self.tensors = ["" if old == NONE else reading.tensors[old] for old in streamed.old_tensor]
        self.waiting = defaultdict(list)
        for node in editor.nodes.values():
            for name in node.after:
                self.waiting[name].append(node.name)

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
            if site.node:
                editor.to_host(site.node)
            return site
        if origin.kind == "update":
            return self._update(index, editor.nodes[site.node])
        host = host_of(self.reading.program.cards[self.reading.program.ops[origin.of].card])
        if origin.kind == "holds":
            dtype = tf.as_dtype(self.streamed.program.tensors[op.inputs[0]].dtype)
            made = editor.add(identity(f"state/{producer(inputs[0])}/held", inputs[0], dtype, host))
            editor.set_input(
                *(site.slots[origin.position] if site.slots else (site.node, origin.position)), made.output()
            )
        else:
            variable = editor.nodes[producer(inputs[0])]
            is_resource = variable.op == "VarHandleOp"
            attrs = {"dtype" if is_resource else "T": variable.dtype("dtype")}
            if origin.kind == "assign":
                made = self.new("AssignVariableOp" if is_resource else "Assign", site.node, host, inputs, **attrs)
                for name in self.waiting[site.node]:
                    editor.nodes[name] = editor.nodes[name].waiting_for(made.name)
                return Site(made.name)
            made = self.new("ReadVariableOp" if is_resource else "Identity", site.node, host, inputs, **attrs)
            editor.nodes[made.name] = made.waiting_for(*editor.nodes[site.node].after)
        self.tensors[op.outputs[0]] = made.output()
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

    def _update(self, index: int, writer: Node) -> Site:
        """The writer itself stays on the card, and changes scratch variables that hold the loaded values."""
        editor, program, card = self.editor, self.streamed.program, writer.device
        op = program.ops[index]
        start = editor.gate(f"state/{writer.name}/start", card)
        slots, results = [], []
        for position, tensor in enumerate(op.inputs):
            source = program.ops[program.tensors[tensor].op].inputs
            if not (source and self.streamed.origins[program.tensors[source[0]].op].kind == "read"):
                slots.append((writer.name, position))
                continue
            variable, value = editor.nodes[producer(writer.inputs[position])], self.tensors[tensor]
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
                made.waiting_for(start.name),
                result.waiting_for(writer.name),
            )
            editor.set_input(writer.name, position, scratch)
            slots.append((fill.name, 1))
            results.append(result)
        for tensor, result in zip(op.outputs, results, strict=True):
            self.tensors[tensor] = result.output()
        end = editor.gate(f"state/{writer.name}/end", card)
        editor.nodes[end.name] = end.waiting_for(*(result.name for result in results))
        return Site(writer.name, tuple(slots), (start.name,), (end.name,))
