"""Takes the steps of Keras's `steps_per_execution` one at a time where its batches have an open shape.

Inside a function's loop nothing can see how large a batch is. Callbacks still run once for all of those steps.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms import patches
from mtflms.compat.imports import when_imported
from mtflms.patches import Stock
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS

Function = Callable[[Any], object]


def install() -> None:
    for module in patches.KERAS_2_FUNCTIONS:
        when_imported(module, _patch_keras_2)
    when_imported(patches.KERAS_3_MODEL, _patch_keras_3)


def _patch_keras_2(module: ModuleType) -> None:
    for mode, patch in patches.KERAS_2_FUNCTIONS[module.__name__].items():
        patch.add(functools.partial(_make_function, mode, module))


def _patch_keras_3(module: ModuleType) -> None:
    if hasattr(module.Model, "_make_function"):  # Its first releases, and its other back ends, have none.
        patches.KERAS_3_FUNCTION.add(_make_keras_3_function)


def _takes_turns(model: object, iterator: object, grows: bool = False) -> bool:
    """A loop that `grows` gathers its steps' results on the card."""
    swap = Job(PROCESS.functions is not None or model in PROCESS.models).settings.swap_for([])
    specs = tf.nest.flatten(getattr(iterator, "element_spec", ()), expand_composites=True)
    return bool(swap and swap.enabled) and (grows or not all(spec.shape.is_fully_defined() for spec in specs))


def _make_function(mode: str, module: ModuleType, stock: Stock, model: Any, force: bool = False) -> Function:
    attribute, count = f"{mode}_function", model._steps_per_execution
    if (getattr(model, attribute) is not None and not force) or count is None or count.numpy() == 1:
        return stock(model, force)
    model._steps_per_execution = None
    try:
        one_step = stock(model, True)
    finally:
        model._steps_per_execution = count
    all_steps = stock(model, True)

    def function(iterator: object) -> object:
        if not _takes_turns(model, iterator, grows=mode == "predict"):
            return all_steps(iterator)
        outputs = [one_step(iterator) for _ in range(count.numpy())]
        with tf.device("/cpu:0"):
            return (
                tf.nest.map_structure(lambda *own: module.concat(own), *outputs) if mode == "predict" else outputs[-1]
            )

    setattr(model, attribute, function)
    return function


def _make_keras_3_function(stock: Stock, model: Any, step_function: Function) -> Function:
    """Keras 3 itself takes one step at a time from any iterator that is not TensorFlow's."""
    all_steps = stock(model, step_function)

    def function(iterator: Any) -> object:
        if model.steps_per_execution == 1 or not _takes_turns(model, iterator):
            return all_steps(iterator)
        first = next(iterator)  # Keras expects its StopIteration.
        return all_steps(itertools.chain([first], itertools.islice(iterator, model.steps_per_execution - 1)))

    return function
