"""Refuses tf.distribute's strategies, whose replicas wait for each other through no edge that a plan could see."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import tensorflow.compat.v1 as tf

from mtflms.errors import ConfigError
from mtflms.runtime import journal
from mtflms.runtime.job import Job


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
    """Raises ConfigError if a strategy is in force, or has made one of these variables."""
    makers = (getattr(variable, "_distribute_strategy", None) for variable in variables)
    strategy = (tf.distribute.has_strategy() and tf.distribute.get_strategy()) or next(filter(None, makers), None)
    if strategy:
        error = ConfigError(
            f"The model runs under {type(strategy).__name__.removesuffix('V1')}, and mtflms cannot plan a "
            "distribution strategy.",
            "Take the strategy out (in an Estimator: train_distribute and eval_distribute). For several cards, "
            "use Horovod with one rank for each, or a Mesh TF mesh.",
            code="strategy_refused",
        )
        error.ag_pass_through = True  # type: ignore[attr-defined]
        raise error  # A strategy runs the model through AutoGraph, which would turn it into an error of its own.
