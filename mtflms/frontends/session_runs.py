"""Captures each kind of run that a Session is asked for, and hands it to the Runner, or runs it with no plan."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.devices import allocators, cards, options, pinned_pool
from mtflms.devices.cards import Session
from mtflms.errors import ConfigError, DoesNotFitError
from mtflms.findings import Finding
from mtflms.frontends import strategies
from mtflms.frontends.mesh.masters import Masters
from mtflms.frontends.partial_runs import PartialRun
from mtflms.graph.capture.fetches import Fetches
from mtflms.graph.capture.session_graph import SessionGraph, feed_name
from mtflms.graph.kernels import holds_state
from mtflms.graph.nodes import Node, needed_by, producer
from mtflms.graph.op_types import ASSIGNS, BATCH_SOURCES, is_pure
from mtflms.graph.passes import checkpoints
from mtflms.graph.step import Step
from mtflms.graph.variables import bytes_of, written_by
from mtflms.pipeline import planning, reading
from mtflms.pipeline.prepare import Beside, Preparation
from mtflms.planner.search import MARGIN_SHARE
from mtflms.planner.state import LEAST_BYTES
from mtflms.runtime import journal, recovery
from mtflms.runtime.early_places import EarlyPlaces, budget_of
from mtflms.runtime.job import Job
from mtflms.runtime.looked_up import Lookups
from mtflms.runtime.own_session import Fed, Graft, OwnSession, run_plainly
from mtflms.runtime.plan import Plan, Question, collector_paused, make_plan
from mtflms.runtime.runner import Run, Runner, StockRun


def declare(job: Job, session: Session | None) -> Plan:
    """Plans the Job's own step, unless it has a plan that suits `session`. With None, no card is opened."""
    assert job.find_step is not None
    swap = job.settings.swap_for([])
    found = cards.open_cards(*session) if session else cards.unopened_cards((swap and swap._fixed_budget_bytes()) or 0)
    config = session.config if session else options.default_config()
    if job.declared:
        was = job.declared.question.preparation
        is_alike = was.config.graph_options == config.graph_options and {*was.names} <= {card.name for card in found}
        if is_alike or not found:
            return job.declared
    with collector_paused():
        graph, targets, results = job.find_step()
        if swap and swap.enabled:
            strategies.refuse(graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES))
        step = job.copy_of(graph, found).capture(targets, results, None, with_extras=True)
    job.declared = None
    question = Question(
        job, step, Preparation(found, config, job.draws_scope, not (session and session.target)), session, on_host=None
    )
    job.declared = job.latest = make_plan(question)
    return job.declared


@dataclass(eq=False)
class _Kind:
    """One kind of run.

    Attributes:
        pulled: A batch that is taken first, and then fed, since only the batch shows its size.
        has_a_way_out: Whether it runs with no plan if it is refused one.
    """

    run: Run
    pulled: Sequence[tf.Tensor]
    is_step: bool
    unplanned: Graft | None = None
    has_a_way_out: bool = False

    @functools.cached_property
    def restores(self) -> list[checkpoints.Restore]:
        return checkpoints.restores_of(self.run.step)

    @functools.cached_property
    def trains(self) -> bool:
        return self.is_step and self.run.step.mode == "train"

    @functools.cached_property
    def takes(self) -> list[str]:
        """The ops of a training step that take a batch, or call a function that does."""
        step = self.run.step
        if not self.trains:
            return []
        inside = (
            name for name, node in step.running.items() if step.holds(node, lambda op: op.startswith(BATCH_SOURCES))
        )
        return list(dict.fromkeys([*inside, *(tensor.op.name for tensor in self.pulled)]))


def _updates(step: Step, on_host: Collection[str]) -> bool:
    """Whether it changes a variable on the host in place, as a run does that only applies accumulated gradients."""
    writers = (node for node in step.nodes.values() if on_host and node.op not in ASSIGNS)
    return any(variable.output() in on_host for variable in written_by(step.nodes, writers))


def _install(own: OwnSession, job: Job, preparation: Preparation, step: Step) -> Graft:
    swap = job.settings.swap_for(preparation.cards)
    budget_bytes = min((planning.budget_bytes(card, swap) for card in preparation.cards), default=0)
    return own.install(step, spare_bytes=MARGIN_SHARE / 2 * budget_bytes)


class SessionRuns:
    """With no `own`, the session is stock's: its steps are still checked and reported, but none can have a plan."""

    def __init__(self, job: Job, graph: tf.Graph, session: Session, own: OwnSession | None) -> None:
        self._job, self._graph, self._session, self.own = job, graph, session, own
        self._kinds: dict[tuple[object, ...], _Kind] = {}
        self._lock = threading.RLock()
        self._has_trained, self._have_values = False, frozenset[str]()
        self._lookups = Lookups(own) if own and not session.target else None  # Other workers share a cluster's.
        self.partial: dict[str, PartialRun] = {}
        # The session's variables are where this plan wants them, whatever is planned for the graph later.
        self._declared = job.declared
        self._places, self._is_on_host = EarlyPlaces(), dict[str, bool]()
        self._is_ignored = bool(job.declared and job.declared.hardware.cards and not self._preparation.cards)
        if job.declared and not self._is_ignored:
            _ = self._runner  # The peaks of initializing and restoring count too.

    @functools.cached_property
    def _preparation(self) -> Preparation:
        target, config = self._session
        return Preparation(cards.open_cards(target, config), config, self._job.draws_scope, not target)

    @functools.cached_property
    def _copy(self) -> SessionGraph:
        return self._job.copy_of(self._graph, self._preparation.cards)

    @functools.cached_property
    def _masters(self) -> Masters:
        """Those that this session does without. In a cluster that is none, since other sessions look for them."""
        has_plan = self.own and self._declared and self._declared.proven and not self._session.target
        return Masters(self._copy, self._job.model.lowering if has_plan and self._job.model.masters else None)

    @functools.cached_property
    def _runner(self) -> Runner:
        install = functools.partial(_install, self.own, self._job, self._preparation) if self.own else None
        return Runner(self._job, self._preparation, self._session, install, self._declared)

    def run(
        self,
        session: tf.Session,
        targets: Sequence[tf.Operation],
        results: Sequence[tf.Tensor],
        fed: Fed,
        options: tf.RunOptions | None,
        metadata: tf.RunMetadata | None,
    ) -> list[np.ndarray]:
        is_wanted = (self._job.settings.swaps or self._job.find_step is not None) and not self._is_ignored
        if not (is_wanted or self.own):
            return run_plainly(session, targets, results, fed, options, metadata)
        kind = self._kind_of(targets, results, [tensor for tensor, _ in fed], is_wanted)
        if kind.pulled:
            pull = self._kind_of([], kind.pulled, [tensor for tensor, _ in fed], is_wanted)
            batch = self._run(pull, fed, functools.partial(run_plainly, session, [], kind.pulled, fed), options, None)
            fed = [*fed, *zip(kind.pulled, map(np.asarray, batch), strict=True)]
        stock = functools.partial(run_plainly, session, targets, results, fed)
        with self._lookups.apart(kind.run.step, kind.trains) if self._lookups else contextlib.nullcontext():
            found = self._run(kind, fed, stock, options, metadata)
        self._job.batches.update(kind.takes)
        return found

    def _run(
        self, kind: _Kind, fed: Fed, stock: StockRun, options: tf.RunOptions | None, metadata: tf.RunMetadata | None
    ) -> list[np.ndarray]:
        values = {feed_name(tensor): value for tensor, value in fed}
        if kind.is_step:
            if not self._has_trained and kind.trains:
                self._has_trained = True
                self._forget_kinds_with_masters()
            try:
                return self._runner.run(kind.run, values, None if self.own else stock, options, metadata)
            except (ConfigError, DoesNotFitError) as error:  # Nothing has run yet.
                if not kind.has_a_way_out:
                    raise
                message = "A run that only updates variables has no plan, so the host computes it, which is slower."
                journal.note(Finding("update_on_host", "warning", message, error.finding.fix))
            with self._lock:  # With no plan, an update may come to wait for any other, so none that is not asked stays.
                kind.unplanned, kind.is_step = self._unplanned(kind.run.step.without_extras()), False
        if kind.unplanned:
            checkpoints.require_what_is_restored(kind.restores, values)
        try:
            return (
                kind.unplanned.run(kind.run.step, values, options, metadata)
                if kind.unplanned
                else stock(options, metadata)
            )
        except tf.errors.OpError as error:
            if self._declared:
                recovery.advise(error, self._job, self._declared)
            raise

    def _kind_of(
        self, targets: Sequence[tf.Operation], results: Sequence[tf.Tensor], feeds: Sequence[tf.Tensor], is_wanted: bool
    ) -> _Kind:
        key = (is_wanted, *(tuple(item.name for item in group) for group in (targets, results, feeds)))
        with self._lock:
            if key not in self._kinds:
                with collector_paused():
                    self._kinds[key] = self._examined(targets, results, feeds, is_wanted)
            return self._kinds[key]

    def _examined(
        self, targets: Sequence[tf.Operation], results: Sequence[tf.Tensor], feeds: Sequence[tf.Tensor], is_wanted: bool
    ) -> _Kind:
        run, declared = self._as_run(self._copy.capture(targets, results, feeds)), self._declared
        self._keep_masters_for(run.step)
        is_declared = declared is not None and run.step.is_a_form_of(declared.question.step)
        is_step = run.step.runs_a_model or _updates(run.step, run.on_host)
        if is_wanted and self._runner.has_a_plan_for(run):
            return _Kind(run, (), True, has_a_way_out=not (is_declared or is_step))
        needs_one = is_declared or bool(is_step and (self.own or not declared))
        may_plan = is_wanted and (needs_one or self._would_gain_by_a_plan(run.step))
        variables = self._graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        if may_plan and not strategies.stands_in_the_way(self._job, variables):
            pulled = self._open_batches(run.step)
            step = self._copy.capture(targets, results, [*feeds, *pulled], with_extras=True)
            return _Kind(self._as_run(step), pulled, True, has_a_way_out=not needs_one)
        return _Kind(run, (), False, self._unplanned(run.step))

    def _would_gain_by_a_plan(self, step: Step) -> bool:
        beside = self._beside(step) if self.own else None
        return beside is not None and self._preparation.would_gain_by_a_plan(step, beside)

    def _unplanned(self, step: Step) -> Graft | None:
        graft = self.own.install(self._without_a_plan(step)) if self.own else None
        for finding in graft.findings if graft else ():
            journal.note(finding)
        return graft

    def _keep_masters_for(self, step: Step) -> None:
        if fills := self._masters.give_up(step, step.runs_a_model, self._has_trained):
            assert self.own is not None
            self._forget_kinds_with_masters()
            filling = self._copy.capture(list(map(self._graph.get_operation_by_name, fills)), [], [])
            with contextlib.suppress(tf.errors.FailedPreconditionError):  # They have no values yet.
                self.own.install(self._without_a_plan(filling)).run(filling, {}, None, None)

    def _forget_kinds_with_masters(self) -> None:
        with self._lock:
            self._kinds = {key: kind for key, kind in self._kinds.items() if not self._masters.are_in(kind.run.step)}

    def _as_run(self, step: Step) -> Run:
        return Run(step, on_host=self._host_state(step))

    def _host_state(self, step: Step) -> frozenset[str]:
        """With no declared step, each variable gets its place when it is first used, as it does in stock."""
        if self._declared or not (self.own or cards.imagined()) or self._session.target:
            return self._declared.host_state if self._declared else frozenset()
        by_name, settings = {card.name: card for card in self._preparation.cards}, self._job.settings
        hosted = sum(self._is_on_host.values())
        for name, node in step.variables.items():
            if name in step.nodes and name not in self._is_on_host and (card := by_name.get(node.device)):
                if card.name not in self._places.taken:
                    self._places.taken[card.name] = cards.taken_bytes(card, self._session)
                size_bytes = bytes_of(node)
                self._is_on_host[name] = not self._places.has_room(card, size_bytes, settings)
                self._places.taken[card.name] += size_bytes * (size_bytes >= LEAST_BYTES and not self._is_on_host[name])
        if self.own and sum(self._is_on_host.values()) > hosted:
            for card in (own for own in by_name.values() if not hosted and self._places.taken[own.name]):
                allocators.claim(card, self._session, budget_of(card, settings) or 0)  # A plan is sure to come.
            sizes = [bytes_of(step.variables[name]) for name, own in self._is_on_host.items() if own]
            pinned_pool.make_room(sizes, self._session.config)
        return frozenset(f"{name}:0" for name, is_on_host in self._is_on_host.items() if is_on_host)

    def _without_a_plan(self, step: Step, is_partial: bool = False) -> Step:
        beside = self._beside(step)
        if beside:
            step = self._masters.left_out_of(checkpoints.in_pieces(step))
        prepared = self._preparation.without_a_plan(step, beside, is_partial)
        self._have_values |= {producer(node.inputs[0]) for node in step.nodes.values() if node.op in ASSIGNS}
        return prepared

    def _beside(self, step: Step) -> Beside | None:
        """A step that is not declared may come to need a plan, and its variables take up to half of the budget."""
        host_state = set(map(producer, self._host_state(step)))
        if self._declared and (fitted := self._declared.decision.fitted):
            rooms = {card: own.room.card_bytes for card, own in fitted.plan.cards.items()}
            free_bytes = min(room - fitted.plan.program.resident_bytes(card) for card, room in rooms.items())
            return Beside(host_state, min(rooms.values()), free_bytes, self._have_values)
        if self._declared and self._declared.decision.action == "left_alone":
            budgets, program = self._declared.hardware.budgets(self._declared.swap), self._declared.read.reading.program
            free_bytes = min((budget - program.resident_bytes(card) for card, budget in budgets.items()), default=0)
            if self._preparation.fits_as_it_is(step, free_bytes):
                return None
            return Beside(host_state, min(budgets.values(), default=0), free_bytes, self._have_values, 1 - MARGIN_SHARE)
        if self._declared or not (self._job.settings.swaps and self._preparation.cards):
            return None
        half = min(budget_of(card, self._job.settings) or card.limit_bytes for card in self._preparation.cards) // 2
        return Beside(host_state, half, half, self._have_values)

    def _open_batches(self, step: Step) -> list[tf.Tensor]:
        """Those that can be taken first. The step would again take one that it waits for, or do what that waits for."""

        def only_looks(node: Node) -> bool:
            return is_pure(node.op) or holds_state(node) or node.op.startswith(("IteratorFromString", "ReadVariable"))

        known = {} if self._declared and self._declared.read.fixed else reading.from_pipelines(step)
        awaited = {*step.targets, *(name for node in step.nodes.values() for name in node.after)}
        ops = (
            step.source_op(n)
            for n, node in step.nodes.items()
            if node.op.startswith(BATCH_SOURCES) and n not in awaited
            if all(only_looks(step.nodes[name]) for name in needed_by(step.nodes, node.before))
        )
        return [
            tensor
            for op in ops
            if op and op._get_control_flow_context() is None
            if any(not tensor.shape.is_fully_defined() and tensor.name not in known for tensor in op.outputs)
            if all(tensor.dtype != tf.variant and self._graph.is_feedable(tensor) for tensor in op.outputs)
            for tensor in op.outputs
        ]

    def set_up_partial_run(self, fetches: Fetches, feeds: Sequence[tf.Tensor]) -> str:
        assert self.own is not None
        with self._lock:
            step = self._copy.capture(fetches.targets, fetches.results, feeds)
            self._keep_masters_for(step)
            run = PartialRun(self.own, self._without_a_plan(step, is_partial=True))
        self.partial[run.handle] = run
        return run.handle
