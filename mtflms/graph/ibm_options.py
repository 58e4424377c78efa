"""What a script written for IBM's Large Model Support allows a plan to do, beside what SwapConfig says."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.graph.nodes import Node
from mtflms.graph.op_types import unfused
from mtflms.graph.placer import card_named
from mtflms.graph.step import Step


@dataclass(frozen=True)
class Rule:
    """One scope or op type, from the argument of that name. With `of_readers`, it is about what those ops read."""

    argument: str
    value: str
    effect: Literal["excludes", "includes", "none"]
    is_type: bool = False
    of_readers: bool = False

    def __str__(self) -> str:
        return f"{self.argument} has {self.value!r}"

    def names(self, step: Step, node: Node) -> bool:
        """A scope may start at any level, since TensorFlow 2 puts the model's name before a layer's."""
        if not self.is_type:
            return f"/{self.value.strip('/')}/" in f"/{node.name}/"
        as_made = step.source_op(node.name)  # Grappler may have fused it with others.
        types = (node.op, unfused(node.op), as_made.type if as_made else "")
        return any(self.value in (own, re.sub(r"V\d$", "", own)) for own in types)

    def covers(self, step: Step, node: Node) -> bool:
        """Whether the rule is about the node's outputs."""
        return any(self.names(step, own) for own in (step.readers[node.name] if self.of_readers else [node]))


@dataclass(frozen=True)
class Limits:
    """The rules, cards and sizes that one or more of IBM's classes were given.

    Attributes:
        devices: The only cards whose tensors may move; with none, any.
        memory_bytes: A card counts as no larger than this.
        share: How much of that may be used.
        batch_size: The least for which an open first dimension is planned.
    """

    rules: tuple[Rule, ...] = ()
    devices: tuple[str, ...] = ()
    memory_bytes: int | None = None
    share: float = 1.0
    batch_size: int | None = None
    enabled: bool = True

    def joined(self, later: Limits) -> Limits:
        """A model with a tower on each card is given one LMS for each."""
        if not (self.devices and later.devices):
            return later
        rules = tuple(dict.fromkeys(self.rules + later.rules))
        devices = tuple(dict.fromkeys(self.devices + later.devices))
        return dataclasses.replace(later, rules=rules, devices=devices)

    def most_bytes(self, limit_bytes: int) -> int:
        return int(self.share * min(limit_bytes, self.memory_bytes or limit_bytes))

    def checked_against(self, step: Step, cards: Sequence[str]) -> tuple[Limits, list[Finding]]:
        """Drops each inclusion that matches nothing, which would keep every tensor on the card."""
        for device in self.devices if cards else ():
            if not any(card.upper().endswith(device.upper()) for card in cards):
                names = ", ".join(card.rpartition("/")[2] for card in cards)
                raise ConfigError(f"gpu_device is {device!r}, which is no card here.", f"Choose from {names}.")
        idle = [rule for rule in self.rules if not any(rule.names(step, node) for node in step.nodes.values())]
        kept = tuple(rule for rule in self.rules if rule.effect == "excludes" or rule not in idle)
        message = f"Nothing in the step matches: {'; '.join(map(str, idle))}. The step is found by its structure."
        findings = [Finding("lms_no_match", "warning", message, "Correct the name, or take it out.")] if idle else []
        return dataclasses.replace(self, rules=kept), findings

    def reason_to_stay(self, step: Step, node: Node, is_view: bool, card: int, cards: tuple[str, ...]) -> str:
        """Why the node's outputs may be neither swapped nor recomputed, if so."""
        if not (self.rules or self.devices):
            return ""
        if self.devices and card not in [card_named(device, cards) for device in self.devices]:
            return f"gpu_device is {', '.join(self.devices)}"
        if rule := next((own for own in self.rules if own.effect == "excludes" and own.covers(step, node)), None):
            return str(rule)
        for of_readers in () if is_view else (False, True):  # A view moves with the buffer that it shows.
            included = [rule for rule in self.rules if rule.effect == "includes" and rule.of_readers == of_readers]
            if included and not any(rule.covers(step, node) for rule in included):
                return f"{included[0].argument} leaves it out"
        return ""

    @property
    def restricting_arguments(self) -> list[str]:
        names = [rule.argument for rule in self.rules if rule.effect != "none"] + ["gpu_device"] * bool(self.devices)
        return list(dict.fromkeys(names))
