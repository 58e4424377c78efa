"""Undoes what ties a transient to other layers without need: an idle control edge, or a sum that comes too early."""

from __future__ import annotations

from collections.abc import Collection

from mtflms.graph.control_flow import Conditions, masks_behind
from mtflms.graph.draft import LEAST_ELEMENTS, Draft, Shaped
from mtflms.graph.nodes import Node, producer, reached_from
from mtflms.graph.op_types import RESHAPES, VARIABLES, is_product, is_pure

_LINEAR = RESHAPES | {"Identity", "Transpose", "Sum", "UnsortedSegmentSum", "Cast"}
_ONLY_READ = (*VARIABLES, "ReadVariableOp", "ResourceGather", "Random", "TruncatedNormal")


def without_idle_edges(draft: Draft) -> Shaped:
    """`minimize` has each gradient wait for its siblings, lest an update overtake one. A plan sees to that itself."""
    step = draft.step

    def is_large(node: Node) -> bool:
        return draft.may_change(node) and max(map(draft.elements, (*node.inputs, node.output()))) >= LEAST_ELEMENTS

    ties = {
        n.name: own
        for n in step.running.values()
        if n.inputs and (own := [a for a in n.after if is_large(step.nodes[a])])
    }
    if not ties:
        return draft.shaped
    acting = [name for name, node in step.running.items() if not (is_pure(node.op) or node.op.startswith(_ONLY_READ))]
    effects, conditions = masks_behind(step.running, draft.top, acting), Conditions(step.nodes)
    nodes = dict(step.nodes)
    for name, awaited in ties.items():
        node, own_effects = nodes[name], 0
        for tensor in node.inputs:
            own_effects |= effects[producer(tensor)]
        own_condition = frozenset[tuple[str, int]]().union(*map(conditions.of_tensor, node.inputs))
        idle = {a for a in awaited if not effects[a] & ~own_effects and conditions.of_node(a) <= own_condition}
        if not node.op.endswith("Merge"):
            nodes[name] = node._replace(after=tuple(other for other in node.after if other not in idle))
    return Shaped(step.with_nodes(nodes), draft.specs)


def distribute(draft: Draft, transients: Collection[str]) -> None:
    """A shared bias's gradient is a sum over all layers, which is then reduced. Each layer's is reduced first."""

    def products(tensor: str) -> set[str]:
        behind = reached_from([tensor], lambda own: [t for t in draft.maker(own).inputs if t in transients])
        return {own for own in behind if is_product(draft.maker(own).op)}

    def is_passed_on(tensor: str) -> bool:
        return tensor in transients and len(draft.readers[tensor]) == 1 and draft.may_skip(draft.maker(tensor))

    def terms_of(tensor: str) -> list[list[Node]]:
        """The ops from each term's own up to the tensor."""
        node = draft.maker(tensor)
        if is_passed_on(tensor) and node.op in _LINEAR and draft.spec(node.inputs[0]).dtype.is_floating:
            return [[*way, node] for way in terms_of(node.inputs[0])]
        if is_passed_on(tensor) and node.op in ("Add", "AddV2", "AddN"):
            each = [products(own) for own in node.inputs if draft.shape(own) == draft.shape(tensor)]
            if len(each) == len(node.inputs) and all(each) and len(set[str]().union(*each)) == sum(map(len, each)):
                return [way for own in node.inputs for way in terms_of(own)]
        return [[node]] if tensor == node.output() else [[]]

    for end in draft.each("Sum", "UnsortedSegmentSum"):
        is_an_end = end.output() not in transients and end.inputs[0] in transients and not end.after
        if is_an_end and len(ways := terms_of(end.inputs[0])) > 1 and all(ways):
            totals = []
            for term, *way in ways:
                draft.at(term)
                total = term.output()
                for node in (*way, end):
                    total = draft.like(node, [total, *node.inputs[1:]], [draft.shape(node.output())]).output()
                totals.append(total)
            draft.at(end)
            draft.replace(end.output(), draft.add("AddN", totals, draft.shape(end.output())))
