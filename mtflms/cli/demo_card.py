"""Imported into the demo's runs with `--module_import`, before anything opens a card. It caps the first one."""

from __future__ import annotations

import os

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from mtflms.cli.demo import CARD_VARIABLE

_cards = tf.config.list_physical_devices("GPU")[:1]
tf.config.set_visible_devices(_cards, "GPU")
for _card in _cards:
    tf.config.set_logical_device_configuration(
        _card, [tf.config.LogicalDeviceConfiguration(memory_limit=float(os.environ[CARD_VARIABLE]))]
    )
# Else the run that is meant to fail waits ten seconds for each allocation that it cannot have.
# It is the eager context that opens the cards, and the launcher has given it a config.
context.context()._config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
