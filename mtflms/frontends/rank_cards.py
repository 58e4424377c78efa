"""Sees to it that the cards are opened as the session will need them, by whatever opens them first.

Tracing a function, as `Dataset.map` does, starts the eager context even in graph mode, and that opens every card. A
rank that pins its card in the session's ConfigProto has then taken the other ranks' cards too, and its session fails.
And in a cluster, a task's cards are opened by its server, with the server's options.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from mtflms import patches
from mtflms.devices import ranks
from mtflms.devices.options import with_exact_chunks
from mtflms.frontends.callers import calling_estimator


def install() -> None:
    patches.CONTEXT_START.add(_start)
    patches.SERVER_DEF.add(_server_def)


def _start(stock: Callable[[context.Context], None], eager: context.Context) -> None:
    if eager._initialized or ranks.place().local_size == 1 or (config := _options_of_a_rank(eager)) is None:
        return stock(eager)
    # Only this opening gets them. A session that is given no options still gets the program's own.
    kind = type(eager)
    eager.__class__ = type(kind.__name__, (kind,), {"config": config, "__slots__": ()})
    try:
        return stock(eager)
    finally:
        eager.__class__ = kind


def _server_def(stock: Callable[..., tf.train.ServerDef], *args: Any, **kwargs: Any) -> tf.train.ServerDef:
    made = stock(*args, **kwargs)
    made.default_session_config.CopyFrom(with_exact_chunks(made.default_session_config))
    return made


def _options_of_a_rank(eager: context.Context) -> tf.ConfigProto | None:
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
