"""Starts an Estimator's training again when its card has run out of room, from a checkpoint and its place in the input.

It is for what no new plan in the same session can mend: a step that has failed half way, or variables that have to
move. MonitoredSession runs no `end` hook after an error, so a half-updated step is never saved.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from mtflms import patches
from mtflms.errors import DoesNotFitError
from mtflms.findings import Finding, gin_flag
from mtflms.graph.capture.fetches import inputs_of
from mtflms.graph.nodes import reached_from
from mtflms.graph.op_types import BATCH_SOURCES, written_inputs
from mtflms.patches import Stock
from mtflms.planner.search import MARGIN_SHARE
from mtflms.report.model import Report
from mtflms.runtime import failures, journal
from mtflms.runtime.job import Job
from mtflms.runtime.process import PROCESS
from mtflms.units import size_to_paste

if TYPE_CHECKING:
    from mtflms.runtime.plan import Plan

_WIDER_MARGINS = (0.18, 0.33, 0.5)
# The error's class says nothing: a full disk raises that of a full card, and a receive or a library raises others.
_CARD_FULL = re.compile(
    r"by allocator (GPU_\d|gpu_async)|OOM when allocating (a constant|tensor of shape)|failed to allocate memory"
    r"|Dst tensor is not initialized|unable to allocate output tensor|Out of memory while trying to allocate"
    r"|Failed to allocate (request for|scratch|the requested memory)|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED"
    r"|CUDA_ERROR_OUT_OF_MEMORY",
    re.IGNORECASE,
)
_HOST_FULL = re.compile(r"by allocator (cpu|mklcpu|\w+_host_bfc)|pinned host memory")


def budget_to_try(report: Report) -> str:
    """The flag for a run that has found less room than its budget."""
    budget_bytes = min(device.budget_bytes for device in report.devices if device.budget_bytes)
    return gin_flag("SwapConfig.budget", size_to_paste(0.8 * budget_bytes))


def is_card_full(error: tf.errors.OpError) -> bool:
    return bool(_CARD_FULL.search(error.message)) and not _HOST_FULL.search(error.message)


def advise(error: tf.errors.OpError, job: Job, plan: Plan) -> None:
    """If a card is full, the error gains the budget to try. It keeps its type, for programs that catch it."""
    report = plan.report
    if not (plan.swap and plan.swap.enabled and plan.hardware.cards and is_card_full(error)):
        return
    fix, message = budget_to_try(report.value), "The card had less room than the plan's budget."
    finding = Finding("device_oom", "fatal", message, fix)
    report.set(findings=(finding, *report.value.findings))
    report.publish()
    error._message += f"\nmtflms: {message} Try {fix}"
    error.mtflms_failure = (job, finding)


def install() -> None:
    patches.ESTIMATOR_TRAIN_MODEL.add(_train_until_it_fits)


def _train_until_it_fits(stock: Stock, estimator: tf.estimator.Estimator, *args: Any, **kwargs: Any) -> object:
    """Only a failure of a wrapped model's own training is caught, so other Estimators train as before."""
    attempts = _Attempts(estimator.model_dir)
    with PROCESS.with_training_hook(lambda spec, batch_size: attempts), patches.SAVER_SAVE.added(attempts.saving):
        while True:
            try:
                return stock(estimator, *args, **kwargs)
            except tf.errors.OpError as error:  # Nothing may keep it, and with it the failed session's memory.
                if not hasattr(error, "mtflms_failure"):
                    raise
                job, finding = error.mtflms_failure
                if not job.is_wrapped or job is not attempts.job:
                    raise
            except DoesNotFitError as error:
                if not attempts.is_whole:
                    raise
                finding = error.finding
            finally:
                attempts.let_go_of_the_session()
            attempts.prepare_another(finding)


@dataclasses.dataclass
class _Place:
    """How far a training has come: its steps, and the batches that each op has taken."""

    steps: int = 0
    batches: Counter[str] = dataclasses.field(default_factory=Counter)


class _Attempts(tf.train.SessionRunHook):
    """Those of one call of `train`. Nothing of them outlasts it, so the next one has the whole card again."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self.job: Job | None = None
        self.is_whole = False  # Whether this attempt has been stopped between two steps.
        self._margin_share, self._saved, self._started = MARGIN_SHARE, _Place(), 0
        self._save: Callable[[], object] = lambda: None

    def begin(self) -> None:
        job = self.job = Job.of(tf.get_default_graph())
        job.margin_share, job.steps_run, job.batches = self._margin_share, 0, Counter(self._saved.batches)
        job.before_refusing = self._save_as_it_is if job.is_wrapped else None
        self.is_whole, self._started, self._save = False, self._saved.steps, lambda: None

    def after_create_session(self, session: tf.Session, coord: object) -> None:
        """An input pipeline that is in the checkpoint has its place already."""
        if not (self.job and self._saved.batches):
            return
        if all(op.type != "DeserializeIterator" for op in session.graph.get_operations()):
            for name, count in self._saved.batches.items():
                _skip(session, name, count)
        self.job.batches = Counter(self._saved.batches)

    def saving(self, stock: Stock, hook: tf.train.CheckpointSaverHook, session: tf.Session, step: int) -> object:
        should_stop = stock(hook, session, step)
        # A hook may save elsewhere, or only the input pipeline. A new start reads neither.
        is_read = (
            Path(tf.train.latest_checkpoint(self._model_dir) or "").resolve()
            == Path(f"{hook._save_path}-{step}").resolve()
        )
        if self.job and is_read and Job.is_on(session.graph) and Job.of(session.graph) is self.job:
            self._saved = _Place(self._started + self.job.steps_run, Counter(self.job.batches))
            self._save = lambda: hook._save(session, session.run(hook._global_step_tensor))
        return should_stop

    def let_go_of_the_session(self) -> None:
        self._save = lambda: None

    def _save_as_it_is(self) -> None:
        if self.job and self._started + self.job.steps_run > self._saved.steps:
            self._save()
        self.is_whole = True

    def prepare_another(self, finding: Finding) -> None:
        assert self.job is not None
        job, reached = self.job, self._started + self.job.steps_run
        self.job = None
        wider = next((share for share in _WIDER_MARGINS if share > self._margin_share), None)
        if not (self.is_whole and self._saved.steps > self._started):
            if wider is None:
                raise self._giving_up(job, finding) from None
            self._margin_share = wider
        self.is_whole = False
        message = (
            f"The card ran out of room after {reached} steps of this training. It goes on from a checkpoint, with the "
            f"batches that it would have had, and {self._margin_share:.0%} of the budget left free. "
            f"Steps taken again: {reached - self._saved.steps}."
        )
        journal.note(Finding("oom_recovered", "warning", message))

    def _giving_up(self, job: Job, finding: Finding) -> DoesNotFitError:
        error = DoesNotFitError(
            f"The card ran out of memory even with {self._margin_share:.0%} of the budget left free. "
            "Something else fills it.",
            f"See what holds the card with `mtflms doctor`. {finding.fix}",
            code="device_oom",
        )
        failures.publish(error, job.report_dir, "train")
        return error


def _skip(session: tf.Session, name: str, count: int) -> None:
    op = next((own for own in session.graph.get_operations() if own.name == name), None)
    is_apart = op is not None and op.type.startswith(BATCH_SOURCES) and op._get_control_flow_context() is None
    if is_apart and not any(written_inputs(own.type) for own in reached_from(filter(None, [op]), inputs_of)):
        with contextlib.suppress(tf.errors.OpError):  # Such as of an iterator that a hook starts, or chooses by a feed.
            for _ in range(count):
                session.run(op)
            return
    message = f"The batches of {name} cannot be skipped apart from the step, so they start again after all."
    journal.note(Finding("oom_recovered", "warning", message))
