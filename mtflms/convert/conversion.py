"""One conversion: check all that can be checked from the headers, then stream the tensors into the folder."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mtflms.convert import bert, checkpoint, t5
from mtflms.convert.folder import check_free, staged
from mtflms.convert.recipe import FLOAT_BYTES, Recipe, Weight, some
from mtflms.convert.source import Settings, Source, Tensors
from mtflms.errors import ConfigError


@dataclass(frozen=True)
class Conversion:
    """A conversion that is ready to run. `weights` pairs each variable with the tensor that fills it."""

    folder: Path
    recipe: Recipe
    tensors: Tensors
    weights: list[tuple[Weight, str]]

    @classmethod
    def prepare(cls, model: str, folder: Path, revision: str | None = None) -> Conversion:
        """Writes nothing in `folder`. The weights are downloaded only once all else is in order."""
        check_free(folder)
        source = Source(model, revision)
        config = Settings.read(source.need("config.json", "Give a model in Hugging Face's layout."))
        recipe = _architecture(model, config)(source, config, folder)
        recipe = replace(recipe, warnings=[*source.warnings, *recipe.warnings])
        tensors = Tensors(source)
        return cls(folder, recipe, tensors, list(_match(recipe, tensors, model)))

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight, _ in self.weights)

    def warnings(self) -> list[str]:
        """What the checkpoint will not have."""
        used = {name for _, name in self.weights}
        dropped = [
            name for name in self.tensors.shapes if name not in used and not re.fullmatch(self.recipe.unused, name)
        ]
        filled = {weight.name for weight, _ in self.weights}
        absent = [weight.name for weight in self.recipe.weights if weight.name not in filled]
        lists = (
            ("Left out, since the TensorFlow model has no place for them", dropped),
            ("Not in the model, so a program that uses them starts them at random", absent),
        )
        return (
            self.recipe.warnings
            + [weight.if_other for weight, name in self.weights if weight.if_other and name != weight.sources[0]]
            + [f"{what}: {some(names)}." for what, names in lists if names]
        )

    def write(self, advance: Callable[[int], None] = lambda parameters: None) -> None:
        """`advance` is told the size of each tensor that is done."""
        numbers = self.parameters + sum(map(math.prod, self.recipe.zeros.values()))
        with staged(self.folder, numbers * FLOAT_BYTES) as stage:
            checkpoint.write(stage.absolute() / self.recipe.checkpoint, self._arrays(advance))
            for name, content in self.recipe.files.items():
                (stage / name).write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)

    def _arrays(self, advance: Callable[[int], None]) -> Iterator[tuple[str, np.ndarray]]:
        yield "global_step", np.zeros((), np.int64)
        yield from ((name, np.zeros(shape, np.float32)) for name, shape in self.recipe.zeros.items())
        for weight, name in self.weights:
            values = self.tensors.read(name)
            values = np.ascontiguousarray(values.T) if weight.transposed else values
            yield weight.name, values
            advance(values.size)


def _architecture(model: str, config: Settings) -> Callable[[Source, Settings, Path], Recipe]:
    classes = [str(name) for name in config.get("architectures", list, [])]
    # The oldest configs name only their class.
    guess = "bert" if any(re.match("Bert(Model|For)", name) for name in classes) else ""
    family = config.get("model_type", str, "t5" if set(classes) & set(t5.ARCHITECTURES) else guess).strip().lower()
    if family == "bert":
        return bert.recipe
    if family in ("t5", "mt5") and set(classes) <= set(t5.ARCHITECTURES):
        return t5.recipe
    found = ", ".join(filter(None, (family, *classes))) or "not named in its config.json"
    raise ConfigError(
        f"The architecture of {model} ({found[:200]!r}) is not one that can be converted.",
        "Give a T5, Flan-T5, mT5 or ByT5 with its decoder, or a BERT.",
        code="unsupported_model",
    )


def _match(recipe: Recipe, tensors: Tensors, model: str) -> Iterator[tuple[Weight, str]]:
    fix = "Use the config.json that was saved with these weights."
    used = set()
    for weight in recipe.weights:
        name = next((name for name in weight.sources if name in tensors.shapes), None)
        if name is None:
            if weight.optional:
                continue
            raise ConfigError(f"{model} has no tensor {weight.sources[0]}, which its config.json calls for.", fix)
        if tensors.shapes[name] != weight.shape:
            shapes = f"{list(tensors.shapes[name])}, and its config.json calls for {list(weight.shape)}"
            raise ConfigError(f"{name} of {model} has the shape {shapes}.", fix)
        used.add(name)
        yield weight, name
    # A task's head can be left out. A part of the stack cannot: the model would load, and compute something else.
    for name in sorted(set(tensors.shapes) - used):
        if re.match(r"(bert\.)?(en|de)coder\.", name) and not re.fullmatch(recipe.unused, name):
            raise ConfigError(f"{model} has a tensor {name!r}, for which its config.json leaves no place.", fix)
