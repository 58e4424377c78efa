"""Plans one card: a Schedule inside each loop, and one around them that is known to hold with those."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtflms.planner import allocator, compaction
from mtflms.planner.program import NONE, Path, Program
from mtflms.planner.search import MARGIN_SHARE, Room, best_schedule, leanest_schedule
from mtflms.planner.simulate import Simulation, simulate
from mtflms.planner.state import arguments_of
from mtflms.planner.swaps import Gaps, Schedule
from mtflms.planner.timeline import Body, Carry, Timeline

_SQUEEZES = (1.0, 0.9, 0.7, 0.4)  # What a body gets of the room that it could have beyond its least, in each try.


@dataclass(frozen=True)
class CardPlan:
    """`stock` is the ordered step with nothing moved and nothing repeated. `bodies` are by their loop's op.

    Unless it `holds`, it is a last resort that has failed the replay. A body may still pass within its step.
    """

    room: Room
    stock: Timeline
    schedule: Schedule
    simulation: Simulation
    bodies: Mapping[int, CardPlan]
    holds: bool = True

    @property
    def peak_bytes(self) -> int:
        """With the holes that a proof allows for."""
        return max(int(self.schedule.usage.max()), self.schedule.proven_bytes)


class Least(NamedTuple):
    """The smallest capacity that does, and the bytes in use at each step of the Timeline then."""

    needed_bytes: int
    usage: np.ndarray
    timeline: Timeline


class CardPlanner:
    """`settled` is as `carried.settled_paths` gives it."""

    def __init__(
        self,
        program: Program,
        timeline: Timeline,
        room: Room,
        loops: Mapping[int, CardPlanner],
        settled: Mapping[int, Collection[Path]],
    ) -> None:
        self.program, self.loops, self._room = program, loops, room
        self._positions = {step.op: at for at, step in enumerate(timeline.steps) if step.op in loops}
        steps = list(timeline.steps)
        later = set[int]()
        for position, step in reversed(list(enumerate(steps if loops else ()))):
            later.update(step.holds)
            if step.op in loops:
                steps[position] = step._replace(body=self._body(step.op, timeline, settled[step.op], later))
            later.update(step.reads)
        self.timeline = dataclasses.replace(timeline, steps=steps)

    @property
    def has_a_proof(self) -> bool:
        """Not if a stack on the card has large entries. See Note [Entries]."""
        return not (self.timeline.stack_bytes and self._makes_entries)

    @functools.cached_property
    def _makes_entries(self) -> bool:
        ways = (use.way for step in self.timeline.steps for use in step.uses)
        return not {"put", "cut"}.isdisjoint(ways) or any(own._makes_entries for own in self.loops.values())

    def _body(self, index: int, timeline: Timeline, settled: Collection[Path], later: Collection[int]) -> Body:
        op, owner = self.program.ops[index], self.program.buffer_of
        assert op.loop is not None
        body, given = op.loop.body, [owner[tensor] for tensor in op.inputs]
        kept = {buffer for at, buffer in enumerate(given) if at not in op.loop.carried}
        taken = {given[at] for at in op.loop.carried if given[at] not in kept and given[at] not in later}
        arguments, carries = arguments_of(body), []
        for path in op.loop.paths:
            source, output = given[path.input], NONE if path.output == NONE else op.outputs[path.output]
            source = source if source in taken and given.count(source) == 1 else NONE
            result = body.buffer_of[body.results[path.result]]
            carries.append(Carry(source, arguments[path.input], result, output, path in settled))
        counted = {*taken, *op.outputs}.difference(own.output for own in carries if own.is_settled)
        return Body(op.loop.trips, tuple(carries), sum(timeline.size.get(buffer, 0) for buffer in counted))

    def _with_bodies(self, bodies: Mapping[int, tuple[int, float, Schedule | None]]) -> Timeline:
        """Given the peak, the seconds and the Schedule of one trip of each loop."""
        steps = list(self.timeline.steps)
        for index, position in self._positions.items():
            step, (peak_bytes, seconds, schedule) = steps[position], bodies[index]
            assert step.body is not None
            steps[position] = step._replace(
                workspace_bytes=max(0, peak_bytes - step.body.shared_bytes),
                seconds=step.seconds + step.body.trips * seconds,
                body=step.body._replace(peak_bytes=peak_bytes, schedule=schedule),
            )
        return dataclasses.replace(self.timeline, steps=steps)

    def least(self, is_proven: bool) -> Least:
        return self._least_proven if is_proven else self._least_replayed

    @functools.cached_property
    def _least_proven(self) -> Least:
        timeline = self._with_bodies({i: (own.least(True).needed_bytes, 0.0, None) for i, own in self.loops.items()})
        capacity, usage = compaction.needs(timeline, self._room.unsplit_bytes)
        return Least(int(capacity.max()), usage, timeline)

    @functools.cached_property
    def _least_replayed(self) -> Least:
        schedule = self._leanest(self._room).schedule
        return Least(allocator.needed_bytes(schedule, self._room.unsplit_bytes), schedule.usage, schedule.timeline)

    def plan(self, room: Room) -> CardPlan:
        """The room must be that of one `least` or more. Bodies get less of it until the whole passes the replay."""
        bodies: dict[int, CardPlan] = {}
        for share in _SQUEEZES:
            rooms = {index: self._room_in(index, room, share) for index in self.loops}
            stale = [i for i, own in rooms.items() if i not in bodies or bodies[i].peak_bytes > own.card_bytes]
            bodies = bodies | {index: self.loops[index].plan(rooms[index]) for index in stale}
            if (stale or share == 1) and (plan := self._around(bodies, room, best_schedule)):
                return plan
        if plan := self._proven(room):
            return plan
        plan = self._leanest(room)
        return dataclasses.replace(plan, holds=_passes(plan.schedule, room))

    def has_a_last_resort(self) -> bool:
        """In the room that it was made for, be that a part of this card or the whole of a smaller one."""
        room, settings = self._room, self._room.allocator_settings
        whole = settings._replace(
            spare_bytes=min(settings.spare_bytes, int(MARGIN_SHARE * room.card_bytes / (1 - MARGIN_SHARE)))
        )
        schedule = self._leanest(room).schedule
        return all(_passes(schedule, dataclasses.replace(room, allocator_settings=own)) for own in {settings, whole})

    def _proven(self, room: Room) -> CardPlan | None:
        if not self.has_a_proof or self.least(True).needed_bytes > room.card_bytes:
            return None
        for is_generous in (True, False):
            bodies = {}
            for index, planner in self.loops.items():
                left_bytes = room.card_bytes - self._beside_loops[index].proven_bytes
                own = room.with_bytes(max(planner.least(True).needed_bytes, is_generous * left_bytes))
                if body := planner._proven(own):
                    bodies[index] = body
            if len(bodies) == len(self.loops) and (plan := self._around(bodies, room, _compacted)):
                return plan
        return None

    def _leanest(self, room: Room) -> CardPlan:
        bodies = {index: planner._leanest(room) for index, planner in self.loops.items()}
        plan = self._around(bodies, room, lambda timeline, _: leanest_schedule(timeline, room.costs))
        assert plan is not None
        return plan

    def _around(
        self, bodies: Mapping[int, CardPlan], room: Room, scheduled: Callable[[Timeline, Room], Schedule | None]
    ) -> CardPlan | None:
        planned = {index: (own.peak_bytes, own.simulation.seconds, own.schedule) for index, own in bodies.items()}
        if (schedule := scheduled(self._with_bodies(planned), room)) is None:
            return None
        stock = {index: (int(Gaps(own.stock).usage.max()), own.stock.seconds, None) for index, own in bodies.items()}
        return CardPlan(room, self._with_bodies(stock), schedule, simulate(schedule, room.costs), bodies)

    def _room_in(self, loop: int, room: Room, share: float) -> Room:
        """A loop runs many times, so it gets all the room that moving the rest can make."""
        beside = self._beside_loops[loop]
        most_bytes = room.card_bytes - beside.used_bytes
        if share == 1 and not beside.hole_bytes:
            return room.with_bytes(most_bytes)
        least_bytes = min(self.loops[loop].least(is_proven).needed_bytes for is_proven in (True, False))
        spare_bytes = max(0, most_bytes - beside.hole_bytes - least_bytes)
        return room.with_bytes(min(most_bytes, least_bytes + int(share * spare_bytes)))

    @functools.cached_property
    def _beside_loops(self) -> dict[int, _Beside]:
        found, timeline = dict.fromkeys(self.loops, _Beside()), self.timeline
        if self._positions:
            usage, proven = Gaps(timeline).least_usage, compaction.needs(timeline, self._room.unsplit_bytes)
        for loop, at in self._positions.items():
            body, capacity = timeline.steps[at].body, int(proven.capacity[at])
            assert body is not None
            found[loop] = _Beside(int(usage[at]) - body.shared_bytes, capacity - int(proven.usage[at]), capacity)
        return found


class _Beside(NamedTuple):
    """What cannot leave the card while a loop runs, the holes that this may leave, and what a proof takes for both."""

    used_bytes: int = 0
    hole_bytes: int = 0
    proven_bytes: int = 0


def _passes(schedule: Schedule, room: Room) -> bool:
    return not allocator.failed_requests(schedule, room.card_bytes, room.allocator_settings)


def _compacted(timeline: Timeline, room: Room) -> Schedule | None:
    return compaction.compacted(timeline, room.card_bytes, room.unsplit_bytes)
