"""Checks that training has steps to take. `train_steps` is the step to stop at, and a checkpoint brings its own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf
from absl import flags
from mesh_tensorflow.transformer import utils

from mtflms import patches
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.gin_support import gin_state
from mtflms.patches import Stock
from mtflms.runtime import journal

FLAGS = flags.FLAGS

_COUNTER = tf.GraphKeys.GLOBAL_STEP


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Within this block T5's training is checked as it starts. Gin may give the last step as a function, until then."""
    init_checkpoint: str | None = None

    def get_estimator(stock: Stock, **arguments: Any) -> tf.estimator.Estimator:
        nonlocal init_checkpoint
        init_checkpoint = arguments.get("init_checkpoint")
        return stock(**arguments)

    def train(stock: Stock, estimator: tf.estimator.Estimator, *args: Any, **kwargs: Any) -> tf.estimator.Estimator:
        last, resumed = kwargs.get("max_steps"), estimator.latest_checkpoint()
        if last and init_checkpoint and not resumed and (start := _inherited_step(init_checkpoint)) >= last:
            raise ConfigError(*_nothing_to_train(init_checkpoint, start, last))
        start = _step_in(resumed, _COUNTER) if resumed else 0
        stock(estimator, *args, **kwargs)
        # Only now, when stock has skipped it: `mtflms verify` takes its steps from a finished model too.
        if last and start > last:
            raise ConfigError(*_nothing_to_train(resumed, start, last))
        if last and start == last:  # The same command, run again after its end.
            journal.note(Finding("already_trained", "warning", *_nothing_to_train(resumed, start, last)))
        return estimator

    with patches.MESH_GET_ESTIMATOR.added(get_estimator), patches.ESTIMATOR_TRAIN.added(train):
        yield


def _inherited_step(checkpoint: str) -> int:
    """Mesh TF restores the step like any other variable, so its filters and its renaming apply."""
    name = utils.init_checkpoint_variable_mapping(_COUNTER)
    pattern = gin_state.value_of("tpu_estimator_model_fn.init_variable_filter") or ""
    return _step_in(checkpoint, name) if utils.should_load_variable(_COUNTER) and re.search(pattern, name) else 0


def _step_in(checkpoint: str, name: str) -> int:
    """The step that a checkpoint holds, which need not be the one in its file name."""
    return int(tf.train.load_variable(checkpoint, name)) if name in dict(tf.train.list_variables(checkpoint)) else 0


def _nothing_to_train(checkpoint: str, start: int, last: int) -> tuple[str, str]:
    """The cause, and the flag that takes as many steps after `start` as the user gave."""
    more = FLAGS.train_steps if FLAGS.use_model_api else last
    message = (
        f"There is nothing to train: {checkpoint} is at step {start:,}, and train_steps stops training at step "
        f"{last:,}. The flag below trains {more:,} more."
    )
    # The model API's fine-tuning counts from the pretrained step, which is `last - more`.
    setting = start + more - (last - more)
    return message, f"--train_steps={setting}" if FLAGS.use_model_api else gin_flag("utils.run.train_steps", setting)
