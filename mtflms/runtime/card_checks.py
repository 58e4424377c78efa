"""Counts this machine's cards before a model is built, and says what a placement fault means for the run."""

from __future__ import annotations

import dataclasses

import tensorflow.compat.v1 as tf

from mtflms import doctor
from mtflms.config import PlacementConfig
from mtflms.devices.cards import visible_count
from mtflms.errors import PlacementError
from mtflms.findings import Finding, gin_flag
from mtflms.runtime import journal


def count_cards(placement: PlacementConfig) -> int:
    """Returns the number of GPUs, without opening any. None at all is a fault, called `no_gpu`."""
    cards = visible_count()
    if cards or placement.on_fallback == "ignore":
        return cards
    cause = doctor.explain_no_gpu()
    if placement.on_fallback == "warn":
        journal.note(dataclasses.replace(cause, code="no_gpu", severity="warning"))
        return 0
    if cause.code == "no_gpu":
        raise PlacementError(cause.message, cause.fix, code="no_gpu")
    journal.note(dataclasses.replace(cause, severity="cause"))
    raise PlacementError(
        f"TensorFlow has no usable GPU, because of {cause.code}. Cure that, rehearse on a software card "
        "(mtflms --softgpu 4GiB ...), or let the model run on the CPU.",
        gin_flag("PlacementConfig.on_fallback", "warn"),
        code="no_gpu",
    )


def require_a_card(placement: PlacementConfig, session_config: tf.ConfigProto | None) -> None:
    """Stops a run whose session would have no card, as `on_fallback` asks. It opens none."""
    if count_cards(placement) and not visible_count(session_config):
        message = "This machine has a GPU, but the session's ConfigProto allows it none."
        on_fault(Finding("no_gpu", "fatal", message, "Take device_count={'GPU': 0} out of it."), placement)


def on_fault(finding: Finding, placement: PlacementConfig) -> None:
    """Raises, warns or does nothing, as `on_fallback` asks."""
    if placement.on_fallback == "error":
        raise PlacementError(finding.message, finding.fix, code=finding.code)
    if placement.on_fallback == "warn":
        journal.note(dataclasses.replace(finding, severity="warning"))
