"""Keeps the lookups of a run beside the training step from costing other runs memory.

Once rows of a resource variable have been looked up or changed, TensorFlow copies it for each whole read, for good.
A plan counts on that only for its own step's lookups.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import SCOPE, Node
from mtflms.graph.op_types import STOPS_COPYING
from mtflms.graph.step import Step
from mtflms.graph.variables import copied_on_read
from mtflms.runtime.own_session import Graft, OwnSession
from mtflms.runtime.room import is_a_step_under_way


class Lookups:
    """Those of one session. What training looks up is left as it is: a variable may move when its copying starts."""

    def __init__(self, own: OwnSession) -> None:
        self._own, self._copied, self._trained = own, set[str](), set[str]()
        self._rows = functools.cache(lambda step: copied_on_read(step.nodes))
        self._stoppers: dict[frozenset[str], tuple[Graft, Step]] = {}

    @contextlib.contextmanager
    def apart(self, step: Step, trains: bool) -> Iterator[None]:
        """Around each run. While another thread's step may be changing rows, the copying has to go on."""
        rows = self._rows(step)
        others = frozenset(name for name in self._copied - self._trained - rows if name in step.nodes)
        if others and not is_a_step_under_way():
            self._copied -= others
            self._stop_copying(step, others)
        yield
        (self._trained if trains else self._copied).update(rows)

    def _stop_copying(self, step: Step, names: frozenset[str]) -> None:
        if names not in self._stoppers:
            variables = [step.nodes[name]._replace(after=()) for name in sorted(names)]
            stops = [Node(f"{SCOPE}/stop/{own.name}", STOPS_COPYING, (own.output(),)) for own in variables]
            nodes = {node.name: node for node in (*variables, *stops)}
            stopping = Step(nodes, {}, step.source, targets=tuple(node.name for node in stops))
            self._stoppers[names] = self._own.install(stopping), stopping
        graft, stopping = self._stoppers[names]
        with contextlib.suppress(tf.errors.FailedPreconditionError):  # A lookup in a branch has not run.
            graft.run(stopping, {}, None, None)
