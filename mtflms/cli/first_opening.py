"""The options with which a launcher's process opens its cards.

Whoever opens a card first sets up its allocator for good. That is seldom the session: building any tf.data pipeline
starts TensorFlow's global eager context, which opens every card with options of its own.
"""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from mtflms.graph.session_options import with_exact_chunks


def eager_config() -> Any:
    """The ConfigProto that the eager context starts from. Changing it has no effect once the context has started."""
    eager = context.context()
    if eager._config is None:
        eager._config = tf.ConfigProto()
    return eager._config


def ask_for_exact_chunks() -> None:
    eager_config().CopyFrom(with_exact_chunks(eager_config()))
