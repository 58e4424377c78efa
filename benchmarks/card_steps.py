"""Builds a named workload's training step, and reads it as the planner does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow.compat.v1 as tf

import mtflms
from benchmarks import op_timer, trial
from benchmarks.op_timer import Kernel
from benchmarks.workloads import NAMED, SELFTESTS
from mtflms.devices.cards import Card
from mtflms.graph.capture.fetches import Fetches
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.ibm_options import Limits
from mtflms.pipeline import reading
from mtflms.pipeline.prepare import Preparation
from mtflms.planner.program import HOST, Op, Program, Work
from mtflms.selftest import model

_LARGE_BYTES = 64 << 10  # Of inputs and outputs together. A smaller op takes about as long as its launch.


class Training(NamedTuple):
    fetches: list[tf.Operation | tf.Tensor]  # The update and the loss.
    setup: list[tf.Operation]  # To be run one after another.
    cards: int


def build(workload: str, how: str) -> Training:
    """Opens no card. Stock's graph loses its races, as in the other tables."""
    if workload in SELFTESTS:
        tf.enable_resource_variables()  # As in `mtflms selftest`.
        _, fetches, initializer = model.build(model.Size(*SELFTESTS[workload]))
        return Training(fetches, [initializer], 1)
    mtflms.compat.install()
    tf.disable_v2_behavior()  # As in Mesh TF's own programs.
    own = NAMED[workload].but(recompute_grads=how == "recompute_grads")
    _, (train_op, loss, *setup) = trial.Trial(own, None).build()
    if how in ("stock", "recompute_grads"):
        trial.make_reference(train_op)
    return Training([train_op, loss], setup, own.cards)


class ReadStep:
    """A step as the planner sees it, with the kernel of each large op. No card is opened."""

    def __init__(self, training: Training, card_description: str) -> None:
        names = (f"/job:localhost/replica:0/task:0/device:GPU:{n}" for n in range(training.cards))
        cards = [Card(name, 1 << 40, card_description) for name in names]
        graph, targets, results = Fetches.of(training.fetches)
        preparation = Preparation(cards, tf.ConfigProto(), "draws")
        step = preparation.for_a_plan(SessionGraph(graph, preparation.names).capture(targets, results, None), {})
        context, read, _ = reading.read(step, reading.from_pipelines(step), cards, None, Limits())
        self._program = read.program
        with tf.Graph().as_default() as optimized:
            tf.import_graph_def(context.step.as_graph_def(), name="")
        large = [optimized.get_operation_by_name(op.name) for _, op, _ in read.program.all_ops() if _is_large(op)]
        kernels = op_timer.describe(large, lambda tensor: context.specs[tensor.op.name][tensor.value_index].shape)
        self._kernels = {op.name: kernel for op, kernel in kernels.items()}
        self.kernels: list[Kernel | None] = [kernels.get(op) for op in large]  # None where it cannot be timed.

    def program(self, work_of: Callable[[Work, Kernel | None], Work]) -> Program:
        """The planner's Program, with each op's work replaced."""

        def replaced(program: Program) -> Program:
            ops = []
            for op in program.ops:
                loop = op.loop and op.loop._replace(body=replaced(op.loop.body))
                ops.append(op._replace(work=work_of(op.work, self._kernels.get(op.name)), loop=loop))
            return dataclasses.replace(program, ops=tuple(ops))

        return replaced(self._program)


def _is_large(op: Op) -> bool:
    return op.card != HOST and op.work.touched_bytes >= _LARGE_BYTES
