"""A T5's SentencePiece model: its spiece.model, or one made from the tokenizer.json that Transformers 5 saves."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mtflms import saved_vocabulary
from mtflms.convert.source import MAX_TEXT_BYTES, Settings, Source
from mtflms.errors import ConfigError
from mtflms.files import read_bytes
from mtflms.saved_vocabulary import PIECES_FILE_NAME, SENTINEL, SPACE

_FIX = f"Put the model's {PIECES_FILE_NAME} into a folder with it. Without one, Mesh TF cannot read text as it does."
_TYPE = ModelProto.SentencePiece
_FIRST = {"<pad>": _TYPE.CONTROL, "</s>": _TYPE.CONTROL, "<unk>": _TYPE.UNKNOWN}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NORMALIZING = ("Precompiled", "Nmt", "NFKC")
_RULES = {("NFKC",): "nfkc", ("Nmt", "NFKC"): "nmt_nfkc"}

Step = dict[str, Any]  # Of a normalizer or a pre-tokenizer.


class Pieces(NamedTuple):
    """`content` is that of a spiece.model, and `path` is the file that it comes from."""

    path: Path
    content: bytes
    processor: sentencepiece.SentencePieceProcessor
    warnings: list[str]


def of(source: Source) -> Pieces:
    if (path := source.find(PIECES_FILE_NAME, "tokenizer.json")) is None:
        raise ConfigError(f"{source.name} has no {PIECES_FILE_NAME}, and no tokenizer.json.", _FIX)
    if path.suffix != ".json":
        content = read_bytes(path, MAX_TEXT_BYTES)
        return Pieces(path, content, saved_vocabulary.processor(path, content), [])
    tokenizer = Settings.read(path)
    try:
        steps = [*_steps(tokenizer, "normalizer", "normalizers"), *_steps(tokenizer, "pre_tokenizer", "pretokenizers")]
        content = _rebuilt(path, tokenizer.get("model", dict, None), steps).SerializeToString()
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise ConfigError(f"{path} does not hold a T5's tokenizer.", _FIX) from None
    processor = saved_vocabulary.processor(path, content, _FIX)
    return Pieces(path, content, processor, list(_differences(processor, steps)))


def is_built_in(token: str) -> bool:
    return token in _FIRST or bool(SENTINEL.fullmatch(token.removeprefix(SPACE)))


def tokens(pieces: sentencepiece.SentencePieceProcessor, extra_ids: int) -> list[str]:
    """By their ids. The sentinels that T5 adds are blank."""
    return [*pieces.id_to_piece(list(range(len(pieces)))), *[""] * extra_ids]


def has_sentinels(pieces: sentencepiece.SentencePieceProcessor) -> bool:
    """mT5's vocabulary holds them as pieces. T5's gets them added when it is loaded."""
    return pieces.piece_to_id(f"{SPACE}<extra_id_0>") != pieces.unk_id()


def _differences(pieces: sentencepiece.SentencePieceProcessor, steps: list[Step]) -> Iterator[str]:
    if any(step["type"] == "WhitespaceSplit" for step in steps) and pieces.encode("a\tb") != pieces.encode("a b"):
        yield "Transformers reads a tab or a line break as a space, and this vocabulary does not. Replace them."


def _rebuilt(path: Path, model: dict[str, Any], steps: list[Step]) -> ModelProto:
    if foreign := list(_foreign(model, steps)):
        what = ", ".join(foreign)[:200]
        raise ConfigError(f"{path} has {what}, which T5's SentencePiece cannot do.", _FIX, code="unsupported_model")
    scores = [(piece, float(score)) for piece, score in model["vocab"]]
    while SENTINEL.fullmatch(scores[-1][0]):  # T5 adds them itself.
        scores.pop()
    proto = ModelProto(normalizer_spec=_normalizer(steps))
    spec = proto.trainer_spec
    spec.pad_id, spec.eos_id, spec.unk_id, spec.bos_id = 0, 1, 2, -1
    spec.vocab_size, spec.byte_fallback = len(scores), model.get("byte_fallback", False)
    for piece, score in scores:
        word = SPACE + piece if SENTINEL.fullmatch(piece) else piece
        proto.pieces.add(piece=word, score=score, type=_type_of(piece, score, spec.byte_fallback))
    return proto


def _type_of(piece: str, score: float, has_bytes: bool) -> int:
    """The file keeps no types. Only a piece that training did not find has a score of 0."""
    if piece in _FIRST:
        return _FIRST[piece]
    if has_bytes and _BYTE.fullmatch(piece):
        return _TYPE.BYTE
    return _TYPE.NORMAL if score else _TYPE.USER_DEFINED


def _foreign(model: dict[str, Any], steps: list[Step]) -> Iterator[str]:
    yield from (step["type"] for step in steps if not _imitates_sentencepiece(step))
    if not any(step["type"] == "Metaspace" for step in steps):
        yield "no Metaspace"
    if (rule := _rule(steps)) not in ((), ("Precompiled",), *_RULES):
        yield " then ".join(rule)
    if model.get("type", "Unigram") != "Unigram":
        yield f"a {model['type']} model"
    elif [piece for piece, _ in model["vocab"][:3]] != list(_FIRST):
        yield f"other first tokens than {', '.join(_FIRST)}"


def _normalizer(steps: list[Step]) -> dict[str, object]:
    by_type, charsmap = {step["type"]: step for step in steps}, b""
    if "Precompiled" in by_type:
        charsmap = base64.b64decode(by_type["Precompiled"]["precompiled_charsmap"], validate=True)
    elif rule := _rule(steps):
        built_in = sentencepiece.SentencePieceNormalizer(rule_name=_RULES[rule]).serialized_model_proto()
        charsmap = ModelProto.FromString(built_in).normalizer_spec.precompiled_charsmap
    spaces = by_type["Metaspace"]
    return {
        "precompiled_charsmap": charsmap,
        "add_dummy_prefix": spaces.get("add_prefix_space", True) and spaces.get("prepend_scheme") != "never",
        "remove_extra_whitespaces": "WhitespaceSplit" in by_type or "Replace" in by_type,
    }


def _steps(tokenizer: Settings, part: str, key: str) -> list[Step]:
    step = tokenizer.get(part, dict, {})
    return step[key] if step.get("type") == "Sequence" else [step] * bool(step)


def _rule(steps: list[Step]) -> tuple[str, ...]:
    return tuple(step["type"] for step in steps if step["type"] in _NORMALIZING)


def _imitates_sentencepiece(step: Step) -> bool:
    if step["type"] == "Replace":
        return step["pattern"] == {"Regex": " {2,}"} and step["content"] in (" ", SPACE)
    if step["type"] == "Metaspace":
        return step["replacement"] == SPACE
    return step["type"] in (*_NORMALIZING, "Strip", "WhitespaceSplit")
