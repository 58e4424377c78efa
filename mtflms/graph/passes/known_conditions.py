"""Turns a fed condition, such as Keras's learning phase, into a constant. Grappler then drops the untaken branches."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import constant
from mtflms.graph.step import Step


def settle(step: Step, truths: Mapping[str, bool]) -> Step:
    """`truths` are by feed. The step that comes back serves only runs that feed those values."""
    known = {name: constant(name, truth, tf.bool) for name, truth in truths.items()}
    return step.with_nodes({**step.nodes, **known}) if known else step
