"""The folder that a conversion writes: it appears whole or not at all, and never over anything else."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.units import format_size

_STAGE_SUFFIX = ".mtflms-partial"


def check_free(folder: Path) -> None:
    """Refuses anything but a new name or an empty folder."""
    if folder.exists() and not (folder.is_dir() and all(entry.name == _STAGE_SUFFIX for entry in folder.iterdir())):
        raise ConfigError(f"{folder} is in use, and is left as it is.", "Name a new folder, or an empty one.")


@contextlib.contextmanager
def staged(folder: Path, needed_bytes: int) -> Iterator[Path]:
    """Yields a hidden folder to write in, whose files become `folder` if the block ends well."""
    # An empty folder may be a mount point or a shell's working directory, so it is filled, not replaced.
    stage = folder / _STAGE_SUFFIX if folder.is_dir() else folder.with_name(f".{folder.name}{_STAGE_SUFFIX}")
    free_bytes = shutil.disk_usage(next(parent for parent in stage.absolute().parents if parent.exists())).free
    if free_bytes < needed_bytes and not stage.exists():
        raise ConfigError(
            f"{folder} needs {format_size(needed_bytes)}, and its disk has {format_size(free_bytes)} free.",
            "Free some space, or name a folder on another disk.",
        )
    stage.mkdir(parents=True, exist_ok=True)
    with _locked(stage, folder):
        try:
            for leftover in stage.iterdir():  # From a conversion that was killed.
                leftover.unlink()
            yield stage
            check_free(folder)
            if stage.parent == folder:
                _move_up(stage)
            else:
                stage.rename(folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _move_up(stage: Path) -> None:
    # These go last: without them no program takes the folder for a model.
    files = sorted(stage.iterdir(), key=lambda file: file.suffix == ".index" or file.name == "config.json")
    try:
        for file in files:
            file.rename(stage.parent / file.name)
    except BaseException:
        for file in files:
            (stage.parent / file.name).unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def _locked(stage: Path, folder: Path) -> Iterator[None]:
    descriptor = os.open(stage, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another conversion is writing {folder}.", "Wait for it, or name another.") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)
