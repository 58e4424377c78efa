"""Counts this machine's cards before a model is built, and says what a placement fault means for the run."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from mtflms import doctor
from mtflms.config import PlacementConfig
from mtflms.errors import PlacementError
from mtflms.findings import Finding, gin_flag
from mtflms.runtime import journal


def count_cards(placement: PlacementConfig) -> int:
    """Returns the number of GPUs, without opening any. None at all is a fault, called `no_gpu`."""
    cards = len(tf.config.list_physical_devices("GPU"))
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


def on_fault(finding: Finding, placement: PlacementConfig) -> None:
    """Raises, warns or does nothing, as `on_fallback` asks."""
    if placement.on_fallback == "error":
        raise PlacementError(finding.message, finding.fix, code=finding.code)
    if placement.on_fallback == "warn":
        journal.note(dataclasses.replace(finding, severity="warning"))
