"""Google's BERT for Transformers, with the head of the program that trained it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from absl import flags

from mtflms.convert import added_tokens, bert
from mtflms.convert.recipe import TOKENIZER_FILE_NAME, ExportRecipe, Given, Weight, some
from mtflms.convert.saved import SavedCheckpoint
from mtflms.convert.source import Settings, Source
from mtflms.errors import ConfigError
from mtflms.files import report_folder

# Google's GELU is the tanh approximation, and Transformers' "gelu" is the exact one.
_ACTIVATIONS = {"gelu": "gelu_new", "relu": "relu", "tanh": "tanh", "linear": "linear"}
_LABELS = dict.fromkeys(("mnli", "xnli"), ("contradiction", "entailment", "neutral"))


@dataclass(frozen=True)
class _Training:
    """The flags of the run that wrote a model_dir. BERT's programs copy neither config nor vocabulary there."""

    bert_config_file: str | None = None
    vocab_file: str | None = None
    task_name: str | None = None
    do_lower_case: bool | None = None

    @classmethod
    def read(cls, folder: Path) -> _Training:
        """From the report, if mtflms ran it. What cannot be found here is asked for by its flag."""
        known = flags.FlagValues()
        texts = [
            flags.DEFINE_string(n, None, "", flag_values=known) for n in ("bert_config_file", "vocab_file", "task_name")
        ]
        lowercase = flags.DEFINE_bool("do_lower_case", True, "", flag_values=known)
        with contextlib.suppress(ConfigError, flags.Error):
            command = Settings.read(Path(report_folder(folder), "report.json")).get("command", list, [])
            known(["", *(str(word) for word in command if word != "--")], known_only=True)
            config, vocabulary, task = (text.value for text in texts)
            return cls(config, vocabulary, task, lowercase.value if vocabulary else None)
        return cls()


def recipe(saved: SavedCheckpoint, given: Given) -> ExportRecipe:
    training = _Training.read(saved.folder)
    config_path = _find(given.config, saved.folder / "bert_config.json", training.bert_config_file, "--config")
    tokens_path = _find(given.vocabulary, saved.folder / "vocab.txt", training.vocab_file, "--vocab")
    model = _read_config(Settings.read(config_path, "Transformers' BERT"))
    tokens = bert.read_tokens(tokens_path)
    bert.check_tokens(tokens, model, str(tokens_path))
    named = training.do_lower_case if given.is_lowercase is None else given.is_lowercase
    beside = Source(str(tokens_path.parent))
    kept = beside.optional_settings(TOKENIZER_FILE_NAME)
    is_lowercase = kept.get("do_lower_case", bool, bert.looks_uncased(tokens)) if named is None else named
    body = list(bert.weights(model))
    architecture, weights = _with_head(saved, body, model["hidden_size"])
    strays = sorted(set(saved.shapes) - {weight.name for weight in (*body, *weights)})
    if inner := [name for name in strays if name.startswith("bert/")]:
        raise ConfigError(
            f"{saved.prefix} has variables for which a BERT with {config_path} has no place: {some(inner)}.",
            "Give the config that the model was trained with, with --config FILE.",
            code="unsupported_model",
        )
    config = model | {"model_type": "bert", "architectures": [architecture], "torch_dtype": "float32"}
    config |= {"layer_norm_eps": bert.EPSILON, "pad_token_id": tokens.index("[PAD]") if "[PAD]" in tokens else 0}
    if architecture == "BertForSequenceClassification":
        config |= _labels(weights[-1].shape[0], training.task_name)
    tokenizer = {"tokenizer_class": "BertTokenizer", "do_lower_case": is_lowercase}
    tokenizer |= added_tokens.as_settings(bert.added_to(tokens, beside, kept, model))
    return ExportRecipe(
        title=f"{architecture}, {model['num_hidden_layers']} layers, {'uncased' if is_lowercase else 'cased'}",
        weights=weights,
        documents={
            "config.json": config,
            TOKENIZER_FILE_NAME: tokenizer | {"model_max_length": model["max_position_embeddings"]},
        },
        files={"vocab.txt": "".join(f"{token}\n" for token in tokens).encode()},
        auto_class=architecture.removesuffix("Model").replace("Bert", "AutoModel"),
        made_from=[config_path, tokens_path],
        warnings=[f"Left out, since Transformers has no head like it: {some(strays)}."] if strays else [],
    )


def _find(given: str | Path | None, beside: Path, trained_with: str | None, flag: str) -> Path:
    if given:
        return Path(given)
    for path in (beside, Path(trained_with or beside)):
        if path.is_file():
            return path
    also = f", and {trained_with}, which it was trained with, is not found from here" if trained_with else ""
    raise ConfigError(f"{beside.parent} has no {beside.name}{also}.", f"Name the model's with {flag} FILE.")


def _read_config(config: Settings) -> dict[str, Any]:
    activation = config.one_of("hidden_act", "gelu", _ACTIVATIONS)
    # This one default of Google's is not Transformers'.
    return bert.read_sizes(config) | {
        "hidden_act": _ACTIVATIONS[activation],
        "type_vocab_size": config.count("type_vocab_size", 16),
    }


def _with_head(saved: SavedCheckpoint, body: list[Weight], width: int) -> tuple[str, list[Weight]]:
    """Returns the class of Transformers that has the checkpoint's head, and that class's weights."""

    def under(*prefixes: str) -> list[Weight]:
        return [weight for weight in body if weight.name.startswith(prefixes)]

    def head(scope: str, name: str) -> list[Weight]:
        outputs = (*saved.shapes[f"{scope}output_weights"], 0)[0]
        return [
            Weight(f"{scope}output_weights", (f"{name}.weight",), (outputs, width)),
            Weight(f"{scope}output_bias", (f"{name}.bias",), (outputs,)),
        ]

    stack = under("bert/embeddings/", "bert/encoder/")
    if "output_weights" in saved.shapes:
        return "BertForSequenceClassification", [*under("bert/"), *head("", "classifier")]
    if "cls/squad/output_weights" in saved.shapes:
        return "BertForQuestionAnswering", [*stack, *head("cls/squad/", "qa_outputs")]
    has_words, has_order = (f"cls/{name}/output_bias" in saved.shapes for name in ("predictions", "seq_relationship"))
    if has_words:
        return ("BertForPreTraining", body) if has_order else ("BertForMaskedLM", [*stack, *under("cls/predictions/")])
    if has_order:
        return "BertForNextSentencePrediction", under("bert/", "cls/seq_relationship/")
    bare = [weight for weight in under("bert/") if weight.name in saved.shapes or not weight.optional]
    return "BertModel", [replace(weight, sources=(weight.sources[0].removeprefix("bert."),)) for weight in bare]


def _labels(count: int, task: str | None) -> dict[str, object]:
    known = _LABELS.get((task or "").lower(), ())
    names = known if len(known) == count else [f"LABEL_{number}" for number in range(count)]
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}
