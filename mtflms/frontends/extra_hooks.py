"""Lets a launcher add a hook to every training run that mtflms wraps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mtflms.frontends.estimator import EXTRA_TRAINING_HOOKS


@contextlib.contextmanager
def added(make_hook: Callable[[Any, int | None], Any]) -> Iterator[None]:
    """Within this block, each run gets the hook that `make_hook(spec, batch_size)` returns, if any."""
    EXTRA_TRAINING_HOOKS.append(make_hook)
    try:
        yield
    finally:
        EXTRA_TRAINING_HOOKS.remove(make_hook)
