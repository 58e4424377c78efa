"""A T5's SentencePiece model: its spiece.model, or one made from the tokenizer.json that Transformers 5 saves."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mtflms.convert.source import MAX_TEXT_BYTES, Settings, Source
from mtflms.errors import ConfigError
from mtflms.files import read_bytes
from mtflms.saved_vocabulary import PIECES_FILE_NAME

_FIX = f"Copy {PIECES_FILE_NAME} from the original model into a folder with this one."
_TYPE = ModelProto.SentencePiece
_FIRST_TYPES = (_TYPE.CONTROL, _TYPE.CONTROL, _TYPE.UNKNOWN)
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def of(source: Source) -> tuple[Path, bytes]:
    """The file that the model's comes from, and the content of a spiece.model."""
    if (path := source.find(PIECES_FILE_NAME, "tokenizer.json")) is None:
        raise ConfigError(f"{source.name} has no {PIECES_FILE_NAME}, and no tokenizer.json.", _FIX)
    if path.suffix != ".json":
        return path, read_bytes(path, MAX_TEXT_BYTES)
    tokenizer = Settings.read(path)
    try:
        return path, _rebuilt(path, tokenizer).SerializeToString()
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise ConfigError(f"{path} does not hold a T5's tokenizer.", _FIX) from None


def load(path: Path, content: bytes) -> sentencepiece.SentencePieceProcessor:
    pieces = sentencepiece.SentencePieceProcessor()
    try:
        pieces.LoadFromSerializedProto(content)
    except (OSError, RuntimeError):
        fix = _FIX if path.suffix == ".json" else "Give the .model file. In a Git clone, run: git lfs pull"
        raise ConfigError(f"{path} is not a SentencePiece model.", fix) from None
    return pieces


def has_sentinels(pieces: sentencepiece.SentencePieceProcessor) -> bool:
    """mT5's vocabulary holds them as pieces. T5's gets them added when it is loaded."""
    return pieces.piece_to_id(f"{_SPACE}<extra_id_0>") != pieces.unk_id()


def _rebuilt(path: Path, tokenizer: Settings) -> ModelProto:
    model = tokenizer.get("model", dict, None)
    steps = [
        *_steps(tokenizer.get("normalizer", dict, {}), "normalizers"),
        *_steps(tokenizer.get("pre_tokenizer", dict, {}), "pretokenizers"),
    ]
    kinds, family = [step["type"] for step in steps], model.get("type", "Unigram")
    foreign = [step["type"] for step in steps if not _is_sentencepieces(step)]
    foreign += [f"a {family} model"] * (family != "Unigram")
    foreign += ["no Metaspace"] * ("Metaspace" not in kinds) + ["several Precompiled"] * (
        kinds.count("Precompiled") > 1
    )
    if foreign or model["unk_id"] != 2:
        what = ", ".join(foreign)[:200] or "an unk_id other than 2"
        raise ConfigError(f"{path} has {what}, which T5's SentencePiece cannot do.", _FIX, code="unsupported_model")
    scores = [(piece, float(score)) for piece, score in model["vocab"]]
    while scores and re.fullmatch(r"<extra_id_\d+>", scores[-1][0]):  # T5 adds them itself.
        scores.pop()
    proto = ModelProto()
    spec, has_bytes = proto.trainer_spec, {piece for piece, _ in scores} >= _BYTES
    spec.pad_id, spec.eos_id, spec.unk_id, spec.bos_id = 0, 1, 2, -1
    spec.pad_piece, spec.eos_piece, spec.unk_piece = (piece for piece, _ in scores[:3])
    spec.vocab_size, spec.byte_fallback = len(scores), has_bytes
    for number, (piece, score) in enumerate(scores):
        # The file keeps no types. Only a piece that training did not find has a score of 0.
        kind = _TYPE.BYTE if has_bytes and piece in _BYTES else _TYPE.NORMAL if score else _TYPE.USER_DEFINED
        proto.pieces.add(piece=piece, score=score, type=_FIRST_TYPES[number] if number < 3 else kind)
    for step in steps:
        if step["type"] == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"], validate=True)
        elif step["type"] == "Metaspace":
            has_prefix = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
            proto.normalizer_spec.add_dummy_prefix = has_prefix
    return proto


def _steps(step: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return step[key] if step.get("type") == "Sequence" else [step] * bool(step)


def _is_sentencepieces(step: dict[str, Any]) -> bool:
    """Whether it is among those with which Transformers imitates SentencePiece."""
    if step["type"] == "Replace":
        return step["pattern"] == {"Regex": " {2,}"} and step["content"] in (" ", _SPACE)
    if step["type"] == "Metaspace":
        return step["replacement"] == _SPACE
    return step["type"] in ("Precompiled", "Strip", "WhitespaceSplit")
