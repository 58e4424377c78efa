"""A built graph's step as plain data, at its own sizes or at others.

Note [Marked sizes]: building a graph costs ten times as much as reading it. So a search builds it once, with a prime
for each size that it varies: the microbatch, their number, the lengths. Every dimension that depends on one is then a
multiple of its prime, also after a reshape, and the graph can be read as if it had been built with any other sizes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow.compat.v1 as tf

from mtflms.config import SwapConfig
from mtflms.devices.cards import Card
from mtflms.devices.host_memory import HostMemory
from mtflms.errors import ConfigError
from mtflms.graph import gather
from mtflms.graph.kernels import has_any_gpu_kernel
from mtflms.placement import work
from mtflms.planner.program import Program
from mtflms.report.model import Report
from mtflms.runtime import journal
from mtflms.runtime.job import Job
from mtflms.tune.command import Facts, Setting
from mtflms.tune.machine import Machine

Sizes = Mapping[int, int]  # The size that each prime stands for.


@dataclass(frozen=True)
class Capture:
    """`report` has all that does not depend on a plan. `dimensions` are Mesh TF's, by tensor."""

    setting: Setting
    program: Program
    swap: SwapConfig
    host: HostMemory
    report: Report
    has_pins: bool
    dimensions: Mapping[str, str]


class Built:
    """A command's graph. Make it while the command's Gin config holds."""

    def __init__(self, job: Job, facts: Facts, machine: Machine) -> None:
        if not has_any_gpu_kernel("MatMul"):
            raise ConfigError(
                "This build of TensorFlow has no GPU kernels, so it cannot tell what would run on a card.",
                "Use the `tensorflow` package for Linux on x86-64. It needs no GPU.",
            )
        assert job.find_step is not None
        self._step = job.find_step()  # For Keras and its like, this also tells the Job of its model and shapes.
        if job.model.mode != "train":
            raise not_training()
        self.facts, self._model, self._report = facts, job.model, journal.new_report()
        self._cards = [Card(card_name(number), machine.card_bytes) for number in range(machine.cards)]
        swap = job.limited(job.swap or SwapConfig(), self._cards)
        self._swap = dataclasses.replace(swap, offload_state=swap.offload_state and not job.model.variables_exist)
        self._limits, _ = job.limits.checked_against(self._step.ops, [card.name for card in self._cards])

    def uses(self, prime: int) -> bool:
        """Whether a dimension of the model's own is a multiple of it, so that it cannot mark a size."""
        variables = self._step.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        return any(size and size % prime == 0 for variable in variables for size in variable.shape.as_list())

    def read(self, sizes: Sizes | None = None) -> Capture:
        """With `sizes`, only what a plan needs is read. See Note [Marked sizes]."""
        model, swap, report = self._model, self._swap, self._report
        resize = functools.cache(lambda shape: tuple(resized(size, sizes) for size in shape)) if sizes else None
        reading, context = gather.read(self._step, self._cards, swap, model.features, resize, self._limits)
        host, program = HostMemory.of(self._step.graph, context.placer, swap), reading.program
        if sizes:
            return Capture(self.facts.setting, _with_trips(program, sizes), swap, host, report, reading.has_pins, {})
        placement, findings = work.weigh(reading, context.placer, self._cards, "graph")
        if any(finding.is_root_cause for finding in findings):
            placement = dataclasses.replace(placement, verdict="fallback")
        findings += gather.doubts(self._step, context, swap, model.features, is_training=True)
        report = dataclasses.replace(report, placement=placement, findings=(*report.findings, *findings))
        return Capture(self.facts.setting, program, swap, host, report, reading.has_pins, model.dimensions())


def card_name(number: int) -> str:
    return f"/job:localhost/replica:0/task:0/device:GPU:{number}"


def not_training() -> ConfigError:
    return ConfigError("This command evaluates, predicts or exports before it trains.", "Plan one that trains first.")


def resized(size: int, sizes: Sizes) -> int:
    factor = 1
    for prime, instead in sizes.items():
        while size and size % prime == 0:
            size, factor = size // prime, factor * instead
    return size * factor


def _with_trips(program: Program, sizes: Sizes) -> Program:
    ops = [
        op._replace(loop=op.loop._replace(trips=resized(op.loop.trips, sizes), body=_with_trips(op.loop.body, sizes)))
        if op.loop
        else op
        for op in program.ops
    ]
    return dataclasses.replace(program, ops=tuple(ops))
