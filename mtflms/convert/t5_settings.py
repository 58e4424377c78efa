"""Which of Mesh TF's settings Transformers' T5 can express. Most of the others leave no trace in a checkpoint."""

from __future__ import annotations

from typing import NoReturn

from mtflms.convert.gin_values import GinValues, Reference
from mtflms.errors import ConfigError

_STACKS = ("encoder", "decoder")
_ACTIVATIONS = ("relu", "gelu", "swish")
_DROPOUT, _NORM = Reference("sublayer_dropout"), Reference("sublayer_rms_norm")
_SELF, _CROSS, _DENSE = map(Reference, ("SelfAttention", "EncDecAttention", "DenseReluDense"))
_LAYERS = {"encoder": [_SELF, _DENSE], "decoder": [_SELF, _CROSS, _DENSE]}

# The one value that T5 has. Where the config is silent, the checkpoint's variables must show any other.
_FIXED: dict[str, object] = {
    "run.model_type": "bitransformer",
    "unit_scaling_convention.value": False,
    "make_bitransformer.encoder_name": "encoder",
    "make_bitransformer.decoder_name": "decoder",
    "make_bitransformer.bitransformer_cls": Reference("Bitransformer"),
    "make_layer_stack.block_scope": True,
    "make_layer_stack.layer_stack_cls": Reference("LayerStack"),
    "get_vocab_embedding_cls.cls": Reference("VocabEmbedding"),
    "VocabEmbedding.scale_variable_like_classifier_weights": False,
    "Bitransformer.shared_embedding": True,
    "Unitransformer.positional_embedding": False,
    "Unitransformer.sinusoid_positional_embedding": False,
    "Unitransformer.input_full_attention": False,
    "Unitransformer.ensemble": None,
    "SelfAttention.relative_attention_type": "bias_shared",
    "EncDecAttention.relative_attention_type": None,
    "DenseReluDense.use_bias": False,
} | {
    f"{layer}.{name}": value
    for layer in ("SelfAttention", "EncDecAttention")
    for name, value in {
        "attention_func": None,
        "attention_kwargs": None,
        "combine_dims": True,
        "fold_scaling_into_initializer": True,
        "keep_query_heads_dims": False,
        "num_memory_heads": 0,
        "shared_kv": False,
        "use_hyperprompt": False,
    }.items()
}
_SUBLAYERS = {
    "LayerStack.sublayers_initial": [],
    "LayerStack.sublayers_per_layer": [_NORM, Reference("sublayer_call_layer"), Reference("sublayer_residual")],
    "LayerStack.sublayers_final": [_NORM],
}


def check(config: GinValues) -> None:
    # Mesh TF has no default for these, so every whole config has them. With a part, wrong defaults would stand in.
    if all(config.get("make_layer_stack.layers", None, stack) is None for stack in ("", *_STACKS)):
        raise ConfigError(
            f"{config.path} does not describe a whole model: it has no make_layer_stack.layers.",
            "Give the operative_config.gin that training wrote, with --config FILE.",
        )
    for stack in _STACKS:
        for setting, wanted in (_FIXED | {"make_layer_stack.layers": _LAYERS[stack]}).items():
            value = config.get(setting, wanted, stack)
            if value != wanted and (value or wanted):  # None, 0, {} and False all mean "off".
                _refuse(config, setting, value, repr(wanted))
        if config.get("LayerStack.dropout_rate", None, stack) is not None:
            continue  # The first releases' way to build a stack, which ignores the sublayers.
        for setting, wanted in _SUBLAYERS.items():
            value = config.get(setting, wanted, stack)
            if not isinstance(value, list) or [each for each in value if each != _DROPOUT] != wanted:
                _refuse(config, setting, value, f"{wanted!r}, with any dropout")
    heads = of_both(config, "SelfAttention.num_heads")
    if (cross_heads := config.get("EncDecAttention.num_heads", heads, "decoder")) != heads:
        _refuse(config, "EncDecAttention.num_heads", cross_heads, "the same as SelfAttention.num_heads")


def of_both(config: GinValues, setting: str, default: object = None) -> object:
    """Transformers has one value for the encoder and the decoder."""
    encoder, decoder = (config.get(setting, default, stack) for stack in _STACKS)
    if encoder != decoder:
        _refuse(config, f"decoder/{setting}", decoder, f"the encoder's, {encoder!r}")
    return encoder


def activation(config: GinValues) -> tuple[str, bool]:
    """Returns its name in Mesh TF, and whether it gates a linear factor."""
    value = of_both(config, "DenseReluDense.activation", "relu")
    factors = value if isinstance(value, list) else [value]
    if not factors or factors[0] not in _ACTIVATIONS or factors[1:] not in ([], ["linear"], [None]):
        _refuse(config, "DenseReluDense.activation", value, f"{' or '.join(_ACTIVATIONS)}, alone or before 'linear'")
    return factors[0], len(factors) > 1


def fraction(config: GinValues, setting: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        _refuse(config, setting, value, "a number from 0 to 1")
    return float(value)


def _refuse(config: GinValues, setting: str, value: object, wanted: str) -> NoReturn:
    raise ConfigError(
        f"{config.path} has {setting} = {repr(value)[:200]}, which Transformers' T5 cannot express.",
        f"Convert a model where it is {wanted}. To serve this one, export it with utils.run.mode='export_infer'.",
        code="unsupported_model",
    )
