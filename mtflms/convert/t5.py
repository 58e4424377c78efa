"""T5, T5 v1.1, Flan-T5, mT5 and ByT5, as a model_dir for Mesh TF."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from mtflms import saved_vocabulary
from mtflms.convert import added_tokens, pieces
from mtflms.convert.recipe import MAX_LAYERS, TOKENIZER_FILE_NAME, Recipe, Shape, Weight
from mtflms.convert.source import Settings, Source
from mtflms.errors import ConfigError
from mtflms.saved_vocabulary import DEFAULT_EXTRA_IDS, MAX_EXTRA_IDS, PIECES_FILE_NAME, AddedToken, SavedVocabulary

ARCHITECTURES = (
    "T5ForConditionalGeneration",
    "T5WithLMHeadModel",
    "T5Model",
    "MT5ForConditionalGeneration",
    "MT5Model",
)
BYTE_TOKENIZER = "ByT5Tokenizer"
BYTE_IDS = 259  # Padding, the end, the unknown, and then each byte.

# Not 0: infer.gin and eval.gin run "all" checkpoints, which to Mesh TF means those numbered above 0.
_CHECKPOINT = "model.ckpt-1"
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first T5 files carry a position bias for cross-attention that no model has ever read.
_UNUSED = r"(shared|.*\.embed_tokens|lm_head|.*\.EncDecAttention\.relative_attention_bias)\.weight"
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu", "silu": "swish", "swish": "swish"}
_NO_HEAD = (
    "The model has no lm_head, so its embedding is used for one, as in Transformers. Flan-T5, v1.1 and mT5 have their "
    "own, which Transformers 5 can lose in resize_token_embeddings. Check the saved model's loss there."
)
_SMALLEST_FACTORED_DIMENSION = 128
_IMPORTS = (
    "optimize",
    "transformer.learning_rate_schedules",
    "transformer.transformer",
    "transformer.transformer_layers",
    "transformer.utils",
)


@dataclass(frozen=True)
class Model:
    """A T5's architecture, which both directions of a conversion lay out with `weights`."""

    vocab_size: int
    d_model: int
    d_ff: int
    d_kv: int
    num_heads: int
    num_layers: int
    num_decoder_layers: int
    buckets: int
    dropout_rate: float
    epsilon: float
    activation: str
    gated: bool
    softmax_sources: tuple[str, ...]  # Empty where the softmax is the embedding, scaled, as in the first T5.

    @classmethod
    def read(cls, config: Settings) -> Model:
        """The defaults are those of Transformers, which leaves such keys out."""
        config.one_of("relative_attention_max_distance", 128, [128])
        for key, token in (("pad_token_id", 0), ("decoder_start_token_id", 0), ("eos_token_id", 1)):
            config.one_of(key, token, [token])
        is_mt5 = _is_mt5(config)
        layers = config.count("num_layers", 8 if is_mt5 else 6, most=MAX_LAYERS)
        kinds = [prefix + name for prefix in ("", "gated-") for name in _ACTIVATIONS]
        feed_forward = config.one_of("feed_forward_proj", "gated-gelu" if is_mt5 else "relu", kinds)
        # Transformers 5 calls every T5 tied, and tells v1.1 from the first by scale_decoder_outputs.
        tied = config.get("tie_word_embeddings", bool, not is_mt5)
        # It calls every mT5 tied too, and never scales one. Earlier versions scale whatever is tied.
        may_scale = not is_mt5 or config.get("transformers_version", str, "").startswith("4.")
        scaled = may_scale and config.get("scale_decoder_outputs", bool, tied)
        return cls(
            vocab_size=config.count("vocab_size", 250112 if is_mt5 else 32128),
            d_model=config.count("d_model", 512),
            d_ff=config.count("d_ff", 1024 if is_mt5 else 2048),
            d_kv=config.count("d_kv", 64),
            num_heads=config.count("num_heads", 6 if is_mt5 else 8),
            num_layers=layers,
            num_decoder_layers=config.count("num_decoder_layers", layers, most=MAX_LAYERS),
            buckets=config.count("relative_attention_num_buckets", 32),
            dropout_rate=config.fraction("dropout_rate", 0.1),
            epsilon=config.fraction("layer_norm_epsilon", 1e-6),
            activation=_ACTIVATIONS[config.one_of("dense_act_fn", feed_forward.removeprefix("gated-"), _ACTIVATIONS)],
            gated=feed_forward.startswith("gated-"),
            softmax_sources=() if scaled else ("lm_head.weight", *(_EMBEDDINGS if tied else ())),
        )

    def title(self, is_mt5: bool, is_bytes: bool) -> str:
        family = "ByT5" if is_bytes else "mT5" if is_mt5 else "T5 v1.1" if self.softmax_sources else "T5"
        return f"{family}, {self.num_layers} + {self.num_decoder_layers} layers"


def recipe(source: Source, config: Settings, folder: Path) -> Recipe:
    model = Model.read(config)
    vocabulary, files, warnings = _vocabulary(source, config, model.vocab_size)
    if vocabulary != SavedVocabulary():
        files[saved_vocabulary.FILE_NAME] = vocabulary.to_json()
    variables = list(weights(model))
    # Transformers takes "gated-gelu" for the tanh approximation, and "gelu" alone for the exact one.
    is_exact_gelu = config.get("dense_act_fn", str, config.get("feed_forward_proj", str, "")).strip().lower() == "gelu"
    drift = "The model has the exact GELU, and Mesh TF's is the tanh approximation: outputs will differ a little."
    return Recipe(
        title=model.title(_is_mt5(config), vocabulary.is_bytes),
        checkpoint=_CHECKPOINT,
        weights=variables,
        unused=_UNUSED,
        files={"operative_config.gin": _gin_config(model), **files},
        commands=_commands(folder),
        warnings=warnings + [drift] * is_exact_gelu,
        zeros=dict(slot for weight in variables for slot in _adafactor_slots(weight)),
    )


def _is_mt5(config: Settings) -> bool:
    return config.get("model_type", str, "t5").strip().lower() == "mt5"


def _vocabulary(source: Source, config: Settings, rows: int) -> tuple[SavedVocabulary, dict[str, bytes], list[str]]:
    tokenizer = source.optional_settings(TOKENIZER_FILE_NAME)
    if tokenizer.get("tokenizer_class", str, config.get("tokenizer_class", str, "")) == BYTE_TOKENIZER:
        if rows < BYTE_IDS:
            raise ConfigError(
                f"{BYTE_TOKENIZER} has {BYTE_IDS} ids, but the model has room for {rows}.", "Mend its tokenizer_class."
            )
        added = added_tokens.of(source, tokenizer, [""] * BYTE_IDS, rows, pieces.is_built_in)
        _refuse_added(
            [token for token in added if not pieces.is_built_in(token.content)],
            "for which a vocabulary of bytes has no place",
            "Take them out of the tokenizer's files, to have them spelt in bytes.",
        )
        return SavedVocabulary(is_bytes=True, extra_ids=0), {}, []
    path, content, own, warnings = pieces.of(source)
    if len(own) > rows:
        raise ConfigError(
            f"{path} has {len(own):,} pieces, but the model has room for {rows:,}.",
            f"Use the {path.name} that the model was trained with.",
        )
    extra_ids = 0 if pieces.has_sentinels(own) else tokenizer.count("extra_ids", DEFAULT_EXTRA_IDS, 0, MAX_EXTRA_IDS)
    extra_ids = min(extra_ids, rows - len(own))
    added = added_tokens.of(source, tokenizer, pieces.tokens(own, extra_ids), rows, pieces.is_built_in)
    _refuse_added(
        [token for token in added if token.single_word and not pieces.is_built_in(token.content)],
        "with single_word, which T5's vocabulary cannot do",
        "Set it to false in the tokenizer's files, to have them found inside words too.",
    )
    return SavedVocabulary(extra_ids=extra_ids, added=added), {PIECES_FILE_NAME: content}, warnings


def _refuse_added(tokens: list[AddedToken], problem: str, fix: str) -> None:
    if tokens:
        names = added_tokens.named(tokens)
        raise ConfigError(f"The tokenizer has added tokens {problem}: {names}.", fix, code="unsupported_model")


def weights(model: Model) -> Iterator[Weight]:
    yield Weight("shared/embedding", _EMBEDDINGS, (model.vocab_size, model.d_model))
    stacks = {
        "encoder": (model.num_layers, ("SelfAttention", "DenseReluDense")),
        "decoder": (model.num_decoder_layers, ("SelfAttention", "EncDecAttention", "DenseReluDense")),
    }
    for stack, (blocks, layers) in stacks.items():
        for block in range(blocks):
            for number, layer in enumerate(layers):
                ours, theirs = f"{stack}/block_{block:03}/layer_{number:03}", f"{stack}.block.{block}.layer.{number}"
                yield Weight(f"{ours}/rms_norm/scale", (f"{theirs}.layer_norm.weight",), (model.d_model,))
                suffix = "/kernel" if layer == "DenseReluDense" else ""
                for name, shape in _matrices(model, layer, block).items():
                    sources = (f"{theirs}.{layer}.{name}.weight",)
                    yield Weight(f"{ours}/{layer}/{name}{suffix}", sources, shape, transposed=True)
        yield Weight(f"{stack}/rms_norm/scale", (f"{stack}.final_layer_norm.weight",), (model.d_model,))
    if model.softmax_sources:
        yield Weight(
            "decoder/logits/kernel",
            model.softmax_sources,
            (model.vocab_size, model.d_model),
            transposed=True,
            if_other=_NO_HEAD,
        )


def _matrices(model: Model, layer: str, block: int) -> dict[str, Shape]:
    shapes: dict[str, Shape]
    if layer == "DenseReluDense":
        shapes = dict.fromkeys(("wi_0", "wi_1") if model.gated else ("wi",), (model.d_ff, model.d_model))
        return shapes | {"wo": (model.d_model, model.d_ff)}
    width = model.num_heads * model.d_kv
    shapes = dict.fromkeys("qkv", (width, model.d_model))
    shapes["o"] = (model.d_model, width)
    if layer == "SelfAttention" and block == 0:
        shapes["relative_attention_bias"] = (model.buckets, model.num_heads)
    return shapes


def _adafactor_slots(weight: Weight) -> list[tuple[str, Shape]]:
    """The optimizer's state at step 0. Training in the folder itself restores it, and fails without it."""
    shape = weight.written_shape
    if len(shape) == 2 and min(shape) >= _SMALLEST_FACTORED_DIMENSION:
        return [(f"{weight.name}_slot_vr", (min(shape),)), (f"{weight.name}_slot_vc", (max(shape),))]
    return [(f"{weight.name}_slot_v", shape)]


def _gin_config(model: Model) -> str:
    macros = ("d_model", "d_ff", "d_kv", "num_heads", "num_layers", "num_decoder_layers", "dropout_rate")
    bindings: dict[str, object] = {name: getattr(model, name) for name in macros} | {
        "DenseReluDense.activation": [model.activation, "linear"] if model.gated else model.activation,
        "SelfAttention.relative_attention_num_buckets": model.buckets,
        "transformer.sublayer_rms_norm.epsilon": model.epsilon,
        "Unitransformer.shared_embedding_and_softmax_weights": not model.softmax_sources,
        # Mesh TF rounds the vocabulary's size up to a multiple of this, which gives just the embedding's rows.
        "Unitransformer.vocab_divisor": model.vocab_size,
    }
    parts = (
        "".join(f"import mesh_tensorflow.{module}\n" for module in _IMPORTS),
        "".join(f"{name} = {value!r}\n" for name, value in bindings.items()),
        resources.files(__package__).joinpath("t5_model.gin").read_text(),
    )
    return "\n".join(parts)


def _commands(folder: Path) -> list[tuple[str, list[str]]]:
    config = f"--gin_file={folder / 'operative_config.gin'}"
    infer = ["input_filename='inputs.txt'", "output_filename='outputs.txt'"]
    train = [
        "TsvTask.train='train.tsv'",
        f"utils.run.init_checkpoint={str(folder / _CHECKPOINT)!r}",
        "utils.run.train_steps=1000",
    ]
    return [
        (job, ["t5", f"--model_dir={model_dir}", config, f"--gin_file={preset}", *(f"--gin_param={p}" for p in params)])
        for job, model_dir, preset, params in (
            ("Answer each line of inputs.txt, into outputs.1.txt", folder, "predict.gin", infer),
            ("Fine-tune on train.tsv (an input, a tab and a target on each line)", f"{folder}-tuned", "tsv.gin", train),
        )
    ]
