"""BERT, laid out like Google's own releases: bert_model.ckpt, bert_config.json and vocab.txt."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtflms.convert import added_tokens
from mtflms.convert.recipe import MAX_LAYERS, TOKENIZER_FILE_NAME, Recipe, Shape, Weight
from mtflms.convert.source import MAX_TEXT_BYTES, Settings, Source
from mtflms.errors import ConfigError
from mtflms.files import read_text
from mtflms.saved_vocabulary import AddedToken

_CHECKPOINT = "bert_model.ckpt"
_UNUSED = r"(bert\.)?embeddings\.(position|token_type)_ids|cls\.predictions\.decoder\.(weight|bias)"
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "tanh": "tanh"}
_BUILT_IN = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
EPSILON = 1e-12


def recipe(source: Source, config: Settings, folder: Path) -> Recipe:
    model = _read_config(config)
    tokens = _tokens(source)
    check_tokens(tokens, model, f"The vocabulary of {source.name}")
    tokenizer = source.optional_settings(TOKENIZER_FILE_NAME)
    uncased = tokenizer.get("do_lower_case", bool, looks_uncased(tokens))
    # Google's tokenizer strips accents if and only if it lowercases, and always splits Chinese characters.
    fixed = {"strip_accents": uncased, "tokenize_chinese_chars": True}
    warnings = [
        f"The tokenizer has {name}={not value}, which Google's cannot express: some text will be split otherwise."
        for name, value in fixed.items()
        if tokenizer.get(name, bool, value) != value
    ]
    if added := added_to(tokens, source, tokenizer, model):
        tokens += [token.content for token in added if token.id >= len(tokens)]
        if odd := [own for own in added if not re.fullmatch(r"\S(.*\S)?", own.content.replace("\r", "\n"))]:
            raise ConfigError(
                "vocab.txt cannot hold added tokens with a line break, or a space at an end: "
                f"{added_tokens.named(odd)}.",
                "Rename them in the tokenizer's files, and in your text.",
                code="unsupported_model",
            )
        warnings.append(
            "Google's tokenizer finds an added token only at the start of a word, and never one with a space or "
            f"punctuation, so some text will be split otherwise: {added_tokens.named(added)}."
        )
    epsilon = config.fraction("layer_norm_eps", EPSILON)
    drift = f"layer_norm_eps is {epsilon}, and Google's BERT always uses {EPSILON}: outputs will differ a little."
    return Recipe(
        title=f"BERT, {model['num_hidden_layers']} layers, {'uncased' if uncased else 'cased'}",
        checkpoint=_CHECKPOINT,
        weights=list(weights(model)),
        unused=_UNUSED,
        files={
            "bert_config.json": json.dumps(model, indent=2) + "\n",
            "vocab.txt": "\n".join(tokens) + "\n",
            TOKENIZER_FILE_NAME: json.dumps({"do_lower_case": uncased} | added_tokens.as_settings(added)) + "\n",
        },
        commands=_commands(folder, uncased, min(128, model["max_position_embeddings"])),
        warnings=warnings + [drift] * (epsilon != EPSILON),
    )


def _read_config(config: Settings) -> dict[str, Any]:
    """The defaults are those of Transformers, which leaves such keys out."""
    config.one_of("position_embedding_type", "absolute", ["absolute"])
    config.one_of("is_decoder", False, [False])
    config.one_of("tie_word_embeddings", True, [True])
    return read_sizes(config) | {"hidden_act": _ACTIVATIONS[config.one_of("hidden_act", "gelu", _ACTIVATIONS)]}


def read_sizes(config: Settings) -> dict[str, Any]:
    """The keys that mean the same in Google's config and in Transformers'."""
    return {
        "vocab_size": config.count("vocab_size", 30522),
        "hidden_size": config.count("hidden_size", 768),
        "num_hidden_layers": config.count("num_hidden_layers", 12, most=MAX_LAYERS),
        "num_attention_heads": config.count("num_attention_heads", 12),
        "intermediate_size": config.count("intermediate_size", 3072),
        "hidden_dropout_prob": config.fraction("hidden_dropout_prob", 0.1),
        "attention_probs_dropout_prob": config.fraction("attention_probs_dropout_prob", 0.1),
        "max_position_embeddings": config.count("max_position_embeddings", 512),
        "type_vocab_size": config.count("type_vocab_size", 2),
        "initializer_range": config.fraction("initializer_range", 0.02),
    }


def read_tokens(path: Path) -> list[str]:
    # Not splitlines(): multilingual vocabularies have tokens that it takes for line ends.
    return [line.strip(" \t") for line in read_text(path, MAX_TEXT_BYTES).rstrip(" \t\n").split("\n")]


def check_tokens(tokens: list[str], model: dict[str, Any], name: str) -> None:
    if len(tokens) > model["vocab_size"] or not {"[UNK]", "[CLS]", "[SEP]"} <= set(tokens):
        raise ConfigError(
            f"{name} has {len(tokens):,} tokens. "
            f"It needs [UNK], [CLS] and [SEP] among them, and the model has room for {model['vocab_size']:,}.",
            "Use the vocab.txt that the model was trained with.",
        )


def added_to(tokens: list[str], source: Source, tokenizer: Settings, model: dict[str, Any]) -> tuple[AddedToken, ...]:
    return added_tokens.of(source, tokenizer, tokens, model["vocab_size"], _BUILT_IN.__contains__)


def looks_uncased(tokens: list[str]) -> bool:
    """For where nothing else says: a word with a capital letter shows that case matters."""
    return not any(re.fullmatch("[A-Z][a-z]+", token) for token in tokens)


def _tokens(source: Source) -> list[str]:
    path = source.find("vocab.txt", "tokenizer.json")
    if path and path.suffix == ".txt":
        return read_tokens(path)
    # Transformers 5 saves a tokenizer in this one file.
    tokenizer = Settings.read(path).get("model", dict, {}) if path else {}
    ids = tokenizer.get("vocab") if tokenizer.get("type", "WordPiece") == "WordPiece" else None
    if isinstance(ids, dict) and ids and all(type(number) is int for number in ids.values()):
        tokens = sorted(ids, key=ids.__getitem__)
        if all(ids[token] == line and "\n" not in token for line, token in enumerate(tokens)):
            return tokens
    raise ConfigError(
        f"{source.name} has no vocab.txt, and no WordPiece vocabulary in a tokenizer.json.",
        "Put vocab.txt in a local copy of the model, from the model that this one came from.",
    )


def weights(model: dict[str, Any]) -> Iterator[Weight]:
    hidden, inner, vocabulary = model["hidden_size"], model["intermediate_size"], model["vocab_size"]
    tables = {"word": vocabulary, "position": model["max_position_embeddings"], "token_type": model["type_vocab_size"]}
    for table, rows in tables.items():
        yield _weight(f"bert.embeddings.{table}_embeddings", "", ("weight",), (rows, hidden))
    yield from _layer_norm("bert.embeddings", hidden)
    for number in range(model["num_hidden_layers"]):
        layer = f"bert.encoder.layer.{number}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            yield from _dense(f"{layer}.attention.{part}", hidden, hidden)
        yield from _layer_norm(f"{layer}.attention.output", hidden)
        yield from _dense(f"{layer}.intermediate.dense", hidden, inner)
        yield from _dense(f"{layer}.output.dense", inner, hidden)
        yield from _layer_norm(f"{layer}.output", hidden)
    yield from _dense("bert.pooler.dense", hidden, hidden)
    yield from _dense("cls.predictions.transform.dense", hidden, hidden)
    yield from _layer_norm("cls.predictions.transform", hidden)
    yield _weight("cls.predictions", "/output_bias", ("bias", "decoder.bias"), (vocabulary,))
    yield _weight("cls.seq_relationship", "/output_weights", ("weight",), (2, hidden))
    yield _weight("cls.seq_relationship", "/output_bias", ("bias",), (2,))


def _dense(module: str, inputs: int, outputs: int) -> Iterator[Weight]:
    yield _weight(module, "/kernel", ("weight",), (outputs, inputs))
    yield _weight(module, "/bias", ("bias",), (outputs,))


def _layer_norm(module: str, width: int) -> Iterator[Weight]:
    yield _weight(f"{module}.LayerNorm", "/gamma", ("weight", "gamma"), (width,))
    yield _weight(f"{module}.LayerNorm", "/beta", ("bias", "beta"), (width,))


def _weight(module: str, suffix: str, leaves: tuple[str, ...], shape: Shape) -> Weight:
    # A bare BertModel has no "bert." before its names, and a model for one task lacks the other tasks' heads.
    return Weight(
        name=module.replace(".layer.", ".layer_").replace(".", "/") + suffix,
        sources=tuple(f"{name}.{leaf}" for name in (module, module.removeprefix("bert.")) for leaf in leaves),
        shape=shape,
        transposed=suffix == "/kernel",
        optional=module.startswith(("cls.", "bert.pooler.")),
    )


def _commands(folder: Path, uncased: bool, length: int) -> list[tuple[str, list[str]]]:
    flags = {
        "task_name": "cola",
        "do_train": "true",
        "data_dir": "data",
        "vocab_file": folder / "vocab.txt",
        "bert_config_file": folder / "bert_config.json",
        "init_checkpoint": folder / _CHECKPOINT,
        "do_lower_case": str(uncased).lower(),
        "max_seq_length": length,
        "output_dir": f"{folder}-tuned",
    }
    job = (
        "Fine-tune on data/train.tsv (an id, a label of 0 or 1, a note and a text on each line, with tabs between), "
        "after `pip install bert-tensorflow`"
    )
    return [(job, ["run", "-m", "bert.run_classifier", *(f"--{name}={value}" for name, value in flags.items())])]
