"""Trains a workload on some of this process's cards, in a session of its own, and measures it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import mtflms
from benchmarks import paired, workloads
from benchmarks.run import CARD_MIB
from benchmarks.workloads import Workload
from mtflms import softgpu
from mtflms.devices.options import with_exact_chunks
from mtflms.graph.op_types import ALIASES, ELEMENTWISE
from mtflms.runtime.job import Job

LARGE_MIB = 6000
WARM_UP_STEPS = 2
COMPARED_STEPS = 5
_MOST_ROUNDS = 40
LINKS = {"fast": 0.25, "PCIe": 1.5, "slow": 5.0}  # The time to copy the activations once, over the stock step's.


@functools.lru_cache(maxsize=2)
def _built(workload: Workload) -> tuple[Any, list[str]]:
    """Importing a graph is several times quicker than having Mesh TF build it again."""
    with tf.Graph().as_default() as graph, tempfile.TemporaryDirectory() as folder:
        tf.train.get_or_create_global_step()
        with tf.device("/cpu:0"):
            features = tf.data.make_one_shot_iterator(workloads.input_fn(workload)()).get_next()
        spec = workloads.model_fn(workload, folder)(features, None, "train")
        to_slices = spec.training_chief_hooks[0]._lowering.copy_masters_to_slices()
        loss = spec.loss.op.inputs[0] if spec.loss.op.type == "Print" else spec.loss
        names = [item.name for item in (spec.train_op, loss, tf.global_variables_initializer(), to_slices)]
    return graph.as_graph_def(add_shapes=True), names


def make_reference(train_op: Any) -> None:
    """Takes the two races out of stock: overlapping microbatches, and the increment of the global step."""
    (increment,) = [op for op in train_op.control_inputs if op.type.startswith("AssignAdd")] or [
        op for group in train_op.control_inputs for op in group.control_inputs if op.type.startswith("AssignAdd")
    ]
    updates = [op for op in train_op.control_inputs if op is not increment and increment not in op.control_inputs]
    increment._add_control_inputs(updates)
    for op in train_op.graph.get_operations():
        if op.type in ("Enter", "RefEnter", "While", "StatelessWhile"):
            op._set_attr("parallel_iterations", tf.AttrValue(i=1))


class Cards(NamedTuple):
    indices: tuple[int, ...]
    mib: int

    def config(self) -> Any:
        config = tf.ConfigProto(allow_soft_placement=True)
        config.gpu_options.visible_device_list = ",".join(map(str, self.indices))
        config.gpu_options.per_process_gpu_memory_fraction = self.mib / CARD_MIB
        config.gpu_options.experimental.disallow_retry_on_allocation_failure = True  # Any wait for memory is a failure.
        return config if self.mib == LARGE_MIB else with_exact_chunks(config)  # As the wrappers open a card.

    def reset(self) -> None:
        softgpu.reset()

    def peak_and_resident_bytes(self) -> tuple[int, int]:
        stats = [softgpu.stats(card) for card in self.indices]
        return max(card.peak_bytes for card in stats), max(card.bytes_in_use for card in stats)


_unopened = itertools.count()


@functools.cache
def _cards_of(mib: int, count: int, user: int) -> Cards:
    return Cards(tuple(itertools.islice(_unopened, count)), mib)


def cards_of(mib: int, count: int = 1, user: int = 0) -> Cards:
    """A card keeps the size with which it is first opened, so each size gets cards of its own, as does each `user`."""
    return _cards_of(mib, count, user)


@dataclass
class Trial:
    """With no `swap`, the graph is stock's."""

    workload: Workload
    cards: Any
    link_mbps: float = 0
    swap: Any = None
    grappler_swaps: bool = False
    asks_for_xla: bool = False
    planning: contextlib.AbstractContextManager[None] = field(default_factory=contextlib.nullcontext)
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    report: Any = None
    resident_bytes: int = 0

    def build(self) -> tuple[Any, list[Any]]:
        """Returns a new graph, and its train op, loss, initializer and copy to the slices."""
        graph_def, names = _built(self.workload)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        return graph, list(map(graph.as_graph_element, names))

    def __enter__(self) -> Trial:
        graph, (train_op, loss, initializer, to_slices) = self.build()
        self._fetches, config = [train_op, loss], self.cards.config()
        if self.asks_for_xla:
            config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
        softgpu.set_link_speed(self.link_mbps)
        if self.swap:
            with self.planning:
                self.report = mtflms.rewrite(self._fetches, self.swap, session_config=config)
        else:
            make_reference(train_op)
            if not self.grappler_swaps:
                config.graph_options.rewrite_options.memory_optimization = RewriterConfig.MANUAL
        self._session = tf.Session(graph=graph, config=config)
        try:
            softgpu.set_link_speed(0)
            self._session.run(initializer)
            self._session.run(to_slices)
        except BaseException:
            self._session.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._session.close()

    def step(self, count: int = 1) -> Trial:
        for _ in range(count):
            softgpu.set_link_speed(self.link_mbps)
            self.cards.reset()
            start = time.perf_counter()
            self.losses.append(float(self._session.run(self._fetches)[1]))
            self.seconds.append(time.perf_counter() - start)
            peak_bytes, self.resident_bytes = self.cards.peak_and_resident_bytes()
            self.peak_bytes = max(self.peak_bytes, peak_bytes)
        return self

    @property
    def last_report(self) -> Any:
        """That of the plan with which it last ran."""
        return Job.of(self._fetches[0].graph).latest.report.value

    @property
    def compiled_share(self) -> float:
        """Of the elementwise kernels in its last plan, those that XLA has taken."""
        stage = Job.of(self._fetches[0].graph).latest.read.stages[-1]
        before, after = (sum(n.op in ELEMENTWISE - ALIASES for n in own.step.running.values()) for own in stage[1:])
        return 1 - after / before if stage.name == "fusions" else 0.0

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])

    def link(self, name: str) -> float:
        """For a stock Trial: the speed, in MB/s, of one of LINKS."""
        return (self.peak_bytes - self.resident_bytes) / (LINKS[name] * self.step_seconds) / 1e6

    def same_results(self, stock: Trial) -> bool:
        return bool(np.allclose(self.losses[:COMPARED_STEPS], stock.losses[:COMPARED_STEPS], rtol=1e-4, atol=0))


def race(
    contender: Trial, stock: Trial, most_rounds: int = _MOST_ROUNDS, warm_up_steps: int = WARM_UP_STEPS
) -> paired.Slowdown | None:
    """From steps taken in turn with a warm stock Trial's, until it is precise. None if it runs out of memory."""
    rounds: list[tuple[float, float]] = []
    try:
        with contender:
            contender.step(warm_up_steps)
            while True:
                rounds.append((contender.step().seconds[-1], stock.step().seconds[-1]))
                found = paired.slowdown(rounds)
                is_precise = found and len(rounds) >= paired.ENOUGH_ROUNDS and found.is_within(paired.PRECISE_ENOUGH)
                if is_precise or (found and len(rounds) >= most_rounds):
                    return found
    except (tf.errors.ResourceExhaustedError, tf.errors.InternalError, mtflms.DoesNotFitError):
        return None
