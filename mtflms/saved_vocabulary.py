"""What a T5's folder says of its vocabulary, where a spiece.model alone would mislead.

The operative config cannot hold it: T5 overwrites `run.vocabulary`, and stock must still be able to load that file.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import read_text

FILE_NAME = "t5_vocabulary.json"
PIECES_FILE_NAME = "spiece.model"
DEFAULT_EXTRA_IDS = 100
MAX_EXTRA_IDS = 100_000


@dataclasses.dataclass(frozen=True)
class SavedVocabulary:
    """UTF-8 bytes, or else the folder's spiece.model, and the number of sentinel ids that follow."""

    is_bytes: bool = False
    extra_ids: int = DEFAULT_EXTRA_IDS

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"


def read(folder: Path) -> SavedVocabulary | None:
    """None if the folder says nothing."""
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    try:
        saved = SavedVocabulary(**json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError):
        pass
    else:
        if type(saved.is_bytes) is bool and type(saved.extra_ids) is int and 0 <= saved.extra_ids <= MAX_EXTRA_IDS:
            return saved
    raise ConfigError(f"{path} is damaged.", 'It should be like: {"is_bytes": false, "extra_ids": 0}')
