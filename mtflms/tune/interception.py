"""Runs a training command only as far as is needed, in a scratch folder. Its patches last, so it needs a fork."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tensorflow as tf2
import tensorflow.compat.v1 as tf
from absl import flags
from tensorflow_estimator.python.estimator import estimator as estimator_lib

from mtflms.compat.imports import when_imported
from mtflms.errors import ConfigError, MtflmsError
from mtflms.files import read_text
from mtflms.frontends import first_batch
from mtflms.frontends.estimator import EXTRA_TRAINING_HOOKS
from mtflms.frontends.mesh import unnamed_devices
from mtflms.graph import function_twins
from mtflms.launcher.scratch import Scratch
from mtflms.runtime import mesh_cards, no_card
from mtflms.runtime.job import Job
from mtflms.tune.capture import card_name, not_training
from mtflms.tune.command import BATCH_FLAGS, LENGTH_FLAGS, Command, Facts, Knobs, Setting, as_lengths

Runner = Callable[[str, list[str]], int]  # Runs `mtflms KIND ARGS` in this process.

_WARM_UP_STEPS = 2
_TIMED_STEPS = 5
_Estimator = estimator_lib.Estimator


class _Reached(BaseException):
    """It is no Exception, so that the program does not catch it."""


class Interception:
    """One run of a command. Call one of its methods, once."""

    def __init__(self, command: Command, runner: Runner, folder: Path) -> None:
        self._command, self._runner, self._scratch = command, runner, Scratch(folder)
        self._mesh_facts: Facts | None = None
        self._result: Any = None

    def facts(self, cards: int) -> Facts:
        """Stops before the model is built."""
        self._imagine(cards)
        _Estimator._call_model_fn = lambda *args, **kwargs: self._stop(self._facts())
        Job.prepare = lambda job, session: self._stop(self._facts())  # type: ignore[method-assign,assignment]
        return self._run(steps=1)

    def build(self, cards: int, on_built: Callable[[Job, Facts], Any]) -> Any:
        """Stops before a session is made, and returns what `on_built` does while the command's Gin config holds."""
        self._imagine(cards)

        def built(job: Job) -> NoReturn:
            self._stop(on_built(job, self._facts()))

        class Hook(tf.train.SessionRunHook):
            def begin(self) -> None:
                built(Job.of(tf.get_default_graph()))

        stock = _Estimator._call_model_fn

        def call_model_fn(*args: Any, **kwargs: Any) -> Any:
            gc.disable()  # A graph is millions of objects that all stay, and each collection would walk them.
            return stock(*args, **kwargs)

        _Estimator._call_model_fn = call_model_fn
        EXTRA_TRAINING_HOOKS.append(lambda spec, batch_size: Hook())
        Job.prepare = lambda job, session: built(job)  # type: ignore[method-assign,assignment]
        return self._run(steps=1)

    def step_seconds(self) -> float:
        """Trains a few steps on this machine's cards, and returns the time of the fastest."""
        seconds: list[float] = []
        stop = self._stop

        class Hook(tf.train.SessionRunHook):
            def before_run(self, run_context: Any) -> None:
                self._started = time.perf_counter()

            def after_run(self, run_context: Any, run_values: Any) -> None:
                seconds.append(time.perf_counter() - self._started)
                if len(seconds) == _WARM_UP_STEPS + _TIMED_STEPS:
                    stop(min(seconds[_WARM_UP_STEPS:]))

        def refuse(*args: Any) -> NoReturn:
            raise ConfigError("--measure can time only an Estimator's steps.", "Drop --measure.")

        first_batch._Plans.run = refuse  # type: ignore[method-assign,assignment]
        EXTRA_TRAINING_HOOKS.append(lambda spec, batch_size: Hook())
        return self._run(steps=_WARM_UP_STEPS + _TIMED_STEPS + 1)

    def _stop(self, result: Any) -> NoReturn:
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

    def _imagine(self, cards: int) -> None:
        """The command is told of so many cards, gets none, and may not train behind mtflms' back."""
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        mesh_cards.count_cards = lambda placement: cards
        no_card.visible_count = unnamed_devices.visible_count = lambda config=None: cards
        stock = tf2.GradientTape.gradient

        def gradient(*args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly():
                raise ConfigError(
                    "The program would train eagerly, which has no graph to plan.",
                    "Put @tf.function on the training step. In Keras, compile with run_eagerly=False.",
                )
            return stock(*args, **kwargs)

        tf2.GradientTape.gradient = gradient
        stock_argument = function_twins._argument

        def argument(tensor: Any, value: Any) -> Any:
            """An eager variable was made on the CPU only because the cards are hidden."""
            node = stock_argument(tensor, value)
            if node.op == "VarHandleOp":
                node.device = card_name(0)
            return node

        function_twins._argument = argument

    def _watch_mesh_tf(self, utils: Any) -> None:
        stock = utils.get_estimator

        @functools.wraps(stock)
        def get_estimator(**arguments: Any) -> Any:
            self._mesh_facts = _mesh_facts(utils, arguments)
            return stock(**arguments)

        utils.get_estimator = get_estimator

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


def _mesh_facts(utils: Any, arguments: dict[str, Any]) -> Facts | None:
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


def _only_train(steps: int) -> None:
    stock = _Estimator.train

    @functools.wraps(stock)
    def train(estimator: Any, input_fn: Any, hooks: Any = None, *args: Any, **kwargs: Any) -> Any:
        estimator._warm_start_settings = None
        return stock(estimator, input_fn, hooks, steps=steps)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_training()

    _Estimator.train = train
    _Estimator.evaluate = _Estimator.predict = _Estimator.export_saved_model = refuse


def _skip_checkpoints() -> None:
    """A step's graph is the same whatever its variables start from."""
    tf.train.init_from_checkpoint = lambda *args, **kwargs: None
    tf.train.list_variables = tf2.train.list_variables = lambda path: []
    estimator_lib._load_global_step_from_checkpoint_dir = lambda folder: 0
