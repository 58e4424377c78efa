"""Times a step's own kernels on a card, each with stand-ins for its inputs.

Note [Timing ops]: they run one after another in one traced graph, so the card holds one op's operands at a time. The
trace says how long each takes to launch, which on a software card is all of its time. A real card runs its kernels
later, so an op is repeated between two small copies to the host: such a copy ends only when the card has caught up.
"""

from __future__ import annotations

import math
import re
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.framework.step_stats_pb2 import NodeExecStats

from mtflms.devices import probes
from mtflms.devices.cards import Card, Session
from mtflms.graph.kernels import gpu_kernel, signature
from mtflms.graph.op_types import COMPILED_CALL, TO_HOST, is_pure, names, runs_a_function
from mtflms.graph.read.calls import MOST_VALUES, Call, Input
from mtflms.planner.costs import Cost, Roofline

_RUNS = 3  # After one in which kernels are compiled and tune themselves.
_AMPLE_SECONDS = 5.0  # If the warm-up and the next run each take so long, that run is the only one.
_LONG_ENOUGH_SECONDS = 1.5e-3  # For an op's repeats, against the 0.1 ms by which the end of a copy is noticed late.
_FEWEST_REPEATS, _MOST_REPEATS = 5, 20
_SLIGHT = 0.1  # A kernel of this share of its launch needs no more than the fewest.
_MOST_FAILURES = 8
_BEHIND_SECONDS = 1e-4  # A card that ends sooner after the last launch has kept up, and shows only a limit.
_LEAST_SECONDS = 1e-6
_DRAWS = names("RandomUniform RandomStandardNormal TruncatedNormal")
_INDICES = ("indices", "labels")


class _Row(NamedTuple):
    """The names of an op's repeats, and of the copy after them."""

    repeats: list[str]
    after: str


def can_time(call: Call) -> bool:
    """Whether it changes nothing, and made-up inputs give it the same work."""
    op_type = call.node.op
    if not (is_pure(op_type) or op_type in _DRAWS) or runs_a_function(op_type) or signature(op_type).ref_inputs:
        return False
    if op_type == COMPILED_CALL:
        return False
    if "Segment" in op_type or "Scatter" in op_type:  # With one index for all rows, a card would take them in turn.
        return False
    return all(
        own.dtype.is_floating or own.dtype.is_bool or (own.dtype.is_integer and not _lacks_values(own))
        for own in call.inputs
    )


def _lacks_values(own: Input) -> bool:
    return 0 < math.prod(own.shape) <= MOST_VALUES and not own.values


def measure(
    calls: Mapping[str, Call], guesses: Mapping[str, Cost], roofline: Roofline, card: Card, session: Session
) -> dict[str, Cost]:
    """An op that does not run on its stand-ins is left out."""
    order = list(calls)
    for _ in range(_MOST_FAILURES):
        try:
            return _measure({name: calls[name] for name in order}, guesses, roofline, card, session)
        except tf.errors.OpError as error:
            if not (found := re.search(r"\bcall_(\d+)/", error.message)):
                break
            failed = calls[order[int(found[1])]].node.op
            order = [name for name in order if calls[name].node.op != failed]
    return {}


def _measure(
    calls: Mapping[str, Call], guesses: Mapping[str, Cost], roofline: Roofline, card: Card, session: Session
) -> dict[str, Cost]:
    if not calls:
        return {}
    with probes.scratch_session(*session) as own, tf.device(card.name):
        chain, rows = _Chain(waits=roofline.overlaps), {}
        for number, (name, call) in enumerate(calls.items()):
            repeats = min(_MOST_REPEATS, 1 + math.ceil(_LONG_ENOUGH_SECONDS / max(guesses[name])))
            if guesses[name].card_seconds < _SLIGHT * guesses[name].host_seconds:
                repeats = _FEWEST_REPEATS
            with tf.name_scope(f"call_{number}/"):
                if row := chain.add(call, repeats if roofline.overlaps else 1):
                    rows[name] = row
        tiny = chain.add_tiny()
        runs = list(_warm_runs(own, chain.last))
    tracing = max(0.0, statistics.median(_launch(run, tiny) for run in runs) - roofline.launch_seconds)
    costs = {}
    for name, row in rows.items():
        traced = statistics.median(_launch(run, row) for run in runs)
        launch = kernel = max(traced - tracing, traced / 2)
        if roofline.overlaps:
            latency = statistics.median(_seconds(run[tiny.after]) for run in runs)
            whole = min(_seconds(run[row.after], since=run[row.repeats[0]]) for run in runs) - latency - traced
            kernel = max(whole / len(row.repeats), _LEAST_SECONDS)
            if min(_seconds(run[row.after]) for run in runs) < latency + _BEHIND_SECONDS:
                kernel = min(kernel, max(guesses[name].card_seconds, _LEAST_SECONDS))
        costs[name] = Cost(launch, kernel)
    return costs


class _Chain:
    """Ops in a row, in the default graph. With `waits`, each one's repeats are between two copies."""

    def __init__(self, waits: bool) -> None:
        self._waits, self._tiny = waits, tf.random.uniform([2])
        self.last = self._tiny.op

    def add(self, call: Call, repeats: int) -> _Row | None:
        last, kernel = self.last, gpu_kernel(call.node)
        arguments = [argument.name for argument in signature(call.node.op).op_def.input_arg]  # type: ignore[union-attr]
        indices = {at for at, name in enumerate(arguments) if name in _INDICES}
        attrs = {name: value for name, value in call.node.attrs.items() if name[0] != "_"}
        try:
            inputs = [
                self._stand_in(own, at in indices, kernel is not None and at in kernel.host_inputs)
                for at, own in enumerate(call.inputs)
            ]
            row = self._row(call.node.op, inputs, attrs, repeats)
            made = tf.get_default_graph().get_operation_by_name(row.repeats[0]).outputs
            if [own.shape for own in made] == list(map(tf.TensorShape, call.output_shapes)):  # Or it is other work.
                return row
        except (ValueError, TypeError):
            pass
        self.last = last
        return None

    def add_tiny(self) -> _Row:
        """What the probe of a launch runs. Beside that, it shows what tracing adds to an op."""
        return self._row("Mul", [self._tiny] * 2, {"T": tf.AttrValue(type=tf.float32.as_datatype_enum)}, _MOST_REPEATS)

    def _row(self, op_type: str, inputs: list[tf.Tensor], attrs: dict[str, tf.AttrValue], repeats: int) -> _Row:
        self._wait()
        ops = []
        for _ in range(repeats):
            with tf.control_dependencies([self.last]):
                self.last = tf.get_default_graph().create_op(op_type, inputs, name="timed", attrs=attrs)
            ops.append(self.last.name)
        return _Row(ops, self._wait())

    def _wait(self) -> str:
        if self._waits:
            with tf.control_dependencies([self.last]):
                self.last = probes.copy_of(TO_HOST, self._tiny).op
        return self.last.name

    def _stand_in(self, own: Input, is_index: bool, is_on_host: bool) -> tf.Tensor:
        """A real card is faster on floats that are all the same. A software card is not, and is slow to draw them."""
        if own.values or is_on_host or not own.shape:
            value = np.reshape(own.values, own.shape) if own.values else np.full(own.shape, not is_index)
            return tf.constant(value.astype(own.dtype.as_numpy_dtype))
        with tf.control_dependencies([self.last]):
            if own.dtype.is_floating and self._waits:
                made = tf.raw_ops.RandomUniform(shape=own.shape, dtype=own.dtype, seed=1)
            else:
                made = tf.fill(own.shape, np.array(not is_index).astype(own.dtype.as_numpy_dtype))
        self.last = made.op
        return made


def _warm_runs(session: tf.Session, op: tf.Operation) -> Iterator[dict[str, NodeExecStats]]:
    least_seconds = math.inf
    for number in range(1 + _RUNS):
        start, run = time.perf_counter(), _traced(session, op)
        least_seconds = min(least_seconds, time.perf_counter() - start)
        if number:
            yield run
            if least_seconds > _AMPLE_SECONDS:
                return


def _traced(session: tf.Session, op: tf.Operation) -> dict[str, NodeExecStats]:
    metadata = tf.RunMetadata()
    session.run(op, options=tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), run_metadata=metadata)
    return {node.node_name: node for device in metadata.step_stats.dev_stats for node in device.node_stats}


def _seconds(node: NodeExecStats, since: NodeExecStats | None = None) -> float:
    return (node.all_start_nanos + node.all_end_rel_nanos - (since or node).all_start_nanos) / 1e9


def _launch(run: Mapping[str, NodeExecStats], row: _Row) -> float:
    return statistics.median(_seconds(run[name]) for name in row.repeats)
