"""A TensorFlow checkpoint on disk, read one variable at a time."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mtflms.convert.recipe import Shape, some
from mtflms.errors import ConfigError

# The state of Adafactor, Adam, LAMB and momentum, the sums of accumulated gradients, and counters.
_TRAINING_STATE = re.compile(
    r".*(_slot_\w+|/(adam_[mv]|lamb_[mv]|Adam|AdamW|LAMB|Momentum|momentum|accum\w*)(_\d+)?)"
    r"|(.*/)?(global_step|beta[12]_power|current_loss_scale|loss_scale|good_steps|bad_steps|local_step)"
)
_FLOATS = ("float32", "float16", "bfloat16")
_FIX = "Give a model_dir, or a checkpoint in it, such as DIR/model.ckpt-1000."


class SavedCheckpoint:
    """The latest checkpoint of a folder, or the one that is named.

    Attributes:
        shapes: The model's variables, without the optimizer's.
    """

    def __init__(self, name: str) -> None:
        import tensorflow as tf

        self.prefix = _prefix(name)
        self.folder = self.prefix.parent
        with self._reading():
            self._reader = tf.train.load_checkpoint(str(self.prefix))
            shapes = self._reader.get_variable_to_shape_map()
            self._types = self._reader.get_variable_to_dtype_map()
        self.shapes: dict[str, Shape] = {
            name: tuple(shape) for name, shape in sorted(shapes.items()) if not _TRAINING_STATE.fullmatch(name)
        }

    def read(self, name: str) -> np.ndarray:
        """Returns it as float32, which holds float16 and bfloat16 exactly."""
        if (dtype := self._types[name].name) not in _FLOATS:
            raise ConfigError(
                f"{name} in {self.prefix} is of type {dtype}.",
                "Convert a checkpoint in float32, float16 or bfloat16.",
                code="unsupported_model",
            )
        with self._reading():
            values = self._reader.get_tensor(name).astype(np.float32, copy=False)
        if not (math.isfinite(values.min()) and math.isfinite(values.max())):
            raise ConfigError(f"{name} in {self.prefix} holds NaN or infinity.", "Name an earlier checkpoint.")
        return values

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        import tensorflow as tf

        try:
            yield
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise ConfigError(
                f"{self.prefix} is not a whole checkpoint: {reason}.", "Copy its .index and all its .data files again."
            ) from None


def _prefix(name: str) -> Path:
    if "://" in name:
        raise ConfigError(f"{name} is not on this machine.", "Copy the checkpoint here, with its config.")
    path = Path(name)
    if not path.is_dir():
        prefix = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", name))
        if not Path(f"{prefix}.index").is_file():
            newest = sorted((index.stem for index in prefix.parent.glob("*.index")), key=_step, reverse=True)
            there = f" {prefix.parent} has {some(newest)}." if newest else ""
            raise ConfigError(f"{name!r} is neither a folder nor a checkpoint.{there}", _FIX)
        return prefix
    names = [index.stem for index in path.glob("*.index")]
    if not names:
        is_theirs = (path / "config.json").is_file()
        raise ConfigError(
            f"{path} holds no checkpoint.", "For the other direction, drop --to hf." if is_theirs else _FIX
        )
    # Only the name counts: in a folder that was copied, this file may still give the path of the original.
    state = path / "checkpoint"
    text = state.read_text(encoding="utf-8", errors="replace") if state.is_file() else ""
    latest = re.search(r'(?m)^model_checkpoint_path: "(?:.*/)?(.*)"', text)
    return path / (latest[1] if latest and latest[1] in names else max(names, key=_step))


def _step(name: str) -> tuple[int, str]:
    number = re.search(r"-(\d+)$", name)
    return int(number[1]) if number else -1, name
