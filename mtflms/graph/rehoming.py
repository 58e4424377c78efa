"""Keeps resource variables where they are in the card's memory.

Assigning to one makes it adopt the new value's buffer, wherever that lies. Within a step the variables are scattered
over the whole card, and no large tensor finds room. So each is copied once more, just after its old buffer is freed:
that hole is the best fit there is.
"""

from __future__ import annotations

from collections.abc import Iterable

from mtflms.graph import surgery
from mtflms.graph.kernels import gpu_kernel
from mtflms.graph.reader import Reading, Site


def rehome_variables(reading: Reading, chained: Iterable[int]) -> list[Site]:
    """Returns the Reading's sites, in which an edge from an assignment now waits for the copy as well."""
    program, sites = reading.program, list(reading.sites)
    writers = program.writer_counts
    for index in chained:
        op = program.ops[index] if index < len(program.ops) else None
        if op is None or op.type != "AssignVariableOp" or sites[index].exits or [writers[v] for v in op.writes] != [1]:
            continue
        assign, device = sites[index].op, program.cards[op.card]
        handle, dtype = assign.inputs[0], assign.get_attr("dtype")
        nodes = [
            surgery.node_of(op_type, f"home/{assign.name}/{op_type}", device, **{attr: dtype})
            for op_type, attr in (("ReadVariableOp", "dtype"), ("DeepCopy", "T"), ("AssignVariableOp", "dtype"))
        ]
        if gpu_kernel(nodes[1]) is None:
            continue
        value = surgery.new_op(reading.graph, nodes[0], [handle], [assign], assign).outputs[0]
        copy = surgery.new_op(reading.graph, nodes[1], [value], [], assign).outputs[0]
        sites[index] = sites[index]._replace(
            exits=(surgery.new_op(reading.graph, nodes[2], [handle, copy], [], assign),)
        )
    return sites
