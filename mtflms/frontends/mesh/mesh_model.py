"""Describes a Mesh TF transformer to the mesh checks, from its arguments and Gin bindings, without building it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mesh_tensorflow as mtf

from mtflms.errors import ConfigError
from mtflms.findings import gin_flag
from mtflms.gin_support import gin_state
from mtflms.placement.mesh import Model, Shape

MAX_SLICES = 1 << 16

_BATCH_METHODS = ("sequences_per_batch", "tokens_per_batch", "sequences_per_replica", "tokens_per_replica")
_LAYER_DIMENSIONS = {
    "SelfAttention": {"heads": "num_heads", "d_kv": "key_value_size"},
    "DenseReluDense": {"d_ff": "hidden_size"},
}


def describe(arguments: Mapping[str, Any], owner: str) -> Model:
    """`arguments` are those of `utils.run` or `utils.get_estimator`."""
    sizes: dict[str, list[object]] = {"batch": [_batch_size(arguments, owner)]}
    for scope in ("encoder/", "decoder/") if arguments["model_type"] == "bitransformer" else ("",):
        layers = gin_state.references(gin_state.value_of(f"{scope}transformer.make_layer_stack.layers"))
        for layer in (layer.configurable for layer in layers):
            for dimension, parameter in _LAYER_DIMENSIONS.get(layer.name, {}).items():
                sizes.setdefault(dimension, []).append(gin_state.value_of(f"{scope}{layer.selector}.{parameter}"))
        sizes.setdefault("d_model", []).append(gin_state.value_of(f"{scope}Unitransformer.d_model"))
        divisor = gin_state.value_of(f"{scope}Unitransformer.vocab_divisor", 128)
        sizes["vocab"] = [_padded_vocabulary(arguments.get("vocabulary"), divisor)]
    known = {name: [size for size in values if type(size) is int] for name, values in sizes.items()}
    return Model(_layout(arguments["layout_rules"], owner), known, owner)


def read_shape(value: object, owner: str) -> Shape:
    try:
        shape = tuple((dimension.name, dimension.size) for dimension in mtf.convert_to_shape(value or []))
        if all(type(size) is int and size > 0 for _, size in shape) and mtf.Shape(list(shape)).size <= MAX_SLICES:
            return shape
    except (ValueError, TypeError):
        pass
    raise ConfigError(
        f"{owner}.mesh_shape is {value!r}, which is not a list of axes and sizes such as 'batch:2,model:2'.",
        gin_flag(f"{owner}.mesh_shape", "") + " takes the cards that are there.",
    )


def read_devices(value: Any, owner: str) -> tuple[str, ...]:
    if not value or (isinstance(value, list | tuple) and all(isinstance(device, str) for device in value)):
        return tuple(value or ())
    example = [device.strip() for device in value.split(",")] if isinstance(value, str) else ["gpu:0"]
    raise ConfigError(
        f"{owner}.mesh_devices is {value!r}, which is not a list of device names.",
        gin_flag(f"{owner}.mesh_devices", example),
    )


def _layout(value: object, owner: str) -> dict[str, str]:
    try:
        return dict(sorted(mtf.convert_to_layout_rules(value)._pairs))
    except (ValueError, TypeError):
        raise ConfigError(
            f"{owner}.layout_rules is {value!r}, which is not a list of dimension:axis pairs.",
            gin_flag(f"{owner}.layout_rules", "batch:batch,d_ff:model,heads:model,vocab:model"),
        ) from None


def _padded_vocabulary(vocabulary: object, divisor: object) -> int | None:
    vocabulary = vocabulary[-1] if isinstance(vocabulary, tuple) else vocabulary
    # Asking a remote vocabulary for its size would download it before the mesh is checked.
    if "://" in str(getattr(vocabulary, "sentencepiece_model_file", "")) or type(divisor) is not int:
        return None
    size = getattr(vocabulary, "vocab_size", None)
    return size + -size % divisor if type(size) is int and divisor > 0 else None


def _batch_size(arguments: Mapping[str, Any], owner: str) -> int | None:
    """The sequences in a batch, or None if that grows with the replicas."""
    batch, lengths = arguments["batch_size"], arguments["sequence_length"]
    values = list(lengths.values()) if isinstance(lengths, dict) else [lengths]
    if lengths is not None and not (values and all(type(length) is int and length > 0 for length in values)):
        raise ConfigError(
            f"{owner}.sequence_length is {lengths!r}.",
            gin_flag(f"{owner}.sequence_length", {"inputs": 512, "targets": 128}),
        )
    method, count = batch if isinstance(batch, list | tuple) and len(batch) == 2 else (_BATCH_METHODS[0], batch)
    if method not in _BATCH_METHODS or type(count) is not int or count < 1:
        raise ConfigError(
            f"{owner}.batch_size is {batch!r}. It takes a number of sequences, or a pair such as "
            f"('tokens_per_batch', 4096) that starts with one of {', '.join(_BATCH_METHODS)}.",
            gin_flag(f"{owner}.batch_size", 8),
        )
    if method.startswith("tokens") and lengths is not None:
        longest = max(values)
        if count % longest:
            raise ConfigError(
                f"{owner}.batch_size is {batch!r}, which is not a whole number of sequences of {longest} tokens.",
                gin_flag(f"{owner}.batch_size", (method, max(count // longest, 1) * longest)),
            )
        count //= longest
    return count if method.endswith("batch") else None
