"""Sizes a run that is no step, such as one that initializes, restores or saves. Its ops may run in any order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from mtflms.graph.nodes import reached_from
from mtflms.graph.op_types import ALIASES, ASSIGNS, ELEMENTWISE, VARIABLES
from mtflms.graph.read import shapes
from mtflms.graph.step import Step
from mtflms.graph.variables import bytes_of, is_initializer, written_by
from mtflms.planner.state import LEAST_BYTES

_UNSIZED_COPIES = 3  # What is restored shows no shape, and may be cast from a type twice as wide.
_ARITHMETIC = ELEMENTWISE - ALIASES - {"Snapshot", "Cast", "ZerosLike", "OnesLike"}


def made_bytes(step: Step) -> dict[str, int | None]:
    """Of each node's outputs, on whichever device. It is None where a shape is open."""
    specs = shapes.infer(step, {})
    return {
        name: 0 if node.op in ALIASES | ASSIGNS | VARIABLES else _bytes(specs[name])
        for name, node in step.nodes.items()
    }


def _bytes(specs: tuple[shapes.Spec, ...]) -> int | None:
    values = [own for own in specs if own.dtype not in shapes.OPAQUE_TYPES]
    sizes = [math.prod(own.shape) * own.dtype.size for own in values if own.shape is not None]
    return sum(sizes) if len(sizes) == len(values) else None


def most_bytes(step: Step) -> int:
    """Beside the variables: all that it makes, and a copy of each that it uses. With no variable it is not sized."""
    used_bytes = _used_bytes(step)
    made = made_bytes(step).values() if used_bytes else ()
    return sum(filter(None, made)) + used_bytes * (_UNSIZED_COPIES if None in made else 1)


def known_most_bytes(step: Step) -> int | None:
    """The same, or None if a size is not known."""
    made = made_bytes(step).values()
    return None if None in made else sum(filter(None, made)) + _used_bytes(step)


def _used_bytes(step: Step) -> int:
    return sum(bytes_of(node) for node in step.nodes.values() if node.op in VARIABLES)


def computes_updates(step: Step, have_values: Collection[str]) -> bool:
    """Whether a card computes a new value for a large variable, as for a moving average, and none gets its first."""

    def large_ones_written_by(names: Iterable[str]) -> set[str]:
        written = written_by(step.nodes, map(step.nodes.__getitem__, names))
        return {variable.name for variable in written if bytes_of(variable) >= LEAST_BYTES}

    if any(map(is_initializer, step.nodes.values())) or large_ones_written_by(step.nodes).difference(have_values):
        return False
    starts = [name for name, node in step.nodes.items() if node.op in _ARITHMETIC and not node.is_on_host]
    return bool(large_ones_written_by(reached_from(starts, lambda name: [node.name for node in step.readers[name]])))
