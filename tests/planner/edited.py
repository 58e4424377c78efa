"""Hands a Program with its Edits to the bound's checker, as the reading of a final graph is in the product."""

import graphlib

from mtflms.planner.bound_check import BrokenPlanError, Chains, peak_bytes
from mtflms.planner.program import Program
from tests.planner.executor import Graph


def _as_program(graph, card):
    program, tensors = graph.program, graph.tensors
    running = graph.needed_by([*program.targets, *(tensors[result].op for result in program.results)])
    order = list(graphlib.TopologicalSorter({op: graph.waits[op] for op in sorted(running)}).static_order())
    place, ops, bodies = {op: at for at, op in enumerate(order)}, [], {}
    for index in order:
        op = graph.ops[index]._replace(after=tuple(place[before] for before in graph.waits[index]))
        if op.loop:
            body, bodies[place[index]] = _as_program(graph.bodies[index], card)
            op = op._replace(loop=op.loop._replace(body=body))
        ops.append(op)
    moved = tuple(tensor._replace(op=place.get(tensor.op, 0)) for tensor in tensors)
    chains = Chains([place[op] for op in graph.edits.chains.get(card, []) if op in place], bodies)
    return Program(program.cards, tuple(ops), moved, (), program.results), chains


def check(program, edits, capacities):
    """Returns each card's bound. Raises BrokenPlanError."""
    graph = Graph(program, edits)
    bounds = {card: peak_bytes(*_as_program(graph, card), card) for card in capacities}
    if any(bounds[card] > room for card, room in capacities.items()):
        raise BrokenPlanError(f"the cards may hold {bounds}")
    return bounds
