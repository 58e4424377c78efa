"""Has each device that takes part in a loop learn of each iteration.

TensorFlow tells only the devices that receive something in the loop. One that only sends, as the host does when the
loop follows an update of a variable that has been moved there, would send once, and the loop would wait for ever.
"""

from __future__ import annotations

from mtflms.graph.control_flow import Frame, is_loop_merge, split_into_frames
from mtflms.graph.nodes import SCOPE, Node, producer
from mtflms.graph.op_types import EXITS, NEXT_ITERATIONS, SWITCHES
from mtflms.graph.step import Step


def tell_each(step: Step) -> Step:
    """For a step whose nodes will move no more. The loop's condition waits for a round trip to each such device."""
    changed: dict[str, Node] = {}
    for loop in split_into_frames(step.nodes).loops:
        own = [step.nodes[name] for name in loop.names]
        merges = sorted((n.name for n in own if is_loop_merge(step.nodes, n)), key=lambda n: n not in step.running)
        for condition in (node for node in own if node.op == "LoopCond"):
            silent = sorted(_only_sending(step, loop) - {condition.device})
            ticks = [
                Node(f"{SCOPE}/tick/{condition.name}/{number}", "NoOp", (), tuple(merges[:1]), device)
                for number, device in enumerate(silent)
            ]
            changed |= {tick.name: tick for tick in ticks}
            if ticks:
                changed[condition.name] = condition.waiting_for(*(tick.name for tick in ticks))
    return step.with_nodes({**step.nodes, **changed}) if changed else step


def _only_sending(step: Step, loop: Frame) -> set[str]:
    """A node that has no device yet may end up on any."""
    inner = (name for member in loop.members if isinstance(member, Frame) for name in member.enters)
    sending, receiving = set[str](), set[str]()
    for reader in map(step.nodes.__getitem__, (*loop.names, *loop.exits, *inner)):
        here = _final_device(step, reader)
        sources = {_final_device(step, step.nodes[name]) for name in reader.before} - {here, ""}
        sending |= sources
        if sources and reader.name in step.running:
            receiving.add(here)
    return sending - receiving


def _final_device(step: Step, node: Node) -> str:
    """TensorFlow moves some of a loop's own ops to their input, and others to their only reader."""
    if node.op in SWITCHES | EXITS:
        return step.nodes[producer(node.inputs[0])].device
    readers = step.readers.get(node.name, ())
    return readers[0].device if node.op in NEXT_ITERATIONS | {"Enter"} and len(readers) == 1 else node.device
