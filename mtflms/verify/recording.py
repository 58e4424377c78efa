"""Turns a program's first training into a few repeatable steps, and records them."""

from __future__ import annotations

import functools
import hashlib
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms.devices import cards
from mtflms.errors import ConfigError
from mtflms.findings import gin_flag
from mtflms.frontends.estimator import EXTRA_TRAINING_HOOKS
from mtflms.graph import sessions
from mtflms.graph.op_facts import VARIABLES
from mtflms.graph.session_options import copy_of
from mtflms.graph.step import Step
from mtflms.runtime.job import Job
from mtflms.units import MIB
from mtflms.verify import repeatable
from mtflms.verify.comparison import norm
from mtflms.verify.record import Record, Trial

_SEED = 1
_FETCHED_BYTES = 256 * MIB
_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


class Finished(BaseException):
    """Ends the program once the record is written. It is no Exception, so that the program does not catch it."""


def install(trial: Trial) -> None:
    """Call it before the command starts. It lasts for the life of the process."""
    record = Record(trial.folder, trial.side)
    stock_init, stock_train, stock_run = Estimator.__init__, Estimator.train, Job.run

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        if self._config.tf_random_seed is None:
            self._config._tf_random_seed = _SEED

    @functools.wraps(stock_train)
    def train(self: Any, input_fn: Any, hooks: Any = None, *args: Any, **kwargs: Any) -> None:
        _seed()
        Job.run = stock_run  # type: ignore[method-assign]
        try:
            stock_train(self, input_fn, hooks, steps=trial.steps)
        except tf.errors.ResourceExhaustedError:
            if trial.side != "stock":
                raise
            record.out_of_memory = True
        record.write()
        raise Finished

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ConfigError("This command does not train, so there is nothing to compare.", "Verify a training command.")

    def run_outside_an_estimator(job: Job, *args: Any) -> Any:
        """Nothing would stop such a training after a few steps, or keep it from saving over the user's files."""
        if job.model.mode == "train":
            raise ConfigError(
                "This program trains with Keras, a tf.function or a Session, and verify can compare only an Estimator.",
                f"Seed it, and compare its losses under `mtflms run` with {gin_flag('SwapConfig.enabled', False)}.",
            )
        return stock_run(job, *args)

    Estimator.__init__, Estimator.train = init, train
    Job.run = run_outside_an_estimator  # type: ignore[method-assign,assignment]
    if trial.command == "t5":
        Estimator.evaluate = Estimator.predict = Estimator.export_saved_model = refuse
    EXTRA_TRAINING_HOOKS.append(lambda spec, batch_size: _Recorder(record, spec))
    if trial.side == "stock":  # Else it waits ten seconds for each allocation that it cannot have.
        context.context()._config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    _seed()


def _seed() -> None:
    random.seed(_SEED)
    np.random.seed(_SEED)


class _Recorder(tf.train.SessionRunHook):
    """It also stands between the graph's Job and its session, and for a reference keeps the Job out altogether."""

    def __init__(self, record: Record, spec: Any) -> None:
        self._record, self._spec = record, spec
        self._job = Job.of(tf.get_default_graph())
        self._has_started = False

    def begin(self) -> None:
        graph = tf.get_default_graph()
        self._step = Step.of([self._spec.train_op, self._spec.loss], graph)
        self._variables = {op.name: _value_of(op) for op in self._step.ops if _is_float_variable(op)}
        self._batch = [t for op in self._step.ops if op.type.startswith("IteratorGetNext") for t in op.outputs]
        self._batch = [t for t in self._batch if t.dtype.is_numpy_compatible and graph.is_fetchable(t.op)]
        repeatable.fix_order_of_input(graph)
        if self._record.side != "mtflms":
            repeatable.update_last(self._step)
        sessions.supervise(graph, self)

    def before_session(self, target: str, config: Any) -> Any:
        record = self._record
        if record.side != "mtflms":
            config = copy_of(config)
            if record.side == "cpu":
                config.device_count["GPU"], config.allow_soft_placement = 0, True
            config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
            return config
        config = self._job.before_session(target, config)
        report = self._job.report
        record.action = report.action
        if report.action not in ("rewritten", "ordered"):  # A plan has to settle those races by itself.
            repeatable.update_last(self._step)
        limits = {card.label: card.limit_bytes for card in cards.open_cards(target, config)}
        needs = {device.name: device.unswapped_peak_bytes or 0 for device in report.devices}
        record.stock_bytes = max(needs.values(), default=0)
        record.stock_fits = all(size <= limits[name] for name, size in needs.items())
        return config

    def run(self, stock_run: Callable[..., Any], fetches: Any, options: Any, metadata: Any) -> Any:
        if self._record.side == "mtflms":
            return self._job.run(stock_run, fetches, options, metadata)
        return stock_run(options, metadata)

    def before_run(self, run_context: Any) -> Any:
        if not self._has_started:  # Only now has every other hook restored what it restores.
            self._has_started = True
            for number, (name, value) in enumerate(self._values(run_context.session)):
                epsilon = _EPSILON[self._variables[name].dtype.base_dtype.name]
                facts = {"norm": norm(value), "sum": float(value.sum(dtype=np.float64)), "epsilon": epsilon}
                self._record.variables[name] = {"file": f"{number}.npy", **facts}
                np.save(self._file(name), value)
        return tf.train.SessionRunArgs([self._spec.loss, self._batch])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        loss, batch = run_values.results
        digest = hashlib.sha256()
        for values in map(np.asarray, batch):
            digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
        self._record.losses.append(float(np.mean(loss)))
        self._record.batches.append(digest.hexdigest())

    def end(self, session: Any) -> None:
        for name, value in self._values(session) if self._has_started else ():
            np.save(self._file(name), value - np.load(self._file(name)))

    def _file(self, name: str) -> Path:
        return Path(self._record.folder, self._record.variables[name]["file"])

    def _values(self, session: Any) -> Iterator[tuple[str, np.ndarray]]:
        """In groups: all at once would double the model on the host, and each run of its own costs a graph pass."""
        groups: list[dict[str, Any]] = []
        room_bytes = 0
        for name, tensor in self._variables.items():
            if room_bytes <= 0:
                groups.append({})
                room_bytes = _FETCHED_BYTES
            groups[-1][name] = tensor
            room_bytes -= (tensor.shape.num_elements() or 0) * tensor.dtype.size
        for group in groups:
            for name, value in session.run(group).items():
                yield name, np.asarray(value, np.float64 if value.dtype == np.float64 else np.float32)


def _is_float_variable(op: Any) -> bool:
    return op.type in VARIABLES and op.get_attr("dtype").name in _EPSILON


def _value_of(variable: Any) -> Any:
    """By op and not by tf.Variable: Mesh TF keeps its slices out of every collection."""
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    return tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=variable.get_attr("dtype"))
