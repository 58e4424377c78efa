"""Builds a named workload's training step, and reads it as the planner does."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow.compat.v1 as tf

import mtflms
from benchmarks import trial
from benchmarks.workloads import NAMED, SELFTESTS
from mtflms.devices.cards import Card
from mtflms.graph.capture.fetches import Fetches
from mtflms.graph.capture.session_graph import SessionGraph
from mtflms.graph.ibm_options import Limits
from mtflms.pipeline import reading
from mtflms.pipeline.prepare import Preparation
from mtflms.pipeline.reading import Read
from mtflms.selftest import model


class Training(NamedTuple):
    fetches: list[tf.Operation | tf.Tensor]  # The update and the loss.
    setup: list[tf.Operation]  # To be run one after another.
    cards: int


def build(workload: str, how: str) -> Training:
    """Opens no card. Stock's graph loses its races, as in the other tables."""
    if workload in SELFTESTS:
        tf.enable_resource_variables()  # As in `mtflms selftest`.
        _, fetches, initializer = model.build(model.Size(*SELFTESTS[workload]))
        return Training(fetches, [initializer], 1)
    mtflms.compat.install()
    tf.disable_v2_behavior()  # As in Mesh TF's own programs.
    own = NAMED[workload].but(recompute_grads=how == "recompute_grads")
    _, (train_op, loss, *setup) = trial.Trial(own, None).build()
    if how in ("stock", "recompute_grads"):
        trial.make_reference(train_op)
    return Training([train_op, loss], setup, own.cards)


def read(training: Training, card_description: str) -> Read:
    """The step as the planner sees it. No card is opened."""
    names = (f"/job:localhost/replica:0/task:0/device:GPU:{n}" for n in range(training.cards))
    cards = [Card(name, 1 << 40, card_description) for name in names]
    graph, targets, results = Fetches.of(training.fetches)
    preparation = Preparation(cards, tf.ConfigProto(), "draws")
    step = preparation.for_a_plan(SessionGraph(graph, preparation.names).capture(targets, results, None), {})
    return reading.read(step, reading.from_pipelines(step), cards, None, Limits())
