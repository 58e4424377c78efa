"""Turns a program's first training into a few repeatable steps, and records them."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow_estimator.python.estimator.estimator import Estimator

from mtflms import patches
from mtflms.devices.cards import Session
from mtflms.devices.options import with_exact_chunks
from mtflms.errors import ConfigError
from mtflms.findings import gin_flag
from mtflms.frontends import session_runs, sessions
from mtflms.graph.capture.fetches import Fetches
from mtflms.graph.op_types import VARIABLES
from mtflms.patches import Stock
from mtflms.runtime.job import Job
from mtflms.runtime.plan import Question
from mtflms.runtime.process import PROCESS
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

    def init(stock: Stock, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        stock(estimator, *args, **kwargs)
        if estimator._config.tf_random_seed is None:
            estimator._config._tf_random_seed = _SEED

    def train(
        stock: Stock, estimator: Estimator, input_fn: object, hooks: object = None, *args: Any, **kwargs: Any
    ) -> None:
        _seed()
        PROCESS.before_planning.remove(require_an_estimator)
        try:
            stock(estimator, input_fn, hooks, steps=trial.steps)
        except tf.errors.ResourceExhaustedError:
            if trial.side != "stock":
                raise
            record.out_of_memory = True
        record.write()
        raise Finished

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ConfigError("This command does not train, so there is nothing to compare.", "Verify a training command.")

    def require_an_estimator(question: Question) -> None:
        """Nothing would stop another training after a few steps, or keep it from saving over the user's files."""
        if question.model.mode == "train":
            raise ConfigError(
                "This program trains with Keras, a tf.function or a Session, and verify can compare only an Estimator.",
                f"Seed it, and compare its losses under `mtflms run` with {gin_flag('SwapConfig.enabled', False)}.",
            )

    patches.ESTIMATOR_INIT.add(init)
    patches.ESTIMATOR_TRAIN.add(train)
    for patch in (patches.ESTIMATOR_EVALUATE, patches.ESTIMATOR_PREDICT, patches.ESTIMATOR_EXPORT):
        if trial.command == "t5":
            patch.add(refuse)
    PROCESS.before_planning.append(require_an_estimator)
    PROCESS.training_hooks.append(lambda spec, batch_size: _Recorder(record, spec))
    if trial.side == "stock":  # Else it waits ten seconds for each allocation that it cannot have.
        context.context()._config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    _seed()


def _seed() -> None:
    random.seed(_SEED)
    np.random.seed(_SEED)


class _Recorder(tf.train.SessionRunHook):
    """It also has the last word on the session's options, and for a reference keeps mtflms out altogether."""

    def __init__(self, record: Record, spec: tf.estimator.EstimatorSpec) -> None:
        self._record, self._spec = record, spec
        self._job = Job.of(tf.get_default_graph())
        self._has_started = False

    def begin(self) -> None:
        graph = tf.get_default_graph()
        self._step = Fetches.of([self._spec.train_op, self._spec.loss], graph)
        ops = self._step.ops()
        self._variables = {op.name: _value_of(op) for op in ops if _is_float_variable(op)}
        self._batch = [t for op in ops if op.type.startswith("IteratorGetNext") for t in op.outputs]
        self._batch = [t for t in self._batch if t.dtype.is_numpy_compatible and graph.is_fetchable(t.op)]
        repeatable.fix_order_of_input(graph)
        if self._record.side != "mtflms":
            repeatable.update_last(self._step)
            self._job.is_off = True
        patches.SESSION_INIT.add(self._make_session)

    def _make_session(
        self,
        stock: Stock,
        session: tf.Session,
        target: str = "",
        graph: tf.Graph | None = None,
        config: tf.ConfigProto | None = None,
    ) -> None:
        record, job = self._record, self._job
        if (graph or tf.get_default_graph()) is not self._step.graph:
            return stock(session, target, graph, config)
        config = sessions.as_it_will_run(config)
        if record.side != "mtflms":
            if record.side == "cpu":
                config.device_count["GPU"], config.allow_soft_placement = 0, True
            config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
            return stock(session, target, graph, config)
        plan = session_runs.declare(job, Session(target, with_exact_chunks(config)))
        record.action, devices = plan.decision.action, plan.report.value.devices
        record.stock_bytes = max((device.unswapped_peak_bytes or 0 for device in devices), default=0)
        pairs = zip(devices, plan.hardware.cards.values(), strict=True)
        record.stock_fits = all((device.unswapped_peak_bytes or 0) <= card.limit_bytes for device, card in pairs)
        if plan.proven is None:  # A plan has to settle those races by itself.
            repeatable.update_last(self._step)
            job.forget()
        return stock(session, target, graph, config)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        if not self._has_started:  # Only now has every other hook restored what it restores.
            self._has_started = True
            for number, (name, value) in enumerate(self._values(run_context.session)):
                epsilon = _EPSILON[self._variables[name].dtype.base_dtype.name]
                facts = {"norm": norm(value), "sum": float(value.sum(dtype=np.float64)), "epsilon": epsilon}
                self._record.variables[name] = {"file": f"{number}.npy", **facts}
                np.save(self._file(name), value)
        return tf.train.SessionRunArgs([self._spec.loss, self._batch])

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues) -> None:
        loss, batch = run_values.results
        digest = hashlib.sha256()
        for values in map(np.asarray, batch):
            digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
        self._record.losses.append(float(np.mean(loss)))
        self._record.batches.append(digest.hexdigest())

    def end(self, session: tf.Session) -> None:
        for name, value in self._values(session) if self._has_started else ():
            np.save(self._file(name), value - np.load(self._file(name)))

    def _file(self, name: str) -> Path:
        return Path(self._record.folder, self._record.variables[name]["file"])

    def _values(self, session: tf.Session) -> Iterator[tuple[str, np.ndarray]]:
        """In groups: all at once would double the model on the host, and each run of its own costs a graph pass."""
        groups: list[dict[str, tf.Tensor]] = []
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


def _is_float_variable(op: tf.Operation) -> bool:
    return op.type in VARIABLES and op.get_attr("dtype").name in _EPSILON


def _value_of(variable: tf.Operation) -> tf.Tensor:
    """By op and not by tf.Variable: Mesh TF keeps its slices out of every collection."""
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    return tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=variable.get_attr("dtype"))
