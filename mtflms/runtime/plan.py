"""Takes one step the whole way through the pipeline, for this machine's cards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tensorflow.compat.v1 as tf

from mtflms.config import PlacementConfig, SwapConfig
from mtflms.devices import ranks, xla_buffers
from mtflms.devices.cards import Session
from mtflms.devices.host_memory import Hosts
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.graph import optimize
from mtflms.graph.nodes import Node, Shape, producer
from mtflms.graph.op_types import COMPILED_CALL, is_collective, is_product
from mtflms.graph.passes import seeded
from mtflms.graph.read.bounds import BY_THE_DATA
from mtflms.graph.step import Step
from mtflms.pipeline import accounts, choosing, does_not_fit, planning, proof, reading
from mtflms.pipeline.choosing import Choice, Listed, Offered
from mtflms.pipeline.forms import Forms
from mtflms.pipeline.model_facts import ModelFacts
from mtflms.pipeline.planning import Decision, Hardware
from mtflms.pipeline.prepare import Preparation
from mtflms.pipeline.reading import Read
from mtflms.placement import work
from mtflms.placement.slices import slice_findings
from mtflms.planner import fit, state
from mtflms.planner.costs import Costs
from mtflms.planner.pinned import Growth
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import Program
from mtflms.planner.search import MARGIN_SHARE
from mtflms.report import terminal
from mtflms.runtime import card_checks, journal
from mtflms.runtime import hardware as machine
from mtflms.runtime.job import Job, Settings
from mtflms.runtime.process import PROCESS
from mtflms.runtime.step_report import StepReport

_FITS_WELL = 0.9
_NO_XLA = Finding(
    "xla_turned_off",
    "warning",
    "The step runs without XLA: it finds nothing to compile here, or what it compiles leaves no plan that fits.",
    "Take a larger budget, or take out the jit_compile, jit_scope, global_jit_level or --tf_xla_auto_jit that asks.",
)
_XLA_STAYS = Finding(
    "other_rewriter_on", "harmless", "XLA stays on, since the step fits in any order. Predictions leave it out."
)


@dataclass(frozen=True)
class Question:
    """A step that is to be planned, with all that its plan depends on.

    Attributes:
        session: With None, the cards may not be opened.
        truths: The values of the conditions that are fed.
        seen: The shapes of the batch at hand.
        on_host: The tensors of the variables that live on the host. With None, the plan chooses them.
        is_compiled: Whether XLA is to compile the whole of it.
        measured: The most elements that tensors of unknown size have had. See Note [Measured sizes].
        growth: They count as so many times that.
        is_hopeful: Whether what depends on the data counts as small until it is measured, and not as large as can be.
        more_margin: The share of the budget to leave for others who keep taking more of the card.
        has_usual_margin: Whether it does without that, and without the wider margin that its Job has come to ask for.
            What earlier runs have left on the card then counts as part of the margin.
        copying: As in a Context.
        costs: Those of its cards, if they have just been measured.
        may_copy: Whether anything but stock's own graph can run.
        prepared: Grappler takes seconds, so its results for this step are kept here, by `truths`.
    """

    job: Job
    step: Step
    preparation: Preparation
    session: Session | None
    truths: Mapping[str, bool] = field(default_factory=dict)
    seen: Mapping[str, Shape] = field(default_factory=dict)
    on_host: frozenset[str] | None = frozenset()
    is_compiled: bool = False
    prepared: dict[frozenset[tuple[str, bool]], Step] = field(default_factory=dict)
    measured: Mapping[str, int] = field(default_factory=dict)
    growth: float = 1.5
    is_hopeful: bool = False
    more_margin: float = 0.0
    has_usual_margin: bool = False
    copying: frozenset[str] = frozenset()
    costs: Sequence[Costs] = ()
    may_copy: bool = True

    @property
    def margin_share(self) -> float:
        return MARGIN_SHARE if self.has_usual_margin else self.job.margin_share + self.more_margin

    def hosts(self, swap: SwapConfig | None, used: Sequence[int]) -> Hosts:
        given, is_remote = (swap or SwapConfig())._host_budget_bytes(), self.session and self.session.target
        are_real = is_remote or (self.job.declared and not self.job.declared.proven)
        masters = () if are_real else self.job.model.masters
        return Hosts.of(self.step, self.preparation.cards, used, given, self.session, masters)

    @property
    def serves_a_model(self) -> bool:
        """A function that runs no model needs a plan too, if it has variables on the host."""
        return self.job.find_step is not None or self.step.runs_a_model

    @property
    def is_aside(self) -> bool:
        """Whether it runs beside the declared step, and is not that step with other fetches, feeds or sizes."""
        declared = self.job.declared.question.step if self.job.declared else None
        return not self.serves_a_model or (declared is not None and not self.step.is_a_form_of(declared))

    @functools.cached_property
    def model(self) -> ModelFacts:
        if self.job.find_step is None or self.is_aside:
            return dataclasses.replace(self.job.model, mode=self.step.mode)
        return self.job.model

    @property
    def report_dir(self) -> str | None:
        return self.job.report_dir if self.job.find_step else str(Path(PROCESS.report_dir).absolute())

    def shapes(self, swap: SwapConfig | None) -> dict[str, Shape]:
        """Those of the inputs, to plan for."""
        batch_size = self.job.limits.batch_size if self.model.mode == "train" or self.job.find_step else None
        given, is_strict = swap.shapes if swap else {}, self.on_host is None
        return reading.largest_shapes(self.step, self.seen, given, self.model.features, batch_size, is_strict)

    def read(self, swap: SwapConfig | None, fixed: Collection[str] = ()) -> tuple[Read, list[Finding]]:
        """Prepares and reads the step. Raises ConfigError for what the user can put right."""
        cards, key = self.preparation.cards, frozenset(self.truths.items())
        known = {name: shape for name, shape in self.shapes(swap).items() if name not in fixed}
        limits, unmatched = self.job.limits.checked_against(self.step, self.preparation.names)
        if key not in self.prepared:
            self.prepared[key] = self.preparation.for_a_plan(self.step, self.truths, self.is_aside)
        step = self.prepared[key]
        if not (swap and swap.enabled and cards):  # Only proportions matter then, so an open size counts as 1.
            ones = {
                n: tuple(size or 1 for size in s.as_list())
                for n, s in reading.inputs_of(self.step).items()
                if s.rank is not None
            }
            with contextlib.suppress(ConfigError):  # Such as for a convolution that is wider than 1.
                return reading.read(step, ones | known, cards, None, limits), []
            return reading.read(step, {}, cards, None, limits), []
        try:
            read = reading.read(step, known, cards, swap, limits, self.is_hopeful)
        except ConfigError as error:
            if self.seen and known == self.seen:  # The batch itself is at fault, and a program may catch stock's error.
                raise tf.errors.InvalidArgumentError(None, None, error.finding.message) from None
            raise
        if stuck := _cannot_stream(read.reading.program, self.on_host or frozenset()):
            read = reading.read(self.preparation.on_host(step, stuck), known, cards, swap, limits, self.is_hopeful)
        reading.require_input_shapes(self.step, read.context, self.shapes(swap), self.model.features)
        reading.require_in_sight(self.step, read.context)
        read = read.with_copying(self.copying)
        counted = {name: int(self.growth * elements) for name, elements in self.measured.items()}
        read = read.measuring(counted, self.is_hopeful, self.preparation.draws_scope)
        if self.model.mode != "train":
            return read, reading.doubts(read)
        reading.require_matches(self.step, read.context, swap)
        return read, [*reading.doubts(read), *unmatched]

    def forms(self, stock: Read, swap: SwapConfig) -> Forms:
        return Forms(stock, swap.recompute, lambda: self._with_fixed_shapes(swap))

    def _with_fixed_shapes(self, swap: SwapConfig) -> Read | None:
        """Only a batch that is fed shows its shape. A declared step's will be, and then gets a plan of its own."""
        known, nodes = self.shapes(swap) if self.on_host is None else self.seen, self.step.nodes
        names = [name for name, shape in reading.inputs_of(self.step).items() if not shape.is_fully_defined()]
        fixed = {
            n: known[n] for n in names if n in known and nodes[producer(n)].op in ("Placeholder", "IteratorGetNext")
        }
        if not fixed:
            return None
        own = dataclasses.replace(self, step=reading.with_fixed_inputs(self.step, fixed), prepared={})
        return own.read(swap, fixed)[0]._replace(fixed=fixed)


@dataclass(eq=False)
class Plan:
    """What has been decided for a step.

    Attributes:
        sizes: The shapes of the inputs for which it is known to hold, as it does for any smaller ones.
        proven: None if the step runs as it is.
        growth: What this process's pinned pool has to do before the step first runs.
    """

    question: Question
    settings: Settings
    swap: SwapConfig | None
    read: Read
    hardware: Hardware
    decision: Decision
    proven: proof.Proven | None
    report: StepReport
    sizes: list[Mapping[str, Shape]]
    growth: Growth | None

    @functools.cached_property
    def host_state(self) -> frozenset[str]:
        return self.decision.host_state(self.read.reading.program)

    @property
    def stock_bytes(self) -> int:
        return sum(device.unswapped_peak_bytes or 0 for device in self.report.value.devices)

    @functools.cached_property
    def peak_share(self) -> float:
        """Of the budget, on the fullest card."""
        devices = self.report.value.devices
        return max(((own.predicted_peak_bytes or 0) / (own.budget_bytes or 1) for own in devices), default=0)

    @functools.cached_property
    def constant_share(self) -> float:
        """Likewise."""
        budgets = self.hardware.budgets(self.swap)
        return max((self.read.program.constant_bytes(card) / own for card, own in budgets.items()), default=0)

    @functools.cached_property
    def draws_or_waits_for_ranks(self) -> bool:
        step = self.read.context.step
        return bool(seeded.counters_of(step)) or any(
            seeded.is_seeded(n) or is_collective(n.op) for n in step.nodes.values()
        )

    @functools.cached_property
    def step(self) -> Step:
        """What is to run."""
        question = self.question
        if self.proven:
            return self.proven.applied.step
        if self.read.stages:
            return self.read.context.step
        if self.decision.action == "left_alone" and not _has_compiled_work(question):
            return self.read.context.step if self.read.watch else question.prepared[frozenset(question.truths.items())]
        return question.preparation.without_a_plan(question.step)


def make_plan(question: Question) -> Plan:
    for tell in PROCESS.before_planning if question.serves_a_model else ():
        tell(question)
    settings, model, session = question.job.settings, question.model, question.session
    placement_config = settings.placement or PlacementConfig()
    report = StepReport(model.mode, question.report_dir, placement_config.on_fallback, question.is_aside)
    with report.recording_failure(), collector_paused():
        started, cards = time.perf_counter(), question.preparation.cards
        if not cards:
            card_checks.require_a_card(placement_config, session.config if session else None)
            report.set(findings=journal.new_report().findings)
        swap = settings.swap_for(cards)
        read, findings = question.read(swap)
        program = read.reading.program
        placement, faults = work.weigh(read.context.step, program, cards)
        report.set(placement=placement)
        report.judge([*faults, *(slice_findings(model.lowering, cards) if cards else ())])

        used = planning.used_cards(program)
        hosts = functools.cache(lambda: question.hosts(swap, used))
        choice = _choose(question, read, swap, hosts)
        read, program, hardware, decision = choice.form, choice.form.program, choice.hardware, choice.outcome
        if isinstance(decision, NoRoomError):
            assert swap is not None
            if question.measured and question.growth > 1:
                return make_plan(dataclasses.replace(question, growth=1))
            is_wider = question.margin_share > MARGIN_SHARE or machine.used_margin_share(hardware.cards, swap)
            if is_wider and not question.has_usual_margin:
                return make_plan(dataclasses.replace(question, has_usual_margin=True))
            if _may_hope(question, read, hardware, swap):
                return make_plan(dataclasses.replace(question, is_hopeful=True))
            refused = does_not_fit.Refused(decision, program, hardware, swap, question.on_host)
            raise refused.error_for_a_run(model, settings.limits) from None
        if (
            decision.fitted
            and session
            and not session.target
            and (copying := machine.copying_ops(read, hardware, session))
        ):
            return make_plan(dataclasses.replace(question, copying=question.copying | copying))
        devices = accounts.devices_of(accounts.Outline.of(read), decision, hardware, swap, model.dimensions())
        report.set(action=decision.action, devices=devices)
        proven = growth = None
        if decision.fitted:
            # The probes have used the pinned pool meanwhile.
            need, *_ = question.hosts(swap, used).require({number: decision.host_use(number) for number in used})
            growth = None if session and session.target else need.growth
            proven = proof.carry_out(read, decision.fitted)
            report.set(host_budget_bytes=hosts().budget_bytes)
        if decision.action not in ("disabled", "not_planned"):
            findings += [*_about_tables(program, decision), *_about_early_places(question, program, hardware, swap)]
            findings += [*ranks.on_another_ranks_card(cards, used), *_about_xla(question, read, bool(proven))]
        report.set(planning_seconds=time.perf_counter() - started)
    report.publish(findings)
    if not report.is_quiet:
        terminal.print_plan(journal.without_noted(report.value))
    read = read._replace(stages=read.stages[-1:], stock=None)  # Each is a copy of the step, and has been reported.
    return Plan(question, settings, swap, read, hardware, decision, proven, report, [question.shapes(swap)], growth)


def _choose(question: Question, stock: Read, swap: SwapConfig | None, hosts: Callable[[], Hosts]) -> Choice[Read]:
    hardware_for = machine.for_a_step(question, stock, swap, hosts)
    hardware, on_host, session = hardware_for(stock), question.on_host, question.session
    if not (swap and swap.enabled and hardware.cards):
        return Choice(stock, hardware, Decision("disabled" if swap and hardware.cards else "not_planned"))

    def among(forms: Offered[Read]) -> Choice[Read]:
        return choosing.choose(forms, hardware_for, swap, on_host)

    budgets, wants_xla, forms = hardware.budgets(swap), _wants_xla(question), question.forms(stock, swap)
    if not question.may_copy or (wants_xla and not on_host and fit.fits_in_any_order(stock.program, budgets)):
        return among(Listed([stock]))
    if not (wants_xla and session and not session.target):
        return among(forms)
    forms = forms.fixed or forms  # XLA compiles for one shape at a time.
    if isinstance((plain := among(forms)).outcome, NoRoomError):
        return plain
    scratch_of = xla_buffers.scratch_sizes(question.preparation.cards, session)
    compiled = forms.compiled(plain.form, min(budgets.values()), scratch_of)
    return own if compiled and isinstance((own := among(Listed([compiled]))).outcome, Decision) else plain


def _may_hope(question: Question, read: Read, hardware: Hardware, swap: SwapConfig) -> bool:
    """Stock may fit if the data keeps a size well below its bound. On a whole card, trying can pass no budget."""
    budgets, nodes = hardware.budgets(swap), read.context.step.nodes.values()
    is_whole = all(budgets[n] >= card.limit_bytes - card.taken_bytes for n, card in hardware.cards.items())
    follows_the_data = read.watch or any(node.op in BY_THE_DATA and _is_open(question.step, node) for node in nodes)
    return bool(is_whole and follows_the_data and not question.is_hopeful)


def _is_open(step: Step, node: Node) -> bool:
    op = step.source_op(node.name)
    return op is None or not op.outputs[0].shape.is_fully_defined()


def _cannot_stream(program: Program, on_host: frozenset[str]) -> set[str]:
    streamed = (
        {program.tensors[piece.key].name for piece in state.movable_state(program) if piece.kind == "variable"}
        if on_host
        else set()
    )
    return {producer(own.name) for own in program.tensors if own.role == "variable" and own.name in on_host - streamed}


def _has_compiled_work(question: Question) -> bool:
    return question.is_compiled or bool(optimize.compiled_functions(question.step.nodes, question.step.library))


def _about_tables(program: Program, decision: Decision) -> list[Finding]:
    sizes = decision.fitted.too_large if decision.fitted else ()
    variables = [own for own in program.tensors if own.role == "variable" and math.prod(own.shape) in sizes]
    variables.sort(key=lambda own: -own.bytes)
    message = "The card has no room for the arithmetic on a variable of shape {}, so the host does it, which is slower."
    fix = "A larger card or budget keeps it on the card."
    return [Finding("update_on_host", "warning", message.format(list(own.shape)), fix) for own in variables[:1]]


def _about_early_places(
    question: Question, program: Program, hardware: Hardware, swap: SwapConfig | None
) -> list[Finding]:
    if not question.on_host or question.job.find_step or question.model.mode != "train":
        return []
    if any(
        planning.stock_bytes(program, card) > _FITS_WELL * budget for card, budget in hardware.budgets(swap).items()
    ):
        return []
    message = "Some variables were made on the host, and it turns out that the step would fit with all on the card."
    fix = f"For speed, keep them there: {gin_flag('SwapConfig.offload_state', False)}"
    return [Finding("needless_streaming", "warning", message, fix)]


def _about_xla(question: Question, read: Read, has_plan: bool) -> list[Finding]:
    if not _wants_xla(question) or any(node.op == COMPILED_CALL for node in read.context.step.running.values()):
        return []
    return [_NO_XLA if has_plan or read.stages else _XLA_STAYS]


def _wants_xla(question: Question) -> bool:
    step, config = question.step, question.preparation.config
    bodies = optimize.compiled_functions(step.nodes, step.library)
    return bool(
        question.is_compiled
        or any(step.holds(Node.of(node), is_product) for body in bodies for node in body.node_def)
        or any(node.attrs["_XlaCompile"].b for node in step.nodes.values())
        or config.graph_options.optimizer_options.global_jit_level > tf.OptimizerOptions.DEFAULT
        or re.search(r"--tf_xla_auto_jit=(?!-1\b|0\b)", os.environ.get("TF_XLA_FLAGS", ""))
    )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many small objects, and each collection would walk all of TensorFlow's graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
