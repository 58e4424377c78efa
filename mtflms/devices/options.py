"""The options with which cards are opened, and sessions for mtflms' own use."""

from __future__ import annotations

import copy

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from mtflms.planner.nursery import UNSPLIT_SHARE

_FOLDED_BYTES = 256  # A plan may count on the place of anything larger.


class OwnGraph(tf.Graph):
    """A graph that mtflms has made. A session on it is always stock's."""


def default_config() -> tf.ConfigProto:
    """What a session gets when it is given no ConfigProto."""
    return context.context().config


def with_exact_chunks(config: tf.ConfigProto) -> tf.ConfigProto:
    """Makes the allocator give a tensor no more than it asks for, where by default it may give up to twice that.

    It counts only for the first session in a process that opens a card.
    """
    config = copy.deepcopy(config)
    if not config.gpu_options.experimental.internal_fragmentation_fraction:
        # Never so little that it rounds to no bytes: the allocator would split off empty chunks, and crash.
        config.gpu_options.experimental.internal_fragmentation_fraction = UNSPLIT_SHARE
    return config


def with_small_constants(config: tf.ConfigProto) -> tf.ConfigProto:
    """The executor folds constants too, after Grappler. A large one would stay on the card for good."""
    config = copy.deepcopy(config)
    config.graph_options.optimizer_options.max_folded_constant_in_bytes = _FOLDED_BYTES
    return config


def without_cards(config: tf.ConfigProto) -> tf.ConfigProto:
    config = copy.deepcopy(config)
    config.device_count["GPU"], config.gpu_options.visible_device_list, config.allow_soft_placement = 0, "", True
    return config


def ask_for_exact_chunks_early() -> None:
    """Building an input pipeline opens the cards for eager execution, often before any session does."""
    eager = context.context()
    if eager._context_handle is None:
        eager._config = with_small_constants(with_exact_chunks(eager._config or tf.ConfigProto()))
