"""Applies checked Edits to the graph that was read."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from mtflms.graph import surgery, walk
from mtflms.graph.op_facts import TO_CARD, TO_HOST
from mtflms.graph.reader import Reading
from mtflms.graph.rehoming import rehome_variables
from mtflms.planner.edits import Edits, NewOp
from mtflms.planner.program import HOST

_COPIES = {"to_host": TO_HOST, "to_card": TO_CARD}


@dataclass
class Applied:
    """What the rewrite added, for the check of what really ran.

    Attributes:
        added: The copies and the repeats, each with the prefix of its loop's body, if that is a function.
        edges: The control edges, as (first, then).
        chains: The names of the ops that the edges put in a row, for each card and loop.
    """

    added: dict[Any, str] = field(default_factory=dict)
    edges: set[tuple[Any, Any]] = field(default_factory=set)
    chains: list[list[str]] = field(default_factory=list)


def drop_unread_ops(reading: Reading) -> None:
    """It replaces control edges, so it comes before anything adds one. See Note [Unread ops]."""
    with surgery.editing(reading.graph):
        for op, controls in reading.controls.items():
            surgery.set_control_inputs(op, controls)


def apply_edits(reading: Reading, edits: Edits, applied: Applied | None = None, prefix: str = "") -> Applied:
    applied = applied or Applied()
    with surgery.editing(reading.graph):
        sites = rehome_variables(reading, (op for chain in edits.chains.values() for op in chain[:-1]))
        _Rewriter(replace(reading, sites=sites), applied, prefix).apply(edits)
    return applied


class _Rewriter:
    def __init__(self, reading: Reading, applied: Applied, prefix: str) -> None:
        self.reading, self.applied, self.prefix = reading, applied, prefix
        self.program = reading.program
        self.tensors = list(reading.tensors)
        self.ops = [site.op for site in reading.sites]

    def apply(self, edits: Edits) -> None:
        reading, sites = self.reading, self.reading.sites
        for op, card in reading.pins.items():
            surgery.set_device(op, self.program.cards[card])
        for (op, position), tensor in reading.merged.items():
            surgery.set_input(op, position, tensor)
        for new in edits.new_ops:
            self._add(new)
        for (index, position), tensor in edits.inputs.items():
            op, at = sites[index].slots[position] if sites[index].slots else (sites[index].op, position)
            surgery.set_input(op, at, self.tensors[tensor])
        for first, then in edits.edges:
            for before in self._exits(first):
                for after in (sites[then].entries if then < len(sites) else ()) or (self.ops[then],):
                    self._add_edge(before, after)
        for chain in edits.chains.values():
            self.applied.chains.append([self.prefix + self.ops[op].name for op in chain if self.ops[op]])
        for index, inside in edits.bodies.items():
            site = sites[index]
            assert site.body is not None
            apply_edits(site.body, inside, self.applied, self.prefix + site.body_prefix)
            # Iterations that overlap would each hold a microbatch's activations.
            for op in [enter for enter, _ in site.slots] or [site.op]:
                surgery.run_one_iteration_at_a_time(op)
            if site.op is not None:
                surgery.replace_body(site.op, site.body.graph)

    def _add_edge(self, first: Any, then: Any) -> None:
        """See Note [Grappler]."""
        for op in (first, then):
            # Adding zeros is how Mesh TF broadcasts, and Grappler sees to it that they are never made.
            if op.type != "Fill":
                surgery.protect(op)
        if first not in walk.inputs_of(then):
            surgery.add_edge(first, then)
            self.applied.edges.add((first, then))

    @functools.cached_property
    def _body_start(self) -> list[Any]:
        """In a loop of frames, an op that runs once in each iteration, for what reads only invariants to wait for.

        On the host, too, something must: a device that receives nothing in a loop runs its part of it only once.
        """
        switches = [op for op in self.ops if op and op.type == "Switch" and op.inputs[1].op.type == "LoopCond"]
        if not switches:
            return []
        counter = min(switches, key=lambda op: op.outputs[1].shape.num_elements() or math.inf)
        node = surgery.node_of("Identity", "iteration", counter.device, T=counter.outputs[1].dtype)
        return [surgery.new_op(self.reading.graph, node, [counter.outputs[1]], [], counter)]

    def _exits(self, first: int) -> tuple[Any, ...]:
        sites = self.reading.sites
        return (sites[first].exits if first < len(sites) else ()) or (self.ops[first],)

    def _add(self, new: NewOp) -> None:
        inputs = [self.tensors[tensor] for tensor in new.inputs]
        device = self.program.cards[new.card] if new.card != HOST else surgery.host_of(inputs[0].device)
        like = inputs[0].op if inputs else None
        after: list[Any] = []
        if new.kind == "to_card" and inputs[0].op.type in (*walk.ENTERS, "Placeholder"):
            # TensorFlow moves a loop's Enter to the device of its only reader, which would load it for the whole loop.
            stop = surgery.node_of("Identity", "on_host", surgery.host_of(device), T=inputs[0].dtype)
            after = self._body_start
            inputs = surgery.new_op(self.reading.graph, stop, inputs, after, like).outputs
            surgery.protect(inputs[0].op)
        if new.kind == "repeat":
            like = self.ops[new.of]
            node = surgery.copy_of(like, f"again/{like.name}", device)
            after = [op for op in like.control_inputs if (op, like) not in self.applied.edges]
        elif new.kind == "barrier":
            node = surgery.node_of("NoOp", "barrier", device)
        else:
            node = surgery.node_of(
                _COPIES[new.kind], f"{new.kind}/{self._origin(inputs[0])}", device, T=inputs[0].dtype
            )
        counts = new.kind in _COPIES or (new.kind == "repeat" and not self.program.is_view[new.of])
        if new.kind in _COPIES:
            node.attr[surgery.PROTECTION].b = True
        op = surgery.new_op(self.reading.graph, node, inputs, after, like)
        for tensor, twin in zip(op.outputs, like.outputs if new.kind == "repeat" and like else inputs, strict=False):
            tensor.set_shape(twin.shape)
        for tensor in like.outputs if new.kind == "repeat" and like else ():
            self.reading.graph.prevent_feeding(tensor)  # The repeat would not see what was fed.
        self.ops.append(op)
        self.tensors += op.outputs
        if counts:
            self.applied.added[op] = self.prefix

    @staticmethod
    def _origin(tensor: Any) -> str:
        return tensor.op.name.removeprefix(f"{surgery.SCOPE}/to_host/").removeprefix(f"{surgery.SCOPE}/")
