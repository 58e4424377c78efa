"""Keeps track of which of a session's Mesh TF masters have no memory. See Note [Masters]."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mtflms.errors import ConfigError
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.passes import masters
from mtflms.graph.passes.masters import Mirror
from mtflms.graph.step import Step

if TYPE_CHECKING:
    from mesh_tensorflow import Lowering


class Masters:
    """The masters of a `lowering`, which are absent until a run needs the real ones."""

    def __init__(self, graph: SessionGraph, lowering: Lowering | None) -> None:
        variables = lowering.variables.values() if lowering else ()
        pairs = [
            (own.copy_master_to_slices, getattr(own.copy_slices_to_master, "op", own.copy_slices_to_master))
            for own in variables
        ]
        self._copies = graph.capture([op for pair in pairs for op in pair], [], None)
        found = (masters.mirror_of(self._copies.nodes, down.name, up.name) for down, up in pairs)
        self._absent = [mirror for mirror in found if mirror]
        self._names = {name for mirror in self._absent for name in mirror.up}

    def are_in(self, step: Step) -> bool:
        return not self._names.isdisjoint(step.nodes)

    def give_up(self, step: Step, is_planned: bool, has_trained: bool) -> list[str]:
        """From now on, the masters that the step needs are real. Returns the ops that fill them from their slices."""
        needed: list[Mirror] = masters.needed(step, self._copies.nodes, self._absent, not has_trained)
        if has_trained and any(own not in needed and own.down[0] in step.nodes for own in self._absent):
            raise ConfigError(
                "The run copies Mesh TF's masters to their slices again, and their old values have not been kept.",
                "Make an op of your own for that before the session is made, with lowering.copy_masters_to_slices().",
            )
        if is_planned:
            needed = [mirror for mirror in self._absent if not step.nodes.keys().isdisjoint(mirror.up)]
        self._absent = [mirror for mirror in self._absent if mirror not in needed]
        return [name for mirror in needed for name in mirror.up.values()]

    def left_out_of(self, step: Step) -> Step:
        return masters.without(step, self._copies.nodes, self._absent)
