"""Plans a whole Program: one order, then a Schedule for each card, inside each loop and around it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mtflms.planner import carried, collectives, nursery, stacks
from mtflms.planner.card_planner import CardPlan, CardPlanner
from mtflms.planner.chains import build_timelines
from mtflms.planner.edits import Edits, make_edits
from mtflms.planner.order import Order, choose_order
from mtflms.planner.program import NONE, Program, Tensor
from mtflms.planner.search import Room
from mtflms.planner.simulate import host_peak_bytes
from mtflms.planner.swaps import Gaps
from mtflms.planner.timeline import Timeline

_CRAMPED, _ROOMY = 2.0, 2.5  # The room beside the variables, in times what the largest op needs.
_DIRECT = 1.5  # Cards with this many times the least room copy directly to one another.
_DEAR_PROOF = 1.3  # If a proof takes this many times the card that a replay does, the replay has to do.
_NEXT_TRY = 1.02
_NEARLY_DEAR = 1.2  # A card that has been offered for that reason must do with another allocator's rounding too.


class Traffic(NamedTuple):
    """The bytes of one step. What is made again twice counts twice."""

    to_host_bytes: int
    to_card_bytes: int
    recomputed_bytes: int


@dataclass(frozen=True)
class Plan:
    program: Program
    order: Order
    cards: Mapping[int, CardPlan]
    loops: Mapping[int, Plan]

    def trips(self, op: int) -> int:
        loop = self.program.ops[op].loop
        return loop.trips if loop else 1

    def host_bytes(self, card: int) -> int:
        """The most that waits on the host at once, besides state that lives there."""
        inner = max((plan.host_bytes(card) for plan in self.loops.values()), default=0)
        return host_peak_bytes(self.cards[card].schedule) + inner

    def traffic(self, card: int) -> Traffic:
        schedule = self.cards[card].schedule
        size, steps = schedule.timeline.size, schedule.timeline.steps
        own = (
            sum(size[send.buffer] for send in schedule.sends),
            sum(size[load.buffer] for load in schedule.loads),
            sum(size[buffer] for step in steps if step.again for buffer in step.makes),
        )
        inner = ([self.trips(op) * part for part in body.traffic(card)] for op, body in self.loops.items())
        return Traffic(*map(sum, zip(own, *inner, strict=True)))

    def edits(self) -> Edits:
        schedules = {card: plan.schedule for card, plan in self.cards.items()}
        return make_edits(self.program, self.order, schedules, {op: body.edits() for op, body in self.loops.items()})


@dataclass(eq=False)
class NoRoomError(Exception):
    """A card needs `needed_bytes` even when every idle buffer is on the host. That is the sum of the other sizes.

    Attributes:
        op: The name of the op that sets it. `operands` are its inputs and outputs, and `op_bytes` has its temporaries.
        held_bytes: What else cannot leave the card just then, such as what a loop carries.
        scattered_bytes: What is free, but in pieces that are too small.
    """

    card: int
    needed_bytes: int
    op: str = ""
    op_type: str = ""
    operands: tuple[Tensor, ...] = ()
    op_bytes: int = 0
    resident_bytes: int = 0
    held_bytes: int = 0
    scattered_bytes: int = 0
    margin_bytes: int = 0


def _more_than(error: NoRoomError, needed_bytes: int) -> NoRoomError:
    more = max(0, needed_bytes - error.needed_bytes)
    return dataclasses.replace(
        error, needed_bytes=error.needed_bytes + more, scattered_bytes=error.scattered_bytes + more
    )


class Planner:
    """Orders a Program once, and plans it for any room. The same input gives the same Plan."""

    def __init__(
        self, program: Program, rooms: Mapping[int, Room], outer: Planner | None = None, direct: Planner | None = None
    ) -> None:
        """`outer` is around a loop's body. The twin of `direct` sends tensors between cards by way of the host."""
        self._small_limits: Mapping[int, int] = (
            outer._small_limits
            if outer
            else {card: stacks.small_limit(program, card, room.card_bytes) for card, room in rooms.items()}
        )
        self.program, self.rooms, self._is_twin = program, rooms, direct is not None
        least_bytes = min((room.card_bytes for room in rooms.values()), default=0)
        self.order: Order = direct.order if direct else choose_order(program, collectives.window_bytes(least_bytes))
        self.timelines = build_timelines(
            program,
            self.order,
            self._small_limits,
            {card: room.costs.roofline for card, room in rooms.items()},
            by_way_of_host=self._is_twin,
        )
        settled = carried.settled_paths(program)
        self.loops: dict[int, Planner] = {
            index: Planner(carried.without(op.loop.body, settled[index]), rooms, self, direct and direct.loops[index])
            for index, op in enumerate(program.ops)
            if op.loop
        }
        self.timelines = {  # What is fixed in a body, the step counts.
            card: dataclasses.replace(timeline, fixed_bytes=0) if outer else self._with_nursery(card)
            for card, timeline in self.timelines.items()
        }
        self._cards: dict[int, CardPlanner] = {
            card: CardPlanner(
                program, timeline, rooms[card], {i: own._cards[card] for i, own in self.loops.items()}, settled
            )
            for card, timeline in self.timelines.items()
        }

    @cached_property
    def _tightest(self) -> Planner:
        """See Note [Receives]."""
        return self if self._is_twin or len(self.rooms) < 2 else Planner(self.program, self.rooms, direct=self)

    def _small_bytes(self, card: int) -> int:
        return self.timelines[card].small_bytes + max(
            (own._small_bytes(card) for own in self.loops.values()), default=0
        )

    def _small_entry_bytes(self, card: int) -> int:
        inner = (
            loop.trips * self.loops[at]._small_entry_bytes(card)
            for at, op in enumerate(self.program.ops)
            if (loop := op.loop)
        )
        return self.timelines[card].small_entry_bytes + sum(inner)

    def _largest_small_bytes(self, card: int) -> int:
        return max(
            [self.timelines[card].largest_small_bytes, *(own._largest_small_bytes(card) for own in self.loops.values())]
        )

    def _with_nursery(self, card: int) -> Timeline:
        """It serves the loops too. A step with no large buffer needs none."""
        timeline, small_bytes = self.timelines[card], self._small_bytes(card) + self._small_entry_bytes(card)
        if not (timeline.size or self.loops):
            return dataclasses.replace(timeline, fixed_bytes=timeline.fixed_bytes + small_bytes)
        own = nursery.Nursery.holding(
            small_bytes, self._largest_small_bytes(card), self.rooms[card].card_bytes, timeline.small_limit
        )
        return dataclasses.replace(timeline, fixed_bytes=timeline.fixed_bytes + own.bytes, nursery=own)

    def least(self, card: int) -> NoRoomError:
        """The smallest capacity with which `plan` succeeds on a card, and the op that sets it.

        If that rests on a replay which fails in just this room, it is a little more than the room.
        """
        tightest, room_bytes = self._tightest, self.rooms[card].card_bytes
        found, own = tightest._lesser(card, _DEAR_PROOF), tightest._cards[card]
        proven_bytes = own.least(True).needed_bytes if self._cards[card].has_a_proof else sys.maxsize
        if found.needed_bytes <= room_bytes < proven_bytes and not own.has_a_last_resort():
            return _more_than(found, min(proven_bytes, int(_NEXT_TRY * room_bytes)))
        return found

    def _lesser(self, card: int, dear: float) -> NoRoomError:
        if not self._cards[card].has_a_proof:
            return self._least(card, is_proven=False)
        proven = self._least(card, is_proven=True)
        if proven.needed_bytes <= dear * (proven.needed_bytes - proven.scattered_bytes):
            return proven
        replayed = self._least(card, is_proven=False)
        return replayed if dear * replayed.needed_bytes < proven.needed_bytes else proven

    def _least(self, card: int, is_proven: bool) -> NoRoomError:
        program, (needed, usage, timeline) = self.program, self._cards[card].least(is_proven)
        step, peak = timeline.steps[int(usage.argmax())], int(usage.max())
        error = NoRoomError(card, needed, "the step's inputs and results")
        if step.op in self.loops:
            error = self.loops[step.op]._least(card, is_proven)
        elif step.op != NONE:
            op, followed = program.ops[step.op], step.reads + step.makes
            tensors = (own for own in dict.fromkeys(op.inputs + op.outputs) if program.buffer_of[own] in followed)
            error = NoRoomError(card, needed, op.name, op.type, tuple(program.tensors[own] for own in tensors))
            op_bytes = step.workspace_bytes + sum(timeline.size[buffer] for buffer in followed)
            error.op_bytes = min(op_bytes, peak - timeline.fixed_bytes)
        resident, scattered = program.resident_bytes(card), needed - peak + is_proven * error.scattered_bytes
        held = max(0, needed - resident - error.op_bytes - scattered)
        return dataclasses.replace(
            error, needed_bytes=needed, resident_bytes=resident, held_bytes=held, scattered_bytes=scattered
        )

    def plan(self, rooms: Mapping[int, Room]) -> Plan:
        """Raises NoRoomError."""
        tight = [
            (self._tightest._lesser(card, _NEARLY_DEAR), room)
            for card, room in rooms.items()
            if not self._is_roomy(card, room)
        ]
        if short := next((least for least, room in tight if least.needed_bytes > room.card_bytes), None):
            raise short
        is_direct = len(rooms) < 2 or all(self._may_be_direct(least, room) for least, room in tight)
        for planner in self._planners(is_direct):
            cards = {card: planner._cards[card].plan(room) for card, room in rooms.items()}
            if (failing := next((card for card, own in cards.items() if not own.holds), None)) is None:
                return planner._plan_of(cards)
        assert failing is not None
        raise _more_than(self.least(failing), rooms[failing].card_bytes + 1)

    def _planners(self, is_direct: bool) -> Iterator[Planner]:
        if is_direct:
            yield self
        if not is_direct or self._tightest is not self:
            yield self._tightest

    def _may_be_direct(self, least: NoRoomError, room: Room) -> bool:
        free_bytes = room.card_bytes - least.resident_bytes
        is_wide = _DIRECT * (least.needed_bytes - least.resident_bytes) <= free_bytes
        return is_wide and self._least(least.card, is_proven=False).needed_bytes <= room.card_bytes

    def _plan_of(self, cards: Mapping[int, CardPlan]) -> Plan:
        loops = {
            i: own._plan_of({card: plan.bodies[i] for card, plan in cards.items()}) for i, own in self.loops.items()
        }
        return Plan(self.program, self.order, cards, loops)

    def is_cramped(self, rooms: Mapping[int, Room]) -> bool:
        """Whether some card has room for little more than its largest op. With a loop, that is not known."""
        return not self.loops and any(self._largest_ops_in(card, room) < _CRAMPED for card, room in rooms.items())

    def _is_roomy(self, card: int, room: Room) -> bool:
        """Whether there is so much room that the slow, exact answer of `least` cannot be no."""
        return not self.loops and self._largest_ops_in(card, room) >= _ROOMY

    def _largest_ops_in(self, card: int, room: Room) -> float:
        timeline = self.timelines[card]
        moving_bytes = Gaps(timeline).least_usage.max() - timeline.fixed_bytes
        return (room.card_bytes - timeline.fixed_bytes) / max(1, moving_bytes)
