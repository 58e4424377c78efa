"""Refuses those of tf.distribute's strategies whose step runs in other processes too, where no plan can see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.runtime import journal
from mtflms.runtime.job import Job

_LOCAL = ("MirroredStrategy", "OneDeviceStrategy")


def stands_in_the_way(job: Job, variables: Iterable[tf.Variable]) -> bool:
    """Whether a step with these variables is left to stock. That is refused, unless swapping is off."""
    try:
        refuse(variables)
    except ConfigError as error:
        swap = job.settings.swap_for([])
        if swap and swap.enabled:
            raise
        journal.note(dataclasses.replace(error.finding, severity="harmless"))
        return True
    return False


def refuse(variables: Iterable[tf.Variable] = ()) -> None:
    """Raises ConfigError if such a strategy is in force, or has made one of these variables."""
    makers = (getattr(variable, "_distribute_strategy", None) for variable in variables)
    strategy = (tf.distribute.has_strategy() and tf.distribute.get_strategy()) or next(filter(None, makers), None)
    kinds = [kind.__name__.removesuffix("V1") for kind in type(strategy).__mro__]
    if strategy and set(kinds).isdisjoint(_LOCAL):
        error = ConfigError(
            f"The model runs under {kinds[0]}, and mtflms can plan only {' and '.join(_LOCAL)}.",
            "Take one of those for the cards of one machine. For several machines, use Horovod or a Mesh TF mesh.",
            code="strategy_refused",
        )
        error.ag_pass_through = True  # type: ignore[attr-defined]
        raise error  # A strategy runs the model through AutoGraph, which would turn it into an error of its own.
