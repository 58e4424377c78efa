"""Reduces each layer's gradient of a shared bias before they are added up. The sum would tie them together."""

from __future__ import annotations

from collections.abc import Collection

from mtflms.graph.draft import Draft
from mtflms.graph.nodes import Node, reached_from
from mtflms.graph.op_types import RESHAPES, is_product

_LINEAR = RESHAPES | {"Identity", "Transpose", "Sum", "UnsortedSegmentSum", "Cast"}


def distribute(draft: Draft, transients: Collection[str]) -> None:
    def products(tensor: str) -> set[str]:
        behind = reached_from([tensor], lambda own: [t for t in draft.maker(own).inputs if t in transients])
        return {own for own in behind if is_product(draft.maker(own).op)}

    def is_passed_on(tensor: str) -> bool:
        return tensor in transients and len(draft.readers[tensor]) == 1 and draft.may_skip(draft.maker(tensor))

    def loses_nothing(node: Node) -> bool:
        given, made = (draft.spec(tensor).dtype for tensor in (node.inputs[0], node.output()))
        return given.is_floating and made.is_floating and (made == given or made.size > given.size)

    def terms_of(tensor: str) -> list[list[Node]]:
        """The ops from each term's own up to the tensor."""
        node = draft.maker(tensor)
        if is_passed_on(tensor) and node.op in _LINEAR and loses_nothing(node):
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
