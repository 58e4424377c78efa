"""Takes out of a stock graph the two races that make it differ from itself, from one run to the next."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph import walk
from mtflms.graph.step import Step


def fix_order_of_input(graph: Any) -> None:
    """Overrules `sloppy=True` and `deterministic=False` in tf.data."""
    for op in graph.get_operations():
        if "Dataset" in op.type:
            if "deterministic" in op.node_def.attr:
                op._set_attr("deterministic", tf.AttrValue(s=b"true"))
            if "sloppy" in op.node_def.attr:
                op._set_attr("sloppy", tf.AttrValue(b=False))


def count_step_last(step: Step) -> None:
    """Makes the global step's increment wait for all that does not wait for it.

    Mesh TF and BERT leave it unordered against the learning rate and the optimizer, which read the counter.
    """
    counter = tf.train.get_global_step(step.graph)
    own = set(step.ops)
    for increment in counter.op.outputs[0].consumers() if counter is not None else ():
        if increment not in own or not walk.written_inputs(increment) or increment._control_flow_context:
            continue
        later = {increment}
        for op in step.ops:
            if not later.isdisjoint(walk.inputs_of(op)):
                later.add(op)
        before = {other for op in later for other in walk.inputs_of(op)} | set(step.targets)
        waited_for = (op for op in before - later - set(walk.inputs_of(increment)) if not op._control_flow_context)
        increment._add_control_inputs(sorted(waited_for, key=lambda op: op.name))
