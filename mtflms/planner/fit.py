"""Fits a Program into budgets: keeps a margin, decides what state lives on the host, and plans."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from mtflms.planner import stacks
from mtflms.planner.early_places import is_unwieldy
from mtflms.planner.estimates import worst_order_bytes
from mtflms.planner.nursery import small_limit
from mtflms.planner.planner import NoRoomError, Plan, Planner
from mtflms.planner.program import HOST, NONE, Program
from mtflms.planner.search import MARGIN_SHARE, Room
from mtflms.planner.state import Piece, large_tables, movable_state
from mtflms.planner.streaming import Streamed, stream
from mtflms.units import rounded_up

_UNORDERED_SHARE = 0.08  # A step that is left alone gets no replay of the allocator, so it gets more to spare.
_STATE_SHARES = (0.8, 0.6, 0.4, 0.2, 0.0)  # How much of a card its state may keep, in the plans that are compared.
_GOOD_ENOUGH, _VERY_SLOW = 1.1, 3.0
_WORTH_THE_HOST = 1.02  # More state goes to the host only if that is this much faster.
_NOTABLE_BYTES, _NOTABLE_SHARE = 128 << 20, 0.05  # So much less state on the host is worth a slow search.
_LITTLE_STATE = 0.4
_BUSY_LINK = 0.6  # The share of a step in which one direction copies.


@dataclass(frozen=True)
class Fit:
    """With state on the host, the Plan is one of `streamed.program`. `too_large` is as for `stream`."""

    plan: Plan
    on_host: Sequence[Piece] = ()
    streamed: Streamed | None = None
    too_large: frozenset[int] = frozenset()


def fits_in_any_order(program: Program, budgets: Mapping[int, int], margin_share: float = MARGIN_SHARE) -> bool:
    """With room to spare for the largest tensor, since no replay of the allocator says where it will find some."""
    share = 1 - margin_share - _UNORDERED_SHARE
    return not any(own.role == "open stack" and own.card != HOST for own in program.tensors) and all(
        worst_order_bytes(program, card) <= share * (budget - largest_bytes(program, card))
        for card, budget in budgets.items()
    )


def largest_bytes(program: Program, card: int) -> int:
    """The largest tensor that the step makes on a card."""
    made = (own.tensors[tensor] for own, op, _ in program.all_ops() for tensor in op.outputs)
    return max((own.bytes for own in made if own.card == card and own.role == "value"), default=0)


def fit(
    program: Program,
    budgets: Mapping[int, Room],
    margin_share: float = MARGIN_SHARE,
    offload_state: bool = False,
    on_host: Collection[str] | None = None,
) -> Fit:
    """Raises NoRoomError, whose `needed_bytes` is the smallest budget that fits.

    Once the variables exist they stay where they are. `on_host` then names the tensors of those that live on the host.
    """
    rooms = _within(budgets, margin_share)
    settled, state = _state(program, budgets, offload_state, on_host)
    best = _best(_Choice(program, settled + pieces, rooms) for pieces in _choices(program, settled, state, rooms))
    if not best.plan and offload_state and (too_large := _too_large(program, settled, budgets)):
        first = [piece for piece in state if piece.kind == "variable" and _elements(program, piece) in too_large]
        settled, state = settled + first, [piece for piece in state if piece not in first]
        ways = _choices(program, settled, state, rooms)
        best = _best(_Choice(program, settled + pieces, rooms, too_large) for pieces in ways)
    if best.plan is None:
        assert best.refusal
        short_card, error = (
            best.refusal.card,
            _smallest_budget(best.planner.program, budgets, margin_share, best.refusal),
        )
        raise dataclasses.replace(error, card=short_card) from None
    return Fit(best.plan, best.pieces, best.streamed, best.too_large)


def _best(ways: Iterable[_Choice]) -> _Choice:
    """If none has a plan, it is the last."""
    choices = list(ways)
    best: _Choice | None = None
    cramped = []
    for choice in choices:
        if choice.pieces and choice is not choices[-1] and choice.planner.is_cramped(choice.rooms):
            cramped.append(choice)  # These are the slowest to plan, and faster only where the link is busy.
        elif choice.plan:
            if best and (choice.cost[0], _WORTH_THE_HOST * choice.cost[1]) >= best.cost:
                break
            best = choice
            if _is_good_enough(choice.plan):
                break
    for choice in reversed(cramped):
        if best and best.plan and not (best.cost[0] or _keeps_link_busy(best.plan) or _spares_the_host(choice, best)):
            break
        if choice.plan and (best is None or choice.cost < (best.cost[0], _WORTH_THE_HOST * best.cost[1])):
            best = choice
        elif best:
            break
    return best or choices[-1]


def _state(
    program: Program, budgets: Mapping[int, Room], offload_state: bool, on_host: Collection[str] | None
) -> tuple[list[Piece], list[Piece]]:
    """What has to be on the host, and what may go there."""
    settled, state = [], []
    scalars = {stack for card in budgets for stack in stacks.of_many_scalars(program, card)}
    may_move = {"stack": True, "loop input": offload_state, "variable": offload_state and on_host is None}
    for piece in movable_state(program, small_limit(min(room.card_bytes for room in budgets.values()))):
        tensor = program.tensors[piece.key] if piece.kind != "loop input" else None
        if tensor and (
            tensor.role == "open stack" or tensor.name in (on_host or ()) or program.ops[tensor.op].stack in scalars
        ):
            settled.append(piece)
        elif may_move[piece.kind]:
            state.append(piece)
    return settled, state


def _elements(program: Program, variable: Piece) -> int:
    return math.prod(program.tensors[variable.key].shape)


def _too_large(program: Program, settled: Sequence[Piece], budgets: Mapping[int, Room]) -> frozenset[int]:
    """The sizes of the variables that the host updates, where a card cannot."""
    variables = [piece for piece in settled if piece.kind == "variable"]
    unwieldy = (piece for piece in variables if is_unwieldy(piece.bytes, budgets[piece.card].card_bytes))
    return large_tables(program).union(_elements(program, piece) for piece in unwieldy)


def smallest_budget(
    program: Program,
    budgets: Mapping[int, Room],
    offload_state: bool,
    on_host: Collection[str] | None = None,
    margin_share: float = MARGIN_SHARE,
) -> NoRoomError:
    """What `fit` raises when it refuses. The sizes in `budgets` are only where the search starts."""
    start = NoRoomError(NONE, min(room.card_bytes for room in budgets.values()))
    return _smallest_budget(_leanest(program, budgets, offload_state, on_host), budgets, margin_share, start)


def shortfall(
    program: Program,
    budgets: Mapping[int, Room],
    offload_state: bool,
    on_host: Collection[str] | None,
    margin_share: float,
) -> int:
    """The most bytes that a card lacks for a plan. If `fit` would find one, it is 0."""
    rooms = _within(budgets, margin_share)
    planner = Planner(_leanest(program, budgets, offload_state, on_host), rooms)
    return max(0, *(planner.least(card).needed_bytes - room.card_bytes for card, room in rooms.items()))


def _leanest(
    program: Program, budgets: Mapping[int, Room], offload_state: bool, on_host: Collection[str] | None
) -> Program:
    settled, state = _state(program, budgets, offload_state, on_host)
    too_large = _too_large(program, settled, budgets) if offload_state else frozenset()
    return stream(program, settled + state, too_large).program if settled or state or too_large else program


class _Choice:
    """The Program with `pieces` of its state on the host. Nothing is worked out until it is asked for."""

    def __init__(
        self, program: Program, pieces: list[Piece], rooms: Mapping[int, Room], too_large: frozenset[int] = frozenset()
    ) -> None:
        self._program, self.pieces, self.too_large = program, pieces, too_large
        self.rooms = {
            card: dataclasses.replace(room, host_bytes=room.host_bytes - bytes_of(pieces, card))
            for card, room in rooms.items()
        }
        self.refusal: NoRoomError | None = None

    @cached_property
    def streamed(self) -> Streamed | None:
        return stream(self._program, self.pieces, self.too_large) if self.pieces or self.too_large else None

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.streamed.program if self.streamed else self._program, self.rooms)

    @cached_property
    def plan(self) -> Plan | None:
        try:
            return self.planner.plan(self.rooms)
        except NoRoomError as error:
            self.refusal = error
            return None

    @cached_property
    def cost(self) -> tuple[float, float]:
        """The bytes that the host lacks, and then the seconds."""
        plan = self.plan
        assert plan is not None
        host_excess = sum(max(0, plan.host_bytes(card) - own.room.host_bytes) for card, own in plan.cards.items())
        return host_excess, max(own.simulation.seconds for own in plan.cards.values())


def bytes_of(pieces: Sequence[Piece], card: int) -> int:
    return sum(piece.bytes for piece in pieces if piece.card == card)


def _is_good_enough(plan: Plan) -> bool:
    """Moving more state cannot help a fast plan. Where state takes little room, it helps only a very slow one."""
    return all(
        own.simulation.seconds <= _GOOD_ENOUGH * own.stock.seconds
        or (
            not plan.loops
            and plan.program.resident_bytes(card) <= _LITTLE_STATE * own.room.card_bytes
            and own.simulation.seconds <= _VERY_SLOW * own.stock.seconds
        )
        for card, own in plan.cards.items()
    )


def _spares_the_host(choice: _Choice, other: _Choice) -> bool:
    own, its = (sum(piece.bytes for piece in way.pieces) for way in (choice, other))
    return its - own >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * its)


def _keeps_link_busy(plan: Plan) -> bool:
    return any(
        sum(end - start for start, end in copies) > _BUSY_LINK * own.simulation.seconds
        for own in plan.cards.values()
        for copies in (own.simulation.sends, own.simulation.loads)
    )


def _choices(
    program: Program, settled: Sequence[Piece], state: Sequence[Piece], rooms: Mapping[int, Room]
) -> Iterator[list[Piece]]:
    """Ever more of the state, in its order. The last choice is all of it. Loops take their turns on a card."""
    held = {(card, NONE): program.resident_bytes(card) - bytes_of(settled, card) for card in rooms}
    for piece in (piece for piece in state if piece.kind == "loop input" and piece.card in rooms):
        held[piece.card, piece.loop] = held.get((piece.card, piece.loop), held[piece.card, NONE]) + piece.bytes
    last = None
    for share in (1.0, *_STATE_SHARES):
        excess = {(card, loop): own - share * rooms[card].card_bytes for (card, loop), own in held.items()}
        pieces = []
        for piece in state if share < 1 else ():
            eased = [key for key in excess if key[0] == piece.card and piece.loop in (NONE, key[1])]
            if not share or any(excess[key] > 0 for key in eased):
                excess |= {key: excess[key] - piece.bytes for key in eased}
                pieces.append(piece)
        is_hopeless = share == 1 and state and max(excess.values()) > 0
        if pieces != last and not is_hopeless:
            yield pieces
            last = pieces


def _within(budgets: Mapping[int, Room], margin_share: float) -> dict[int, Room]:
    return {card: room.with_bytes(int(room.card_bytes * (1 - margin_share))) for card, room in budgets.items()}


def _smallest_budget(
    program: Program, budgets: Mapping[int, Room], margin_share: float, error: NoRoomError
) -> NoRoomError:
    """What counts as a small buffer depends on the budget, so the answer is tried before it is given."""
    budget = 0
    while error.needed_bytes > int(budget * (1 - margin_share)):
        budget = rounded_up(error.needed_bytes / (1 - margin_share) + 1)
        rooms = _within({c: dataclasses.replace(room, card_bytes=budget) for c, room in budgets.items()}, margin_share)
        planner = Planner(program, rooms)
        error = max((planner.least(card) for card in rooms), key=lambda least: least.needed_bytes)
    error.margin_bytes, error.needed_bytes = budget - error.needed_bytes, budget
    return error
