"""The way in for every Session: an Estimator's, a hook's, Keras's in graph mode, or the program's own.

A hook learns neither the session's options nor its target, and variables get their place when they are first used.
So a declared step is planned as its session is made, and any other when its first batch arrives. See Note [Own graph].
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.training.experimental import mixed_precision_global_state

from mtflms import patches
from mtflms.devices import cards, options
from mtflms.devices.cards import Session
from mtflms.frontends import rank_cards
from mtflms.frontends.session_runs import SessionRuns, declare
from mtflms.graph.capture.fetches import Fetches, as_made, inputs_of
from mtflms.graph.nodes import reached_from
from mtflms.graph.op_types import BATCH_SOURCES
from mtflms.runtime import own_session
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS

_RUNS = "_mtflms_runs"


class _Unsent(NamedTuple):
    """RunOptions on their way through the code that flattens fetches and feeds, which does not look at them."""

    options: tf.RunOptions | None


def install() -> None:
    """Call it before the cards are opened. A session on a graph with no Job stays stock's, until `watch_all`."""
    options.ask_for_exact_chunks_early()
    rank_cards.install()
    patches.SESSION_INIT.add(_init)
    patches.SESSION_RUN.add(_run)
    patches.SESSION_DO_RUN.add(_do_run)
    patches.SESSION_MAKE_CALLABLE.add(_make_callable)
    patches.SESSION_CALLABLE_FROM_OPTIONS.add(_callable_from_options)
    patches.SESSION_PARTIAL_RUN_SETUP.add(_partial_run_setup)


def watch_all() -> None:
    """From now on any session may come to run a plan."""
    install()
    PROCESS.watches_sessions = True


def as_it_will_run(config: tf.ConfigProto | None) -> tf.ConfigProto:
    """The options that a session makes of those that it is given."""
    config = copy.deepcopy(config or options.default_config())
    rewrites = config.graph_options.rewrite_options
    if mixed_precision_global_state.is_mixed_precision_graph_rewrite_enabled():
        rewrites.auto_mixed_precision = RewriterConfig.ON
    return config


def _is_watched(graph: tf.Graph) -> bool:
    if isinstance(graph, options.OwnGraph) or not (PROCESS.watches_sessions or Job.is_on(graph)):
        return False
    return not Job.of(graph).is_off


def _init(
    stock: Callable[..., None], self: tf.Session, target: str = "", graph: tf.Graph | None = None, config: object = None
) -> None:
    graph = tf.get_default_graph() if graph is None else graph
    if not (isinstance(graph, tf.Graph) and isinstance(config, tf.ConfigProto | None) and _is_watched(graph)):
        return stock(self, target, graph, config)
    self._session = None  # The destructor reads it, also when the step is refused.
    job, config = Job.of(graph), as_it_will_run(config)
    may_swap = job.settings.swaps or job.find_step is None
    session = Session(tf.compat.as_str(target or ""), options.with_exact_chunks(config) if may_swap else config)
    if job.find_step:
        declare(job, session)
    if job.declared:
        is_stock = job.declared.decision.action in ("disabled", "not_planned")
    else:
        swap = job.settings.swap_for([])
        is_stock = not (swap.enabled if swap else may_swap)
    if is_stock or not (session.target or cards.visible_count(config)) or cards.imagined():
        stock(self, target, graph, options.without_cards(config) if cards.imagined() else session.config)
        own = None
    else:
        stock(self, target, own_graph := options.OwnGraph(), own_session.config_for(session))
        self._graph, self._config = graph, session.config
        # A proxy, or else the session would outlive its last user, and keep its variables on the card.
        own = own_session.OwnSession(weakref.proxy(self), own_graph)
    vars(self)[_RUNS] = SessionRuns(job, graph, session, own)
    return None


def _runs_of(session: tf.Session) -> SessionRuns | None:
    if _RUNS not in vars(session) and _is_watched(session.graph):  # It was made too early.
        made_with = Session(tf.compat.as_str(session.sess_str), as_it_will_run(session._config))
        vars(session)[_RUNS] = SessionRuns(Job.of(session.graph), session.graph, made_with, None)
    return vars(session).get(_RUNS)


def _run(
    stock: Callable[..., object],
    self: tf.Session,
    fetches: object,
    feed_dict: object = None,
    options: tf.RunOptions | None = None,
    run_metadata: tf.RunMetadata | None = None,
) -> object:
    if _runs_of(self) is None:
        return stock(self, fetches, feed_dict, options, run_metadata)
    return self._run(None, fetches, feed_dict, _Unsent(options), run_metadata)


def _do_run(
    stock: Callable[..., list[np.ndarray]],
    self: tf.Session,
    handle: str | None,
    targets: Sequence[tf.Operation],
    results: Sequence[tf.Tensor],
    fed: Mapping[Any, np.ndarray],
    options: object,
    metadata: tf.RunMetadata | None,
) -> list[np.ndarray]:
    runs, pairs = vars(self).get(_RUNS), [(key.deref(), value) for key, value in fed.items()]
    if runs and isinstance(options, _Unsent):
        return runs.run(self, targets, results, pairs, options.options, metadata)
    if runs and handle in runs.partial:
        return runs.partial[handle].run(lambda *own: stock(self, handle, targets, *own, None, None), results, pairs)
    return stock(self, handle, targets, results, fed, options, metadata)


def _make_callable(
    stock: Callable[..., object],
    self: tf.Session,
    fetches: object,
    feed_list: object = None,
    accept_options: bool = False,
) -> object:
    """Only one with no feeds would go past `run`."""
    made = stock(self, fetches, feed_list, accept_options)
    return functools.partial(self.run, fetches, None) if _runs_of(self) and not feed_list else made


def _partial_run_setup(stock: Callable[..., str], self: tf.Session, fetches: object, feeds: object = None) -> str:
    runs = _runs_of(self)
    if runs is None or runs.own is None or self._closed:
        return stock(self, fetches, feeds)
    return runs.set_up_partial_run(
        Fetches.of(fetches, self.graph), Fetches.of(feeds, self.graph).results if feeds is not None else ()
    )


def _callable_from_options(stock: Callable[..., object], self: tf.Session, wanted: CallableOptions) -> object:
    return _Callable(self, runs, wanted) if (runs := _runs_of(self)) else stock(self, wanted)


class _Callable:
    """What Keras runs in graph mode, in place of a callable in C++ that nothing could see.

    Tensors that are connected to a placeholder are computed first, and fed. So are the batches behind them, which the
    step may read as well.
    """

    def __init__(self, session: tf.Session, runs: SessionRuns, wanted: CallableOptions) -> None:
        find, connections = session.graph.as_graph_element, wanted.tensor_connection
        self._run = functools.partial(runs.run, session)
        self._options = wanted.run_options if wanted.HasField("run_options") else None
        self._targets, self._results, self._feeds = (
            list(map(find, names)) for names in (wanted.target, wanted.fetch, wanted.feed)
        )
        self._targets = [getattr(target, "op", target) for target in self._targets]
        sources = [find(connection.from_tensor) for connection in connections]
        behind = as_made(reached_from([tensor.op for tensor in sources], inputs_of))
        batches = [t for op in behind if op.type.startswith(BATCH_SOURCES) for t in op.outputs if t.dtype != tf.variant]
        self._first = [*sources, *batches]
        self._then = [*(find(connection.to_tensor) for connection in connections), *batches]

    def __call__(self, *values: np.ndarray, run_metadata: tf.RunMetadata | None = None) -> list[np.ndarray]:
        fed = list(zip(self._feeds, map(np.asarray, values), strict=True))
        if self._first:
            fed += zip(self._then, map(np.asarray, self._run([], self._first, fed, None, None)), strict=True)
        return self._run(self._targets, self._results, fed, self._options, run_metadata)
