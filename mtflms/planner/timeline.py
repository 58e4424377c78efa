"""One card's view of an ordered step: the chain of ops that touch its buffers, and the bytes alive at each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mtflms.planner.nursery import Nursery
from mtflms.planner.stacks import Use

if TYPE_CHECKING:
    from mtflms.planner.swaps import Schedule


class Carry(NamedTuple):
    """The buffers of one thing that a loop carries, outside and in its body. `source` is NONE unless it is given up."""

    source: int
    argument: int
    result: int
    output: int
    is_settled: bool = False  # See `carried`.


class Body(NamedTuple):
    """What a loop's step does. So many `shared_bytes` of the step's own buffers count towards the body's peak."""

    trips: int
    carries: tuple[Carry, ...] = ()
    shared_bytes: int = 0
    peak_bytes: int = 0
    schedule: Schedule | None = None


class Step(NamedTuple):
    """One link of the chain. The first and the last step have no op."""

    op: int
    reads: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    workspace_bytes: int = 0
    seconds: float = 0.0
    arrives: tuple[int, ...] = ()  # Buffers that an unchained op may make from here on.
    holds: tuple[int, ...] = ()  # Buffers that an unchained op may need up to here.
    stores: tuple[int, ...] = ()  # Buffers that a host op needs, and that are ready from here on.
    offers: tuple[int, ...] = ()  # Buffers that start on the host, and that it cannot have until this step is done.
    variables: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    repeatable: bool = False
    again: bool = False
    overwrites: tuple[int, ...] = ()  # Its output takes the place of the first of these that nothing else holds.
    scratch: tuple[int, ...] = ()  # The pieces of the workspace.
    takes_scratch_first: bool = False
    body: Body | None = None
    is_familiar: bool = True
    waits: tuple[int, ...] = ()  # Ops of other cards. See Note [Receives].
    host_idle: float = 0.0  # The part of its seconds that the host does not need. See Note [Two clocks].
    card_idle: float = 0.0
    uses: tuple[Use, ...] = ()  # See Note [Entries].

    def repeated(self) -> Step:
        return self._replace(arrives=(), holds=(), stores=(), offers=(), writes=(), waits=(), uses=(), again=True)


@dataclass(frozen=True)
class Timeline:
    """The buffers in `size` are followed one by one. The others are at most `small_limit`. See Note [Nursery].

    Attributes:
        fixed_bytes: The variables, the nursery, the `constant_bytes` and the `stack_bytes`.
        on_host: The buffers that start out there.
        gated: Those that arrive just before the step that lists them, and no sooner. See Note [Receives].
        is_irregular: Whether its requests differ from one time to the next, by a branch or by what a loop carries.
        small_bytes: The most that the small buffers take at once, and `largest_small_bytes` that one of them does.
        small_entry_bytes: The small buffers that it puts on stacks which stay on the card.
        early: The unchained ops that would make a small buffer before the nursery is there.
        late: The ops that can wait for the end of the nursery, since nothing waits for them.
    """

    steps: Sequence[Step]
    size: Mapping[int, int]
    fixed_bytes: int
    movable: frozenset[int]
    on_host: frozenset[int] = frozenset()
    gated: frozenset[int] = frozenset()
    is_irregular: bool = False
    constant_bytes: int = 0
    stack_bytes: int = 0
    small_bytes: int = 0
    largest_small_bytes: int = 0
    small_limit: int = 0
    small_entry_bytes: int = 0
    early: tuple[int, ...] = ()
    late: tuple[int, ...] = ()
    nursery: Nursery = field(default_factory=Nursery)

    @property
    def bottom_bytes(self) -> int:
        """Those of the fixed bytes that lie below all else. See Note [Entries]."""
        return self.fixed_bytes - self.stack_bytes

    @cached_property
    def is_replayed_exactly(self) -> bool:
        """Whether its requests come in one order, with no branch, loop, other card or strange kernel to change it."""
        is_plain = all(step.is_familiar and not (step.body or step.waits or step.uses) for step in self.steps)
        return is_plain and not (self.is_irregular or self.gated)

    @cached_property
    def clock(self) -> np.ndarray:
        """With no copies, when each step starts on the card, and when the last ends."""
        host, card = self._busy
        return card + np.maximum.accumulate(host - card)

    @cached_property
    def due(self) -> np.ndarray:
        """The latest that the host may come to each step, if the last is to end in time. See Note [Two clocks]."""
        host, card = self._busy
        return host + self.seconds - card[-1] - np.maximum.accumulate((host - card)[::-1])[::-1]

    @cached_property
    def _busy(self) -> tuple[np.ndarray, np.ndarray]:
        seconds, host_idle, card_idle = np.array([(s.seconds, s.host_idle, s.card_idle) for s in self.steps]).T
        return np.cumsum([0.0, *(seconds - host_idle)]), np.cumsum([0.0, *(seconds - card_idle)])

    @property
    def seconds(self) -> float:
        return float(self.clock[-1])


def activation_peak(timeline: Timeline) -> int:
    """The step after which most bytes wait that cheap ops made: in training, the turn from forward to backward."""
    last_read = {buffer: index for index, step in enumerate(timeline.steps) for buffer in step.reads}
    change = np.zeros(len(timeline.steps) + 1)
    for index, step in enumerate(timeline.steps):
        for buffer in step.makes if step.repeatable else ():
            end = last_read.get(buffer, index)
            weight = timeline.size[buffer] * (end - index) ** 0.5  # What waits only briefly is no activation.
            change[index] += weight
            change[end] -= weight
    return int(np.argmax(np.cumsum(change)))
