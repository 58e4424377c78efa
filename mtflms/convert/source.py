"""The files of a Hugging Face model, in a local folder or on the Hub."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

import ml_dtypes  # noqa: F401  Importing it teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from mtflms.convert.hub import NotCachedError, Repository
from mtflms.errors import ConfigError
from mtflms.files import read_text
from mtflms.units import MIB

MAX_TEXT_BYTES = 64 * MIB
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FLOATS = ("F32", "F16", "BF16")
_TENSORFLOW = "the TensorFlow model"


class Source:
    """A folder if there is one of that name, else a repository on the Hub. Only the files asked for are fetched."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        is_local = Path(name).is_dir() and name != ""
        if is_local and revision:
            raise ConfigError(f"--revision is for the Hub, and {name} is a local folder.", "Drop --revision.")
        if not is_local and (Path(name).exists() or not _HUB_NAME.fullmatch(name)):
            raise ConfigError(
                f"{name!r} is neither a folder nor a name on the Hugging Face Hub.",
                "Give the folder that holds config.json, or a name such as google-t5/t5-small.",
            )
        self._hub = None if is_local else Repository(name, revision)
        self.warnings: list[str] = []

    def find(self, *files: str) -> Path | None:
        """Returns the local path of the first of these files that is to be had, or None if the model has none.

        Raises if one may exist, but neither the Hub nor its cache gives it.
        """
        if self._hub:
            return self._hub.first_of(files)
        return next((path for file in files if (path := Path(self.name) / file).is_file()), None)

    def need(self, file: str, fix: str) -> Path:
        if path := self.find(file):
            return path
        raise ConfigError(f"{self.name} has no {file}.", fix)

    def optional_settings(self, file: str) -> Settings:
        try:
            path = self.find(file)
        except NotCachedError as error:
            if not error.may_be_absent:
                raise
            path = None
            self.warnings.append(
                f"The cache has no {file}, and does not record whether {self.name} has one. It is taken to have none."
            )
        return Settings.read(path) if path else Settings({}, file)


class Settings:
    """A JSON object whose values are checked as they are asked for. Null is the same as absent.

    `target` is what the model is being converted to.
    """

    def __init__(self, values: dict[str, Any], file: str | Path, target: str = _TENSORFLOW) -> None:
        self._target = target
        self.values = values
        self._file = file

    @classmethod
    def read(cls, path: Path, target: str = _TENSORFLOW) -> Settings:
        try:
            values = json.loads(read_text(path, MAX_TEXT_BYTES))
        except (ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise ConfigError(f"{path} is not valid JSON: {reason}.", "Mend it, or download it again.") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path} does not hold a JSON object.", "Mend it, or download it again.")
        return cls(values, path, target)

    def get(self, key: str, kind: type, default: object) -> Any:
        value = self._value(key, default)
        wanted = {str: "text", bool: "true or false", list: "a list", dict: "an object"}[kind]
        return value if isinstance(value, kind) else self._refuse(key, wanted)

    def count(self, key: str, default: int, least: int = 1, most: int = 1 << 24) -> int:
        value = self._value(key, default)
        if type(value) in (int, float) and least <= value <= most and value == int(value):
            return int(value)
        return self._refuse(key, f"a whole number from {least} to {most:,}")

    def fraction(self, key: str, default: float) -> float:
        value = self._value(key, default)
        return float(value) if type(value) in (int, float) and 0 <= value < 1 else self._refuse(key, "from 0 to 1")

    def one_of(self, key: str, default: object, supported: Collection[object]) -> Any:
        """For a setting that changes the architecture."""
        value = self._value(key, default)
        if value not in list(supported):
            raise ConfigError(
                f"{self._file} has {key} = {json.dumps(value)[:80]}, which {self._target} cannot do.",
                f"Convert a model whose {key} is {' or '.join(map(json.dumps, supported))}.",
                code="unsupported_model",
            )
        return value

    def _value(self, key: str, default: object) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        found = json.dumps(self.values.get(key))[:80]
        raise ConfigError(f"{self._file} has {key} = {found}, which is not {wanted}.", "Mend it, or download it again.")


class Tensors:
    """The weights, in one safetensors file or several. Only headers are read until a tensor is asked for."""

    def __init__(self, source: Source) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(source):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118  It is not a dict.
                    header = file.get_slice(name)
                    self.shapes[name] = tuple(header.get_shape())
                    self._places[name] = path, header.get_dtype()

    def read(self, name: str) -> np.ndarray:
        """Returns it as float32, which holds float16 and bfloat16 exactly."""
        path, dtype = self._places[name]
        if dtype not in _FLOATS:
            raise ConfigError(
                f"{name} in {path} is of type {dtype}.",
                "Convert the model's float32, float16 or bfloat16 weights, not quantized ones.",
                code="unsupported_model",
            )
        # Opened for each tensor: the file is mapped, and pages stay in this process for as long as it is open.
        with _opened(path) as file:
            values = file.get_tensor(name).astype(np.float32, copy=False)
        if not (math.isfinite(values.min()) and math.isfinite(values.max())):
            raise ConfigError(f"{name} in {path} holds NaN or infinity.", "Convert an undamaged copy of the model.")
        return values


def _weight_files(source: Source) -> list[Path]:
    if found := source.find("model.safetensors", "model.safetensors.index.json"):
        if found.suffix != ".json":
            return [found]
        shards = sorted(set(map(str, Settings.read(found).get("weight_map", dict, None).values())))
        if stray := [shard for shard in shards if not re.fullmatch(r"\w[\w .-]{0,200}", shard)]:
            raise ConfigError(f"{found} names {stray[0]!r}, which is not a file beside it.", "Download it again.")
        return [source.need(shard, "Download the whole model again.") for shard in shards]
    raise ConfigError(
        f"{source.name} has no model.safetensors, whole or in shards. No other format is read.",
        "If a pull request on the Hub adds that file, add --revision refs/pr/NUMBER. "
        "Else save the model again with Transformers' save_pretrained.",
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    try:
        with safe_open(path, framework="np") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"{path} is not a whole safetensors file: {error}.",
            "Download it again. In a Git clone, run: git lfs pull",
        ) from None
