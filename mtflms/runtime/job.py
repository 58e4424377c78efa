"""A Job: all that has been asked for one graph or function. However many ways in meet, they fill in one."""

from __future__ import annotations

import dataclasses
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig
from mtflms.devices.cards import Card
from mtflms.graph.capture.fetches import Fetches
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.ibm_options import Limits
from mtflms.graph.nodes import SCOPE
from mtflms.pipeline.model_facts import ModelFacts
from mtflms.planner.search import MARGIN_SHARE
from mtflms.runtime.process import PROCESS

if TYPE_CHECKING:
    from mtflms.runtime.plan import Plan

_ATTRIBUTE = "_mtflms_job"


class Settings(NamedTuple):
    """A config that is None is built from the Gin bindings. When these change, the next step gets a new plan."""

    swaps: bool
    swap: SwapConfig | None
    placement: PlacementConfig | None
    limits: Limits

    def swap_for(self, cards: Sequence[Card]) -> SwapConfig | None:
        """Within IBM's limits. It is None where only placement is checked."""
        if not self.swaps:
            return None
        swap = self.swap or SwapConfig()
        swap = swap if self.limits.enabled else dataclasses.replace(swap, enabled=False)
        budgets = [swap._budget_bytes(card.label, card.limit_bytes) for card in cards[:1]]
        most = [self.limits.most_bytes(card.limit_bytes) for card in cards[:1]]
        return dataclasses.replace(swap, budget=max(1, *most)) if most < budgets else swap


@dataclass(eq=False)
class Job:
    """The settings of one graph or function, and the plans that have come of them.

    Attributes:
        find_step: Declares the step before any session runs it, which lets its variables live on the host.
        is_off: Keeps mtflms out of this graph's sessions altogether.
        is_wrapped: Whether a wrapper can build the graph again.
        replicas: The threads in which a wrapper has run the model_fn. A strategy has one for each card.
        declared: The plan of the declared step.
        latest: The plan that the step last ran with.
        batches: How many each op of a session has taken.
        margin_share: Of the budget, what its plans leave free if they can.
        before_refusing: Called between two steps, when the card no longer has room for any plan.
    """

    swaps: bool = False
    swap: SwapConfig | None = None
    placement: PlacementConfig | None = None
    limits: Limits = field(default_factory=Limits)
    find_step: Callable[[], Fetches] | None = None
    model: ModelFacts = field(default_factory=ModelFacts)
    report_dir: str | None = None
    is_off: bool = False
    is_wrapped: bool = False
    replicas: set[threading.Thread] = field(default_factory=set)
    has_hook: bool = False
    declared: Plan | None = None
    latest: Plan | None = None
    steps_run: int = 0
    batches: Counter[str] = field(default_factory=Counter)
    margin_share: float = MARGIN_SHARE
    before_refusing: Callable[[], None] | None = None
    draws_scope: str = field(default_factory=lambda: f"{SCOPE}_draws_{uuid.uuid4().hex}")
    _copy: SessionGraph | None = None

    @classmethod
    def of(cls, graph: tf.Graph) -> Job:
        if not cls.is_on(graph):
            setattr(graph, _ATTRIBUTE, cls())
        return getattr(graph, _ATTRIBUTE)

    @staticmethod
    def is_on(graph: tf.Graph) -> bool:
        return hasattr(graph, _ATTRIBUTE)

    @property
    def settings(self) -> Settings:
        swaps = self.swaps or (PROCESS.is_enabled and self.find_step is None)
        return Settings(swaps, self.swap or PROCESS.swap, self.placement or PROCESS.placement, self.limits)

    def copy_of(self, graph: tf.Graph, cards: Sequence[Card]) -> SessionGraph:
        """For a new session, which sees the graph as it is now."""
        names = tuple(card.name for card in cards)
        if self._copy is None or (self._copy.version, self._copy.cards) != (graph.version, names):
            swap = self.settings.swap_for([])
            self._copy = SessionGraph(graph, names, frees_variables=bool(swap and swap.enabled))
        return self._copy

    def forget(self) -> None:
        """For when the graph has been edited since its step was planned."""
        self.declared = self.latest = self._copy = None
