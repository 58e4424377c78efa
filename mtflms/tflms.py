"""The classes of IBM's Large Model Support, versions 1 and 2, on mtflms' planner. See docs/migrating.md."""

from __future__ import annotations

import inspect
import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.frontends import functions, sessions, strategies
from mtflms.frontends.hooks import JobHook, plan_graph
from mtflms.graph.ibm_options import Limits, Rule
from mtflms.runtime import journal

__all__ = ["LMS", "LMSKerasCallback", "LMSSessionRunHook"]

_RATIO = "TF_LMS_SIMULATOR_MEM_RATIO"
_USUAL_RATIO = 0.9
_SELECTIONS = tuple(
    f"{effect}_{side}_by_{kind}"
    for effect in ("excl", "incl")
    for side in ("input", "output")
    for kind in ("scopes", "types")
)
_HONOURED = {"optimizer_scopes", "graph", "excl_scopes", "incl_scopes", "excl_types", "incl_types", "gpu_device"}
_LOGGING = {"debug", "debug_level"}

sessions.watch_all()
functions.install()


def _version_1(
    optimizer_scopes: Any,
    graph: Any = None,
    starting_scope: Any = None,
    starting_op_names: Any = None,
    excl_scopes: Any = (),
    incl_scopes: Any = (),
    excl_types: Any = (),
    incl_types: Any = (),
    lb: int = 1,
    ub: int = 10000,
    n_tensors: int = -1,
    fuse_swapins: bool = False,
    ctrld_strategy: str = "chain_rule",
    swap_branches: bool = False,
    branch_threshold: int = 0,
    debug: bool = False,
    debug_level: int = 1,
    cpu_device: str = "/cpu:0",
) -> None:
    """Only the signature is used."""


def _version_2(
    swapout_threshold: int = -1,
    swapin_groupby: int = -1,
    swapin_ahead: int = -1,
    sync_mode: int = 0,
    serialization: Any = (),
    serialization_by_size: float = 0,
    debug: bool = False,
    debug_level: int = 1,
    cpu_device: str = "/cpu:0",
    gpu_device: str | None = None,
) -> None:
    """Only the signature is used."""


class LMS(tf.keras.callbacks.Callback, JobHook):
    """Keeps a model within the card's memory. Call `run`, or pass it as a hook or as a Keras callback.

    It takes the arguments of version 2, or those of version 1 if the first is a collection of scopes. The attributes
    are read when it is run.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        tf.keras.callbacks.Callback.__init__(self)
        JobHook.__init__(self)
        is_first = "optimizer_scopes" in kwargs or (bool(args) and isinstance(args[0], Collection))
        signature = inspect.signature(_version_1 if is_first else _version_2)
        try:
            self._given = given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            fix = f"Version {1 if is_first else 2} takes {', '.join(signature.parameters)}."
            if attributes := sorted(kwargs.keys() & {*_SELECTIONS, "batch_size", "autotune_gpu_mem", "is_training"}):
                fix = f"That is an attribute. Set it afterwards: lms.{attributes[0]} = {kwargs[attributes[0]]!r}"
            raise ConfigError(f"LMS: {error}.", fix) from None
        self.batch_size: int | None = None
        self.autotune_gpu_mem: float | None = None
        self.autotune_plot = False
        self.is_training = True
        for name in _SELECTIONS:
            setattr(self, name, set())
        self._limits()  # So that a wrong value is refused where it was written.
        knobs = [
            name
            for name, value in given.items()
            if name not in _HONOURED | _LOGGING and (name, value) != ("n_tensors", 0)
            if value != (default := signature.parameters[name].default) and (value or default)
        ]
        if knobs:
            message = f"The planner decides what moves and when, in place of {', '.join(knobs)}."
            journal.note(Finding("lms_knobs_replaced", "harmless", message))

    def run(self, graph: Any = None, keras: bool = False) -> None:
        """Has each step of the graph planned when it first runs. With eager execution on, each `tf.function`."""
        graph = graph or self._given.get("graph")
        if graph is not None and not isinstance(graph, tf.Graph):
            raise ConfigError(f"LMS was given {graph!r} as its graph.", "Pass a tf.Graph, or nothing.")
        if tf.executing_eagerly():  # The default graph, which scripts pass from habit, then never runs.
            functions.plan_functions(self._limits())
        if graph is not None or not tf.executing_eagerly():
            plan_graph(graph or tf.compat.v1.get_default_graph(), self._limits())

    def begin(self) -> None:
        self._has_job = plan_graph(tf.compat.v1.get_default_graph(), self._limits())
        if self._has_job:
            JobHook.begin(self)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._has_job:
            JobHook.after_run(self, run_context, run_values)

    def end(self, session: Any) -> None:
        if self._has_job:
            JobHook.end(self, session)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        strategies.refuse()
        if tf.compat.v1.executing_eagerly_outside_functions():
            functions.plan_functions(self._limits(), model)
        else:
            weights = model.weights
            plan_graph(weights[0].graph if weights else tf.compat.v1.get_default_graph(), self._limits())

    def _limits(self) -> Limits:
        selections = {name: self._given.get(name) for name in sorted(_HONOURED) if name.endswith(("scopes", "types"))}
        selections |= {name: getattr(self, name) for name in _SELECTIONS}
        gibibytes = _positive("autotune_gpu_mem", self.autotune_gpu_mem, numbers.Real)
        batch_size = _positive("batch_size", self.batch_size, numbers.Integral)
        return Limits(
            tuple(_rules(selections)),
            _devices(self._given.get("gpu_device")),
            gibibytes and int(gibibytes * 2**30),
            _ratio(default=_USUAL_RATIO if gibibytes else 1.0),
            batch_size and int(batch_size),
            enabled=self._given.get("n_tensors") != 0,
        )


class LMSSessionRunHook(LMS):
    """Version 1's hook, for an Estimator or a MonitoredSession."""

    def __init__(self, optimizer_scopes: Any, **kwargs: Any) -> None:
        super().__init__(optimizer_scopes=optimizer_scopes, **kwargs)


class LMSKerasCallback(LMS):
    """Version 1's callback, for `fit`."""

    def __init__(self, optimizer_scopes_override: Any = None, **kwargs: Any) -> None:
        super().__init__(optimizer_scopes=optimizer_scopes_override, **kwargs)


def _rules(selections: Mapping[str, Any]) -> Iterable[Rule]:
    effects: dict[str, Any] = {"excl": "excludes", "incl": "includes"}
    for argument, given in selections.items():
        values = [given] if isinstance(given, str) else given or ()
        if not isinstance(values, Collection) or not all(isinstance(value, str) for value in values):
            raise ConfigError(f"{argument} is {given!r}.", "Give a set of names.")
        for value in sorted(values):
            yield Rule(argument, value, effects.get(argument[:4], "none"), "types" in argument, "input" in argument)


def _positive(name: str, value: Any, kind: type) -> Any:
    if value is not None and not (isinstance(value, kind) and 0 <= value < math.inf):  # type: ignore[operator]
        raise ConfigError(f"{name} is {value!r}.", "Give a number above 0, or None.")
    return value or None


def _devices(name: Any) -> tuple[str, ...]:
    if name is None:
        return ()
    try:
        device = tf.DeviceSpec.from_string(name)
    except (ValueError, TypeError, AttributeError):
        device = tf.DeviceSpec()
    if device.device_type != "GPU":
        raise ConfigError(f"gpu_device is {name!r}.", "Name a card, such as '/device:GPU:0'.")
    return (device.replace(device_index=device.device_index or 0).to_string(),)


def _ratio(default: float) -> float:
    text = os.environ.get(_RATIO, "").strip()
    try:
        ratio = float(text) if text else default
    except ValueError:
        ratio = math.nan
    if not 0 < ratio < math.inf:
        raise ConfigError(f"{_RATIO} is {text!r}.", f"Give the share of the card to use: export {_RATIO}=0.9")
    return min(ratio, 1.0)
