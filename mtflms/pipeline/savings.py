"""Works out what each pass has saved, from the ops that it took out and those that it put in."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mtflms.graph.draft import Shaped
from mtflms.graph.read.loops import times_run
from mtflms.graph.read.op_costs import viewed_input, work_of
from mtflms.graph.read.reader import Builder, Context
from mtflms.pipeline.reading import Read
from mtflms.planner.costs import Roofline
from mtflms.planner.program import Work
from mtflms.report.model import Saving


class Ops(NamedTuple):
    """How often each Work is done on each card in a step, and the largest tensor that any of it makes."""

    runs: Counter[tuple[int, Work]]
    largest_bytes: int

    def seconds(self, card: int, roofline: Roofline) -> float:
        return sum(count * roofline.seconds(work) for (own, work), count in self.runs.items() if own == card)

    def count(self, card: int) -> int:
        return sum(count for (own, _), count in self.runs.items() if own == card)


class Change(NamedTuple):
    name: str
    gone: Ops
    new: Ops


def changes_of(read: Read) -> tuple[Change, ...]:
    return tuple(
        Change(name, _only_in(read.context, before, after), _only_in(read.context, after, before))
        for name, before, after in read.stages
    )


def _only_in(context: Context, own: Shaped, other: Shaped) -> Ops:
    context = dataclasses.replace(context, step=own.step, specs=own.specs, unsized=[])
    builder, times = Builder(context), times_run(context, own.step.top, 1)
    runs, largest_bytes = Counter[tuple[int, Work]](), 0
    others = other.step.running
    for name, node in own.step.running.items():
        if node.inputs and name in times and (name not in others or node.op != others[name].op):
            card = context.card_of(node)
            inputs = [builder.operand(tensor, card) for tensor in node.inputs]
            outputs = [builder.operand(node.output(at), card) for at in range(len(own.specs[name]))]
            if viewed_input(node, inputs, outputs) is None and node.op != "Merge":
                runs[card, work_of(node, inputs, outputs, context.backend)[0]] += times[name] or 1
                largest_bytes = max(largest_bytes, *(made.bytes for made in outputs))
    return Ops(runs, largest_bytes)


def savings_on(card: int, changes: Sequence[Change], roofline: Roofline) -> Iterator[Saving]:
    for name, gone, new in changes:
        if gone.count(card) or new.count(card):
            seconds = gone.seconds(card, roofline) - new.seconds(card, roofline)
            yield Saving(name, seconds, gone.count(card), new.count(card), gone.largest_bytes, new.largest_bytes)
