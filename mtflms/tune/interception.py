"""Runs a training command only as far as is needed, in a scratch folder. Its patches last, so it needs a fork."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf
from absl import flags
from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms import patches
from mtflms.compat.imports import when_imported
from mtflms.devices import cards
from mtflms.errors import ConfigError, MtflmsError
from mtflms.files import read_text
from mtflms.launcher.scratch import Scratch
from mtflms.patches import Stock
from mtflms.runtime.plan import Question
from mtflms.runtime.process import PROCESS
from mtflms.tune.capture import Built, not_training
from mtflms.tune.command import BATCH_FLAGS, LENGTH_FLAGS, Command, Facts, Knobs, Setting, as_lengths
from mtflms.tune.machine import Machine

Runner = Callable[[str, list[str]], int]  # Runs `mtflms KIND ARGS` in this process.

_WARM_UP_STEPS = 2
_TIMED_STEPS = 5


class _Reached(BaseException):
    """It is no Exception, so that the program does not catch it."""


class Interception:
    """One run of a command. Call one of its methods, once."""

    def __init__(self, command: Command, runner: Runner, folder: Path) -> None:
        self._command, self._runner, self._scratch = command, runner, Scratch(folder)
        self._mesh_facts: Facts | None = None
        self._result: Any = None

    def facts(self, machine: Machine) -> Facts:
        """Stops before the model is built."""
        _imagine(machine)
        patches.ESTIMATOR_CALL_MODEL_FN.add(lambda *args, **kwargs: self._stop(self._facts()))
        PROCESS.before_planning.append(lambda question: self._stop(self._facts()))
        return self._run(steps=1)

    def build(self, machine: Machine, on_built: Callable[[Question, Facts], Built]) -> Built:
        """Stops before the step is planned, and returns what `on_built` does while the command's Gin config holds."""

        def call_model_fn(stock: Stock, *args: Any, **kwargs: Any) -> object:
            gc.disable()  # A graph is millions of objects that all stay, and each collection would walk them.
            return stock(*args, **kwargs)

        _imagine(machine)
        patches.ESTIMATOR_CALL_MODEL_FN.add(call_model_fn)
        PROCESS.before_planning.append(lambda question: self._stop(on_built(question, self._facts())))
        return self._run(steps=1)

    def step_seconds(self) -> float:
        """Trains a few steps on this machine's cards, and returns the time of the fastest."""
        seconds: list[float] = []
        stop = self._stop

        class Hook(tf.train.SessionRunHook):
            def before_run(self, run_context: tf.train.SessionRunContext) -> None:
                self._started = time.perf_counter()

            def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
                seconds.append(time.perf_counter() - self._started)
                if len(seconds) == _WARM_UP_STEPS + _TIMED_STEPS:
                    stop(min(seconds[_WARM_UP_STEPS:]))

        def require_an_estimator(question: Question) -> None:
            if question.job.find_step is None:
                raise ConfigError("--measure can time only an Estimator's steps.", "Drop --measure.")

        PROCESS.before_planning.append(require_an_estimator)
        PROCESS.training_hooks.append(lambda spec, batch_size: Hook())
        return self._run(steps=_WARM_UP_STEPS + _TIMED_STEPS + 1)

    def _stop(self, result: object) -> NoReturn:
        self._result = result
        raise _Reached

    def _run(self, steps: int) -> Any:
        args = self._scratch.take_over(self._command.kind, self._command.args)
        _only_train(steps)
        _skip_checkpoints()
        when_imported("mesh_tensorflow.transformer.utils", self._watch_mesh_tf)
        with contextlib.suppress(_Reached):
            if status := self._runner(self._command.kind, args):
                raise MtflmsError(f"The command failed, with status {status}.")
            raise ConfigError(
                "The command ended without training, so there is no step to plan.",
                "Give it the flags that make it train.",
            )
        return self._result

    def _watch_mesh_tf(self, utils: ModuleType) -> None:
        def get_estimator(stock: Stock, **arguments: Any) -> Estimator:
            self._mesh_facts = _mesh_facts(utils, arguments)
            return stock(**arguments)

        patches.MESH_GET_ESTIMATOR.add(get_estimator)

    def _facts(self) -> Facts:
        if self._mesh_facts:
            return self._mesh_facts
        batch_flag, batch = _flag_among(BATCH_FLAGS, self._command.args)
        length_flag, length = _flag_among(LENGTH_FLAGS, self._command.args)
        longest = None
        if "bert_config_file" in flags.FLAGS and "://" not in (path := flags.FLAGS["bert_config_file"].value or "://"):
            longest = json.loads(read_text(path)).get("max_position_embeddings", 512)
        setting = Setting(batch, (("inputs", length),) if length else None)
        return Facts(setting, Knobs(None, batch_flag, length_flag, longest))


def _mesh_facts(utils: ModuleType, arguments: dict[str, Any]) -> Facts | None:
    from mtflms.frontends.mesh import mesh_model

    mtf, lengths, layout = utils.mtf, arguments["sequence_length"], arguments["layout_rules"]
    if not isinstance(lengths, dict):
        return None  # An evaluation, which is refused later.
    model, batch = mesh_model.describe(arguments, "utils.run"), mtf.Dimension("batch", arguments["batch_size"])
    microbatches = utils.serialize_num_microbatches(batch, lengths, arguments["mesh_shape"], layout)
    microbatch = mtf.tensor_dim_to_size_per_split(layout, arguments["mesh_shape"], batch) // microbatches
    shape = mesh_model.read_shape(arguments["mesh_shape"], "utils.run")
    return Facts(Setting(batch.size, as_lengths(lengths), microbatch, shape, tuple(model.layout.items())), Knobs(model))


def _flag_among(names: Sequence[str], args: Sequence[str]) -> tuple[str | None, int | None]:
    """The first of these flags that the command gives a number to, or else that its program defines with absl."""
    for name in names:
        pattern = re.compile(rf"--({name.replace('_', '[_-]')})[= ](\d{{1,9}})(?: |$)")
        pairs = (f"{word} {after}".strip() for word, after in zip(args, [*args[1:], ""], strict=True))
        if matches := list(filter(None, map(pattern.match, pairs))):
            return matches[-1][1], int(matches[-1][2])
    defined = (name for name in names if name in flags.FLAGS and type(flags.FLAGS[name].value) is int)
    return next(((name, flags.FLAGS[name].value) for name in defined), (None, None))


def _imagine(machine: Machine) -> None:
    """The command is told of the machine's cards, gets none, and may not train behind mtflms' back."""

    def gradient(stock: Stock, *args: Any, **kwargs: Any) -> object:
        if tf.executing_eagerly():
            raise ConfigError(
                "The program would train eagerly, which has no graph to plan.",
                "Put @tf.function on the training step. In Keras, compile with run_eagerly=False.",
            )
        return stock(*args, **kwargs)

    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    tf.config.set_visible_devices([], "GPU")  # For software cards.
    cards.imagine(machine.cards, machine.card_bytes, machine.is_emulated)
    patches.TAPE_GRADIENT.add(gradient)


def _only_train(steps: int) -> None:
    def train(
        stock: Stock, estimator: Estimator, input_fn: object, hooks: object = None, *args: Any, **kwargs: Any
    ) -> Estimator:
        estimator._warm_start_settings = None
        return stock(estimator, input_fn, hooks, steps=steps)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_training()

    patches.ESTIMATOR_TRAIN.add(train)
    for patch in (patches.ESTIMATOR_EVALUATE, patches.ESTIMATOR_PREDICT, patches.ESTIMATOR_EXPORT):
        patch.add(refuse)


def _skip_checkpoints() -> None:
    """A step's graph is the same whatever its variables start from."""
    patches.INIT_FROM_CHECKPOINT.add(lambda *args, **kwargs: None)
    patches.ESTIMATOR_SAVED_STEP.add(lambda stock, folder: 0)
    for patch in patches.LIST_VARIABLES:
        patch.add(lambda stock, path: [])
