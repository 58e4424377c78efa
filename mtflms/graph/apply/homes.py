"""Keeps each resource variable where it is in its card's memory.

Left to TensorFlow, the variables are scattered over the whole card within a step, and no large tensor finds room.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from mtflms.graph.apply.editor import Editor
from mtflms.graph.kernels import gpu_kernel
from mtflms.graph.nodes import Node, constant
from mtflms.graph.op_types import STOPS_COPYING, WRITES_OVER, written_inputs
from mtflms.graph.read.reader import Site
from mtflms.graph.variables import BY_ROWS, variable_of
from mtflms.planner.program import HOST, Program


def keep_in_place(editor: Editor, program: Program, index: int, site: Site, is_last: bool) -> Site:
    """Returns the new Site of an op that writes. Nothing would wait for what follows the last link of a chain."""
    op = program.ops[index]
    if op.card == HOST or op.loop or op.type.startswith(BY_ROWS):
        return site
    if op.type != "AssignVariableOp":
        return _without_a_copy(editor, site)
    if site.exits or is_last:
        return site
    is_on_card = program.tensors[op.inputs[1]].card == op.card
    if is_on_card and (own := _written_over(editor, program, index, site)):
        return own
    if op.scratch:  # TensorFlow copies the value itself, before it frees the old one. So a second time will do.
        assign = editor.nodes[site.node]
        again = editor.add(assign._replace(name=f"home/{assign.name}").waiting_for(assign.name))
        editor.repeats[again.name] = assign.name
        return _ending_with(editor, site, again)
    return _copied_back(editor, site) if is_on_card else site


def _written_over(editor: Editor, program: Program, index: int, site: Site) -> Site | None:
    """An assignment to a slice that is all of the variable. That needs a value to be there, as a read shows it is."""
    assign, (variable,) = editor.nodes[site.node], program.ops[index].writes
    has_a_value = any(not program.waits(read, index) for read in editor.reads_in(program).get(variable, ()))
    is_alike = program.tensors[variable].shape == program.tensors[program.ops[index].inputs[1]].shape
    over = assign._replace(op=WRITES_OVER).with_attrs(dtype=None, validate_shape=None)
    over = over.with_attrs(T=assign.dtype("dtype"), Index=tf.int32, ellipsis_mask=1)
    if not (has_a_value and is_alike and over.dtype().is_floating and gpu_kernel(over)):
        return None
    unused = editor.add(
        constant(f"home/{assign.name}/all", [1], tf.int32, assign.device).waiting_for(*editor.iteration(program))
    )
    editor.nodes[assign.name] = over._replace(inputs=(assign.inputs[0], *[unused.output()] * 3, assign.inputs[1]))
    if program.ops[index].scratch:  # Its reads are copies in any case, and counted so.
        return site
    stop = Node(f"home/{assign.name}", STOPS_COPYING, assign.inputs[:1], (assign.name,), assign.device)
    return _ending_with(editor, site, editor.add(stop))


def _without_a_copy(editor: Editor, site: Site) -> Site:
    """Once rows of a variable have been looked up or changed, each update of all of it would give it a new buffer."""
    writer = editor.nodes[site.node]
    for handle in (writer.inputs[position] for position in written_inputs(writer.op)):
        if (variable := variable_of(editor.nodes, handle)) and variable.name in editor.copied_on_read:
            stop = editor.add(Node(f"home/{writer.name}", STOPS_COPYING, (handle,), site.entries, writer.device))
            editor.nodes[writer.name] = editor.nodes[writer.name].waiting_for(stop.name)
            site = site._replace(entries=site.entries or (stop.name,), exits=site.exits or (writer.name,))
    return site


def _copied_back(editor: Editor, site: Site) -> Site:
    """An assigned variable adopts its new value's buffer. For one more copy, the old hole is mostly the best fit."""
    assign = editor.nodes[site.node]

    def node(op_type: str, inputs: tuple[str, ...], attr: str) -> Node:
        made = Node(f"home/{assign.name}/{op_type}", op_type, inputs, (), assign.device)
        return made.with_attrs(**{attr: assign.dtype("dtype")})

    if not gpu_kernel(node("DeepCopy", (), "T")):
        return site
    value = editor.add(node("ReadVariableOp", assign.inputs[:1], "dtype").waiting_for(assign.name))
    copy = editor.add(node("DeepCopy", (value.output(),), "T"))
    again = editor.add(node("AssignVariableOp", (assign.inputs[0], copy.output()), "dtype"))
    return _ending_with(editor, site, again)


def _ending_with(editor: Editor, site: Site, last: Node) -> Site:
    """A read that came right after the first assignment would hold on to the buffer that the variable has left."""
    for name in editor.waiting_for.get(site.node, ()):
        editor.nodes[name] = editor.nodes[name].waiting_for(last.name)
    return site._replace(exits=(last.name,))
