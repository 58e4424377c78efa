"""Reads the final graph afresh, and has its edges prove how much each card can hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import port, producer
from mtflms.graph.op_types import ENTERS, TAKES_ROOM
from mtflms.graph.read.loops import read_step
from mtflms.graph.read.reader import Context, Reading
from mtflms.graph.read.shapes import Spec, Specs
from mtflms.graph.step import Step
from mtflms.graph.variables import variable_of
from mtflms.planner.bound_check import BrokenPlanError, Chains, peak_bytes


def bounds(
    context: Context,
    final: Step,
    values: Mapping[str, str],
    repeats: Mapping[str, str],
    chains: Sequence[tuple[int, Sequence[str]]],
    fusion_buffers: Sequence[int],
) -> dict[int, int]:
    """The most bytes that each card can hold in any run, at any link speed. `context` is that of the step's reading."""
    if loose := next(
        (n for n in final.running.values() if n.op in ENTERS and n.attrs["parallel_iterations"].i != 1), None
    ):
        raise BrokenPlanError(f"iterations of {loose.attrs['frame_name'].s.decode()} may overlap")
    specs = _specs(context, final, values, repeats)
    reading = read_step(dataclasses.replace(context, step=final, specs=specs, unsized=[]), fusion_buffers)
    return {card: peak_bytes(reading.program, _chains(reading, card, chains), card) for card in dict(chains)}


def _specs(context: Context, final: Step, values: Mapping[str, str], repeats: Mapping[str, str]) -> Specs:
    """A new node's outputs are as large as the tensors that they equal."""
    specs = dict(context.specs)
    for name, node in final.running.items():
        if name in repeats:
            specs[name] = specs[repeats[name]]
        elif name in values and node.op != "AssignVariableOp":
            spec = specs[producer(values[name])][port(values[name])]
            if spec.dtype == tf.resource and (source := variable_of(context.step.nodes, values[name])):
                shape = tuple(dim.size for dim in source.attrs["shape"].shape.dim)
                spec = Spec(source.dtype("dtype"), shape, len(shape))
            specs[name] = (spec,)
        elif name not in specs and node.op == TAKES_ROOM:
            shape = tuple(tf.make_ndarray(final.nodes[producer(node.inputs[0])].attrs["value"].tensor).tolist())
            specs[name] = (Spec(node.dtype("dtype"), shape, len(shape)),)
        elif name not in specs and node.op == "Identity":
            specs[name] = (specs[producer(node.inputs[0])][port(node.inputs[0])],)
        elif (
            name not in specs
        ):  # It makes nothing, or it is there only to be waited for, and makes a number on the host.
            specs[name] = (Spec(tf.int32, (), 0),) * {"Const": 1, "Merge": 2}.get(node.op, 0)
    return specs


def _chains(reading: Reading, card: int, chains: Sequence[tuple[int, Sequence[str]]]) -> Chains:
    index = {name: at for at, site in enumerate(reading.sites) for name in (site.node, *site.exits)}
    names = next((names for own, names in chains if own == card and names and not index.keys().isdisjoint(names)), ())
    bodies = {at: _chains(site.body, card, chains) for at, site in enumerate(reading.sites) if site.body}
    return Chains([index[name] for name in names if name in index], bodies)
