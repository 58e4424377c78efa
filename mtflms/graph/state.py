"""Makes the graph match a Program whose state lives on the host, and returns the Reading of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import anonymous_name

from mtflms.graph import surgery, walk
from mtflms.graph.op_facts import VARIABLES
from mtflms.graph.placer import Placer
from mtflms.graph.reader import Reading, Site
from mtflms.planner.program import HOST, NONE
from mtflms.planner.state import Origin, Streamed


def move_state(reading: Reading, streamed: Streamed, placer: Placer, step_ops: Collection[Any]) -> Reading:
    mover = _Mover(reading, streamed, placer)
    with surgery.editing(reading.graph):
        moved = mover.apply()
        variables = [op for op in mover.moved if op.type in VARIABLES]
        _move_what_serves(variables, step_ops, mover)
        _dissolve_groups(reading, mover.moved, placer)
    return moved


def _move_what_serves(variables: list[Any], step_ops: Collection[Any], mover: _Mover) -> None:
    """Initializers, savers and restorers go with their variable, or else all of it would cross the card at once."""

    def sources(op: Any) -> list[Any]:
        return [
            t.op for t in op.inputs if t.op not in step_ops and t.op.type not in VARIABLES and not t.dtype._is_ref_dtype
        ]

    for variable in variables:
        users = [op for op in variable.outputs[0].consumers() if op not in step_ops and op not in mover.added]
        for op in [op for op in users if op.type.startswith(("Apply", "ResourceApply"))]:
            users.remove(op)
            mover.detach(op, variable)
        assigns = [op for op in users if walk.written_inputs(op)]
        for op in walk.needed_by(assigns, sources).union(users):
            if not any(tensor.dtype == tf.resource and tensor.op is not variable for tensor in op.inputs):
                mover.to_host(op, variable.device)


def _dissolve_groups(reading: Reading, moved: Collection[Any], placer: Placer) -> None:
    """An optimizer's ops and slots ask to be with their weight. They stay on its card when it leaves.

    What is on the host already keeps its group, which is all that holds the initializers of Mesh TF's masters there.
    """
    leaders = {placer.group.get(op) for op in moved} - {None}
    for op, leader in placer.group.items():
        if leader in leaders and placer.card.get(op) != HOST and op.graph is reading.graph:
            surgery.leave_group(op)


class _Mover:
    def __init__(self, reading: Reading, streamed: Streamed, placer: Placer) -> None:
        self.reading, self.streamed, self.placer = reading, streamed, placer
        self.graph = reading.graph
        self.pins = dict(reading.pins)
        self.merged = dict(reading.merged)
        self.tensors: list[Any] = [None if old == NONE else reading.tensors[old] for old in streamed.old_tensor]
        self.moved: set[Any] = set()
        self.added: set[Any] = set()

    def to_host(self, op: Any, beside: str) -> None:
        surgery.leave_group(op)
        surgery.set_device(op, surgery.host_of(beside))
        self.pins.pop(op, None)
        self.placer.card[op] = HOST
        self.moved.add(op)

    def new(
        self, op_type: str, like: Any, device: str, inputs: list[Any], after: Collection[Any] = (), **attrs: Any
    ) -> Any:
        node = surgery.node_of(op_type, f"state/{like.name}/{op_type}", device, **attrs)
        op = surgery.new_op(self.graph, node, inputs, list(after), like)
        self.added.add(op)
        return op

    def detach(self, op: Any, variable: Any) -> None:
        """A fused update outside the step, as in a graph that only evaluates, would drag its other variables along.

        It gets a variable that is never initialized instead, so that running it fails, and names the reason.
        """
        node = surgery.copy_of(variable, f"on_the_host_for_another_step/{variable.name}", "")
        node.attr["shared_name"].s = f"{surgery.SCOPE}/{node.name}".encode()
        stand_in = surgery.new_op(self.graph, node, []).outputs[0]
        for position, tensor in enumerate(list(op.inputs)):
            if tensor.op is variable:
                surgery.set_input(op, position, stand_in)

    def apply(self) -> Reading:
        program = self.streamed.program
        sites = [self._site(index, origin) for index, origin in enumerate(self.streamed.origins)]
        return dataclasses.replace(
            self.reading, program=program, sites=sites, tensors=self.tensors, merged=self.merged, pins=self.pins
        )

    def _site(self, index: int, origin: Origin) -> Site:
        op = self.streamed.program.ops[index]
        if origin.kind == "receive":
            self.tensors[op.outputs[0]] = self.tensors[op.inputs[0]]
            return Site()
        site, card = self.reading.sites[origin.of], self.reading.program.cards[self.reading.program.ops[origin.of].card]
        host, inputs = surgery.host_of(card), [self.tensors[tensor] for tensor in op.inputs]
        if origin.kind == "same":
            return self._loop(index, site, card) if index in self.streamed.bodies else site
        if origin.kind == "moved":
            if site.op is not None:
                self.to_host(site.op, card)
            return site
        if origin.kind == "update":
            return self._update(index, site.op, card)
        if origin.kind == "assign":
            is_resource = inputs[0].dtype == tf.resource
            made = self.new(
                "AssignVariableOp" if is_resource else "Assign",
                site.op,
                host,
                inputs,
                **{"dtype" if is_resource else "T": inputs[1].dtype},
            )
            for waiting in site.op._control_outputs:
                if waiting not in self.added:
                    surgery.add_edge(made, waiting)
            return Site(made)
        if origin.kind == "read":
            variable = inputs[0].op
            is_resource = variable.type == "VarHandleOp"
            attrs = {"dtype" if is_resource else "T": variable.get_attr("dtype")}
            made = self.new(
                "ReadVariableOp" if is_resource else "Identity", site.op, host, inputs, site.op.control_inputs, **attrs
            )
        else:
            made = self.new("Identity", inputs[0].op, host, inputs, T=inputs[0].dtype)
            surgery.protect(made)
            if origin.kind == "returns":
                self.graph.outputs[origin.position] = made.outputs[0]
            else:
                reader, position = site.slots[origin.position] if site.slots else (site.op, origin.position)
                surgery.set_input(reader, position, made.outputs[0])
                self.merged.pop((reader, position), None)
        self.tensors[op.outputs[0]] = made.outputs[0]
        return Site(made)

    def _loop(self, index: int, site: Site, card: str) -> Site:
        assert site.body is not None
        program = self.streamed.program
        op, old = program.ops[index], self.reading.program.ops[self.streamed.origins[index].of]
        ends = zip(
            (*(enter for enter, _ in site.slots), *site.exits),
            op.inputs + op.outputs,
            old.inputs + old.outputs,
            strict=False,
        )
        for end, new, was in ends:
            if program.tensors[new].card != self.reading.program.tensors[was].card:
                self.to_host(end, card)
        inner = _Mover(site.body, self.streamed.bodies[index], self.placer)
        with surgery.editing(site.body.graph):
            body = inner.apply()
        self.moved |= inner.moved
        return site._replace(body=body)

    def _update(self, index: int, writer: Any, card: str) -> Site:
        """The writer itself stays on the card, and changes scratch variables that hold the loaded values."""
        program = self.streamed.program
        op = program.ops[index]
        slots, entries, results = [], [], []
        for position, tensor in enumerate(op.inputs):
            source = program.ops[program.tensors[tensor].op].inputs
            if not (source and self.streamed.origins[program.tensors[source[0]].op][:1] == ("read",)):
                slots.append((writer, position))
                continue
            value = self.tensors[tensor]
            shape = tf.AttrValue(shape=writer.inputs[position].op.node_def.attr["shape"].shape)
            if writer.inputs[position].dtype == tf.resource:
                name = tf.AttrValue(s=anonymous_name().encode())  # Such a variable lives as long as its handle.
                start = self.new("VarHandleOp", writer, card, [], dtype=value.dtype, shape=shape, shared_name=name)
                fill = self.new("AssignVariableOp", writer, card, [start.outputs[0], value], dtype=value.dtype)
                surgery.add_edge(fill, writer)
                scratch, finish, attrs = start.outputs[0], "ReadVariableOp", {"dtype": value.dtype}
            else:
                name = tf.AttrValue(s=f"{writer.name}:{position}".encode())
                start = self.new("TemporaryVariable", writer, card, [], dtype=value.dtype, shape=shape, var_name=name)
                fill = self.new("Assign", writer, card, [start.outputs[0], value], T=value.dtype)
                scratch, finish, attrs = (
                    fill.outputs[0],
                    "DestroyTemporaryVariable",
                    {"T": value.dtype, "var_name": name},
                )
            surgery.set_input(writer, position, scratch)
            results.append(self.new(finish, writer, card, [scratch], [writer], **attrs))
            slots.append((fill, 1))
            entries.append(start)
        surgery.leave_group(writer)
        surgery.set_device(writer, card)
        for tensor, result in zip(op.outputs, results, strict=True):
            self.tensors[tensor] = result.outputs[0]
        return Site(writer, tuple(slots), tuple(entries), tuple(results))
