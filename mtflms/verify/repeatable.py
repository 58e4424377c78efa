"""Takes out of a stock graph the races that make it differ from itself, from one run to the next.

This is the one place where a user's graph is edited, and it is only ever that of a trial which saves nothing.
"""

from __future__ import annotations

from collections.abc import Collection

import tensorflow.compat.v1 as tf

from mtflms.graph.capture.fetches import Fetches, inputs_of
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.op_types import written_inputs
from mtflms.graph.passes import counters


def fix_order_of_input(graph: tf.Graph) -> None:
    """Overrules `sloppy=True` and `deterministic=False` in tf.data."""
    for op in graph.get_operations():
        if "Dataset" in op.type:
            if "deterministic" in op.node_def.attr:
                op._set_attr("deterministic", tf.AttrValue(s=b"true"))
            if "sloppy" in op.node_def.attr:
                op._set_attr("sloppy", tf.AttrValue(b=False))


def update_last(step: Fetches) -> None:
    """Makes each update wait for all that waits for no update, and then counts the step.

    Mesh TF may overwrite a weight before the backward pass has read it. On several CPU threads, it does.
    """
    for increment, reader in counters.races(SessionGraph(step.graph, ()).capture(step.targets, step.results, None)):
        step.graph.get_operation_by_name(reader)._add_control_input(step.graph.get_operation_by_name(increment))
    writers = [op for op in step.ops() if not op._control_flow_context and written_inputs(op.type)]
    was_finalized = step.graph.finalized
    step.graph._unsafe_unfinalize()
    with step.graph.as_default(), tf.control_dependencies(_independent_of(writers, step)):
        barrier = tf.no_op("mtflms_read")
    if was_finalized:
        step.graph.finalize()
    for writer in writers:
        writer._add_control_input(barrier)
    count_step_last(step)


def count_step_last(step: Fetches) -> None:
    """Makes the global step's increment wait for all that does not wait for it.

    Mesh TF and BERT leave it unordered against the learning rate and the optimizer, which read the counter.
    """
    counter = tf.train.get_global_step(step.graph)
    own = set(step.ops())
    for increment in counter.op.outputs[0].consumers() if counter is not None else ():
        if increment in own and written_inputs(increment.type) and not increment._control_flow_context:
            inputs = set(inputs_of(increment))
            for op in _independent_of([increment], step):
                if op not in inputs:
                    increment._add_control_input(op)


def _independent_of(firsts: Collection[tf.Operation], step: Fetches) -> list[tf.Operation]:
    """The last ops of the step that wait for none of `firsts`. All others that do not come before these."""
    later = set(firsts)
    for op in step.ops():
        if not later.isdisjoint(inputs_of(op)):
            later.add(op)
    before = {other for op in later for other in inputs_of(op)} | {
        *step.targets,
        *(tensor.op for tensor in step.results),
    }
    return sorted((op for op in before - later if not op._control_flow_context), key=lambda op: op.name)
