"""What this machine has for a step just now: its cards, what others hold of them, and how their allocators are set."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from mtflms.config import SwapConfig
from mtflms.devices import allocators, ranks, step_costs
from mtflms.devices.cards import Card, Session, taken_bytes
from mtflms.devices.host_memory import Hosts
from mtflms.pipeline import planning
from mtflms.pipeline.planning import Hardware
from mtflms.pipeline.reading import Read
from mtflms.planner import fit, smaller
from mtflms.planner.costs import Costs
from mtflms.planner.program import HOST, Program
from mtflms.planner.search import MARGIN_SHARE
from mtflms.units import MIB

if TYPE_CHECKING:
    from mtflms.runtime.plan import Question

_USABLE_MARGIN = 0.75


def for_a_step(
    question: Question, read: Read, swap: SwapConfig | None, hosts: Callable[[], Hosts], afresh: bool = False
) -> Callable[[Read], Hardware]:
    """For each form of the step. With `afresh`, costs are those of this moment, and a link's given speed is a limit."""
    session, on_host, program = question.session, question.on_host, read.reading.program
    cards = {number: question.preparation.cards[number] for number in planning.used_cards(program)}
    # The plan counts the step's variables, so they are not what others have taken.
    own_bytes = {number: 0 if on_host is None else variable_bytes(program, number, on_host) for number in cards}
    for number, card in cards.items() if session else ():
        assert session is not None
        cards[number] = card._replace(taken_bytes=max(0, taken_bytes(card, session) - own_bytes[number]))
    if swap and swap.enabled and session and allocators.grows(session.config):
        budgets = {number: planning.budget_bytes(card, swap) for number, card in cards.items()}
        if on_host or not fit.fits_in_any_order(program, budgets):
            cards = {n: _claimed(card, session, budgets[n], own_bytes[n]) for n, card in cards.items()}

    def free_bytes() -> int:
        return max(MIB // 4, min(planning.budget_bytes(card, swap) - own_bytes[n] for n, card in cards.items()))

    used = list(cards.values())

    @functools.cache
    def plain_costs() -> Sequence[Costs]:
        assert swap is not None
        speed, pinned_bytes = swap._link_bytes_per_second(), min(free_bytes(), max(MIB // 4, hosts().budget_bytes // 4))
        found = ranks.costs_of(used, None if afresh else speed, session, free_bytes(), pinned_bytes)
        is_limited = afresh and speed and found[0].link.to_card_bytes_per_second > speed
        return ranks.costs_of(used, speed, session, free_bytes()) if is_limited else found

    def costs(form: Read) -> Sequence[Costs]:
        ops = form.program, form.context.calls
        if question.costs and not afresh:
            return [
                Costs(step_costs.with_times(own.roofline, *ops, own.roofline.timed), own.link) for own in question.costs
            ]
        found = plain_costs()
        if session is None or session.target:  # Ops are timed by a trace of this process's own executor.
            return found
        most_bytes = max(planning.budget_bytes(card, swap) for card in used)
        if not afresh and smaller.largest_op_bytes(form.program) > most_bytes:
            return found  # It is about to be refused, and no time changes that.
        room_bytes = free_bytes() // (2 if any(map(unsplit_bytes, cards)) else 1)  # A tensor may get twice its size.
        with ranks.in_turn():
            rooflines = step_costs.rooflines(*ops, used, [own.roofline for own in found], session, room_bytes, afresh)
        return [Costs(roofline, own.link) for roofline, own in zip(rooflines, found, strict=True)]

    def unsplit_bytes(number: int) -> int:
        if session is None or session.target:  # A server's cards are opened by mtflms there.
            return 0
        return allocators.stock_unsplit_bytes(cards[number], session, free_bytes())

    def host_room_bytes(number: int) -> float:
        return hosts().room_bytes(number)

    return lambda form: Hardware(
        cards,
        functools.cache(lambda: costs(form)),
        host_room_bytes,
        question.margin_share - question.has_usual_margin * used_margin_share(cards, swap),
        not question.measured and form.has_unsized_products,
        unsplit_bytes,
        question.job.find_step is not None,
    )


def used_margin_share(cards: Mapping[int, Card], swap: SwapConfig | None) -> float:
    """What earlier runs have left on every card, if it is little enough to be what the margin was kept for."""
    shares = [
        (1 - MARGIN_SHARE)
        * (planning.budget_bytes(card._replace(taken_bytes=0), swap) / planning.budget_bytes(card, swap) - 1)
        for card in cards.values()
    ]
    return min(shares) if shares and max(shares) < _USABLE_MARGIN * MARGIN_SHARE else 0.0


def variable_bytes(program: Program, card: int, on_host: Collection[str] = ()) -> int:
    return sum(own.bytes for _, own in program.buffers_on(card) if own.role == "variable" and own.name not in on_host)


def _claimed(card: Card, session: Session, budget_bytes: int, own_bytes: int) -> Card:
    wanted_bytes = budget_bytes - own_bytes
    got_bytes = allocators.claim(card, session, wanted_bytes)
    if wanted_bytes - got_bytes < MARGIN_SHARE / 2 * budget_bytes:
        return card
    taken = card.limit_bytes - got_bytes - own_bytes
    return card._replace(taken_bytes=taken, unreachable_bytes=taken - card.taken_bytes)


def copying_ops(read: Read, hardware: Hardware, session: Session) -> frozenset[str]:
    """The step's types of op that were expected to write over an input, and on these cards do not."""
    forms = {}
    for program, op, _ in read.reading.program.all_ops():
        if op.overwrites and op.card != HOST and op.work.kind != "part":
            made, *given = (math.prod(program.tensors[own].shape) for own in (op.outputs[0], *op.inputs))
            sides = tuple(2 if size == made else int(size > 1) for size in given)
            dtype = program.tensors[op.outputs[0]].dtype
            if made > 1 and "float" in dtype and not (op.type == "BiasAdd" and sides != (2, 1)):
                forms[allocators.Form(op.type, dtype, sides)] = read.context.step.nodes[op.name]
    return frozenset().union(*(allocators.copying(forms, card, session) for card in hardware.cards.values()))
