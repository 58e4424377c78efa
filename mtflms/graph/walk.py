"""Walks a tf.Graph: what a fetch needs, what changes state, and which loop each op is in.

Note [Edges from calls]: TensorFlow inlines a call, a branch or a loop before it runs. A control edge from such an op
then waits only for the function's control outputs, and a function that was made in graph mode has none. What lies
behind one of its results runs, and is waited for, only if that result is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.graph.kernels import signature
from mtflms.graph.op_facts import MERGES, RUNS_A_FUNCTION, SWITCHES

ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")
NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")
BATCH_SOURCES = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue")

_ONLY_PASS_A_REF = frozenset(
    {"IsVariableInitialized", "RefIdentity", *SWITCHES, *MERGES, *ENTERS, *EXITS, *NEXT_ITERATIONS}
)
_RESOURCE_WRITERS = (
    "Assign",
    "ResourceApply",
    "ResourceSparseApply",
    "ResourceScatter",
    "ResourceStrided",
    "ResourceCount",
)


def inputs_of(op: Any) -> list[Any]:
    return [tensor.op for tensor in op.inputs] + op.control_inputs


def _forward_inputs(op: Any) -> list[Any]:
    before = inputs_of(op)
    return [other for other in before if other.type not in NEXT_ITERATIONS] if op.type in MERGES else before


def needed_by(ops: Iterable[Any], inputs: Callable[[Any], list[Any]] = inputs_of) -> set[Any]:
    """The ops that running `ops` runs."""
    needed = set(ops)
    stack = list(needed)
    while stack:
        for before in inputs(stack.pop()):
            if before not in needed:
                needed.add(before)
                stack.append(before)
    return needed


def inputs_first(items: Iterable[Any], inputs: Callable[[Any], list[Any]] = _forward_inputs) -> list[Any]:
    """`items` and all that they need, each after its inputs, and otherwise in the order given."""
    seen: set[Any] = set()
    order = []
    for item in items:
        stack = [(item, False)]
        while stack:
            top, expanded = stack.pop()
            if expanded:
                order.append(top)
            elif top not in seen:
                seen.add(top)
                stack.append((top, True))
                stack += [(before, False) for before in reversed(inputs(top)) if before not in seen]
    return order


def as_made(ops: Iterable[Any]) -> list[Any]:
    """`ops` in the order in which the model made them, but each after its inputs."""
    return inputs_first(sorted(ops, key=lambda op: op._id))


def written_inputs(op: Any) -> Sequence[int]:
    """The positions of the variables that the op changes."""
    if op.type.startswith(_RESOURCE_WRITERS) and op.inputs[0].dtype == tf.resource:
        return [position for position, tensor in enumerate(op.inputs) if tensor.dtype == tf.resource]
    return () if op.type in _ONLY_PASS_A_REF else signature(op.type).ref_inputs


def runs_a_function(op: Any) -> bool:
    """An op may also be named after the function that it calls."""
    return op.type in RUNS_A_FUNCTION or signature(op.type).op_def is None


def has_effect(op: Any) -> bool:
    return op.type.startswith(BATCH_SOURCES) or bool(written_inputs(op))


@dataclass(eq=False)
class Frame:
    """The top level of a graph, or a loop made of Enter, Merge, Switch and Exit. `members` are ops and inner Frames."""

    name: str = ""
    outer: Frame | None = None
    members: list[Any] = field(default_factory=list)
    enters: list[Any] = field(default_factory=list)
    exits: list[Any] = field(default_factory=list)


def split_into_frames(ops: Sequence[Any]) -> Frame:
    """Sorts ops, each of which comes after its inputs, into their loops. Returns the top level."""
    top = Frame()
    if not any(op.type in ENTERS for op in ops):
        top.members = list(ops)
        return top
    loops: dict[tuple[Frame, bytes], Frame] = {}
    output_frame: dict[Any, Frame] = {}
    loop_of_exit: dict[Any, Frame] = {}
    for op in ops:
        before = _forward_inputs(op)
        frame = output_frame[op] = output_frame[before[0]] if before else top
        if op.type in ENTERS:
            key = (frame, op.get_attr("frame_name"))
            if key not in loops:
                loops[key] = Frame(key[1].decode(), frame)
                frame.members.append(loops[key])
            loops[key].enters.append(op)
            output_frame[op] = loops[key]
        elif op.type in EXITS and frame.outer:
            frame.exits.append(op)
            output_frame[op], loop_of_exit[op] = frame.outer, frame
        else:
            frame.members.append(op)

    for frame in (top, *loops.values()):
        own = set(frame.members)

        def inputs(member: Any, own: set[Any] = own) -> list[Any]:
            starts = member.enters if isinstance(member, Frame) else [member]
            before = [loop_of_exit.get(other, other) for start in starts for other in _forward_inputs(start)]
            return [other for other in before if other in own]

        frame.members = inputs_first(frame.members, inputs)
    return top
