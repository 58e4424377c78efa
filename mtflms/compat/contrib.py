"""The part of `tf.contrib` that Estimator programs commonly use, made of what TensorFlow 2 kept."""

from __future__ import annotations

import importlib.machinery
import sys
import types
from collections.abc import Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

NAME = "tensorflow.contrib"


def layer_norm(
    inputs: tf.Tensor,
    center: bool = True,
    scale: bool = True,
    activation_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    reuse: object = None,
    variables_collections: Sequence[str] | dict[str, Sequence[str]] | None = None,
    outputs_collections: str | Sequence[str] | None = None,
    trainable: bool = True,
    begin_norm_axis: int = 1,
    begin_params_axis: int = -1,
    scope: str | tf.VariableScope | None = None,
) -> tf.Tensor:
    """Its variables have the names that they have in TensorFlow 1's checkpoints."""
    with tf.variable_scope(scope, "LayerNorm", [inputs], reuse=reuse):
        inputs = tf.convert_to_tensor(inputs)
        rank, dtype = inputs.shape.rank, inputs.dtype.base_dtype

        def parameter(name: str, initializer: Callable[..., tf.Tensor]) -> tf.Variable:
            own = variables_collections.get(name) if isinstance(variables_collections, dict) else variables_collections
            collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MODEL_VARIABLES, *(own or ())]
            shape = inputs.shape[begin_params_axis:]
            return tf.get_variable(name, shape, dtype, initializer, trainable=trainable, collections=collections)

        beta = parameter("beta", tf.zeros_initializer()) if center else None
        gamma = parameter("gamma", tf.ones_initializer()) if scale else None
        mean, variance = tf.nn.moments(inputs, list(range(begin_norm_axis % rank, rank)), keep_dims=True)
        epsilon = 1e-3 if dtype == tf.float16 else 1e-12
        outputs = tf.nn.batch_normalization(inputs, mean, variance, beta, gamma, epsilon)
        outputs.set_shape(inputs.shape)
        outputs = activation_fn(outputs) if activation_fn else outputs
        if outputs_collections:
            tf.add_to_collections(outputs_collections, outputs)
        return outputs


def xavier_initializer(
    uniform: bool = True, seed: int | None = None, dtype: tf.DType = tf.float32
) -> Callable[..., tf.Tensor]:
    return (tf.glorot_uniform_initializer if uniform else tf.glorot_normal_initializer)(seed, dtype)


def l1_regularizer(scale: float, scope: str | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda weights: scale * tf.reduce_sum(tf.abs(weights))


def l2_regularizer(scale: float, scope: str | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda weights: scale * tf.nn.l2_loss(weights)


def install() -> types.ModuleType:
    """Makes `tensorflow.contrib` importable, and returns it."""
    layers = (layer_norm, xavier_initializer, l1_regularizer, l2_regularizer)
    parts = {
        "cluster_resolver": _members(tf.distribute.cluster_resolver),
        "data": _members(tf.data.experimental),
        "framework": {
            "nest": tf.nest,
            **{name: getattr(tf.train, name) for name in ("list_variables", "load_checkpoint", "load_variable")},
        },
        "layers": {function.__name__: function for function in layers},
        "tpu": _members(tf.tpu) | _members(tf.estimator.tpu),
    }
    return _module(NAME, {name: _module(f"{NAME}.{name}", members) for name, members in parts.items()})


def _members(module: types.ModuleType) -> dict[str, object]:
    return {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}


def _module(name: str, members: Mapping[str, object]) -> types.ModuleType:
    module = types.ModuleType(name, "A stand-in from mtflms.compat.")
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __spec__=spec, __path__=[])
    return sys.modules.setdefault(name, module)
