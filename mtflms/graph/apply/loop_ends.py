"""Has each loop let go of what it was given before the ops that follow it start.

TensorFlow frees a loop's constants with its frame. That lasts until the whole body has been told that it will not run
again, op by op, and the Exits fire long before. So one of them is made to wait for that.
"""

from __future__ import annotations

from collections.abc import Iterator

from mtflms.graph.apply.editor import Editor
from mtflms.graph.control_flow import Frame, split_into_frames
from mtflms.graph.nodes import Nodes
from mtflms.graph.op_types import NEXT_ITERATIONS
from mtflms.graph.placer import host_of


def wait_for_bodies(editor: Editor, running: Nodes) -> None:
    for loop in split_into_frames(running).loops:
        condition = tuple(name for name in loop.names if running[name].op == "LoopCond")
        given = {running[name].device for name in loop.enters if running[name].attrs["is_constant"].b}
        for card in sorted(device for device in given if condition and device != host_of(device)):
            end = min(loop.exits, key=lambda name: running[name].device != card)
            gate = editor.gate(f"end_of/{end}", card, condition).waiting_for(*_last_nodes(running, loop, card))
            editor.nodes[gate.name], editor.nodes[end] = gate, editor.nodes[end].waiting_for(gate.name)


def _last_nodes(nodes: Nodes, loop: Frame, card: str) -> Iterator[str]:
    """Those of the card that nothing there waits for in the same iteration. The executor takes them in turn."""
    inner = [member for member in loop.members if isinstance(member, Frame)]
    names = [*loop.names, *(name for own in inner for name in own.exits)]
    own = [name for name in names if nodes[name].device == card and nodes[name].op not in NEXT_ITERATIONS]
    followers = (*own, *(name for member in inner for name in member.enters))
    awaited = {before for name in followers for before in nodes[name].before}
    return (name for name in own if name not in awaited)
