"""What an architecture hands to the converter: plain data that says what to write."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

Shape = tuple[int, ...]

MAX_LAYERS = 1000
FLOAT_BYTES = 4
TOKENIZER_FILE_NAME = "tokenizer_config.json"


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


@dataclass(frozen=True)
class Weight:
    """One variable. `sources` are its possible names in the model, best first, and `shape` is its shape there."""

    name: str
    sources: tuple[str, ...]
    shape: Shape
    transposed: bool = False
    optional: bool = False
    if_other: str = ""  # A warning for when it is not from the first of its sources.

    @property
    def written_shape(self) -> Shape:
        return self.shape[::-1] if self.transposed else self.shape


@dataclass(frozen=True)
class Recipe:
    """`unused` is a regular expression for tensors that are left out with no loss. `zeros` are written as zeros."""

    title: str
    checkpoint: str
    weights: list[Weight]
    unused: str
    files: dict[str, str | bytes]
    commands: list[tuple[str, list[str]]]  # What each does, and its words.
    zeros: dict[str, Shape] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Given:
    """What the user says of a checkpoint, in place of what would be found beside it."""

    config: Path | None = None
    vocabulary: str | None = None
    is_lowercase: bool | None = None


@dataclass(frozen=True)
class ExportRecipe:
    """A model for Transformers. Each of `weights` is written under the first of its sources.

    Attributes:
        documents: JSON files, by name.
        auto_class: The class of Transformers that loads it.
        made_from: The files that were read besides the checkpoint.
    """

    title: str
    weights: list[Weight]
    documents: dict[str, dict[str, object]]
    files: dict[str, bytes]
    auto_class: str
    made_from: list[Path]
    warnings: list[str] = field(default_factory=list)
