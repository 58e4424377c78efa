"""Finds the *transients*: the large tensors that need never exist whole.

Each is far larger than what it is made from, as attention's scores are than the queries and keys, and all that reads it
can take it in slices. So it is made again, a slice at a time, wherever it is needed. A product of a transient is never
one itself, so to make one again takes no more than one layer's work.
"""

from __future__ import annotations

import functools
import itertools

from mtflms.graph.draft import LEAST_ELEMENTS, Draft
from mtflms.graph.op_types import is_product
from mtflms.graph.slicing.cuts import can_be_cut

_GROWTH = 2


def transients(draft: Draft, above: int) -> set[str]:
    """Those of more elements than `above`."""
    is_cuttable = functools.cache(lambda name: can_be_cut(draft, draft.nodes[name]))
    sources: dict[str, int] = {}  # For each, the largest tensor that has to be there for it.
    for node in draft.step.running.values():
        large = [t for t in draft.outputs(node) if draft.elements(t) > above]
        if not large or node.name in draft.awaited or not is_cuttable(node.name):
            continue
        if is_product(node.op) and not sources.keys().isdisjoint(node.inputs):
            continue
        most = max(sources.get(t, 0 if draft.is_a_weight(t) else draft.elements(t)) for t in node.inputs)
        for tensor in large:
            is_read_in_slices = all(is_cuttable(n.name) and n.device == node.device for n in draft.readers[tensor])
            if is_read_in_slices and draft.elements(tensor) >= _GROWTH * most and not draft.is_a_weight(tensor):
                sources[tensor] = most
    return set(sources)


def extent(draft: Draft) -> tuple[int, int]:
    """The elements of the largest activation that stays whole however finely the step is sliced, and of any other."""
    made = (t for node in draft.step.running.values() if "GPU" in node.device for t in draft.outputs(node))
    sizes = {t: size for t in made if (size := draft.elements(t)) >= LEAST_ELEMENTS and not draft.is_a_weight(t)}
    descending = sorted({*sizes.values(), LEAST_ELEMENTS}, reverse=True)
    for size, smaller in itertools.pairwise(descending):
        if not transients(draft, smaller).issuperset(t for t, own in sizes.items() if own > smaller):
            return size, descending[0]
    return LEAST_ELEMENTS, descending[0]
