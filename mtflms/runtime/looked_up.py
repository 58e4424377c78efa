"""Keeps the lookups of a run beside the training step from costing other runs memory.

Once rows of a resource variable have been looked up or changed, TensorFlow copies it for each whole read, for good.
A plan counts on that only for its own step's lookups.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from mtflms.graph import optimize
from mtflms.graph.nodes import SCOPE, Node
from mtflms.graph.op_types import STOPS_COPYING, runs_a_function
from mtflms.graph.step import Step
from mtflms.graph.variables import BY_ROWS, copied_on_read
from mtflms.runtime.own_session import Graft, OwnSession
from mtflms.runtime.room import is_a_step_under_way


def _used_by_rows(step: Step) -> set[str]:
    calls = (node for node in step.nodes.values() if runs_a_function(node.op))
    is_in_a_call = any(step.holds(node, lambda op: op.startswith(BY_ROWS)) for node in calls)
    return copied_on_read((optimize.inline(step, keeps_xla=False) if is_in_a_call else step).nodes)


class Lookups:
    """Those of one session. What training looks up is left as it is: a variable may move when its copying starts."""

    def __init__(self, own: OwnSession) -> None:
        self._own, self._copied, self._trained = own, set[str](), set[str]()
        self._rows = functools.cache(_used_by_rows)
        self._stoppers: dict[str, tuple[Graft, Step]] = {}

    @contextlib.contextmanager
    def apart(self, step: Step, trains: bool) -> Iterator[None]:
        """Around each run. While another thread's step may be changing rows, the copying has to go on."""
        rows = self._rows(step)
        others = {name for name in self._copied - self._trained - rows if name in step.nodes}
        if others and not is_a_step_under_way():
            self._copied -= others
            for name in sorted(others):
                self._stop_copying(step.nodes[name]._replace(after=()), step.source)
        yield
        (self._trained if trains else self._copied).update(rows)

    def _stop_copying(self, variable: Node, source: tf.Graph) -> None:
        if variable.name not in self._stoppers:
            stop = Node(f"{SCOPE}/stop/{variable.name}", STOPS_COPYING, (variable.output(),))
            stopping = Step({variable.name: variable, stop.name: stop}, {}, source, targets=(stop.name,))
            self._stoppers[variable.name] = self._own.install(stopping), stopping
        graft, stopping = self._stoppers[variable.name]
        with contextlib.suppress(tf.errors.FailedPreconditionError):  # A lookup in a branch has not run.
            graft.run(stopping, {}, None, None)
