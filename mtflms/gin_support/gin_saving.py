"""Keeps mtflms' bindings out of `operative_config.gin`, so that a program without mtflms can still load it.

A later run loads both files, so they keep their secrets. TensorBoard's copy is only for reading, and is masked.
"""

from __future__ import annotations

import collections
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from mtflms import patches
from mtflms.files import report_folder
from mtflms.gin_support import gin_state
from mtflms.patches import Stock
from mtflms.redaction import redacted

if TYPE_CHECKING:
    from gin.tf.utils import GinConfigSaverHook

_IMPORT = re.compile(r"(?m)^(?:import|from) (\w+).*\n")


def separate_own_bindings(hooks: Iterable[object], model_dir: str | None) -> None:
    """Makes each GinConfigSaverHook among `hooks` save stock's bindings only, and ours in `mtflms/config.gin`.

    The hooks are changed in place, and twice is harmless. With no model_dir, ours go under the hook's own folder.
    """
    saver_class = getattr(sys.modules.get("gin.tf.utils"), "GinConfigSaverHook", ())
    savers: list[GinConfigSaverHook] = [hook for hook in hooks if isinstance(hook, saver_class)]
    for hook in savers:
        hook._mtflms_model_dir = model_dir or hook._output_dir
        patches.GIN_SAVER.add(_save_both)
    if model_dir and not savers and _own_keys(gin_state.bindings()):
        _save_own(model_dir)


def stock_config() -> str:
    """The operative config, less whatever needs mtflms."""
    operative = gin_state.operative_bindings()
    own = _own_keys(operative)
    text = gin_state.to_text({key: value for key, value in operative.items() if key not in own})
    return _IMPORT.sub(lambda line: "" if line[1] == "mtflms" else line[0], text)


def own_config() -> str:
    """The bindings that need mtflms, with the macros that they read."""
    bound = gin_state.bindings()
    keys, waiting = set(), list(_own_keys(bound))
    while waiting:
        if (key := waiting.pop()) in bound and key not in keys:
            keys.add(key)
            waiting += map(gin_state.macro_key, gin_state.macros_in(bound[key]))
    text = gin_state.to_text({key: bound[key] for key in keys})
    return text if "import mtflms\n" in text or "from __gin__" in text else "import mtflms\n" + text


def _own_keys(bound: gin_state.Bindings) -> set[gin_state.Key]:
    """The bindings of our configurables, and those that refer to one, directly or through macros."""
    waiting, readers = [], collections.defaultdict(list)
    for key, value in bound.items():
        selectors = (key[1], *(reference.configurable.selector for reference in gin_state.references(value)))
        if any(map(gin_state.is_own, selectors)):
            waiting.append(key)
        for name in gin_state.macros_in(value):
            readers[gin_state.macro_key(name)].append(key)
    own = set()
    while waiting:
        own.add(key := waiting.pop())
        waiting += readers.pop(key, ())
    return own


def _save_both(stock: Stock, hook: GinConfigSaverHook, *args: Any, **kwargs: Any) -> None:
    if not hasattr(hook, "_mtflms_model_dir"):
        stock(hook, *args, **kwargs)
        return
    folder = hook._output_dir
    if hook._summarize_config and not hook._summary_writer:
        hook._summary_writer = tf.summary.FileWriterCache.get(folder)
    # Gin writes in place, and a kill could leave half of the file that the next run loads.
    with (
        tempfile.TemporaryDirectory() as scratch,
        patches.GIN_OPERATIVE_CONFIG.added(lambda *args, **kwargs: stock_config()),
        patches.GIN_MARKDOWN.added(lambda markdown, text: markdown(redacted(text))),
    ):
        hook._output_dir = scratch
        try:
            stock(hook, *args, **kwargs)
        finally:
            hook._output_dir = folder
        for file in Path(scratch).iterdir():
            _replace(folder, file.name, file.read_text(encoding="utf-8"))
    _save_own(hook._mtflms_model_dir)


def _save_own(model_dir: str) -> None:
    _replace(report_folder(model_dir), "config.gin", own_config())


def _replace(folder: str, name: str, text: str) -> None:
    """Writes atomically through TensorFlow, since a model_dir need not be local."""
    partial = tf.io.gfile.join(folder, f".{name}.{os.getpid()}.partial")
    tf.io.gfile.makedirs(folder)
    with tf.io.gfile.GFile(partial, "w") as file:
        file.write(text)
    tf.io.gfile.rename(partial, tf.io.gfile.join(folder, name), overwrite=True)
