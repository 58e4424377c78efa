"""What has been asked of mtflms for the whole process: by `enable`, by IBM's classes and by a launcher."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig
from mtflms.graph.ibm_options import Limits

if TYPE_CHECKING:
    from mtflms.runtime.plan import Question

MakeHook = Callable[["tf.estimator.EstimatorSpec", int | None], tf.train.SessionRunHook | None]
Listener = TypeVar("Listener")


@dataclass
class Process:
    """The settings and listeners that hold for every Job.

    Attributes:
        is_enabled: Whether every step that runs a model is planned. `swap` and `placement` are the defaults.
        watches_sessions: Whether any session may come to need a plan, and not only one on a graph that has a Job.
        functions: The Limits for every function, if IBM's classes have asked for that. `models` has those for some.
        version: It changes with each of the above.
        trains_eagerly: Whether gradients have been computed op by op.
        report_dir: For steps that have no model_dir.
        before_planning: They are told of each step that is about to be planned, and may raise.
        training_hooks: Functions of an EstimatorSpec and the batch size. Each may return a hook for that training.
    """

    is_enabled: bool = False
    watches_sessions: bool = False
    swap: SwapConfig | None = None
    placement: PlacementConfig | None = None
    functions: Limits | None = None
    models: weakref.WeakKeyDictionary[object, Limits] = field(default_factory=weakref.WeakKeyDictionary)
    version: int = 0
    trains_eagerly: bool = False
    report_dir: str = "mtflms-report"
    before_planning: list[Callable[[Question], None]] = field(default_factory=list)
    training_hooks: list[MakeHook] = field(default_factory=list)

    def with_training_hook(self, make_hook: MakeHook) -> contextlib.AbstractContextManager[None]:
        return _added(self.training_hooks, make_hook)

    def announcing_to(self, listener: Callable[[Question], None]) -> contextlib.AbstractContextManager[None]:
        return _added(self.before_planning, listener)


PROCESS = Process()


@contextlib.contextmanager
def _added(listeners: list[Listener], listener: Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
