"""Takes out the control edges from plain arithmetic that order no effect. They keep other passes from changing it.

Grappler leaves one where it has worked out a tensor's shape, or has folded a constant away inside a loop or a branch.
And `minimize` has each gradient wait for its siblings, lest an update overtake one. A plan sees to that itself, so a
step without them needs one. See Note [Updates in place].
"""

from __future__ import annotations

from mtflms.graph.control_flow import Condition, is_a_pivot
from mtflms.graph.draft import LEAST_ELEMENTS, Draft, Shaped
from mtflms.graph.nodes import Node, producer


def without(draft: Draft) -> Shaped:
    step = draft.step

    def is_large(node: Node) -> bool:
        return draft.may_change(node) and max(map(draft.elements, (*node.inputs, node.output()))) >= LEAST_ELEMENTS

    def condition_of_inputs(node: Node) -> Condition:
        return frozenset[tuple[str, int]]().union(*map(step.conditions.of_tensor, node.inputs))

    def may_be_idle(node: Node, awaited: Node) -> bool:
        """An edge from a constant or a pivot is only there to give a condition, which the inputs may give too."""
        gives_a_condition = awaited.op == "Const" or is_a_pivot(step.nodes, awaited)
        return is_large(awaited) or (
            gives_a_condition and is_large(node) and step.conditions.of_node(awaited.name) <= condition_of_inputs(node)
        )

    waiting = (
        node
        for node in step.running.values()
        if node.op in ("Const", "NoOp") or (node.inputs and "Merge" not in node.op)
    )
    ties = {
        node.name: own
        for node in waiting
        if (own := [name for name in node.after if step.readers[name] and may_be_idle(node, step.nodes[name])])
    }
    if not ties:
        return draft.shaped
    effects, conditions = step.effects, step.conditions
    loop_of = {name: loop for loop in step.top.loops for name in loop.names}
    # The first small node in each loop and branch, for a node with no input to wait for instead.
    anchors: dict[tuple[object, Condition], tuple[str, ...]] = {(None, frozenset()): ()}
    nodes = dict(step.nodes)
    for name, node in step.running.items():
        own_effects = 0
        for tensor in node.inputs if name in ties else ():
            own_effects |= effects[producer(tensor)]
        for other in (other for other in ties.get(name, ()) if not effects[other] & ~own_effects):
            is_implied = node.inputs and conditions.of_node(other) <= condition_of_inputs(node)
            instead = () if is_implied else anchors.get((loop_of.get(other), conditions.of_node(other)))
            if instead is not None:
                after = tuple(own for own in nodes[name].after if own != other)
                nodes[name] = nodes[name]._replace(after=after).waiting_for(*instead)
        if node.op == "Identity" and not effects.get(name, 1) and not is_large(node):
            anchors.setdefault((loop_of.get(name), conditions.of_node(name)), (name,))
    looser = step.with_nodes(nodes)
    is_changed = any(nodes[name] is not step.nodes[name] for name in ties)
    is_whole = all(node.op == "NoOp" for name, node in step.running.items() if name not in looser.running)
    return Shaped(looser, draft.specs) if is_changed and is_whole else draft.shaped
