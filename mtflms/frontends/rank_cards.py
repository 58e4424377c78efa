"""Sees to it that the cards are opened as the session will need them, by whatever opens them first.

Tracing a function, as `Dataset.map` does, starts the eager context even in graph mode, and that opens every card. A
rank that pins its card in the session's ConfigProto has then taken the other ranks' cards too, and its session fails.
And in a cluster, a task's cards are opened by its server, with the server's options.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.training import server_lib

from mtflms.devices import ranks
from mtflms.frontends.callers import calling_estimator
from mtflms.graph.session_options import with_exact_chunks


@functools.cache
def install() -> None:
    stock_start, stock_server_def = context.Context.ensure_initialized, server_lib._make_server_def

    @functools.wraps(stock_start)
    def start(self: Any) -> None:
        if self._initialized or ranks.place().local_size == 1 or (config := _options_of_a_rank(self)) is None:
            return stock_start(self)
        # Only this opening gets them. A session that is given no options still gets the program's own.
        kind = type(self)
        self.__class__ = type(kind.__name__, (kind,), {"config": config, "__slots__": ()})
        try:
            return stock_start(self)
        finally:
            self.__class__ = kind

    @functools.wraps(stock_server_def)
    def server_def(*args: Any, **kwargs: Any) -> Any:
        made = stock_server_def(*args, **kwargs)
        made.default_session_config.CopyFrom(with_exact_chunks(made.default_session_config))
        return made

    context.Context.ensure_initialized, server_lib._make_server_def = start, server_def


def _options_of_a_rank(eager: Any) -> Any:
    """The eager context's options with the rank's own card, or with none. None leaves them to the program."""
    config, estimator = eager.config, calling_estimator().estimator
    asked = estimator.config.session_config if estimator else None
    if asked is not None and asked.gpu_options.visible_device_list:
        config.gpu_options.CopyFrom(with_exact_chunks(asked).gpu_options)
        return config
    if context.default_execution_mode == context.GRAPH_MODE:  # Nothing will ever run eagerly.
        config.gpu_options.CopyFrom(tf.GPUOptions())
        config.device_count["GPU"] = 0
        return config
    return None
