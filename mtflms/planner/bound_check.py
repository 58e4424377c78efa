"""Proves, from a Program's edges alone, how many bytes a card can hold at once.

It shares no logic with the planners, and takes nothing on trust from them: not even the chains, which it only uses
as the scale on which to measure lifetimes.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtflms.planner.program import LOAD, NONE, Program


class BrokenPlanError(Exception):
    """The plan is not safe to run."""


class Chains(NamedTuple):
    """The ops that are said to run in a row on one card, and the same for each loop's body."""

    links: Sequence[int]
    bodies: Mapping[int, Chains]


def peak_bytes(program: Program, chains: Chains, card: int) -> int:
    """Time is measured in ticks: link k of the chain runs during tick 2k + 1, and the even ticks lie between."""
    ops, tensors, owner = program.ops, program.tensors, program.buffer_of
    tick = {op: 2 * link + 1 for link, op in enumerate(chains.links)}
    end = 2 * len(chains.links)
    first_tick, last_tick = [0] * len(ops), [end] * len(ops)
    for index, before in enumerate(program.predecessors):
        first_tick[index] = max([first_tick[other] + (other in tick) for other in before], default=0)
        if index in tick:
            if first_tick[index] != tick[index] - 1:
                raise BrokenPlanError(f"nothing makes {ops[index].name} wait for its turn")
            first_tick[index] = tick[index]
    for index in reversed(range(len(ops))):
        last_tick[index] = tick.get(index, last_tick[index])
        limit = last_tick[index] - (index in tick)
        for other in program.predecessors[index]:
            if limit < last_tick[other]:
                last_tick[other] = limit

    change = np.zeros(end + 2, dtype=np.int64)
    freed = {owner[result]: end for result in program.results}
    users = Counter(freed.keys())  # How many hold each buffer in its last tick.
    for index, op in enumerate(ops):
        taken_over = {op.inputs[position] for position in op.loop.carried} if op.loop and index in tick else ()
        for tensor in itertools.chain(op.inputs, op.outputs):
            until = last_tick[index] - (tensor in taken_over)
            if until > freed.get(owner[tensor], -1):
                freed[owner[tensor]], users[owner[tensor]] = until, 0
            users[owner[tensor]] += until == freed[owner[tensor]]
        extra = op.workspace_bytes if op.card == card else 0
        if op.loop:
            outputs = [tensors[tensor] for tensor in op.outputs]
            made_bytes = sum(own.bytes for own in outputs if own.card == card and own.view_of == NONE)
            kept_bytes = op.loop.body.resident_bytes(card)  # Its constants outlast it.
            change[[0, end + 1]] += (kept_bytes, -kept_bytes)
            extra = max(0, peak_bytes(op.loop.body, chains.bodies[index], card) - kept_bytes - made_bytes)
        if extra:
            change[first_tick[index]] += extra
            change[last_tick[index] + 1] -= extra
    # A load is no other tensor's memory, so its last reader surely writes over it. If what a loop carries is, then
    # the Program around it counts that.
    for index in tick:
        loads = [own for own in program.overwritten_by(ops[index]) if ops[tensors[own].op].type in (LOAD, "Argument")]
        for buffer in [own for own in loads if freed[own] == tick[index] and users[own] == 1][:1]:
            freed[buffer] -= 1
    spans = [
        (first_tick[own.op], until, own.bytes) if own.role == "value" else (0, end, own.bytes)
        for buffer, until in freed.items()
        if (own := tensors[buffer]).card == card
    ]
    first, last, size = np.array(spans, dtype=np.int64).reshape(-1, 3).T
    np.add.at(change, first, size)
    np.add.at(change, last + 1, -size)
    return int(np.cumsum(change).max())
