"""Makes a Schedule's requests and frees in an Arena, in the order that they have on a card, through its loops too."""

from __future__ import annotations

import bisect
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterator
from typing import NamedTuple

from mtflms.planner.arena import Arena, Block
from mtflms.planner.program import NONE
from mtflms.planner.stacks import Memory
from mtflms.planner.swaps import Schedule
from mtflms.planner.timeline import Body, Step

GUESSES = 8  # So many seeds cover what kernels that are not familiar may do.

_TRIPS_ALONE = 3  # For a body whose loop is not known yet.
_MOST_TRIPS = 8  # A loop whose layout has not repeated by then is left to the headroom.
_STACKING_TRIPS, _OUTER_TRIPS = 48, 6  # What later ones do to stacks is done in lumps.

Request = tuple[int, int, int, Block | None]  # Its step, its buffer or NONE, its size, and where it went if anywhere.
Blocks = dict[int, Block | None]


class _Run(NamedTuple):
    """In so large a share of cases as `doubt`, an op does not write over its input after all.

    Attributes:
        uses: How many steps use each stack that is followed.
    """

    memory: Memory
    uses: Counter[str]
    doubt: float
    seed: int
    chance: random.Random
    slot_bytes: int

    def overwrites(self, step: Step, size: dict[int, int]) -> tuple[int, ...]:
        found = step.overwrites if step.makes else ()
        if self.seed and step.makes and not step.is_familiar and self.chance.random() < self.seed / (GUESSES - 1):
            found = tuple(own for own in step.reads if size[own] == size[step.makes[0]])
        return found if found and self.chance.random() >= self.doubt else ()


class _Turn(NamedTuple):
    """A step that asks for memory or frees some. Its requests are buffers with their sizes.

    Attributes:
        spent: The buffers that nothing needs after it, so that it may write over them.
        frees: The buffers that it is the last to use, each with the turn before which it is freed.
    """

    position: int
    step: Step
    arriving: list[tuple[int, int]]
    made: list[tuple[int, int]]
    spent: list[int]
    frees: list[tuple[int, int]]


class Replay:
    """It `is_familiar` if each of its steps is, in its loops too."""

    def __init__(self, schedule: Schedule) -> None:
        self._timeline, steps = schedule.timeline, schedule.timeline.steps
        self._size, self._turns = dict(self._timeline.size), _turns(schedule)
        self._bodies = {at: Replay(own.body.schedule) for at, own in enumerate(steps) if own.body and own.body.schedule}
        inner = self._bodies.values()
        self.is_familiar: bool = all(step.is_familiar for step in steps) and all(own.is_familiar for own in inner)
        self._uses, last_use = Counter[str](), dict[str, int]()
        for at, step in enumerate(steps):
            if step.uses or step.body:
                own = Counter(use.stack for use in step.uses)
                own.update(self._bodies[at]._uses if at in self._bodies else ())
                self._uses += own
                last_use |= dict.fromkeys(own, at)
        self._last_used_at = defaultdict[int, list[str]](list)
        for stack, at in last_use.items():
            self._last_used_at[at].append(stack)

    def requests(self, arena: Arena, doubt: float = 0.0, borrows: bool = False, seed: int = 0) -> Iterator[Request]:
        """If it is a loop's body, what one trip ends with, the next has.

        If it `borrows`, what the first begins with lies elsewhere and is not its to write over, as a constant is not.
        The larger the `seed`, the more of the kernels that are not familiar write over an input.
        """
        first, last = self._timeline.steps[0].arrives, self._timeline.steps[-1].holds
        uses = self._uses if self._timeline.stack_bytes else Counter()
        run = _Run(memory := Memory(arena), uses, doubt, seed, random.Random(seed), self._timeline.nursery.slot_bytes)
        given: Blocks = {}
        for trip in range(_TRIPS_ALONE if first and last else 1):
            left = defaultdict(list)
            for buffer, block in (yield from self._trip(run, given, first * (borrows and not trip))).items():
                left[self._size[buffer]].append(block)
            given = {buffer: left[self._size[buffer]].pop() for buffer in first if left[self._size[buffer]]}
            for block in (block for blocks in left.values() for block in blocks):
                memory.give(block)

    def _trip(self, run: _Run, given: Blocks, borrowed: Collection[int]) -> Generator[Request, None, Blocks]:
        """Begins with the `given` blocks, and returns those that it ends with."""
        size, memory, arena, last = self._size, run.memory, run.memory.arena, len(self._timeline.steps) - 1
        blocks, ended = dict(given), Blocks()
        fenced: dict[int, list[Block | None]] = defaultdict(list)
        for number, (position, step, asked, made, spent, frees) in enumerate(self._turns):
            for block in fenced.pop(number, ()):
                memory.give(block)
            kept = NONE
            for own in run.overwrites(step, size) if step.overwrites or not step.is_familiar else ():
                if own in spent and own not in borrowed and not memory.is_shared(blocks.get(own)):
                    kept, made = own, made[1:]
                    break
            if not position:
                asked = [own for own in asked if not (own[0] in borrowed or own[0] in given)]
            if position not in self._bodies:
                if step.scratch:
                    scratch = [(NONE, piece) for piece in step.scratch if piece > run.slot_bytes]
                    made = scratch + made if step.takes_scratch_first else made + scratch
                asked = asked + made
            temporaries, uses = [], step.uses if run.uses else ()
            for use in uses:
                if use.way in ("pop", "get") and (block := memory.entry(use)):
                    blocks[use.buffer], asked = block, [own for own in asked if own[0] != use.buffer]
            for buffer, size_bytes in asked:
                block = arena.take(size_bytes)
                if buffer == NONE:
                    temporaries.append(block)
                else:
                    blocks[buffer] = block
                yield position, buffer, size_bytes, block
            for use in uses:
                if use.way == "put":
                    memory.put(use.stack, use.entry_bytes, blocks.get(use.buffer))
                for _ in range(use.entries if use.way == "cut" else 0):
                    yield position, NONE, use.entry_bytes, memory.add(use.stack, use.entry_bytes)
            if step.body and position in self._bodies:
                for _, _, size_bytes, block in self._loop(run, self._turns[number], step.body, blocks):
                    yield position, NONE, size_bytes, block
            if kept != NONE:
                blocks[step.makes[0]] = blocks.pop(kept, None)
            for block in temporaries:
                memory.give(block)
            if position in self._last_used_at:
                memory.empty(own for own in self._last_used_at[position] if self._uses[own] == run.uses[own])
            for buffer, turn in frees:
                if position < last:
                    fenced[turn].append(blocks.pop(buffer, None))
                elif buffer in blocks:
                    ended[buffer] = blocks.pop(buffer)
        for block in fenced[len(self._turns)]:
            memory.give(block)
        return ended

    def _loop(self, run: _Run, turn: _Turn, body: Body, blocks: Blocks) -> Iterator[Request]:
        """Takes what it carries out of `blocks`, and puts its outputs there. Once trips repeat, it skips ahead."""
        inner = self._bodies[turn.position]
        moving = [own for own in body.carries if not own.is_settled and own.argument in inner._size]
        given = {own.argument: blocks.pop(own.source, None) for own in moving if own.source in turn.spent}
        seen: list[Blocks] = []
        trips_left, is_stacking = body.trips, bool(run.uses and inner._uses)
        is_outer = any(own._uses for own in inner._bodies.values())
        most_trips = (_OUTER_TRIPS if is_outer else _STACKING_TRIPS) if is_stacking else _MOST_TRIPS
        while trips_left and len(seen) < most_trips:
            seen.append(given)
            if is_stacking and len(seen) == most_trips // 2:
                before = run.memory.tally()
            if is_stacking and len(seen) == most_trips:
                lumps = run.memory.repeat(before, (trips_left - 1) / (most_trips // 2))
                yield from ((NONE, NONE, *lump) for lump in lumps)
            ended = yield from inner._trip(run, given, {own.argument for own in moving} - given.keys())
            given = {own.argument: ended.pop(own.result) for own in moving if own.result in ended}
            for block in ended.values():
                run.memory.give(block)
            trips_left -= 1
            if given in seen and not is_stacking:
                trips_left %= seen[::-1].index(given) + 1
        places = {
            own.output: given.pop(own.argument) for own in moving if own.argument in given and own.output in self._size
        }
        places |= {
            own.output: blocks.pop(own.source) for own in body.carries if own.is_settled and own.source in blocks
        }
        for block in given.values():
            run.memory.give(block)
        for buffer, size_bytes in turn.made:
            blocks[buffer] = places[buffer] if buffer in places else run.memory.arena.take(size_bytes)
            yield turn.position, buffer, size_bytes, blocks[buffer]


def _turns(schedule: Schedule) -> list[_Turn]:
    steps, size, dying = schedule.timeline.steps, schedule.timeline.size, _dying(schedule)
    loads = defaultdict(list)
    for load in schedule.loads:
        loads[load.start].append(load.buffer)
    asking = (
        at for at, step in enumerate(steps) if step.makes or step.arrives or step.scratch or step.body or step.uses
    )
    positions = sorted({*asking, *loads, *dying})
    return [
        _Turn(
            at,
            step := steps[at],
            [(own, size[own]) for own in (*loads[at], *step.arrives)],
            [(own, size[own]) for own in step.makes],
            [own for own, fence in dying[at] if fence == NONE and own not in step.holds],
            [(own, bisect.bisect_left(positions, max(fence, at + 1))) for own, fence in dying[at]],
        )
        for at in positions
    ]


def _dying(schedule: Schedule) -> dict[int, list[tuple[int, int]]]:
    """For each step, the buffers that leave the card after it, each with its fence or NONE."""
    steps, dying = schedule.timeline.steps, defaultdict(list)
    first_uses = {(load.buffer, load.use) for load in schedule.loads}
    fences = {(s.buffer, s.made): len(steps) if s.fence == NONE else s.fence for s in schedule.sends}
    alive: dict[int, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        new = step.makes + step.arrives
        for buffer in new + step.reads + step.holds:
            last, fence = alive.get(buffer, (position, NONE))
            if last < position and (buffer in new or (buffer, position) in first_uses):
                dying[last].append((buffer, fence))
                fence = NONE
            alive[buffer] = (position, fences.get((buffer, position), fence))
    for buffer, (last, fence) in alive.items():
        dying[last].append((buffer, fence))
    return dying
