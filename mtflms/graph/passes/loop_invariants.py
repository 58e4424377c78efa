"""Stops a loop from carrying what it never changes.

A `While` passes each tensor that its body reads from one iteration to the next. As a constant of the loop, a weight
is counted once, and can be loaded from the host for each use.
"""

from __future__ import annotations

from mtflms.graph.control_flow import is_loop_merge, is_loop_switch, split_into_frames
from mtflms.graph.nodes import SCOPE, Node, Nodes, identity, producer, rewired
from mtflms.graph.step import Step


def hoist(step: Step) -> Step:
    nodes, instead = dict(step.nodes), {}
    for loop in split_into_frames(step.nodes).loops:
        switches = [step.nodes[name] for name in loop.names if is_loop_switch(step.nodes, step.nodes[name])]
        merges = {switch.name: step.nodes[producer(switch.inputs[0])] for switch in switches}
        idle = [switch for switch in switches if _passes_on(step.nodes, switch, merges[switch.name])]
        counter = min(
            (own for own in switches if own not in idle), key=lambda own: not own.dtype().is_integer, default=None
        )
        if counter is None or counter.op != "Switch" or not idle:
            continue
        exits = {producer(step.nodes[name].inputs[0]): step.nodes[name] for name in loop.exits}
        again, done = (f"{SCOPE}/{loop.name}/{word}" for word in ("again", "done"))
        nodes[again] = identity(again, counter.output(1), counter.dtype(), counter.device)
        nodes[done] = Node(done, "Exit", (counter.output(0),), (), counter.device).with_attrs(T=counter.dtype())
        done = exits[counter.name].name if counter.name in exits else done
        for switch in idle:
            merge, dtype = merges[switch.name], switch.dtype()
            enter = step.nodes[producer(merge.inputs[0])]
            nodes[enter.name] = enter.with_attrs(is_constant=True)
            nodes[merge.name] = identity(merge.name, enter.output(), dtype, merge.device, [merges[counter.name].name])
            nodes[switch.name] = Node(switch.name, "NoOp", (), (counter.name, *switch.after), switch.device)
            inside = identity(f"{SCOPE}/{switch.name}", enter.output(), dtype, switch.device, [again])
            nodes[inside.name], instead[switch.output(1)] = inside, inside.output()
            if end := exits.get(switch.name):
                nodes[end.name] = identity(end.name, enter.inputs[0], dtype, end.device, [done])
    return step.with_nodes(rewired(nodes, instead)) if instead else step


def _passes_on(nodes: Nodes, switch: Node, merge: Node) -> bool:
    """Whether the next iteration gets this one's value, and waits for nothing that the others' next values do not."""
    if switch.op != "Switch" or merge.after or not is_loop_merge(nodes, merge):
        return False
    following = nodes[producer(merge.inputs[1])]
    others = (own for own in nodes.values() if own.op == "NextIteration" and own is not following)
    tensor = following.inputs[0]
    while (node := nodes[producer(tensor)]).op == "Identity":
        if any(not name.startswith("Func/") for name in node.after):
            return False
        tensor = node.inputs[0]
    return tensor == switch.output(1) and (not following.after or any(own.after == following.after for own in others))
