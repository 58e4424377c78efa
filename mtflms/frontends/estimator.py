"""Wraps an Estimator or its model_fn, so that every mode is planned and checked. Exports and TPU runs stay stock."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.autograph.core.ag_ctx import control_status_ctx
from tensorflow.python.autograph.impl.api import autograph_artifact, tf_convert
from tensorflow.python.util.function_utils import fn_args
from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms.config import PlacementConfig, SwapConfig, checked
from mtflms.devices import ranks
from mtflms.errors import ConfigError, MtflmsError
from mtflms.frontends import sessions, strategies
from mtflms.frontends.callers import Caller, calling_estimator
from mtflms.frontends.hooks import JobHook, step_of
from mtflms.gin_support import gin_saving
from mtflms.pipeline.model_facts import ModelFacts, hooks_of
from mtflms.report.model import Mode
from mtflms.runtime import failures, recovery
from mtflms.runtime.card_checks import require_a_card
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS

ModelFn = Callable[..., tf.estimator.EstimatorSpec]

_HOOKS_FIELD = {"train": "training_hooks", "eval": "evaluation_hooks", "infer": "prediction_hooks"}


def wrap_estimator(
    estimator: Estimator, swap: SwapConfig | None = None, placement: PlacementConfig | None = None
) -> Estimator:
    """Returns a copy of an Estimator or TPUEstimator that keeps within the budget, and checks where it runs.

    A config that is left out is built from the Gin bindings, unless an earlier wrapping gave one.
    """
    if not isinstance(estimator, Estimator):
        raise ConfigError(f"wrap_estimator was given {estimator!r}.", "Pass an Estimator, or use wrap_model_fn.")
    wrapped = copy.copy(estimator)
    wrap_in_place(wrapped, swap, placement)
    return wrapped


def wrap_model_fn(
    model_fn: ModelFn, swap: SwapConfig | None = None, placement: PlacementConfig | None = None
) -> ModelFn:
    """Returns a model_fn with the same arguments, whose steps keep within the budget and are checked."""
    if not callable(model_fn):
        raise ConfigError(f"wrap_model_fn was given {model_fn!r}.", "Pass a model_fn, or use wrap_estimator.")
    return _wrap(model_fn, swap, placement, overrules=True)


def wrap_in_place(
    estimator: Estimator, swap: SwapConfig | None, placement: PlacementConfig | None, overrules: bool = True
) -> None:
    """Without `overrules`, configs that an inner wrapper was given stay in force."""
    estimator._model_fn = _wrap(estimator._model_fn, swap, placement, overrules)


def _wrap(model_fn: ModelFn, swap: SwapConfig | None, placement: PlacementConfig | None, overrules: bool) -> ModelFn:
    checked(swap, SwapConfig, "swap")
    checked(placement, PlacementConfig, "placement")
    sessions.install()
    recovery.install()
    own_swap, own_placement = swap, placement
    if inner := getattr(model_fn, "_mtflms_wraps", None):
        model_fn, inner_swap, inner_placement = inner
        own_swap = (swap or inner_swap) if overrules else (inner_swap or swap)
        own_placement = (placement or inner_placement) if overrules else (inner_placement or placement)

    @functools.wraps(model_fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tf.estimator.EstimatorSpec:
        given = dict(zip(names, args, strict=False)) | kwargs
        caller = calling_estimator()
        # A strategy has AutoGraph convert the model_fn. That goes past this function, to the program's own.
        call = tf_convert(model_fn, control_status_ctx(), False) if tf.distribute.has_strategy() else model_fn
        if caller.is_export or _is_on_tpu(caller, given.get("params")):
            return call(*args, **kwargs)
        if tf.distribute.has_strategy() and not (own_swap or SwapConfig()).enabled:
            return call(*args, **kwargs)
        strategies.refuse()
        job = Job.of(tf.get_default_graph())
        is_outermost = not job.swaps or bool(job.replicas and threading.current_thread() not in job.replicas)
        job.swaps = True
        job.replicas |= {threading.current_thread()} if is_outermost else set()
        # Other ranks would go on waiting in the step that failed here, and a cluster keeps the old plan's variables.
        job.is_wrapped = ranks.place().size == 1 and not (caller.estimator and caller.estimator.config.master)
        # An outer wrapper runs first. It keeps what it was given, unless it only supplies defaults.
        if overrules:
            job.swap, job.placement = job.swap or own_swap, job.placement or own_placement
        if is_outermost:
            _require_a_card(job.placement or own_placement, caller, given.get("mode", "train"))
        spec = call(*args, **kwargs)
        job.swap, job.placement = job.swap or own_swap, job.placement or own_placement
        if not is_outermost or getattr(spec, "mode", None) not in _HOOKS_FIELD:
            return spec  # Estimator has its own error for what is not a spec.
        return _with_hooks(spec, job, caller, given)

    names = fn_args(model_fn)
    if not inspect.isfunction(
        model_fn
    ):  # A partial, a method or an object, whose bound arguments Estimator never sees.
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    else:
        wrapped.__signature__ = inspect.signature(model_fn)  # type: ignore[attr-defined]
    wrapped._mtflms_wraps = (model_fn, own_swap, own_placement)  # type: ignore[attr-defined]
    return autograph_artifact(wrapped)


def _is_on_tpu(caller: Caller, params: object) -> bool:
    context = getattr(caller.estimator, "_ctx", None)
    return bool(getattr(context, "_use_tpu", False) or (isinstance(params, dict) and params.get("use_tpu")))


def _require_a_card(placement: PlacementConfig | None, caller: Caller, mode: Mode) -> None:
    """Building a large model takes minutes, so this comes first. A remote session has cards of its own."""
    config = caller.estimator.config if caller.estimator else None
    if config is not None and not config.master:
        try:
            require_a_card(placement or PlacementConfig(), config.session_config)
        except MtflmsError as error:
            failures.publish(error, caller.report_dir, mode)
            raise


def _with_hooks(
    spec: tf.estimator.EstimatorSpec, job: Job, caller: Caller, given: dict[str, object]
) -> tf.estimator.EstimatorSpec:
    graph = tf.get_default_graph()
    job.model = ModelFacts.of(spec, given.get("features"), given.get("labels"))
    is_a_part = tf.distribute.has_strategy()  # The Estimator makes one spec of those of all replicas.
    job.find_step = lambda: step_of(graph, calling_estimator().spec if is_a_part else spec)
    job.report_dir = caller.report_dir
    hooks = [JobHook()]
    if spec.mode == "train":
        gin_saving.separate_own_bindings(hooks_of(spec), caller.estimator.model_dir if caller.estimator else None)
        sizes = [tensor.shape.as_list()[0] for tensor in job.model.features.values() if tensor.shape.rank]
        hooks += filter(None, (make(spec, next(filter(None, sizes), None)) for make in PROCESS.training_hooks))
    field = _HOOKS_FIELD[spec.mode]
    return spec._replace(**{field: (*(getattr(spec, field) or ()), *hooks)})
