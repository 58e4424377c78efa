"""Keeps on the host the arrays that eager code gives to `fit` or to `tf.data`. Stock copies them whole to the card."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms import patches
from mtflms.compat.imports import when_imported
from mtflms.patches import Stock
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS


def install() -> None:
    patches.DATASET_ELEMENT.add(_on_host)
    for module in patches.KERAS_2_ARRAYS:
        when_imported(module, _patch_keras)


def _patch_keras(module: ModuleType) -> None:
    patches.KERAS_2_ARRAYS[module.__name__].add(_on_host)


def _on_host(stock: Stock, *args: Any, **kwargs: Any) -> object:
    swap = Job(bool(PROCESS.functions or PROCESS.models)).settings.swap_for([]) if tf.executing_eagerly() else None
    if not (swap and swap.enabled):
        return stock(*args, **kwargs)
    with tf.device("/cpu:0"):
        return stock(*args, **kwargs)
