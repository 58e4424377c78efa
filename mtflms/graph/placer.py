"""Puts each node where TensorFlow's placer would: by requests, kernels, types and colocation groups."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.findings import gin_flag
from mtflms.graph.kernels import gpu_kernel, shared_inputs
from mtflms.graph.nodes import Node, producer
from mtflms.graph.op_types import BRANCHES, runs_a_function
from mtflms.graph.step import Library, Step, functions_of
from mtflms.planner.program import HOST

_READ_NO_DATA = frozenset({"Shape", "Size", "Rank"})
ONLY_ACCESS = frozenset({"ReadVariableOp", "DisableCopyOnRead", "AssignVariableOp", "VarIsInitializedOp"})
_FIXED, _NO_KERNEL, _ASKED, _CPU_FIRST, _OPEN = range(5)  # Why a group is on its device. The lowest holds.


@functools.lru_cache(maxsize=1024)
def card_named(device: str, cards: tuple[str, ...]) -> int | None:
    """The card that soft placement gives a request for `device`, or None if the request leaves it open."""
    wanted = tf.DeviceSpec.from_string(device)
    if wanted.device_type not in (None, "GPU"):
        return HOST
    if wanted.device_type is None and wanted.job is None and wanted.task is None:
        return None
    specs = [tf.DeviceSpec.from_string(card) for card in cards]
    in_task = [n for n, spec in enumerate(specs) if wanted.job in (None, spec.job) and wanted.task in (None, spec.task)]
    exact = [n for n in in_task if wanted.device_index in (None, specs[n].device_index)]
    return (exact or in_task or [HOST])[0]


@functools.lru_cache(maxsize=1024)
def host_of(device: str, beside: str = "") -> str:
    """The CPU of the task that `device` is in, or else of the one that `beside` is in."""
    spec, other = map(tf.DeviceSpec.from_string, (device, beside))
    index = (spec.device_type == "CPU" and spec.device_index) or 0
    if spec.job in (None, other.job) and spec.task in (None, other.task):
        spec = other
    return spec.replace(device_type="CPU", device_index=index).to_string()


class Groups:
    """The nodes that share a device, because they ask to or because a ref or a handle runs between them.

    A Saver may ask for the CPU for its reads and assignments, which in stock takes the variables there, and their
    updates too. With `frees_variables`, such ops follow their variable.
    """

    def __init__(self, cards: tuple[str, ...], frees_variables: bool = False) -> None:
        self._cards, self._followers = cards, ONLY_ACCESS if frees_variables else frozenset()
        self._first = cards[0] if cards else host_of("")
        self._parent: dict[str, str] = {}
        self._absent: dict[str, str] = {}
        self._choice: dict[str, tuple[int, str, Node]] = {}  # For each leader: the reason, the device and who gave it.

    def add(self, nodes: Collection[Node], library: Library) -> None:
        for node in nodes:
            self._parent[node.name], self._choice[node.name] = node.name, self._own_choice(node)
        for node in nodes:
            partners = node.partners
            if not runs_a_function(node.op):
                partners += [producer(node.inputs[position]) for position in sorted(shared_inputs(node))]
            # A group may be named for a node that no fetch needs.
            for partner in [
                own if own in self._parent else self._absent.setdefault(own, node.name) for own in partners
            ]:
                if not (_is_fed_value(node) or _is_fed_value(self._choice[self._leader(partner)][2])):
                    self._join(partner, node.name)
            for tensor, user in _users_inside(node, library):
                self._offer(self._leader(producer(tensor)), self._own_choice(user))

    def fix(self, node: Node, device: str = "") -> None:
        """From now on nothing moves it, from `device` or else from where it would be now."""
        leader = self._leader(node.name)
        _, chosen, culprit = self._choice[leader]
        self._offer(leader, (_FIXED, device or chosen or self._first, node if device else culprit))

    def device_of(self, name: str) -> str:
        """It is empty while nothing decides it."""
        return self._choice[self._leader(name)][1]

    def settle(self, node: Node, device: str) -> None:
        """Gives an open group its device."""
        self._offer(self._leader(node.name), (_ASKED, device or self._first, node))

    def culprits(self, names: Iterable[str]) -> dict[str, Node]:
        choices = ((name, self._choice[self._leader(name)]) for name in names)
        return {name: culprit for name, (_, device, culprit) in choices if "CPU" in device}

    def _own_choice(self, node: Node) -> tuple[int, str, Node]:
        card = card_named(node.device, self._cards) if node.device else None
        kernel = gpu_kernel(node) if self._cards else None
        if node.op == "Placeholder":
            return _FIXED, host_of(self._first) if _is_fed_value(node) else node.device or host_of(self._first), node
        if kernel is None:
            return _NO_KERNEL, self._host(node), node
        if card is not None and not (card == HOST and node.op in self._followers):
            return _ASKED, self._host(node) if card == HOST else self._cards[card], node
        return (_CPU_FIRST, self._host(node), node) if kernel.is_second_choice else (_OPEN, "", node)

    def _host(self, node: Node) -> str:
        return host_of(node.device, self._first)

    def _leader(self, name: str) -> str:
        parent = self._parent
        while (above := parent[name]) != name:
            parent[name] = parent[above]
            name = above
        return name

    def _join(self, one: str, other: str) -> None:
        leader, led = self._leader(one), self._leader(other)
        if leader != led:
            self._parent[led] = leader
            self._offer(leader, self._choice.pop(led))

    def _offer(self, leader: str, choice: tuple[int, str, Node]) -> None:
        own = self._choice[leader]
        if choice[0] == _NO_KERNEL and own[0] == _ASKED:  # It stays in the task that was asked for.
            choice = (choice[0], host_of(own[1]), choice[2])
        if choice[0] < own[0]:
            self._choice[leader] = choice


def _is_fed_value(node: Node) -> bool:
    """It comes from the host, whatever it asks for, and takes nothing there with it."""
    return node.op == "Placeholder" and node.dtype("dtype") != tf.resource


def _users_inside(call: Node, library: Library) -> Iterable[tuple[str, Node]]:
    """The handles that go into a function, each with the ops that use it there."""
    for name in functions_of(call, library) if runs_a_function(call.op) else ():
        arguments = zip(library[name].signature.input_arg, call.inputs[call.op in BRANCHES :], strict=False)
        handles = {f"{argument.name}:0": given for argument, given in arguments if argument.type == tf.resource}
        for node in map(Node.of, library[name].node_def if handles else ()):
            uses = _users_inside(node, library) if runs_a_function(node.op) else ((own, node) for own in node.inputs)
            yield from ((handles[tensor], user) for tensor, user in uses if tensor in handles)


def place(step: Step, cards: tuple[str, ...], choose: Callable[[Node, Groups], str] | None) -> Step:
    """Gives each node its whole device. A variable's own is fixed.

    `choose` has the say where nothing else has, and may answer '' for the first card. With None, TensorFlow has it.
    """
    nodes, groups = step.nodes, Groups(cards)
    groups.add(nodes.values(), {})
    variables = [nodes[name] for name in step.variables if name in nodes]
    for node in variables:
        groups.fix(node, node.device)
    if stray := next((node for node in variables if groups.device_of(node.name) != node.device), None):
        raise ConfigError(
            f"One op of this run needs {stray.name} beside a variable that the step's plan keeps on another device.",
            f"Keep all variables on the card: {gin_flag('SwapConfig.offload_state', False)}",
        )
    for node in nodes.values() if choose else ():
        if node.op in _READ_NO_DATA:
            groups.settle(node, groups.device_of(producer(node.inputs[0])))
        elif choose and node.op != "Const" and not groups.device_of(node.name):
            groups.settle(node, choose(node, groups))
    for node in nodes.values() if choose else ():  # A constant goes to its readers, if they are all in one place.
        if node.op == "Const":
            places = {groups.device_of(reader.name) for reader in step.readers[node.name]}
            groups.settle(node, places.pop() if len(places) == 1 else "")
    placed = {name: _placed(node, groups.device_of(name)) for name, node in nodes.items()}
    return dataclasses.replace(step, nodes=placed, culprits={**groups.culprits(nodes), **step.culprits})


def _placed(node: Node, device: str) -> Node:
    return (node.with_attrs(_class=None) if "_class" in node.attrs else node)._replace(device=device)


def with_optionals_beside_their_lists(step: Step) -> Step:
    """TensorFlow would wrap a branch's tensors on the host, and copy each back into the loop's list on the card."""
    nodes = dict(step.nodes)
    for members in ([step.nodes[name] for name in stack.members] for stack in step.stacks if stack.is_movable):
        if len(cards := {node.device for node in members if "GPU" in node.device}) == 1:
            optionals = (node for node in members if node.op.startswith("Optional") and gpu_kernel(node))
            nodes |= {node.name: node._replace(device=min(cards)) for node in optionals}
    return dataclasses.replace(step, nodes=nodes) if step.stacks else step


def with_variables_on_host(step: Step, names: Collection[str]) -> Step:
    """Moves the variables themselves. `place` then moves what has to be beside them."""

    def moved(nodes: Iterable[Node]) -> dict[str, Node]:
        return {own.name: own._replace(device=host_of(own.device)) if own.name in names else own for own in nodes}

    return dataclasses.replace(step, nodes=moved(step.nodes.values()), variables=moved(step.variables.values()))
