"""Shows a program TensorFlow 1, while the libraries that it uses still see TensorFlow 2."""

from __future__ import annotations

import functools
import re
import traceback
import types
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from mtflms import patches
from mtflms.compat import contrib, tf1_names
from mtflms.errors import ConfigError
from mtflms.patches import Stock

_MADE_FOR_TF2 = re.compile(r"mtflms|tensorflow(_estimator)?|tensorboard|(tf_)?keras")
_NO_ATTRIBUTE = re.compile(r"module '(tensorflow[\w.]*)' has no attribute '(\w+)'")
_NO_NAME = re.compile(r"cannot import name '(\w+)' from '(tensorflow[\w.]*)'")
_INTERNAL_PREFIX = re.compile(r"^tensorflow(_estimator\.python\.estimator\.api)?(\._api)?(\.v[12])?")


class _TensorFlow1(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        for source in (tf.compat.v1, tf):
            if hasattr(source, name):
                return getattr(source, name)
        raise AttributeError(f"module 'tensorflow' has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return sorted({*dir(tf.compat.v1), *vars(self)})


def install(packages: Collection[str] = ()) -> None:
    """Turns TensorFlow 2's behaviour off, and gives `import tensorflow` the names of TensorFlow 1.

    That holds in local modules, in `packages`, and in any installed module whose own source needs those names.
    """
    tf.compat.v1.disable_v2_behavior()
    old = _TensorFlow1("tensorflow")
    vars(old).update(contrib=contrib.install(), compat=tf.compat, __path__=tf.__path__, __spec__=tf.__spec__)

    @functools.cache
    def sees_tf1(package: str, file: str | None) -> bool:
        if _MADE_FOR_TF2.fullmatch(package):
            return False
        if package in ("__main__", *packages) or not file or not tf1_names.is_installed(Path(file)):
            return True
        tree = tf1_names.parse(Path(file))
        return bool(tree and tf1_names.use_in(tree, Path(file)))

    def import_(
        stock: Stock,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        package, _, below = name.partition(".")
        is_old = (
            not level
            and package == "tensorflow"
            and globals
            and sees_tf1(str(globals.get("__name__")).partition(".")[0], globals.get("__file__"))
        )
        # As in `from tensorflow.gfile import Exists`. TensorFlow 2 has another such module, or none.
        if is_old and below.partition(".")[0] != "compat" and (own := _module_of_tf1(below)):
            return own if fromlist else old
        module: types.ModuleType = stock(name, globals, locals, fromlist, level)
        return old if is_old and module.__name__ == "tensorflow" else module

    patches.IMPORT.add(import_)


def _module_of_tf1(path: str) -> types.ModuleType | None:
    found: object = tf.compat.v1
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, types.ModuleType) else None


def missing_symbol(error: BaseException, is_tf1: bool) -> ConfigError | None:
    """Explains an error that comes of a name which this version of TensorFlow, or the shims, lack."""
    name = _missing_name(error)
    if name is None:
        return None
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not _is_machinery(f.filename)]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}," if frames else "The program"
    parts = name.split(".")[1:]
    if not is_tf1 and tf1_names.only_in_tf1(parts):
        message = f"{place} uses {name}, which only TensorFlow 1 has."
        return ConfigError(message, "mtflms run --tf1 PROGRAM ...", code="missing_symbol")
    if not is_tf1 or parts[0] not in ("contrib", "python"):
        return None  # A plain mistake, for which Python's own traceback is the best answer.
    fix = "Replace it with its counterpart in tf.compat.v1, or in the package that took it over, such as tf-slim."
    return ConfigError(f"{place} uses {name}, which mtflms does not supply.", fix, code="missing_symbol")


def _missing_name(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        name = error.name or ""
    elif isinstance(error, AttributeError) and (match := _NO_ATTRIBUTE.match(str(error))):
        name = f"{match[1]}.{match[2]}"
    elif isinstance(error, ImportError) and (match := _NO_NAME.match(str(error))):
        name = f"{match[2]}.{match[1]}"
    else:
        return None
    name = _INTERNAL_PREFIX.sub("tf", name)
    return name if name.startswith("tf.") else None


def _is_machinery(filename: str) -> bool:
    folders = (Path(tf.__file__).parent, Path(__file__).parent.parent)
    return filename.startswith("<frozen") or any(map(Path(filename).is_relative_to, folders))
