"""The forms in which a step can run: without its waste, and then sliced ever more finely. All give stock's results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from mtflms.graph import slicing
from mtflms.graph.draft import LEAST_ELEMENTS, Draft, Shaped
from mtflms.graph.passes import broadcasts, fusions, idle_edges, integers, labels, layouts, one_hots, sums
from mtflms.graph.read.reader import Context
from mtflms.graph.slicing.transients import extent
from mtflms.pipeline import proof
from mtflms.pipeline.reading import Read, Stage
from mtflms.planner import fit
from mtflms.planner.costs import ASSUMED_ROOFLINE
from mtflms.planner.program import Program

_SLICE_SHARES = (1 / 16, 1 / 64)  # Of the budget. A slice's backward pass holds several, and what it adds to.
_WORTH_CHANGING = 1.03
_STRETCH_SHARE = 1 / 4

Pass = Callable[[Shaped, Callable[[Shaped], Draft]], Shaped]


def _drafting(change: Callable[[Draft], None]) -> Pass:
    def run(shaped: Shaped, drafted: Callable[[Shaped], Draft]) -> Shaped:
        change(draft := drafted(shaped))
        return draft.finish()

    return run


# Each with the name under which it is reported.
_BEFORE_SLICING: Sequence[tuple[str, Pass]] = (
    ("integers", _drafting(integers.off_the_host)),
    ("one_hots", _drafting(one_hots.to_lookups)),
    ("broadcasts", _drafting(broadcasts.leave_implicit)),
    ("layouts", layouts.reorder),
)
_AFTER_SLICING: Sequence[tuple[str, Pass]] = (("labels", _drafting(labels.by_index)),)


class Forms:
    """Nothing is worked out until it is asked for.

    A step whose inputs' shapes are open can be changed much further `with_fixed_shapes`, for one batch's alone.
    """

    def __init__(
        self, stock: Read, may_slice: bool, with_fixed_shapes: Callable[[], Read | None] = lambda: None
    ) -> None:
        self.stock, self._may_slice, self._with_fixed_shapes = stock, may_slice, with_fixed_shapes
        self._sliced = functools.cache(self._in_slices)

    @functools.cached_property
    def whole(self) -> Read:
        return self._read(self._after(self._simple, _AFTER_SLICING))

    def usual(self, budget_bytes: int) -> Iterator[Read]:
        """Those that may be the fastest. A step that fits stays as it is if there is little to gain."""
        stock = self.stock.program
        is_roomy = fit.fits_in_any_order(stock, dict.fromkeys(stock.used_cards, budget_bytes))
        if is_roomy and _seconds(stock) < _WORTH_CHANGING * _seconds(self.whole.program):
            yield self.stock
        yield self.whole
        for elements in (int(share * budget_bytes) // tf.float32.size for share in _SLICE_SHARES):
            if elements > self._least_elements and (form := self._sliced(elements)):
                yield form

    def spare(self, budget_bytes: int) -> Iterator[Read]:
        """Those for when none of the usual ones fits."""
        if self.fixed:
            yield from self.fixed.usual(budget_bytes)
        yield self.leanest

    @property
    def leanest(self) -> Read:
        """It does not depend on the budget."""
        if self.fixed and (leanest := self.fixed.leanest).stages:
            return leanest
        return self._sliced(self._least_elements) or self.whole

    def compiled(self, form: Read, budget_bytes: int, scratch_of: fusions.Scratch) -> Read | None:
        """One of these forms, with all that XLA can compile of it."""
        most_bytes = int(_STRETCH_SHARE * budget_bytes)
        fusing = _drafting(lambda draft: fusions.compile_stretches(draft, most_bytes, scratch_of))
        stages = self._after(form.stages, [("fusions", fusing)])
        return self._read(stages, needs_a_plan=True) if len(stages) > len(form.stages) else None

    @functools.cached_property
    def fixed(self) -> Forms | None:
        read = self._with_fixed_shapes()
        return read and Forms(read, self._may_slice)

    @functools.cached_property
    def _simple(self) -> tuple[Stage, ...]:
        return self._after((), _BEFORE_SLICING)

    @functools.cached_property
    def _extent(self) -> tuple[int, int]:
        return extent(self._drafted(self._last(self._simple))) if self._may_slice else (0, 0)

    @property
    def _least_elements(self) -> int:
        return max(LEAST_ELEMENTS, self._extent[0] // 2)

    def _in_slices(self, elements: int) -> Read | None:
        if self._extent[1] <= 2 * elements:
            return None
        stages = self._after(self._simple, [("slices", functools.partial(_slices, elements))])
        return (
            self._read(self._after(stages, _AFTER_SLICING), needs_a_plan=True)
            if len(stages) > len(self._simple)
            else None
        )

    def _last(self, stages: Sequence[Stage]) -> Shaped:
        return stages[-1].after if stages else self._first

    @functools.cached_property
    def _first(self) -> Shaped:
        return idle_edges.without(self._drafted(Shaped(self.stock.context.step, self.stock.context.specs)))

    def _after(self, stages: tuple[Stage, ...], passes: Sequence[tuple[str, Pass]]) -> tuple[Stage, ...]:
        for name, run in passes:
            before = self._last(stages)
            if (after := run(before, self._drafted)) is not before:
                stages += (Stage(name, before, after),)
        return stages

    def _drafted(self, shaped: Shaped) -> Draft:
        return Draft(shaped, dataclasses.replace(self.stock.context, step=shaped.step).lets_change)

    def _read(self, stages: tuple[Stage, ...], needs_a_plan: bool = False) -> Read:
        if not stages:
            return self.stock
        step, specs = stages[-1].after
        context: Context = dataclasses.replace(
            self.stock.context, step=proof.after_passes(self.stock.context.step, step), specs=specs
        )
        read, needs_a_plan = Read.of(context), needs_a_plan or self._first.step is not self.stock.context.step
        read.reading.program = dataclasses.replace(read.program, needs_a_plan=needs_a_plan)
        return self.stock._replace(context=read.context, reading=read.reading, stages=stages, stock=self.stock.program)


def _seconds(program: Program) -> float:
    return sum(trips * ASSUMED_ROOFLINE.seconds(op.work) for _, op, trips in program.all_ops())


def _slices(elements: int, shaped: Shaped, drafted: Callable[[Shaped], Draft]) -> Shaped:
    sliced = slicing.in_slices(shaped, drafted, elements)
    return shaped if sliced is shaped else Shaped(*sums.in_pairs(*sliced))
