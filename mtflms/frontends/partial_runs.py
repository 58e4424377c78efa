"""`Session.partial_run` on our own graph. Its parts run when the program says, so it has no plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.client import pywrap_tf_session as c_api

from mtflms.graph.capture.session_graph import feed_name
from mtflms.graph.nodes import SCOPE, constant, needed_by, producer
from mtflms.graph.step import Step
from mtflms.runtime.own_session import Fed, OwnSession


class PartialRun:
    """A session on our own graph prunes what is fed, and a partial run looks for it. So each feed is a target too."""

    def __init__(self, own: OwnSession, step: Step) -> None:
        nodes, self._step = dict(step.nodes), step
        self._pending = {name for name in step.feeds if name in nodes}
        for feed in map(nodes.__getitem__, sorted(self._pending)):
            unused = constant(f"{SCOPE}/{feed.name}", [], feed.dtype("dtype"), feed.device)
            kept = feed._replace(op="PlaceholderWithDefault", inputs=(unused.output(),))
            nodes |= {unused.name: unused, feed.name: kept.with_attrs(shape=tf.TensorShape(None))}
        targets = (*step.targets, *sorted(self._pending))
        graft = own.install(dataclasses.replace(step, targets=targets).with_nodes(nodes), shares_draws=False)
        self._find = lambda tensor: own.graph.get_tensor_by_name(graft.name_of(tensor))
        self.handle = c_api.TF_SessionPRunSetup_wrapper(
            own.session._session,
            [self._find(f"{name}:0")._as_tf_output() for name in self._pending],
            [self._find(tensor)._as_tf_output() for tensor in step.results],
            [own.graph.get_operation_by_name(graft.names[name])._c_op for name in targets],
        )

    def run(self, do_run: Callable[..., list[np.ndarray]], results: Sequence[tf.Tensor], fed: Fed) -> list[np.ndarray]:
        """`do_run` takes the results and the feeds in our own graph."""
        values = {name: value for tensor, value in fed if (name := feed_name(tensor)) in self._step.nodes}
        asked = [tensor.name for tensor in results]
        if unknown := set(asked).difference(self._step.results):
            raise tf.errors.InvalidArgumentError(None, None, f"{min(unknown)} was not specified in partial_run_setup.")
        if missing := (self._pending - values.keys()) & needed_by(self._step.nodes, map(producer, asked)):
            raise tf.errors.InvalidArgumentError(None, None, f"{asked[0]} needs {min(missing)}, which is not yet fed.")
        self._pending -= values.keys()
        return do_run(
            list(map(self._find, asked)), {self._find(f"{name}:0").ref(): own for name, own in values.items()}
        )
