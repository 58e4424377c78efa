"""Orders the axes of large tensors as their einsums want them, so that nothing transposes them on the way.

Tensors of one size that elementwise ops, transposes and reshapes join form a *family*. Each is a permutation of the
same axes, and the arithmetic between them works in any order. So a family takes the order for which the ops around it
copy the least. What that leaves to transpose is smaller, and is the next family's to deal with.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from mtflms.graph.axes import APART, Axes, Labels, einsum_orders, einsum_terms, letters
from mtflms.graph.draft import LEAST_ELEMENTS, Draft, NoKernelError, Shaped
from mtflms.graph.nodes import Node, producer
from mtflms.graph.op_types import ELEMENTWISE, REDUCTIONS, RESHAPES

_MOST_RANK = 5
_MOST_RUNS = 3  # A reduction with more runs of kept and reduced axes transposes its input.


def reorder(shaped: Shaped, drafted: Callable[[Shaped], Draft]) -> Shaped:
    _swap_operands(draft := drafted(shaped))
    stock, draft, below = shaped.step.nodes, drafted(draft.finish()), float("inf")
    while True:
        starts = [
            tensor
            for node in draft.step.running.values()
            if node.op in ("Einsum", "Transpose")
            for tensor in _copied(draft, node)
            if draft.elements(tensor) < below and (draft.elements(tensor) >= LEAST_ELEMENTS or node.name not in stock)
        ]
        seen: set[str] = set()
        for start in sorted(starts, key=draft.elements, reverse=True):
            if draft.elements(start) < below and draft.has_changed:
                break
            below = draft.elements(start)
            if start not in seen:
                family = _Family(draft, start)
                seen.update(family.labels)
                if not family.touches(draft.replaced):
                    with contextlib.suppress(NoKernelError):
                        family.take_the_best_order()
        if not draft.has_changed:
            return draft.shaped
        draft = drafted(draft.finish())


def _swap_operands(draft: Draft) -> None:
    """An Einsum makes its first operand's axes first."""
    for node in draft.each("Einsum"):
        axes, made = draft.axes(node), node.output()
        if axes and draft.elements(made) >= LEAST_ELEMENTS and len(node.inputs) == 2 and made in _copied(draft, node):
            (first, second), result = einsum_terms(node, list(map(draft.shape, node.inputs)))
            orders = einsum_orders([second, first], result)
            each = zip((*node.inputs[::-1], made), (second, first, result), orders, strict=True)
            is_plain = f"{first}{second}".isalpha()
            if is_plain and {t for t, term, own in each if tuple(term) not in own} < set(_copied(draft, node)):
                swapped = draft.add(
                    "Einsum", node.inputs[::-1], draft.shape(made), equation=f"{second},{first}->{result}"
                )
                draft.replace(made, swapped)


def _copied(draft: Draft, node: Node) -> list[str]:
    """The tensors that a Transpose or an Einsum moves about."""
    if not (draft.may_change(node) and (axes := draft.axes(node))):
        return []
    if node.op == "Transpose":
        return [node.output()]
    terms, orders = (*axes.inputs, *axes.outputs), einsum_orders(axes.inputs, axes.outputs[0])
    return [t for t, term, own in zip((*node.inputs, node.output()), terms, orders, strict=True) if term not in own]


class _Family:
    """`labels` has each tensor's axes by the family's own names, with APART for those of length 1."""

    def __init__(self, draft: Draft, start: str) -> None:
        self.draft, self.size = draft, draft.elements(start)
        shape = draft.shape(start)
        own = tuple(label if size != 1 else APART for label, size in zip(letters(len(shape)), shape, strict=True))
        self.sizes = {label: size for label, size in zip(own, shape, strict=True) if label}
        self.labels, self.is_sound = {start: own}, 1 < len(self.sizes) <= _MOST_RANK
        self.inside: dict[str, Node] = {}
        self.around: dict[str, Node] = {}
        for tensor in (found := [start]):
            for node in (draft.step.nodes[producer(tensor)], *draft.readers[tensor]):
                joined = self._joined(node, tensor)
                (self.around if joined is None else self.inside)[node.name] = node
                for other, labels in (joined or {}).items():
                    found += [other] * (other not in self.labels)
                    self.is_sound &= self.labels.setdefault(other, labels) == labels

    def touches(self, names: set[str]) -> bool:
        return not names.isdisjoint(self.around)

    def _joined(self, node: Node, tensor: str) -> dict[str, Labels] | None:
        """The labels of the node's tensors of the family's size, if it lies inside the family."""
        draft, long = self.draft, _long(self.labels[tensor])
        if node.op not in ELEMENTWISE | RESHAPES | REDUCTIONS | {"Transpose"} or not draft.may_skip(node):
            return None
        given = node.inputs if node.op in ELEMENTWISE else node.inputs[:1]
        if draft.elements(node.output()) != self.size or tensor not in (*given, node.output()):
            return None
        members = [own for own in (*given, node.output()) if draft.elements(own) == self.size]
        if node.op in REDUCTIONS and len(members) == 1:  # One over axes of length 1 is only a reshape.
            return None
        if node.op == "Transpose":
            if not (axes := draft.axes(node)):
                return None
            terms = dict(zip(members, (axes.inputs[0], axes.outputs[0]), strict=True))
            named = dict(zip(terms[tensor], self.labels[tensor], strict=True))
            return {own: tuple(map(named.__getitem__, term)) for own, term in terms.items()}
        sizes = [self.sizes[label] for label in long]
        if any([size for size in draft.shape(own) if size != 1] != sizes for own in members):
            return None
        if node.op in ELEMENTWISE and not draft.axes(node):
            return None
        names = {own: iter(long) for own in members}
        return {own: tuple(next(names[own]) if n != 1 else APART for n in draft.shape(own)) for own in names}

    def take_the_best_order(self) -> None:
        if not self.is_sound:
            return
        orders = dict.fromkeys([*map(_long, self.labels.values()), *self._wanted()])
        best = min(orders, key=self._cost)
        if self._cost(best) + self.size // 2 <= self._cost_now():
            self._take(best)

    def _axes(self, node: Node) -> Axes | None:
        """Those of a node around the family that can take or make another order, without the axes of length 1."""
        draft = self.draft
        is_flexible = node.op in REDUCTIONS | {"Einsum", "GatherV2", "UnsortedSegmentSum"}
        return draft.axes(node) if is_flexible and draft.may_skip(node) else None

    def _terms(self, node: Node, axes: Axes, order: Labels) -> list[Labels]:
        """The node's own labels for its inputs and its output, once the family's tensors have this order."""
        terms = []
        for tensor, term in zip((*node.inputs, node.output()), (*axes.inputs, *axes.outputs), strict=True):
            if tensor in self.labels:
                terms.append(tuple(term[self.labels[tensor].index(label)] for label in order))
            else:
                terms.append(tuple(own for own, n in zip(term, self.draft.shape(tensor), strict=True) if n != 1))
        return terms

    def _wanted(self) -> Iterator[Labels]:
        for node in (node for node in self.around.values() if node.op == "Einsum"):
            if not (axes := self._axes(node)):
                continue
            for way in (slice(None), slice(None, None, -1)):
                tensors, terms = (*node.inputs[way], node.output()), (*axes.inputs[way], *axes.outputs)
                for tensor, term, orders in zip(tensors, terms, einsum_orders(terms[:-1], terms[-1]), strict=True):
                    for order in orders if tensor in self.labels else ():
                        if len(own := _long([self.labels[tensor][term.index(n)] for n in order])) == len(self.sizes):
                            yield own

    def _cost_now(self) -> int:
        draft = self.draft
        moves = (n for n in self.inside.values() if n.op == "Transpose")
        cost = self.size * sum(_long(self.labels[n.inputs[0]]) != _long(self.labels[n.output()]) for n in moves)
        for node in self.around.values():
            if (axes := self._axes(node)) and node.op == "Einsum":
                cost += sum(map(draft.elements, _copied(draft, node)))
            elif axes and node.op in REDUCTIONS and node.inputs[0] in self.labels:
                cost += self._strided(_kept(draft, node.inputs[0], axes.inputs[0]), axes.outputs[0])
        return cost

    def _cost(self, order: Labels) -> int:
        """The elements that would be copied."""
        draft, cost = self.draft, 0
        turned = {own for own in self.labels if producer(own) in draft.awaited and producer(own) in self.inside}
        for node in self.around.values():
            own = [tensor for tensor in (*node.inputs, *draft.outputs(node)) if tensor in self.labels]
            if not (axes := self._axes(node)):
                turned.update(own)
            elif node.op == "Einsum":
                cost += min(self._einsum_ways(node, axes, order))[0]
            elif (small := self._beside(node, axes, order)) is None:
                turned.update(own)
            else:
                cost += small
        for tensor, labels in self._smaller_inputs():
            cost += draft.elements(tensor) * (_long(labels) != tuple(own for own in order if own in labels))
        return cost + self.size * sum(_long(self.labels[tensor]) != order for tensor in turned)

    def _smaller_inputs(self) -> set[tuple[str, Labels]]:
        nodes = (node for node in self.inside.values() if node.op in ELEMENTWISE)
        return {(t, self._broadcast(t, node)) for node in nodes for t in node.inputs if t not in self.labels}

    def _broadcast(self, tensor: str, node: Node) -> Labels:
        shape = self.draft.shape(tensor)
        labels = self.labels[node.output()][len(self.labels[node.output()]) - len(shape) :]
        return tuple(label if size != 1 else APART for label, size in zip(labels, shape, strict=True))

    def _einsum_ways(self, node: Node, axes: Axes, order: Labels) -> Iterator[tuple[int, int]]:
        """The cost with its operands as they are, and with the two swapped."""
        *terms, result = self._terms(node, axes, order)
        for swaps in (0, 1):
            way = slice(None, None, -1 if swaps else 1)
            each = zip((*node.inputs[way], node.output()), (*terms[way], result), strict=True)
            orders = einsum_orders(terms[way], result)
            yield (
                sum(self.draft.elements(t) for (t, term), own in zip(each, orders, strict=True) if term not in own),
                swaps,
            )

    def _beside(self, node: Node, axes: Axes, order: Labels) -> int | None:
        """What a reduction, a lookup or a segment sum has to transpose for this order. None if it cannot have it."""
        draft, terms = self.draft, self._terms(node, axes, order)
        own = [at for at, tensor in enumerate((*node.inputs, node.output())) if tensor in self.labels]
        if node.op in REDUCTIONS:
            runs = len(list(itertools.groupby(label in terms[-1] for label in terms[0])))
            is_turned = tuple(label for label in terms[0] if label in terms[-1]) != terms[-1]
            cost = is_turned * draft.elements(node.output()) + self._strided(terms[0], terms[-1])
            return cost if own == [0] and runs <= _MOST_RUNS else None
        if own != [3 if node.op == "GatherV2" else 0]:
            return None
        large, as_needed = self._by_ids(node, axes, terms)
        is_turned = tuple(label for label in large if label in terms[1]) != terms[1]
        return self.size * (large != as_needed) + is_turned * draft.elements(node.inputs[1])

    def _by_ids(self, node: Node, axes: Axes, terms: Sequence[Labels]) -> tuple[Labels, Labels]:
        """The new order of what a lookup makes or a segment sum takes, and the nearest that its kernel can have."""
        tensor, at = (node.output(), -1) if node.op == "GatherV2" else (node.inputs[0], 0)
        ids = (label for label in terms[at] if label in terms[1])
        was = _kept(self.draft, tensor, (*axes.inputs, *axes.outputs)[at])
        return terms[at], tuple(next(ids) if label in terms[1] else label for label in was)

    def _strided(self, given: Labels, made: Labels) -> int:
        """A reduction that keeps the last axis takes about as much longer as half a transpose."""
        return (given[-1] in made) * self.size // 2

    def _take(self, order: Labels) -> None:
        draft, shape = self.draft, tuple(self.sizes[label] for label in order)
        new: dict[str, str] = {}
        replacements: dict[str, str] = {}
        for node in (draft.step.nodes[name] for name in draft.in_order({*self.inside, *self.around})):
            draft.at(node)
            if node.name in self.inside:
                inputs = [
                    new.get(t) or self._small(t, node, order)
                    for t in node.inputs[: None if node.op in ELEMENTWISE else 1]
                ]
                made = draft.like(node, inputs, [shape]).output() if node.op in ELEMENTWISE else inputs[0]
            elif not (made := self._adapted(node, order, new)):
                draft.at(node._replace(after=()))
                new |= {t: draft.arranged(t, self.labels[t], order) for t in draft.outputs(node) if t in self.labels}
                continue
            if node.output() in self.labels:
                new[node.output()], made = made, draft.arranged(made, order, self.labels[node.output()])
            replacements[node.output()] = made
        for old, made in replacements.items():
            draft.at(draft.step.nodes[producer(old)])
            draft.replace(old, made)

    def _small(self, tensor: str, node: Node, order: Labels) -> str:
        is_scalar = self.draft.elements(tensor) == 1
        return self.draft.arranged(tensor, self._broadcast(tensor, node), () if is_scalar else order)

    def _adapted(self, node: Node, order: Labels, new: dict[str, str]) -> str:
        """The node, taking or making the family's tensors in their new order. It is empty if it cannot."""
        draft, axes = self.draft, self._axes(node)
        if not axes or (node.op != "Einsum" and self._beside(node, axes, order) is None):
            return ""
        *terms, result = self._terms(node, axes, order)
        sizes = {
            label: size
            for tensor, term in zip((*node.inputs, node.output()), (*axes.inputs, *axes.outputs), strict=True)
            for label, size in zip(term, draft.shape(tensor), strict=True)
        }
        if node.op == "Einsum":
            way = slice(None, None, -1 if min(self._einsum_ways(node, axes, order))[1] else 1)
            inputs = [
                new.get(t) or draft.arranged(t, *own) for t, *own in zip(node.inputs, axes.inputs, terms, strict=True)
            ]
            spelled = dict(zip(sizes, letters(len(sizes)), strict=True))
            *left, right = ("".join(map(spelled.__getitem__, term)) for term in (*terms[way], result))
            return draft.add(
                "Einsum", inputs[way], tuple(map(sizes.__getitem__, result)), equation=f"{','.join(left)}->{right}"
            )
        if node.op in REDUCTIONS:
            left = [label for label in terms[0] if label in result]
            gone = draft.constant([at for at, label in enumerate(terms[0]) if label not in result])
            made = draft.add(node.op, [new[node.inputs[0]], gone], tuple(map(sizes.__getitem__, left)))
            return draft.arranged(made, left, result)
        large, as_needed = self._by_ids(node, axes, [*terms, result])
        ids = draft.arranged(node.inputs[1], axes.inputs[1], [label for label in large if label in terms[1]])
        if node.op == "GatherV2":
            shape, axis = draft.shape(node.inputs[0]), axes.inputs[0].index(APART)
            shape = (*shape[:axis], *draft.shape(ids), *shape[axis + 1 :])
            found = draft.like(node, [node.inputs[0], ids, node.inputs[2]], [shape]).output()
            return draft.arranged(draft.reshape(found, tuple(map(sizes.__getitem__, as_needed))), as_needed, large)
        rows = draft.arranged(new[node.inputs[0]], large, as_needed)
        shape = (draft.shape(node.output())[0], *draft.shape(rows)[len(draft.shape(ids)) :])
        return draft.like(node, [rows, ids, node.inputs[2]], [shape]).output()


def _long(labels: Sequence[str]) -> Labels:
    return tuple(label for label in labels if label != APART)


def _kept(draft: Draft, tensor: str, term: Labels) -> Labels:
    return tuple(label for label, size in zip(term, draft.shape(tensor), strict=True) if size != 1)
