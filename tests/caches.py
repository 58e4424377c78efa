"""Keeps tests out of the user's cache, and out of each other's: the costs that are kept there decide the plans."""

import contextlib
import os
from unittest import mock

from mtflms.softgpu.build import UnavailableError, built_library
from tests.processes import ROOT

_BUILDS = ROOT / ".softgpu_cache"


def new_cache(folder):
    """Returns the environment for an empty cache in `folder`. The software GPU is compiled once for the checkout."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(_BUILDS)), contextlib.suppress(UnavailableError):
        built_library()
    (folder / "mtflms").mkdir(parents=True)
    for library in _BUILDS.glob("mtflms/*.so"):
        (folder / "mtflms" / library.name).symlink_to(library)
    return {"XDG_CACHE_HOME": str(folder)}
