"""Stops a run whose session would have no card."""

from __future__ import annotations

from typing import Any

from mtflms.config import PlacementConfig
from mtflms.devices.cards import visible_count
from mtflms.findings import Finding
from mtflms.runtime import mesh_cards


def require_a_card(placement: PlacementConfig, session_config: Any) -> None:
    """Raises, warns or does nothing, as `on_fallback` asks. It opens no card."""
    if mesh_cards.count_cards(placement) and not visible_count(session_config):
        message = "This machine has a GPU, but the session's ConfigProto allows it none."
        mesh_cards.on_fault(Finding("no_gpu", "fatal", message, "Take device_count={'GPU': 0} out of it."), placement)
