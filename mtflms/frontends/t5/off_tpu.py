"""One function for each thing that the T5 command gets wrong off TPU. Most wrap the stock function at fault."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import gin
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils
from t5.models.mtf_model import MtfModel

from mtflms.gin_support import gin_loading, gin_state
from mtflms.patches import Stock, Wrapper

_DTYPES = ("utils.get_variable_dtype.slice_dtype", "utils.get_variable_dtype.activation_dtype")


def with_chosen_dtypes() -> Wrapper:
    """Off TPU, T5 binds float32 over everything. That suits its own files and a TPU's, but not the user's."""
    bound = gin_state.bindings()
    origins = {key: gin_loading.origin_of(key) for key in map(gin_state.key_of, _DTYPES)}
    chosen = {key: bound[key] for key, at in origins.items() if at and (at.is_by_hand or at.kind == "operative")}

    def get_estimator(stock: Stock, *args: Any, **kwargs: Any) -> tf.estimator.Estimator:
        for key, value in chosen.items():
            gin_state.bind(key, value)
        return stock(*args, **kwargs)

    return get_estimator


def scoring_ids(get_estimator: Stock, **arguments: Any) -> tf.estimator.Estimator:
    """Off TPU, a scoring model decodes its targets if the vocabulary can, and then what saves the scores wants ids."""
    if arguments.get("score_in_predict_mode"):
        sides = utils.inputs_vocabulary, utils.targets_vocabulary
        sizes = (side(arguments["vocabulary"]).vocab_size for side in sides)
        arguments["vocabulary"] = tuple(SimpleNamespace(vocab_size=size) for size in sizes)
    return get_estimator(**arguments)


def finetune_as_main_calls_it(
    stock: Stock, model: MtfModel, *, steps: int, checkpoint_steps: int, **others: Any
) -> None:
    """T5's `main` passes two arguments under names that `finetune` does not have."""
    stock(model, finetune_steps=steps, pretrained_checkpoint_step=checkpoint_steps, **others)


def train_with_schedule_length(
    stock: Stock, model: MtfModel, mixture_or_task_name: str, steps: int, **others: Any
) -> None:
    """The model API's default learning-rate schedule needs the number of steps, and is never given it."""
    binding = "learning_rate_schedule_noam.total_train_steps"
    origin = gin_loading.origin_of(gin_state.key_of(binding))
    with gin_state.bound({} if origin and origin.is_by_hand else {binding: steps}):
        stock(model, mixture_or_task_name, steps, **others)


def pass_mesh_to_model_api() -> None:
    """The model API bypasses `utils.run`, and would ignore a mesh that the user has bound there."""
    for name in ("mesh_shape", "mesh_devices", "layout_rules"):
        key = gin_state.key_of(f"utils.run.{name}")
        origin = gin_loading.origin_of(key)
        if origin and origin.is_by_hand and gin_state.value_of(f"MtfModel.{name}") is None:
            gin.bind_parameter(f"MtfModel.{name}", gin_state.bindings()[key])
