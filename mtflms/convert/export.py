"""The way back: a T5's or BERT's checkpoint as a folder that Transformers loads."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtflms.convert import bert_export, shards, t5_export
from mtflms.convert.folder import check_free, staged
from mtflms.convert.recipe import FLOAT_BYTES, ExportRecipe, Given, some
from mtflms.convert.saved import SavedCheckpoint
from mtflms.errors import ConfigError


@dataclass(frozen=True)
class Export:
    """An export that is ready to run."""

    folder: Path
    recipe: ExportRecipe
    saved: SavedCheckpoint

    @classmethod
    def prepare(cls, model_dir: str, folder: Path, given: Given) -> Export:
        """Checks all but the tensors' values, and writes nothing."""
        check_free(folder)
        saved = SavedCheckpoint(model_dir)
        recipe = _architecture(saved)(saved, given)
        fix = "Give the config that the model was trained with, with --config FILE."
        for weight in recipe.weights:
            if weight.name not in saved.shapes:
                raise ConfigError(f"{saved.prefix} has no variable {weight.name}, which its config calls for.", fix)
            if saved.shapes[weight.name] != weight.written_shape:
                shapes = f"{list(saved.shapes[weight.name])}, and its config calls for {list(weight.written_shape)}"
                raise ConfigError(f"{weight.name} of {saved.prefix} has the shape {shapes}.", fix)
        return cls(folder, recipe, saved)

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.recipe.weights)

    def write(self, advance: Callable[[int], None] = lambda parameters: None) -> None:
        """`advance` is told the size of each tensor that is done."""
        weights = {weight.sources[0]: weight for weight in self.recipe.weights}

        def read(name: str) -> np.ndarray:
            values = self.saved.read(weights[name].name)
            advance(values.size)
            return np.ascontiguousarray(values.T if weights[name].transposed else values)

        with staged(self.folder, self.parameters * FLOAT_BYTES) as stage:
            shards.write(stage, {name: math.prod(w.shape) * FLOAT_BYTES for name, w in weights.items()}, read)
            for name, document in self.recipe.documents.items():
                (stage / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
            for name, content in self.recipe.files.items():
                (stage / name).write_bytes(content)


def _architecture(saved: SavedCheckpoint) -> Callable[[SavedCheckpoint, Given], ExportRecipe]:
    if "bert/embeddings/word_embeddings" in saved.shapes:
        return bert_export.recipe
    if any("SelfAttention/" in name for name in saved.shapes):
        return t5_export.recipe
    raise ConfigError(
        f"{saved.prefix} is neither a Mesh TF transformer nor Google's BERT. It has: {some(list(saved.shapes))}.",
        "Give a checkpoint of `mtflms t5`, t5_mesh_transformer, or one of BERT's programs.",
        code="unsupported_model",
    )
