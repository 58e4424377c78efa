"""Imported into the demo's runs with `--module_import`. It gives every Estimator the demo's card."""

from __future__ import annotations

import functools
import os
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.cli.demo import CARD_VARIABLE

_stock = tf.estimator.RunConfig.__init__


@functools.wraps(_stock)
def _init(self: Any, *args: Any, session_config: Any = None, **kwargs: Any) -> None:
    config = session_config or tf.ConfigProto(allow_soft_placement=True)
    config.gpu_options.visible_device_list = "0"
    options = config.gpu_options.experimental
    del options.virtual_devices[:]
    options.virtual_devices.add().memory_limit_mb.append(float(os.environ[CARD_VARIABLE]))
    # Else the run that is meant to fail waits ten seconds for each allocation that it cannot have.
    options.disallow_retry_on_allocation_failure = True
    _stock(self, *args, session_config=config, **kwargs)


tf.estimator.RunConfig.__init__ = _init
