"""Checks that each slice of a Mesh TF lowering has the card that it names. Soft placement hides it when not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from mtflms.devices.cards import Card
from mtflms.devices.tasks import task_of
from mtflms.findings import Finding
from mtflms.graph.placer import card_named

if TYPE_CHECKING:
    from mesh_tensorflow import Lowering


def slice_findings(lowering: Lowering | None, cards: Sequence[Card]) -> list[Finding]:
    names = tuple(card.name for card in cards)
    for impl in lowering.mesh_to_impl.values() if lowering else ():
        devices = [str(device) for device in getattr(impl, "_devices", ())]
        landed = [card_named(device, names) or 0 for device in devices]
        spread = [_as_written(cards[slice_number % len(cards)]) for slice_number in range(len(devices))]
        fix = f"Give the mesh these devices: {spread}"
        for device, card in zip(devices, landed, strict=True):
            wanted = tf.DeviceSpec.from_string(device)
            if card < 0 and wanted.job and wanted.device_type != "CPU":
                message = f"The mesh names {device!r}, and the session has no card in {task_of(device)}."
                return [Finding("mesh_device_missing", "cause", message, f"Give that task a card. Or: {fix}")]
            if card >= 0 and wanted.device_index not in (None, tf.DeviceSpec.from_string(names[card]).device_index):
                message = f"The mesh names {device!r}, and there is no such card. It would run on {cards[card].label}."
                return [Finding("mesh_device_missing", "cause", message, fix)]
        if min(landed, default=-1) >= 0 and len(set(landed)) < min(len(devices), len(cards)):
            idle = next(card.label for number, card in enumerate(cards) if number not in landed)
            message = f"The mesh's {len(devices)} slices land on {len(set(landed))} of the cards, while {idle} is idle."
            return [Finding("mesh_devices_shared", "cause", message, fix)]
    return []


def _as_written(card: Card) -> str:
    return card.label if card.label.startswith("/job:") else card.label.lower()
