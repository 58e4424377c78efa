"""A Mesh TF T5 for Transformers. Its sizes come from the checkpoint, and the rest from the operative config."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mtflms import saved_vocabulary
from mtflms.convert import added_tokens, pieces, t5, t5_settings
from mtflms.convert.gin_values import GinValues
from mtflms.convert.recipe import TOKENIZER_FILE_NAME, ExportRecipe, Given, Weight, some
from mtflms.convert.saved import SavedCheckpoint
from mtflms.convert.source import MAX_TEXT_BYTES
from mtflms.errors import ConfigError
from mtflms.files import read_bytes, report_folder
from mtflms.saved_vocabulary import DEFAULT_EXTRA_IDS, PIECES_FILE_NAME

_FIRST_BLOCK = "encoder/block_000"
_PUBLISHED_LENGTH = 512
_TOKEN_IDS = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
_SPECIAL_TOKENS = ("pad_token", "eos_token", "unk_token")
_NEVER_READ = "decoder/block_000/layer_001/EncDecAttention/relative_attention_bias"


@dataclass(frozen=True)
class _Tokenizer:
    settings: dict[str, object]
    pieces: Path | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    is_mt5s: bool = False
    warnings: list[str] = field(default_factory=list)


def recipe(saved: SavedCheckpoint, given: Given) -> ExportRecipe:
    if given.is_lowercase is not None:
        raise ConfigError(f"--do_lower_case is for BERT, and {saved.prefix} is a T5.", "Drop --do_lower_case.")
    path = given.config or saved.folder / "operative_config.gin"
    if not given.config and not path.is_file():
        raise ConfigError(f"{saved.folder} has no {path.name}.", "Name the model's with --config FILE.")
    config = GinValues(path)
    t5_settings.check(config)
    model = _model(saved, config)
    weights = [_as_saved(weight, saved) for weight in t5.weights(model)]
    if strays := sorted(set(saved.shapes) - {weight.name for weight in weights} - {_NEVER_READ}):
        raise ConfigError(
            f"{saved.prefix} has variables for which Transformers' T5 has no place: {some(strays)}.",
            f"Check that {path} is this checkpoint's. If it is, export it with utils.run.mode='export_infer'.",
            code="unsupported_model",
        )
    tokenizer = _tokenizer(saved, given, config, model.vocab_size)
    is_mt5 = tokenizer.is_mt5s and bool(model.softmax_sources)
    kind = {"model_type": "mt5" if is_mt5 else "t5", "tokenizer_class": tokenizer.settings["tokenizer_class"]}
    return ExportRecipe(
        title=model.title(is_mt5, is_bytes=tokenizer.pieces is None),
        weights=weights,
        documents={
            "config.json": _config(model) | kind | {"architectures": [f"{'M' * is_mt5}T5ForConditionalGeneration"]},
            "generation_config.json": dict(_TOKEN_IDS),
            TOKENIZER_FILE_NAME: tokenizer.settings,
        },
        files=tokenizer.files,
        auto_class="AutoModelForSeq2SeqLM",
        made_from=[path, *filter(None, [tokenizer.pieces])],
        warnings=tokenizer.warnings,
    )


def _model(saved: SavedCheckpoint, config: GinValues) -> t5.Model:
    def matrix(name: str) -> tuple[int, int]:
        shape = saved.shapes.get(name, ())
        if len(shape) != 2 or not all(shape):
            raise ConfigError(
                f"{saved.prefix} has no matrix {name}, which a T5 with this config has.",
                f"Check that {config.path} is this checkpoint's.",
                code="unsupported_model",
            )
        return shape[0], shape[1]

    def blocks(stack: str) -> int:
        return max(1, len({match[0] for name in saved.shapes if (match := re.match(rf"{stack}/block_\d+/", name))}))

    activation, gated = t5_settings.activation(config)
    vocab_size, d_model = matrix("shared/embedding")
    heads, buckets = matrix(f"{_FIRST_BLOCK}/layer_000/SelfAttention/relative_attention_bias")
    epsilon = t5_settings.of_both(config, "sublayer_rms_norm.epsilon", 1e-6)
    dropout = config.get("DenseReluDense.dropout_rate", 0.1, "encoder")
    has_own_softmax = "decoder/logits/kernel" in saved.shapes or not config.get(
        "Unitransformer.shared_embedding_and_softmax_weights", True, "decoder"
    )
    return t5.Model(
        vocab_size=vocab_size,
        d_model=d_model,
        d_ff=matrix(f"{_FIRST_BLOCK}/layer_001/DenseReluDense/wo/kernel")[0],
        d_kv=matrix(f"{_FIRST_BLOCK}/layer_000/SelfAttention/q")[1] // heads,
        num_heads=heads,
        num_layers=blocks("encoder"),
        num_decoder_layers=blocks("decoder"),
        buckets=buckets,
        dropout_rate=t5_settings.fraction(config, "DenseReluDense.dropout_rate", dropout),
        epsilon=t5_settings.fraction(config, "sublayer_rms_norm.epsilon", epsilon),
        activation=activation,
        gated=gated,
        softmax_sources=("lm_head.weight",) if has_own_softmax else (),
    )


def _as_saved(weight: Weight, saved: SavedCheckpoint) -> Weight:
    """Google's first releases have other names for the norms."""
    first_name = weight.name.replace("rms_norm", "layer_norm" if "/block_" in weight.name else "final_layer_norm")
    return replace(weight, name=first_name) if first_name in saved.shapes else weight


def _config(model: t5.Model) -> dict[str, object]:
    # Mesh TF's GELU is the tanh approximation. Transformers takes "gated-gelu" for that, and "gelu" for the exact one.
    function = {"gelu": "gelu_new", "swish": "silu"}.get(model.activation, model.activation)
    sizes = ("vocab_size", "d_model", "d_ff", "d_kv", "num_heads", "num_layers", "num_decoder_layers", "dropout_rate")
    return {
        **{name: getattr(model, name) for name in sizes},
        **_TOKEN_IDS,
        "feed_forward_proj": f"gated-{function.removesuffix('_new')}" if model.gated else function,
        "relative_attention_num_buckets": model.buckets,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": model.epsilon,
        "tie_word_embeddings": not model.softmax_sources,
        "is_encoder_decoder": True,
        "torch_dtype": "float32",
    }


def _tokenizer(saved: SavedCheckpoint, given: Given, config: GinValues, rows: int) -> _Tokenizer:
    kept = saved_vocabulary.read(saved.folder)
    if given.vocabulary == "bytes" or (given.vocabulary is None and kept and kept.is_bytes):
        _check_room("A vocabulary of bytes", t5.BYTE_IDS, rows)
        if not (kept and kept.is_bytes) and (beside := saved.folder / PIECES_FILE_NAME).is_file():
            raise ConfigError(f"The model goes with {beside}, and bytes is another vocabulary.", "Drop --vocab.")
        # ByT5's own tokenizer calls the embedding's spare rows sentinels. With fewer, decoding one of them would fail.
        return _Tokenizer({"tokenizer_class": t5.BYTE_TOKENIZER, "extra_ids": rows - t5.BYTE_IDS})
    path = Path(given.vocabulary or saved.folder / PIECES_FILE_NAME)
    if not path.is_file():
        raise ConfigError(
            f"There is no vocabulary at {path}.",
            "Name the model's SentencePiece file with --vocab FILE. For a byte-level model: --vocab bytes",
        )
    content = read_bytes(path, MAX_TEXT_BYTES)
    own = saved_vocabulary.processor(path, content)
    _check_room(str(path), len(own), rows)
    if (ids := (own.pad_id(), own.eos_id(), own.unk_id())) != (0, 1, 2):
        raise ConfigError(
            f"{path} has (pad_id, eos_id, unk_id) = {ids}, which Transformers' T5 cannot express.",
            "Convert a model whose vocabulary has pad_id=0, eos_id=1 and unk_id=2.",
            code="unsupported_model",
        )
    is_mt5s, extra_ids = pieces.has_sentinels(own), kept.extra_ids if kept else _bound_extra_ids(saved.folder, config)
    settings: dict[str, object] = {name: own.id_to_piece(number) for number, name in enumerate(_SPECIAL_TOKENS)}
    settings["model_max_length"] = _longest(config)
    extra_ids, added = 0 if is_mt5s else min(extra_ids, rows - len(own)), kept.added if kept else ()
    added_tokens.check(added, pieces.tokens(own, extra_ids), rows, str(saved.folder), "Give its own --vocab.")
    settings |= {"tokenizer_class": "T5Tokenizer", "extra_ids": extra_ids}
    settings |= added_tokens.as_settings(added)
    trainer = ModelProto.FromString(content).trainer_spec
    splitting = (
        f"{path} is a {trainer.ModelType.Name(trainer.model_type).lower()} model, and Transformers' T5 tokenizer is "
        "made for unigram ones: it may split text otherwise. Tokenize with the sentencepiece package."
    )
    rare = (
        f"{path} spells rare characters in bytes, and Transformers' T5 tokenizer does not: it reads them as <unk>, "
        "and writes them like <0xC3><0xA9>. Tokenize with the sentencepiece package."
    )
    warnings = [splitting] * (trainer.model_type != trainer.UNIGRAM) + [rare] * trainer.byte_fallback
    return _Tokenizer(settings, path, {PIECES_FILE_NAME: content}, is_mt5s, warnings)


def _bound_extra_ids(folder: Path, config: GinValues) -> int:
    """A folder from an earlier release, or from Google, has the number in one of its configs."""
    bound = config.get("SentencePiece.extra_ids", config.get("SentencePieceVocabulary.extra_ids", None))
    if (own := Path(report_folder(folder), "config.gin")).is_file():
        bound = GinValues(own).get("SentencePiece.extra_ids", bound)
    return bound if type(bound) is int and bound >= 0 else DEFAULT_EXTRA_IDS


def _longest(config: GinValues) -> int:
    """Where `truncation=True` cuts: at the published models' length, unless this one was trained on more."""
    bound = config.get("run.sequence_length", None)
    lengths = bound.values() if isinstance(bound, dict) else [bound]
    return max([_PUBLISHED_LENGTH, *(length for length in lengths if type(length) is int)])


def _check_room(vocabulary: str, ids: int, rows: int) -> None:
    if ids > rows:
        raise ConfigError(
            f"{vocabulary} has {ids:,} ids, but the model has room for {rows:,}.",
            "Name the vocabulary that the model was trained with, with --vocab FILE.",
        )
