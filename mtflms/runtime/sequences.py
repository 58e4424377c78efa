"""Keeps the random sequences of one session, or of one function, going from copy to copy. See Note [Seeded draws]."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from mtflms.findings import Finding
from mtflms.graph.nodes import Node
from mtflms.graph.passes import seeded
from mtflms.graph.step import Step


class Continued(NamedTuple):
    """`new_counters` must be given their first values before `step` runs."""

    step: Step
    new_counters: list[Node]
    findings: list[Finding]


class Sequences:
    def __init__(self) -> None:
        self.counters: dict[str, Node] = {}
        self._copies = collections.Counter[str]()  # Of each op that keeps its place in its own kernel.

    def continued_by(self, step: Step, shared: Collection[str] = ()) -> Continued:
        """For a copy that is about to be installed. The `shared` ops are the very ones that earlier copies used."""
        own = [name for name, node in step.nodes.items() if seeded.is_seeded(node) and name not in shared]
        again = {name: seeded.reseeded(step.nodes[name], self._copies[name]) for name in own if self._copies[name]}
        self._copies.update(own)
        new = {name: node for name, node in seeded.counters_of(step).items() if name not in self.counters}
        self.counters |= new
        fix = "Fetch the same things in every step, and give the largest shapes in SwapConfig.shapes."
        message = "A second plan has the seeded {}, which draws other numbers than stock's from now on."
        findings = [Finding("seed_changed", "warning", message.format(name), fix) for name in list(again)[:1]]
        return Continued(dataclasses.replace(step, nodes={**step.nodes, **again}), list(new.values()), findings)
