"""What an architecture hands to the converter: plain data that says what to write."""

from __future__ import annotations

from dataclasses import dataclass, field

Shape = tuple[int, ...]

MAX_LAYERS = 1000


@dataclass(frozen=True)
class Weight:
    """One variable. `sources` are its possible names in the model, best first, and `shape` is its shape there."""

    name: str
    sources: tuple[str, ...]
    shape: Shape
    transposed: bool = False
    optional: bool = False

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
