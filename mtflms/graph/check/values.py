"""Checks that each op of the step is still there, runs under the same condition, and reads the same values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorflow.python.eager.context import anonymous_name

from mtflms.graph.control_flow import Conditions
from mtflms.graph.kernels import holds_state
from mtflms.graph.nodes import Node, Nodes, port, producer
from mtflms.graph.op_types import (
    ASSIGNS,
    STOPS_COPYING,
    TAKES_ROOM,
    TO_CARD,
    TO_HOST,
    WRITES_OVER,
    is_pure,
    written_inputs,
)
from mtflms.graph.placer import host_of
from mtflms.graph.step import Step
from mtflms.planner.bound_check import BrokenPlanError

COPIES = (TO_HOST, TO_CARD, "DeepCopy")
_PASS_ON = (*COPIES, "Identity", "ReadVariableOp", "DestroyTemporaryVariable")


class Match(NamedTuple):
    """How the final graph stands to the step.

    Attributes:
        value: For each new node, the step's tensor that its first output equals. A variable stands for its contents.
        fills: For each writer and position, the node that fills the scratch copy which it changes there.
        stores: For each writer and position, the node that assigns that copy to the variable.
        write_backs: The nodes that assign a variable its own value.
    """

    value: dict[str, str]
    fills: dict[tuple[str, int], str]
    stores: dict[tuple[str, int], str]
    write_backs: list[str]


def require_all_run(step: Step, later: Step, matters: Callable[[str], bool]) -> None:
    """Raises BrokenPlanError if an op of a type that matters has been lost on the way from one step to the other."""
    if lost := next((n for n, node in step.running.items() if n not in later.running and matters(node.op)), None):
        raise BrokenPlanError(f"{lost} would not run")


def with_plain_assignments(step: Step, final: Step) -> Step:
    """An assignment to all of a variable, written as one to a slice, is the same to all that the check is about."""

    def plain(node: Node) -> Node:
        masks = [node.attrs[f"{own}_mask"].i for own in ("ellipsis", "new_axis", "shrink_axis")]
        original, bounds = step.nodes[node.name], final.nodes[producer(node.inputs[1])].attrs["value"].tensor
        is_whole = masks == [1, 0, 0] and [dim.size for dim in bounds.tensor_shape.dim] == [1]
        return original._replace(inputs=node.inputs[::4], after=node.after, device=node.device) if is_whole else node

    assigns = {name for name, node in step.nodes.items() if node.op == "AssignVariableOp"}
    nodes = {
        name: plain(own) if name in assigns and own.op == WRITES_OVER else own for name, own in final.nodes.items()
    }
    return dataclasses.replace(final, nodes=nodes)


def match(step: Step, final: Step, repeats: Mapping[str, str]) -> Match:
    """Raises BrokenPlanError."""
    old, new = step.nodes, final.nodes
    if (step.targets, step.results, step.extras) != (final.targets, final.results, final.extras):
        raise BrokenPlanError("the step would return something else")
    require_all_run(step, final, lambda op_type: not is_pure(op_type))
    found = Match({}, {}, {}, [])
    added = [node for name, node in new.items() if name not in old and name not in repeats and node.op in ASSIGNS]
    fill_of = {producer(node.inputs[0]): node for node in added}
    changed: dict[str, tuple[str, int]] = {}  # For a scratch variable, who changes it.
    for name, node in new.items():
        for position in written_inputs(node.op) if name in old else ():
            if scratch := _scratch_behind(new, old, node.inputs[position]):
                changed[scratch], found.fills[name, position] = (name, position), fill_of[scratch].name
    assigns = [n for n in added if not _scratch_behind(new, old, n.inputs[0])]
    for node in assigns:
        if scratch := _scratch_behind(new, old, node.inputs[1]):
            found.stores[key := changed[scratch]] = node.name
            if key[1] == 0 and node.op == "Assign":  # Its output is the variable, as the writer's was.
                found.value[node.name] = f"{key[0]}:0"
        else:
            found.write_backs.append(node.name)

    def value(tensor: str) -> str:
        name = producer(tensor)
        if (name, 0) in found.fills:
            raise BrokenPlanError(f"the output of {name} would be a copy, and not its variable")
        if name in old:
            return tensor
        if name in repeats:
            return f"{repeats[name]}:{port(tensor)}"
        if name not in found.value:
            node = new[name]
            source = fill_of[name].inputs[1] if _is_scratch(node) and name in fill_of else (*node.inputs, "")[0]
            if not source or not (_is_scratch(node) or node.op in (*_PASS_ON, *ASSIGNS)):
                raise BrokenPlanError(f"{name} makes a value that the step does not have")
            found.value[name] = value(source)
        return found.value[name]

    was, now = Conditions(old), Conditions(new)
    for name, node in new.items():
        if original := old.get(repeats.get(name, name)):
            _require_alike(node, original, tuple(map(value, node.inputs)))
            # What reads only a loop's constants may come to wait for its body, if all that needs it is in that body.
            gained = was.of_node(original.name) ^ now.of_node(name)
            if any(
                not is_pure(node.op) or node.op == "LoopCond" or new[producer(own)].op != "LoopCond"
                for own, _ in gained
            ):
                raise BrokenPlanError(f"{name} would run under another condition")
        elif not is_pure(node.op) and node.op not in (TAKES_ROOM, STOPS_COPYING):
            value(node.output())
    for node in assigns:
        if value(node.inputs[1]) != value(node.inputs[0]):
            raise BrokenPlanError(f"{node.name} would assign a value that the step does not")
    for key in found.fills:
        if key not in found.stores or now.of_node(found.stores[key]) != was.of_node(key[0]):
            raise BrokenPlanError(f"what {key[0]} computes would not be stored")
    return found


def _require_alike(node: Node, original: Node, values: tuple[str, ...]) -> None:
    is_assigned_again = node.op == "AssignVariableOp" and original.name in node.after  # `order` sees to other writers.
    if node.name != original.name and not (is_pure(node.op) or is_assigned_again):
        raise BrokenPlanError(f"{original.name} may give another value when it runs again")
    attrs = (name for name in {*original.attrs, *node.attrs} if name[0] != "_" and name != "parallel_iterations")
    is_same = all(
        node.attrs[name] is original.attrs[name] or node.attrs[name] == original.attrs[name] for name in attrs
    )
    if node.op != original.op or not is_same:
        raise BrokenPlanError(f"{node.name} would compute something else")
    if node.name == original.name and node.device not in (original.device, host_of(original.device)):
        raise BrokenPlanError(f"{node.name} would be on another device")
    if values != original.inputs:
        raise BrokenPlanError(f"{node.name} would read another value")
    if node.after and not original.after and holds_state(original):
        raise BrokenPlanError(f"{node.name} would no longer be shared with the session's other runs")
    if missing := set(original.after).difference(node.after):
        raise BrokenPlanError(f"{node.name} would no longer wait for {min(missing)}")


def _is_scratch(node: Node) -> bool:
    return node.op == "TemporaryVariable" or node.attrs["shared_name"].s.decode() == anonymous_name()


def _scratch_behind(new: Nodes, old: Nodes, tensor: str) -> str:
    """The scratch variable that a tensor shows or is a copy of, if any. An assignment shows what it assigns to."""
    while (name := producer(tensor)) not in old and new[name].inputs:
        tensor = new[name].inputs[0]
    return name if name not in old and _is_scratch(new[name]) else ""
