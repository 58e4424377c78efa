"""Lets one object see each session that is made on a graph, and each of that session's runs.

A hook learns neither the session's options nor its target, and the graph must be changed before the session first
runs. Only here are both possible. Sessions on any other graph pass through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager import context

_ATTRIBUTE = "_mtflms_supervisor"


class Supervisor(Protocol):
    def before_session(self, target: str, config: Any) -> Any:
        """Returns the ConfigProto to make the session with."""

    def run(self, stock_run: Callable[..., Any], fetches: Any, options: Any, metadata: Any) -> Any:
        """Stands in for `session.run`. `stock_run` takes the options and the metadata."""


def supervisor_of(graph: Any) -> Any:
    return getattr(graph, _ATTRIBUTE, None)


def supervise(graph: Any, supervisor: Supervisor) -> None:
    _patch_sessions()
    setattr(graph, _ATTRIBUTE, supervisor)


def default_config() -> Any:
    """What a session gets when it is given no ConfigProto."""
    return context.context().config


@functools.cache
def _patch_sessions() -> None:
    stock_init, stock_run = BaseSession.__init__, BaseSession.run

    @functools.wraps(stock_init)
    def init(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        supervisor = supervisor_of(tf.get_default_graph() if graph is None else graph)
        if supervisor is not None and isinstance(config, tf.ConfigProto | None):
            self._session = None  # The destructor reads it, also when the supervisor refuses.
            config = supervisor.before_session(tf.compat.as_str(target or ""), config or default_config())
        stock_init(self, target, graph, config)

    @functools.wraps(stock_run)
    def run(self: Any, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        supervisor = supervisor_of(self.graph)
        if supervisor is None:
            return stock_run(self, fetches, feed_dict, options, run_metadata)
        return supervisor.run(functools.partial(stock_run, self, fetches, feed_dict), fetches, options, run_metadata)

    BaseSession.__init__, BaseSession.run = init, run
