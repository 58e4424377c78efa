"""From a captured Step to the one that TensorFlow would really run. A new pass is one more line here."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.devices.cards import Card
from mtflms.graph import optimize
from mtflms.graph.control_flow import split_into_frames
from mtflms.graph.nodes import Node, port, producer
from mtflms.graph.passes import (
    counters,
    fetched_writers,
    identity_n,
    known_conditions,
    late_reads,
    loop_invariants,
    optionals,
    seeded,
    transfers,
    turns,
    unused_carries,
)
from mtflms.graph.placer import Groups, place, with_optionals_beside_their_lists, with_variables_on_host
from mtflms.graph.read import shapes, unplanned
from mtflms.graph.step import Step
from mtflms.pipeline import proof


class Beside(NamedTuple):
    """What the other runs of a session must know of its step, where they cannot run as in stock.

    Attributes:
        host_state: The variables that live on the host.
        room_bytes: The smallest card's. `free_bytes` is what the variables leave of it.
        have_values: The variables that an earlier run assigns.
        whole_share: How much of the free memory can be expected in one piece.
    """

    host_state: Collection[str]
    room_bytes: int
    free_bytes: int
    have_values: Collection[str]
    whole_share: float = 0.75


def _serving_the_host(step: Step, beside: Beside) -> Step:
    step = with_variables_on_host(step, beside.host_state)
    return transfers.keep_off_the_cards(step, beside.host_state, beside.room_bytes)


@dataclass(frozen=True)
class Preparation:
    """How the steps of one session, or of one function, are prepared.

    Attributes:
        config: The user's options, which Grappler follows.
        draws_scope: Steps with the same one share their random sequences. See Note [Seeded draws].
        shares_ops: Whether its steps can share an op, as a local session's do outside loops.
    """

    cards: Sequence[Card]
    config: tf.ConfigProto
    draws_scope: str
    shares_ops: bool = True
    names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(card.name for card in self.cards))

    def for_a_plan(self, step: Step, truths: Mapping[str, bool], is_aside: bool = False) -> Step:
        """`truths` are the conditions that are fed. What comes back leaves nothing to XLA or in a function.

        A run that `is_aside` of the model's step leaves no large constant on a card, where that step needs the room.
        """
        step = counters.count_first(step)
        step = known_conditions.settle(step, truths)
        step = flat = self._flat(self._with_chosen_implementations(step), keeps_xla=False)
        step = optionals.unwrap(step)
        step = loop_invariants.hoist(step)
        step = unused_carries.drop(identity_n.split(step))
        step = fetched_writers.cover(proof.after_passes(flat, step))
        step = with_optionals_beside_their_lists(self._optimized(self._placed(step)))
        return transfers.constants_on_host(step) if is_aside and not step.runs_a_model else step

    def fits_as_it_is(self, step: Step, free_bytes: int) -> bool:
        """Whether a run with no plan has room, in any order, in what the variables leave of a card."""
        return unplanned.most_bytes(optimize.inline(step, True)) <= free_bytes

    def would_gain_by_a_plan(self, step: Step, beside: Beside) -> bool:
        """Whether a card may lack room for the updates that it computes. With no plan, the host would compute them.

        A plan could only guess a size that is not known.
        """
        step = _serving_the_host(optimize.inline(step, True), beside)
        most_bytes = unplanned.known_most_bytes(step) if unplanned.computes_updates(step, beside.have_values) else None
        return most_bytes is not None and most_bytes > beside.free_bytes

    def without_a_plan(self, step: Step, beside: Beside | None = None, is_partial: bool = False) -> Step:
        """For a run with no plan, which may have to leave room `beside` the session's step."""
        step = stock = transfers.broadcast_on_host(self._flat(step, keeps_xla=True))
        if beside:
            step = _serving_the_host(transfers.first_values_on_host(step, beside.free_bytes), beside)
            step = step if step.runs_a_model else transfers.updates_on_host(step, beside.free_bytes)
        step = self._placed(step) if step.runs_a_model else place(step, self.names, None)
        step = optimize.optimize(late_reads.keep(stock, step) if beside else step, self.config, self._capabilities)
        step = step if step.runs_a_model else transfers.constants_on_host(step)
        if beside is None:
            return step
        spare_bytes = int(beside.whole_share * beside.free_bytes)
        step = transfers.pin_state(step)
        return turns.one_at_a_time(step, beside.host_state, beside.have_values, spare_bytes, is_partial)

    def on_host(self, step: Step, variables: Collection[str]) -> Step:
        """For variables that live there, and that this step cannot stream: what uses them runs there too."""
        return late_reads.keep(step, self._placed(with_variables_on_host(step, variables)))

    @property
    def _capabilities(self) -> dict[str, str]:
        return {card.name: card.capability for card in self.cards}

    def _with_chosen_implementations(self, step: Step) -> Step:
        """Keras gives an LSTM or a GRU one function for cuDNN and one that loops. The choice depends on the device."""
        if not optimize.has_implementations(step):
            return step
        return optimize.choose_implementations(
            self._placed(optimize.inline(step, False)), self.config, self._capabilities
        )

    def _flat(self, step: Step, keeps_xla: bool) -> Step:
        step = optimize.inline(step, keeps_xla)
        unshared = {name for loop in split_into_frames(step.nodes).loops for name in loop.names}
        return seeded.count_draws(step, unshared if self.shares_ops else step.nodes, self.draws_scope)

    def _optimized(self, step: Step) -> Step:
        step = optimize.optimize(step, self.config, self._capabilities)
        return step if all(node.device for node in step.nodes.values()) else self._placed(step)

    def _placed(self, step: Step) -> Step:
        """TensorFlow gives the first card all that asks for none. On a mesh, an op follows its largest input."""
        if len({node.device for node in step.nodes.values()} & set(self.names)) < 2:
            return place(step, self.names, lambda node, groups: "")
        specs = shapes.infer(step, {})

        def elements(tensor: str) -> float:
            shape = specs[producer(tensor)][port(tensor)].shape
            return math.inf if shape is None else math.prod(shape)

        def follow(node: Node, groups: Groups) -> str:
            held = [t for t in node.inputs if groups.device_of(producer(t)) in self.names and elements(t) > 1]
            return groups.device_of(producer(max(held, key=elements))) if held else ""

        return place(step, self.names, follow)
