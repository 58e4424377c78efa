"""A built graph's step as plain data, at its own sizes or at others.

Note [Marked sizes]: building a graph costs ten times as much as reading it. So a search builds it once, with a prime
for each size that it varies: the microbatch, their number, the lengths. Every dimension that depends on one is then a
multiple of its prime, also after a reshape, and the graph can be read as if it had been built with any other sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from mtflms.config import SwapConfig
from mtflms.devices.host_memory import HostMemory
from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.graph.kernels import has_any_gpu_kernel
from mtflms.pipeline import planning
from mtflms.pipeline.accounts import Outline
from mtflms.pipeline.choosing import Listed
from mtflms.pipeline.forms import Forms
from mtflms.pipeline.reading import Read
from mtflms.placement import work
from mtflms.planner import smaller
from mtflms.planner.program import Program
from mtflms.report.model import Report
from mtflms.runtime import journal
from mtflms.runtime.plan import Question
from mtflms.tune.command import Facts, Setting

_SPARE, _ROOMY = 1.1, 3  # A card over the step's peak, and over its largest op.

Sizes = Mapping[int, int]  # The size that each prime stands for.


@dataclass(frozen=True)
class Capture:
    """`report` has all that does not depend on a plan. `on_host` is as for `fit`. `dimensions` are Mesh TF's."""

    setting: Setting
    forms: Listed[Outline]
    swap: SwapConfig
    host: HostMemory
    report: Report
    on_host: frozenset[str] | None
    dimensions: Mapping[str, str]

    @property
    def stock(self) -> Program:
        return self.forms.stock.program


class Built:
    """A command's step. Make it while the command's Gin config holds."""

    def __init__(self, question: Question, facts: Facts) -> None:
        if not has_any_gpu_kernel("MatMul"):
            raise ConfigError(
                "This build of TensorFlow has no GPU kernels, so it cannot tell what would run on a card.",
                "Use the `tensorflow` package for Linux on x86-64. It needs no GPU.",
            )
        if question.model.mode != "train":
            raise not_training()
        self.facts, self._question, self._report = facts, question, journal.new_report()
        self._swap = question.job.settings.swap_for(question.preparation.cards) or SwapConfig()

    @functools.cached_property
    def _read(self) -> tuple[Read, list[Finding]]:
        return self._question.read(dataclasses.replace(self._swap, enabled=True))

    def uses(self, prime: int) -> bool:
        """Whether a dimension of the model's own is a multiple of it, so that it cannot mark a size."""
        shapes = (node.attrs["shape"].shape for node in self._question.step.variables.values())
        return any(dim.size > 0 and dim.size % prime == 0 for shape in shapes for dim in shape.dim)

    def read(self, sizes: Sizes | None = None) -> Capture:
        """With `sizes`, only what a plan needs is read. See Note [Marked sizes]."""
        question, swap, report, (read, doubts) = self._question, self._swap, self._report, self._read
        cards, program = question.preparation.cards, read.reading.program
        (host,) = question.hosts(swap, [0]).memory.values()
        if sizes:
            read = read.resized(functools.cache(lambda shape: tuple(resized(size, sizes) for size in shape)))
            forms = self._listed(Forms(read, swap.recompute), with_leanest=False)
            return Capture(self.facts.setting, forms, swap, host, report, question.on_host, {})
        placement, faults = work.weigh(read.context.step, program, cards)
        report = dataclasses.replace(report, placement=placement, findings=(*report.findings, *faults, *doubts))
        forms = self._listed(question.forms(read, dataclasses.replace(swap, enabled=True)), with_leanest=True)
        return Capture(self.facts.setting, forms, swap, host, report, question.on_host, question.model.dimensions())

    def _listed(self, forms: Forms, with_leanest: bool) -> Listed[Outline]:
        """Each takes time, so those are left out that the card has too much room to need."""
        budget_bytes = planning.budget_bytes(self._question.preparation.cards[0], self._swap)
        program = forms.whole.program
        has_room = all(_SPARE * planning.stock_bytes(program, card) <= budget_bytes for card in program.used_cards)
        usual = list(itertools.islice(forms.usual(budget_bytes), 1 if has_room else None))
        is_tight = not has_room and _ROOMY * smaller.largest_op_bytes(usual[-1].program) > budget_bytes
        spare = list(forms.spare(budget_bytes)) if is_tight else [forms.leanest] * with_leanest
        outlines = {read.program: Outline.of(read) for read in (*usual, *spare)}
        first, then = ([outlines[read.program] for read in own] for own in (usual, spare))
        return Listed(first, then, Outline.of(forms.stock))


def not_training() -> ConfigError:
    return ConfigError("This command evaluates, predicts or exports before it trains.", "Plan one that trains first.")


def resized(size: int, sizes: Sizes) -> int:
    factor = 1
    for prime, instead in sizes.items():
        while size and size % prime == 0:
            size, factor = size // prime, factor * instead
    return size * factor
