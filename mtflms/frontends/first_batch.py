"""The way in for steps that show themselves only by running: Keras, `tf.function`, and loops that feed a Session.

Each such step gets a Job when its first batch arrives, and another for any larger batch. See Note [Twins].
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager.backprop import GradientTape

from mtflms.config import PlacementConfig, SwapConfig
from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.frontends import rank_cards
from mtflms.frontends.model_facts import ModelFacts
from mtflms.graph import function_twins, seeded, session_options, sessions, shapes, strategies, twin
from mtflms.graph.function_twins import FunctionStep
from mtflms.graph.ibm_options import Limits, limits_of
from mtflms.graph.op_facts import Shape
from mtflms.graph.session_twins import SessionStep
from mtflms.graph.step import Step
from mtflms.graph.twin import Runner, Source
from mtflms.pipeline.swapping import Outcome
from mtflms.runtime import journal
from mtflms.runtime.job import Job

REPORT_DIR = "mtflms-report"
BEFORE_EACH_JOB: list[Callable[[str], None]] = []  # A launcher's functions, which are given the report's folder.

_STEPS, _SEQUENCES = "_mtflms_steps", "_mtflms_sequences"
_EAGER = Finding(
    "eager_not_planned",
    "warning",
    "This program computes gradients eagerly, op by op. That has no graph to plan, so nothing of it is swapped.",
    "Put @tf.function on the training step, with its GradientTape inside. In Keras, compile with run_eagerly=False.",
)
_NO_XLA = Finding(
    "xla_turned_off",
    "warning",
    "The step runs without XLA: a compiled function's buffers cannot be counted or moved.",
    "Set jit_compile=False.",
)


@dataclass(frozen=True)
class Settings:
    """A config that is None is built from the Gin bindings."""

    swap: SwapConfig | None = None
    placement: PlacementConfig | None = None
    limits: Limits = dataclasses.field(default_factory=Limits)


class _Wanted:
    """Which steps are to be planned. A graph keeps its own Limits."""

    def __init__(self) -> None:
        self.everywhere: Settings | None = None
        self.functions: Limits | None = None
        self.models: weakref.WeakKeyDictionary[Any, Limits] = weakref.WeakKeyDictionary()
        self.version = 0

    def settings(self, limits: Limits | None) -> Settings | None:
        return dataclasses.replace(self.everywhere or Settings(), limits=limits) if limits else self.everywhere

    def limits_for(self, function: Any) -> Limits | None:
        own = {id(variable.handle) for variable in function.variables if hasattr(variable, "_handle")}
        for model, limits in self.models.items():
            # Keras 3 wraps its variables.
            weights = [getattr(weight, "_value", weight) for weight in model.weights] if model.built else []
            if any(id(getattr(weight, "_handle", None)) in own for weight in weights):
                return limits
        return self.functions


_wanted = _Wanted()
_planning = threading.RLock()


@functools.cache
def install() -> None:
    """Call it before any session is made. No step is planned until one of the functions below asks for it."""
    session_options.ask_for_exact_chunks_early()
    rank_cards.install()
    sessions.intercept_runs(_in_session)
    function_twins.intercept_calls(_in_function)
    stock = GradientTape.gradient

    @functools.wraps(stock)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and (_wanted.everywhere or _wanted.functions or _wanted.models):
            journal.note(_EAGER)
        return stock(*args, **kwargs)

    GradientTape.gradient = gradient


@contextlib.contextmanager
def announced_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Within this block, `listener` is given the report's folder before each step is planned."""
    BEFORE_EACH_JOB.append(listener)
    try:
        yield
    finally:
        BEFORE_EACH_JOB.remove(listener)


def plan_everywhere(swap: SwapConfig | None, placement: PlacementConfig | None) -> None:
    install()
    _wanted.everywhere = Settings(swap, placement)
    _wanted.version += 1


def plan_functions(limits: Limits, model: Any = None) -> None:
    """Plans each `tf.function` that uses the weights of this Keras model; with no model, any."""
    if model is None:
        _wanted.functions = limits
    else:
        _wanted.models[model] = limits
    _wanted.version += 1


def _in_session(session: Any, targets: Sequence[Any], results: Sequence[Any], feeds: Sequence[Any]) -> Runner | None:
    settings = _wanted.settings(limits_of(session.graph))
    if settings is None:
        return None
    key = (settings, *(tuple(item.name for item in group) for group in (targets, results, feeds)))
    steps = vars(session).setdefault(_STEPS, {})
    if key not in steps:
        # A proxy, or else the session would outlive its last user, and keep its variables on the card.
        source = SessionStep(weakref.proxy(session), targets, results, feeds)
        plans = _Plans(source, settings, vars(session).setdefault(_SEQUENCES, seeded.Sequences()))
        steps[key] = plans.run if source.runs_a_model() else plans.beside_the_steps() if source.may_draw() else None
    return steps[key]


def _in_function(function: Any, arguments: list[Any]) -> list[Any] | None:
    if not _wanted.version:
        return None
    steps = vars(function).setdefault(_STEPS, {})
    key = (_wanted.version, function_twins.calling_device())
    if key not in steps:
        steps[key] = None
        if settings := _wanted.settings(_wanted.limits_for(function)):
            if (settings, key[1]) not in steps:
                source = FunctionStep(function, arguments)
                sequences = vars(function).setdefault(_SEQUENCES, seeded.Sequences())
                steps[settings, key[1]] = _Plans(source, settings, sequences).run if source.runs_a_model() else None
            steps[key] = steps[settings, key[1]]
    if not steps[key]:
        return None
    vars(function)[_SEQUENCES].follow_set_seed()
    return steps[key](arguments, None, None)


@dataclass(frozen=True)
class _Plan:
    """It serves the values that have these `truths`, and are no larger than `shapes`. Both are by position."""

    truths: Mapping[int, bool]
    shapes: Mapping[int, Shape]
    job: Job
    fetches: Sequence[Any]
    runner: Runner

    def serves(self, values: Sequence[Any], truths: Mapping[int, bool]) -> bool:
        return truths == self.truths and all(
            len(values[at].shape) == len(most) and all(n <= m for n, m in zip(values[at].shape, most, strict=True))
            for at, most in self.shapes.items()
        )


class _Plans:
    def __init__(self, source: Source, settings: Settings, sequences: seeded.Sequences) -> None:
        self._source, self._settings, self._sequences = source, settings, sequences
        self._plans: list[_Plan] = []
        self._stock_runner = functools.cache(source.stock_runner)
        self._runner_with_no_plan = functools.cache(self._with_no_plan)

    def run(self, given: Sequence[Any], options: Any, metadata: Any) -> list[Any]:
        values = self._source.values(given)
        truths = {
            at: bool(value) for at, value in enumerate(values) if value.dtype.name == "bool" and value.shape == ()
        }
        with _planning:
            plan = next((plan for plan in self._plans if plan.serves(values, truths)), None)
            if plan is None:
                self._plans.append(plan := self._plan(values, truths))
        return plan.job.run(functools.partial(plan.runner, values), plan.fetches, options, metadata)

    def _plan(self, values: Sequence[Any], truths: Mapping[int, bool]) -> _Plan:
        source, job = self._source, Job()
        job.report_dir = str(Path(REPORT_DIR).absolute())
        for tell in BEFORE_EACH_JOB:
            tell(job.report_dir)
        job.swaps, job.swap = True, self._settings.swap or SwapConfig()
        job.placement, job.limits = self._settings.placement, self._settings.limits
        made: dict[str, Any] = {}

        def find_step() -> Step:
            assert job.swap is not None
            strategies.refuse(source.strategy())
            drawing = self._sequences.shared_by(source.recipe(), keeps_xla=False)
            recipe = drawing.recipe
            own = twin.build(recipe, source.new_graph(), {recipe.inputs[at]: truth for at, truth in truths.items()})
            job.model = ModelFacts(own.mode, variables_exist=True)
            inputs = {tensor.name: tensor for op in own.step.ops if shapes.is_input(op) for tensor in op.outputs}
            names = {at: f"{name}:0" for at, name in enumerate(recipe.inputs) if values[at].dtype != tf.resource}
            names = {at: name for at, name in names.items() if name in inputs}
            seen = {**recipe.shapes, **{name: tuple(values[at].shape) for at, name in names.items()}}
            batch_size = job.limits.batch_size if own.mode == "train" else None
            largest = _largest_shapes(inputs, seen, job.swap.shapes, batch_size)
            job.swap = dataclasses.replace(job.swap, shapes={n: s for n, s in largest.items() if 0 not in s})
            made.update(drawing=drawing, twin=own, shapes={at: largest[name] for at, name in names.items()})
            return own.step

        def adopt(outcome: Outcome) -> list[Finding]:
            if outcome.action in ("disabled", "not_planned"):
                made["runner"] = self._stock_runner()
                return []
            # Ranks match their collectives by name, so one whose step fits must run a twin like the others.
            if outcome.action == "left_alone" and not made["twin"].has_collectives:
                is_seeded = made["drawing"].counters or made["drawing"].uncounted
                made["runner"], findings = self._runner_with_no_plan() if is_seeded else (self._stock_runner(), [])
                return findings
            made["runner"] = source.runner_of(made["twin"], is_planned=True)
            return [_NO_XLA] * made["twin"].loses_xla + self._start(made["drawing"])

        job.find_step, job.adopt = find_step, adopt
        try:
            job.before_session(*source.session())
        except ConfigError as error:
            if job.swap.enabled or error.finding.code not in ("strategy_refused", "step_hidden"):
                raise
            journal.note(dataclasses.replace(error.finding, severity="harmless"))
            return _Plan(truths, {}, Job(), [], self._stock_runner())
        return _Plan(truths, made["shapes"], job, made["twin"].step.targets, made["runner"])

    def beside_the_steps(self) -> Runner | None:
        """For a run with no model in it, which is left to stock unless it shares a random sequence with a twin."""
        drawing = self._sequences.shared_by(self._source.recipe(), keeps_xla=True)
        if not self._sequences.is_counting(drawing):
            self._sequences.leave_to_stock(drawing)
            return None
        runner, findings = self._runner_with_no_plan()
        for finding in findings:
            journal.note(finding)
        return lambda given, options, metadata: runner(self._source.values(given), options, metadata)

    def _with_no_plan(self) -> tuple[Runner, list[Finding]]:
        """A later batch may need a plan, which must go on with the same random sequences. See Note [Seeded draws]."""
        source = self._source
        drawing = self._sequences.shared_by(source.recipe(), keeps_xla=True)
        is_exact = not (drawing.uncounted or drawing.reseeded)
        if self._sequences.is_counting(drawing) or (drawing.counters and is_exact and source.may_vary()):
            copy = twin.build(drawing.recipe, source.new_graph(), None)
            return source.runner_of(copy, is_planned=False), self._start(drawing)
        self._sequences.leave_to_stock(drawing)
        return self._stock_runner(), []

    def _start(self, drawing: seeded.Drawing) -> list[Finding]:
        if counters := self._sequences.adopt(drawing):
            self._source.start(counters)
        if not drawing.reseeded:
            return []
        message = (
            f"A second plan has the seeded {drawing.reseeded[0]}, which draws other numbers than stock's from now on."
        )
        fix = "Fetch the same things in every step, and give the largest shapes in SwapConfig.shapes."
        return [Finding("seed_changed", "warning", message, fix)]


def _largest_shapes(
    inputs: Mapping[str, Any], seen: Mapping[str, Shape], given: Mapping[str, Sequence[int]], batch_size: int | None
) -> dict[str, Shape]:
    """The shapes to plan for: the batch's own, or larger ones that the user has announced."""
    largest = {name: shape for name, shape in seen.items() if name in inputs}
    batches = [name for name, shape in largest.items() if shape and inputs[name].shape[:1].num_elements() is None]
    for name in [name for name in batches if batch_size and largest[name][0] == largest[batches[0]][0]]:
        largest[name] = (max(largest[name][0], batch_size or 0), *largest[name][1:])
    for name, shape in given.items():  # A program has several steps, and a name may be another's.
        if tensor := next((own for own in (name, f"{name}:0") if own in inputs), None):
            own = largest.get(tensor, shape)
            largest[tensor] = tuple(map(max, shape, own)) if len(own) == len(shape) else tuple(shape)
    return largest
