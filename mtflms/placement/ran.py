"""Checks the partition graphs of a real step, which are what Grappler left and the executors ran, against the plan."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mtflms.devices.cards import Card
from mtflms.findings import Finding, gin_flag
from mtflms.graph import walk
from mtflms.graph.op_facts import TO_CARD, TO_HOST, VARIABLES
from mtflms.graph.placer import card_named
from mtflms.graph.rewriter import Applied
from mtflms.planner.program import HOST, Program
from mtflms.report.model import Device
from mtflms.units import format_size, size_to_paste

_INLINED = re.compile(r"(?<=/body/)_\d+/")  # The number that a loop's body gets when it is inlined.
_COPIES = (TO_HOST, TO_CARD)
_PLAN_TOLERANCE = 1.15
_KEEP_OPTIONS = "Make the session with tf.compat.v1.Session after the rewrite, and add no Grappler passes of your own."


class Ran:
    """The nodes that ran, by the names that they have in the Python graph."""

    def __init__(self, partition_graphs: Sequence[Any], cards: Sequence[Card]) -> None:
        self._cards = tuple(card.name for card in cards)
        self._graphs = partition_graphs
        self.nodes = {_INLINED.sub("", node.name): node for graph in partition_graphs for node in graph.node}

    def card_of(self, name: str) -> int | None:
        node = self.nodes.get(name)
        return None if node is None or not node.device else card_named(node.device, self._cards)

    def misplaced(self, program: Program, cards: Sequence[Card]) -> list[Finding]:
        """Finds a variable that is not on the card where the plan counted it."""
        for name, card in ((op.name, op.card) for op in program.ops if op.type in VARIABLES and op.card != HOST):
            if (real := self.card_of(name)) not in (None, card):
                where = "the CPU" if real == HOST else cards[real or 0].label
                message = f"{name} is on {where}, and the plan counted it on {cards[card].label}."
                return [
                    Finding("slice_misplaced", "cause", message, "Give the variable and its ops one explicit device.")
                ]
        return []

    def differences(self, applied: Applied, fetched: Collection[Any]) -> list[Finding]:
        """`fetched` holds the top-level ops that the run asked for; a subset of the step needs only its own copies."""
        planned = {op: prefix for op, prefix in applied.added.items() if op in fetched or prefix}
        lost = [op.name for op in planned if op.type in _COPIES and planned[op] + op.name not in self.nodes]
        foreign = [n for n, node in self.nodes.items() if node.op in _COPIES and "mtflms/" not in n]
        clusters = [name for name, node in self.nodes.items() if node.op in ("_XlaRun", "_XlaCompile")]
        problems = (
            (lost, "Planned copies did not run"),
            (foreign, "Copies were added by Grappler's own swapping"),
            (clusters, "XLA ops took the place of planned ones"),
            (self._merged_repeats(planned), "Recomputed tensors were merged with their originals"),
            (self._out_of_order(applied), "Ops no longer wait for their turn"),
        )
        return [
            Finding(
                "plan_altered",
                "cause",
                f"{what} ({len(names)} in all, such as {names[0]}), so the budget is not assured.",
                _KEEP_OPTIONS,
            )
            for names, what in problems
            if names
        ]

    def _merged_repeats(self, planned: Mapping[Any, str]) -> list[str]:
        """A repeat may vanish into a simpler op, which is fine. It is lost if its reader reads the original again."""
        merged = []
        for op, prefix in planned.items():
            if op.type not in _COPIES and not prefix and op.name not in self.nodes:
                original = re.sub(r"^mtflms/again/", "", op.name)
                readers = [self.nodes.get(reader.name) for tensor in op.outputs for reader in tensor.consumers()]
                if any(node is not None and original in node.input for node in readers):
                    merged.append(op.name)
        return merged

    def _out_of_order(self, applied: Applied) -> list[str]:
        """Links of a chain that survived, and do not wait for the last one before them that did."""
        nodes = [node for graph in self._graphs for node in graph.node if node.op not in walk.NEXT_ITERATIONS]
        sends = {node.attr["tensor_name"].s: node.name for node in nodes if node.op in ("_Send", "_HostSend")}
        inputs = {node.name: [name.lstrip("^").partition(":")[0] for name in node.input] for node in nodes}
        for node in nodes:
            if node.op in ("_Recv", "_HostRecv") and node.attr["tensor_name"].s in sends:
                inputs[node.name].append(sends[node.attr["tensor_name"].s])
        order = walk.inputs_first(inputs, lambda name: inputs.get(name, []))
        awaited = {name for names in inputs.values() for name in names}
        late = []
        for chain in applied.chains:
            alive = [self.nodes[name] for name in chain if name in self.nodes]
            # Grappler may hand a barrier's edges on to what waited for it, and in a function leaves it behind.
            links = [node for node in alive if node.op != "Const" and (node.op != "NoOp" or node.name in awaited)]
            rank = {node.name: n for n, node in enumerate(links)}
            reached: dict[str, int] = {}
            for name in order:
                latest = max([reached.get(before, -1) for before in inputs.get(name, ())], default=-1)
                if latest < rank.get(name, 0) - 1:
                    late.append(name)
                reached[name] = max(latest, rank.get(name, -1))
        return late


def peak_findings(device: Device, bound_bytes: int | None) -> list[Finding]:
    """`bound_bytes` is the most that the plan allows at any link speed, if there is a plan."""
    measured_bytes, budget_bytes = device.measured_peak_bytes, device.budget_bytes
    if measured_bytes is None or budget_bytes is None:
        return []
    if measured_bytes <= budget_bytes:
        if bound_bytes is None or measured_bytes <= _PLAN_TOLERANCE * bound_bytes:
            return []
        message = f"{device.name} peaked at {format_size(measured_bytes)}: within its budget, but well above the plan."
        return [Finding("peak_over_plan", "harmless", message)]
    message = f"{device.name} peaked at {format_size(measured_bytes)}, above its budget of {format_size(budget_bytes)}."
    lower = size_to_paste(max(2 * budget_bytes - measured_bytes, budget_bytes // 2))
    return [Finding("peak_over_budget", "warning", message, gin_flag("SwapConfig.budget", lower))]
