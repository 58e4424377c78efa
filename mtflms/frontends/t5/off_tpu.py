"""One function for each thing that the T5 command gets wrong off TPU. Most wrap the stock function at fault."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gin
from mesh_tensorflow.transformer import utils

from mtflms.gin_support import gin_loading, gin_state

_DTYPES = ("utils.get_variable_dtype.slice_dtype", "utils.get_variable_dtype.activation_dtype")


def with_chosen_dtypes(get_estimator: Callable[..., Any]) -> Callable[..., Any]:
    """Off TPU, T5 binds float32 over everything. That suits its own files and a TPU's, but not the user's."""
    bound = gin_state.bindings()
    origins = {key: gin_loading.origin_of(key) for key in map(gin_state.key_of, _DTYPES)}
    chosen = {key: bound[key] for key, at in origins.items() if at and (at.is_by_hand or at.kind == "operative")}

    @functools.wraps(get_estimator)
    def with_dtypes(*args: Any, **kwargs: Any) -> Any:
        for key, value in chosen.items():
            gin_state.bind(key, value)
        return get_estimator(*args, **kwargs)

    return with_dtypes


def scoring_ids(get_estimator: Callable[..., Any]) -> Callable[..., Any]:
    """Off TPU, a scoring model decodes its targets if the vocabulary can, and then what saves the scores wants ids."""

    @functools.wraps(get_estimator)
    def with_ids(**arguments: Any) -> Any:
        if arguments.get("score_in_predict_mode"):
            sides = utils.inputs_vocabulary, utils.targets_vocabulary
            sizes = (side(arguments["vocabulary"]).vocab_size for side in sides)
            arguments["vocabulary"] = tuple(SimpleNamespace(vocab_size=size) for size in sizes)
        return get_estimator(**arguments)

    return with_ids


def finetune_as_main_calls_it(stock: Callable[..., None]) -> Callable[..., None]:
    """T5's `main` passes two arguments under names that `finetune` does not have."""

    def finetune(model: Any, *, steps: int, checkpoint_steps: int, **others: Any) -> None:
        stock(model, finetune_steps=steps, pretrained_checkpoint_step=checkpoint_steps, **others)

    return finetune


def train_with_schedule_length(stock: Callable[..., None]) -> Callable[..., None]:
    """The model API's default learning-rate schedule needs the number of steps, and is never given it."""

    def train(model: Any, mixture_or_task_name: str, steps: int, **others: Any) -> None:
        binding = "learning_rate_schedule_noam.total_train_steps"
        origin = gin_loading.origin_of(gin_state.key_of(binding))
        with gin_state.bound({} if origin and origin.is_by_hand else {binding: steps}):
            stock(model, mixture_or_task_name, steps, **others)

    return train


def pass_mesh_to_model_api() -> None:
    """The model API bypasses `utils.run`, and would ignore a mesh that the user has bound there."""
    for name in ("mesh_shape", "mesh_devices", "layout_rules"):
        key = gin_state.key_of(f"utils.run.{name}")
        origin = gin_loading.origin_of(key)
        if origin and origin.is_by_hand and gin_state.value_of(f"MtfModel.{name}") is None:
            gin.bind_parameter(f"MtfModel.{name}", gin_state.bindings()[key])
