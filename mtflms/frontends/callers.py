"""Finds the Estimator that is calling. It tells a hook nothing, and a model_fn only what its signature asks for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from tensorflow_estimator.python.estimator.estimator import Estimator
from tensorflow_estimator.python.estimator.model_fn import EstimatorSpec

from mtflms.files import report_folder

_EXPORTING = "_add_meta_graph_for_mode"


class Caller(NamedTuple):
    """All are None outside an Estimator, and `spec` is until the model_fn has returned."""

    estimator: Estimator | None = None
    spec: EstimatorSpec | None = None
    features: object = None
    method: str = ""
    is_export: bool = False
    metric_updates: object = None

    @property
    def report_dir(self) -> str | None:
        return report_folder(self.estimator.model_dir) if self.estimator else None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == Estimator.__module__:
            yield frame
        frame = frame.f_back


def calling_estimator() -> Caller:
    caller = Caller()
    for frame in _frames():
        found, method = frame.f_locals, frame.f_code.co_name
        if not isinstance(found.get("self"), Estimator):
            continue
        if caller.estimator not in (None, found["self"]):
            break  # An Estimator that runs inside another's hook or listener.
        caller = Caller(
            found["self"],
            caller.spec or found.get("estimator_spec"),
            found.get("features") if caller.features is None else caller.features,
            method,
            caller.is_export or method == _EXPORTING,
            caller.metric_updates or found.get("update_op"),
        )
        if method in ("train", "evaluate", "predict", _EXPORTING):
            break
    return caller
