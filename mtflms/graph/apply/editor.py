"""The nodes of a step while a plan is being applied to them."""

from __future__ import annotations

import functools
import itertools

import tensorflow.compat.v1 as tf

from mtflms.graph.control_flow import is_loop_switch
from mtflms.graph.nodes import SCOPE, Node, constant, identity
from mtflms.graph.passes.transfers import ADOPTS_ITS_INPUT
from mtflms.graph.placer import host_of
from mtflms.graph.read.reader import Site
from mtflms.graph.step import Step
from mtflms.graph.variables import copied_on_read
from mtflms.planner.program import HOST, Program


class Editor:
    """A step's nodes, open to change, and what has been added to them so far.

    Attributes:
        edges: The control edges to add, as (first, then, what `gate` needs for their loop).
        chains: The nodes that they put in a row, for each card and loop. A loop is named by one of its Exits.
        repeats: The original of each node that is made again.
    """

    def __init__(self, step: Step) -> None:
        self.nodes = {**step.variables, **step.nodes}
        self.edges: list[tuple[str, str, tuple[str, ...]]] = []
        self.chains: list[tuple[int, list[str]]] = []
        self.repeats: dict[str, str] = {}
        self._alive: dict[tuple[str, tuple[str, ...]], Node] = {}
        self._iterations: dict[Program, tuple[str, ...]] = {}
        self._reads: dict[Program, dict[int, list[int]]] = {}
        self.copied_on_read = copied_on_read(step.nodes)
        self.stacks = {stack.name: stack for stack in step.stacks}

    def add(self, node: Node) -> Node:
        """Gives it a fresh name in mtflms' scope."""
        wanted = f"{SCOPE}/{node.name}"
        numbered = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1)))
        node = node._replace(name=next(name for name in numbered if name not in self.nodes))
        self.nodes[node.name] = node
        return node

    @functools.cached_property
    def waiting_for(self) -> dict[str, list[str]]:
        """For each node, those that have a control edge from it when this is first asked for."""
        found: dict[str, list[str]] = {}
        for node in self.nodes.values():
            for name in node.after if not node.name.startswith(f"{SCOPE}/home/") else ():
                found.setdefault(name, []).append(node.name)
        return found

    def reads_in(self, program: Program) -> dict[int, list[int]]:
        """The ops that read each resource variable."""
        if program not in self._reads:
            found = self._reads[program] = {}
            for index, op in enumerate(program.ops):
                if op.type == "ReadVariableOp":
                    found.setdefault(program.buffer_of[op.inputs[0]], []).append(index)
        return self._reads[program]

    def gate(self, name: str, device: str, iteration: tuple[str, ...] = ()) -> Node:
        """Adds a node that only waits, and fires even if what it waits for is dead. See Note [Edges from branches].

        In a loop, `iteration` is a node that runs once in each.
        """
        if (device, iteration) not in self._alive:
            self._alive[device, iteration] = self.add(constant("alive", 0, tf.int32, device).waiting_for(*iteration))
        alive = self._alive[device, iteration].output()
        return self.add(Node(name, "Merge", (alive,), (), device).with_attrs(T=tf.int32, N=1))

    def iteration(self, program: Program) -> tuple[str, ...]:
        """In a loop, a node that runs once in each iteration, for what reads only the loop's constants to wait for.

        On the host, too, something must: a device that receives nothing in a loop runs its part of it only once.
        """
        if program not in self._iterations:
            nodes, tensors = self.nodes, program.tensors
            switches = [op for op in program.ops if op.type == "Switch" and is_loop_switch(nodes, nodes[op.name])]
            switches.sort(key=lambda op: (op.stack, op.card == HOST, tensors[op.outputs[1]].bytes))
            self._iterations[program] = tuple(
                self.add(identity("iteration", counter.output(1), counter.dtype(), counter.device)).name
                for counter in (nodes[op.name] for op in switches[:1])
            )
        return self._iterations[program]

    def connect(self, first: Site, then: Site, program: Program) -> None:
        """Makes one op of `program` wait for another, whichever branch either is in."""
        ends, starts = first.exits or (first.node,), then.entries or (then.node,)
        self.edges += [(end, start, self.iteration(program)) for end in ends for start in starts]

    def set_input(self, name: str, position: int, tensor: str) -> None:
        node = self.nodes[name]
        self.nodes[name] = node._replace(inputs=(*node.inputs[:position], tensor, *node.inputs[position + 1 :]))

    def to_host(self, name: str) -> None:
        """An Assign there must copy its value, so that the variable keeps its pinned buffer."""
        node = self.nodes[name].with_attrs(**{ADOPTS_ITS_INPUT: None})
        self.nodes[name] = node._replace(device=host_of(node.device))
