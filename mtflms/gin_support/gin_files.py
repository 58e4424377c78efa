"""Finds and reads a Gin file: by its path, on Gin's search path, among the presets, or inside a package."""

from __future__ import annotations

import contextlib
import difflib
import importlib.util
import itertools
import os
import posixpath
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from gin import config as gin_config
from gin import resource_reader

from mtflms.errors import ConfigError
from mtflms.files import read_text
from mtflms.gin_support import gin_state

_PACKAGE = Path(__file__).resolve().parent.parent
# The presets are inside an installed package, and beside it in a checkout.
PRESETS = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"


def is_remote(path: str) -> bool:
    return "://" in path


def read(name: str, beside: str | None = None, asked_by: str = "--gin_file") -> tuple[str, str]:
    """Returns the path and text of the file called `name`. `beside` is the path of the file that includes it."""
    prefixes = gin_state.search_path()
    own_folders = [str(PRESETS), *([beside.rpartition("/")[0]] if beside else [])]
    # First all that Gin would try, in its order, so that a name means the file that it means to Gin.
    for path in _under(prefixes, name):
        if found := _read_plain(path) or _read_in_package(path) or _read_by_others(path):
            return found
    for path in [*_under(own_folders, name), *[os.path.expanduser(name)] * name.startswith("~/")]:  # noqa: PTH111
        if found := _read_plain(path) or _read_by_others(path):
            return found
    folders = [*prefixes, *own_folders]
    local = [Path(folder) for folder in folders if folder and not is_remote(folder)]
    known = [str(file.relative_to(folder)) for folder in local for file in _gin_files_in(folder)]
    by_stem = {file.removesuffix(".gin"): file for file in known}  # The suffix would make any two names alike.
    close = [by_stem[stem] for stem in difflib.get_close_matches(name.removesuffix(".gin"), by_stem, n=1, cutoff=0.6)]
    raise ConfigError(
        f"{asked_by} names {name!r}, which is not a file here, on Gin's search path or among the presets.",
        f"--gin_file={shlex.quote(close[0])}" if close else "Check the path, or add --gin_location_prefix=FOLDER.",
    )


def is_packaged(path: str) -> bool:
    """Whether the file came with Mesh TF or T5, and so holds their choices, not the user's."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in ("mesh_tensorflow", "t5"))
    return any(Path(path).resolve().is_relative_to(Path(file).resolve().parent) for file in files if file)


def _exists(path: str) -> bool:
    try:
        return Path(path).exists() and not Path(path).is_dir()  # A pipe, as from `<(...)`, will do.
    except (OSError, ValueError):
        return False


def _gin_files_in(folder: Path) -> Iterator[Path]:
    yield from folder.glob("*.gin")
    yield from folder.glob("*/*.gin")


def _under(folders: list[str], name: str) -> list[str]:
    return [name] if is_remote(name) else list(dict.fromkeys(posixpath.join(folder, name) for folder in folders))


def _read_plain(path: str) -> tuple[str, str] | None:
    return (path, read_text(path)) if not is_remote(path) and _exists(path) else None


def _read_in_package(path: str) -> tuple[str, str] | None:
    """For `package/folder/a.gin` and `package.folder/a.gin`."""
    return next(filter(None, map(_read_plain, _places_in_package(path))), None)


def _places_in_package(path: str) -> Iterator[str]:
    head, _, file = path.rpartition("/")
    package = re.split("[./]", head)[0]
    if is_remote(path) or not package:
        return
    # Gin's reader imports the packages on the way, and so perhaps TensorFlow before its cards are set up. It also
    # fails on a package with no __init__.py. So the top package's folder is tried first.
    with contextlib.suppress(ImportError, ValueError):
        spec, inside = importlib.util.find_spec(package), head[len(package) + 1 :]
        for folder in (spec and spec.submodule_search_locations) or ():
            yield from (posixpath.join(folder, part, file) for part in (inside.replace(".", "/"), inside))
    # Not its `system_path_file_exists`, which logs an error for each place where a file is not.
    with contextlib.suppress(ImportError, ValueError, TypeError, AttributeError):
        yield resource_reader._parse_config_path(path)


def _read_by_others(path: str) -> tuple[str, str] | None:
    """By the readers that were added with `gin.config.register_file_reader`, such as TensorFlow's for URLs."""
    for reader, exists in gin_config._FILE_READERS:
        if reader in (open, resource_reader.system_path_reader):
            continue
        try:
            if not os.path.isdir(path) and exists(path):  # noqa: PTH112 (it takes any text)
                with reader(path) as file:
                    lines = list(itertools.takewhile(bool, iter(file.readline, None)))
                return path, "".join(line.decode() if isinstance(line, bytes) else line for line in lines)
        except Exception as error:  # Each reader has errors of its own.
            raise ConfigError(f"Cannot read {path}: {error}", "Check the path, or give a local copy.") from None
    return None
