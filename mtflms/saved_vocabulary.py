"""What a T5's folder says of its vocabulary, where a spiece.model alone would mislead.

The operative config cannot hold it: T5 overwrites `run.vocabulary`, and stock must still be able to load that file.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path

import sentencepiece

from mtflms.errors import ConfigError
from mtflms.files import read_text

FILE_NAME = "t5_vocabulary.json"
PIECES_FILE_NAME = "spiece.model"
DEFAULT_EXTRA_IDS = 100
MAX_EXTRA_IDS = 100_000
MAX_ADDED_TOKENS = 30_000  # The expression that finds them has to fit RE2.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
SENTINEL = re.compile(r"<extra_id_\d+>")


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """One that was added in Transformers, with its flags there. Raises ValueError if it is ill-formed."""

    id: int
    content: str
    special: bool = False
    normalized: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    def __post_init__(self) -> None:
        if [type(value) for value in vars(self).values()] != [int, str, *[bool] * 5]:
            raise ValueError(self)
        if self.id < 0 or not self.content.encode() or "\0" in self.content:
            raise ValueError(self)


@dataclasses.dataclass(frozen=True)
class SavedVocabulary:
    """UTF-8 bytes, or else the folder's spiece.model, the number of sentinel ids that follow, and any added tokens."""

    is_bytes: bool = False
    extra_ids: int = DEFAULT_EXTRA_IDS
    added: tuple[AddedToken, ...] = ()

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"


def misplaced(added: Sequence[AddedToken], known: Sequence[str]) -> AddedToken | None:
    """The first that is neither the `known` token of its id, nor a new one that follows them with no gap."""
    taken = set(known)
    tokens = [*known, *dict.fromkeys(own.content for own in added if own.id >= len(known) and own.content not in taken)]
    return next((own for own in added if tokens[own.id : own.id + 1] != [own.content]), None)


def read(folder: Path) -> SavedVocabulary | None:
    """None if the folder says nothing."""
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    try:
        fields = json.loads(read_text(path))
        saved = SavedVocabulary(**fields | {"added": tuple(AddedToken(**own) for own in fields.get("added", ()))})
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    else:
        if type(saved.is_bytes) is bool and type(saved.extra_ids) is int and 0 <= saved.extra_ids <= MAX_EXTRA_IDS:
            return saved
    raise ConfigError(f"{path} is damaged.", 'It should be like: {"is_bytes": false, "extra_ids": 0}')


def processor(
    path: Path | str,
    content: bytes,
    fix: str = "Give the .model file, not the .vocab file. In a Git clone, run: git lfs pull",
) -> sentencepiece.SentencePieceProcessor:
    """`content` is that of a spiece.model, and `path` is the file that it comes from."""
    pieces = sentencepiece.SentencePieceProcessor()
    try:
        pieces.LoadFromSerializedProto(content)
    except (OSError, RuntimeError, ValueError):
        raise ConfigError(f"The vocabulary {path} is not a SentencePiece model.", fix) from None
    return pieces
