"""Takes the runs of `make bench-card` through their stages side by side, within a deadline.

Nearly all of a run's time is spent on one core before its first step ends: building its graph, planning, and Grappler.
So each run has a process, and they do that at once. A run waits only for what it needs: memory on the card, the peak
that sets its size, and its turn to have the card to itself. Earlier runs get each of these first.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import card_runs, paired
from benchmarks.card_child import Child, RunFailedError, Turns, until
from benchmarks.card_results import DONE, Results, Row
from benchmarks.workloads import NAMED
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.units import MIB

_WARM_UP_STEPS, _COMPARED_STEPS = 2, 5
_CONTEXT_MIB = 800  # What the driver and cuBLAS take for each process, beside TensorFlow's pool.
_ENDING_SECONDS = 4
# Shares of the whole time: after which a stage counts as hung, or a step does, and for which a row adds rounds.
_STAGE_SHARE, _STEP_SHARE, _ROUNDS_SHARE = 0.6, 1 / 16, 1 / 24


class Schedule:
    def __init__(self, results: Results, cards: SoftwareCards, seconds: float, logs: Path) -> None:
        self._results, self._rows, self._cards, self._seconds = results, results.rows, cards, seconds
        runs = [row.run for row in results.rows]
        self._references = [card_runs.reference_of(index, runs) for index in range(len(runs))]
        self._sizers = [card_runs.sized_by(index, runs) for index in range(len(runs))]
        self._children = [Child(logs / str(index)) for index in range(len(runs))]
        self._checker, self._turns = Child(logs / "check"), Turns()
        self._warm: set[int] = set()
        self._ended: set[int] = set()
        self._started = time.monotonic()

    async def run(self) -> None:
        """Returns within the time given. Raises RunFailedError if there is no card that works."""
        tasks = [asyncio.create_task(self._see_through(index)) for index in range(len(self._rows))]
        try:
            await self._check()
            await until(lambda: all(task.done() for task in tasks) or self._seconds_left() <= 0)
        finally:
            for task in tasks:
                task.cancel()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    def _seconds_left(self) -> float:
        return self._started + self._seconds - _ENDING_SECONDS - time.monotonic()

    async def _check(self) -> None:
        try:
            await self._checker.start(self._cards, TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="dso_loader=1")
            limit_seconds = min(_STAGE_SHARE * self._seconds, self._seconds_left())
            self._results.card = await self._checker.ask(limit_seconds, "check")
        finally:
            self._results.log("the check of the card", self._checker.log())
            await self._checker.end(_ENDING_SECONDS / 2)
        self._say(f"TensorFlow runs kernels on {self._results.card['description']}")

    async def _see_through(self, index: int) -> None:
        row, child = self._rows[index], self._children[index]
        try:
            await self._prepare(index)
            await (self._time_costs(index) if row.run.how == "costs" else self._train(index))
            self._enter(row, DONE)
            await until(lambda: child.failure or self._ended.issuperset(self._contenders(index)))
        except RunFailedError as error:
            self._enter(row, f"failed in {row.state}: {error}")
        except asyncio.CancelledError:
            if row.state != DONE:
                self._enter(row, f"stopped in {row.state}")
            raise
        finally:
            await child.end(_ENDING_SECONDS / 2)
            self._ended.add(index)
            self._results.log(row.run, child.log())

    async def _prepare(self, index: int) -> None:
        """Builds the graph, and opens a card of the run's size."""
        row, child, sizer = self._rows[index], self._children[index], self._sizers[index]
        await until(lambda: len(self._busy_before(index)) < max(3, len(os.sched_getaffinity(0)) - 4))
        self._require(self._references[index])
        row.pid = await child.start(self._cards)
        await self._stage(index, "build", row.run.workload, row.run.how)
        with self._in_stage(row, "queue"):
            await until(lambda: self._results.card and (sizer is None or sizer in self._warm | self._ended))
            self._require(sizer)
            await until(lambda: self._has_room(index) or not self._busy_before(index))
            self._require(self._references[index])
            row.card_mib = self._size_mib(index)
            if not self._has_room(index):
                raise RunFailedError(
                    f"the card's {self._results.card['mib']:,} MiB do not hold this run beside the references that "
                    "are on it; give smaller sizes"
                )
        await self._stage(index, "open", row.card_mib)

    async def _train(self, index: int) -> None:
        row, reference = self._rows[index], self._references[index]
        if row.run.how in ("mtflms", "swap only"):  # Planning probes the card, but a slow planner keeps nobody from it.
            async with self._turns.take(index, _STEP_SHARE * self._seconds):
                row.plan = await self._stage(index, "plan", row.run.how == "mtflms")
        await self._stage(index, "initialize")
        with self._in_stage(row, "first step"):  # Grappler takes nearly all of it, so it needs no turn.
            row.losses.append((await self._children[index].ask(_STAGE_SHARE * self._seconds, "step"))["loss"])
        with self._in_stage(row, "warm-up"):
            async with self._turns.take(index):
                while len(row.losses) < _COMPARED_STEPS:
                    await self._step(index)
            self._warm.add(index)
            if reference is None:
                return
            await until(lambda: reference in self._warm | self._ended)
        self._require(reference)
        theirs = np.array(self._rows[reference].losses)
        row.loss_gap = float(np.max(np.abs(np.array(row.losses) / theirs - 1)))
        with self._in_stage(row, "rounds"):
            async with self._turns.take(index):
                await self._race(index, reference)

    async def _race(self, index: int, reference: int) -> None:
        """The two alternate strictly, so that each step follows one of the other process."""
        rounds, end = self._rows[index].rounds, time.monotonic() + _ROUNDS_SHARE * self._seconds
        while True:
            try:
                theirs = await self._step(reference)
            except RunFailedError as error:
                self._enter(self._rows[reference], f"failed in rounds: {error}")
                raise RunFailedError(f"{self._rows[reference].run} failed") from None
            rounds.append((await self._step(index), theirs))
            if slowdown := paired.slowdown(rounds):
                self._results.write()
                is_precise = len(rounds) >= paired.ENOUGH_ROUNDS and slowdown.is_within(paired.PRECISE_ENOUGH)
                if is_precise or time.monotonic() > end:
                    return

    async def _step(self, index: int) -> float:
        row, step = self._rows[index], await self._children[index].ask(_STEP_SHARE * self._seconds, "step")
        if len(row.losses) >= _WARM_UP_STEPS:
            row.seconds.append(step["seconds"])
        if len(row.losses) < _COMPARED_STEPS:
            row.losses.append(step["loss"])
        row.peak_bytes = max(row.peak_bytes or 0, step["peak_bytes"])
        return step["seconds"]

    async def _time_costs(self, index: int) -> None:
        row, limit_seconds = self._rows[index], _STEP_SHARE * self._seconds
        await self._stage(index, "read")
        async with self._turns.take(index, limit_seconds):
            timed = await self._stage(index, "time_costs")
        self._results.card_costs = self._results.card_costs or timed["card"]
        self._results.steps[row.run.workload] = timed["step"]

    def _contenders(self, index: int) -> list[int]:
        return [at for at, reference in enumerate(self._references) if reference == index]

    def _busy_before(self, index: int) -> list[int]:
        """Earlier runs that will end or go idle without this one. A reference that is warm only waits for others."""
        idle = {at for at in self._warm if self._references[at] is None and not self._is_leaving(at)}
        return [at for at in range(index) if at not in self._ended | idle]

    def _is_leaving(self, index: int) -> bool:
        return bool(self._children[index].failure) or self._ended.issuperset(self._contenders(index))

    def _require(self, index: int | None) -> None:
        if index is not None and index in self._ended and index not in self._warm:
            raise RunFailedError(f"{self._rows[index].run} failed")

    def _size_mib(self, index: int) -> int:
        """Until the peak that sets it is known, the most that it can be."""
        row, sizer = self._rows[index], self._sizers[index]
        if row.card_mib or sizer is None:
            return row.card_mib or row.run.card
        whole_mib = self._rows[sizer].peak_bytes / MIB if sizer in self._warm else self._size_mib(sizer)
        return math.ceil(whole_mib * (row.run.card if isinstance(row.run.card, Fraction) else 1))

    def _has_room(self, index: int) -> bool:
        """Earlier runs keep their room from the start, so that a later one that is ready sooner cannot take it."""
        return sum(map(self._taken_mib, set(range(index + 1)) - self._ended)) <= self._results.card["mib"]

    def _taken_mib(self, index: int) -> int:
        workload = NAMED.get(self._rows[index].run.workload)
        context_mib = 0 if self._results.card["emulated"] else _CONTEXT_MIB
        return self._size_mib(index) * (workload.cards if workload else 1) + context_mib

    async def _stage(self, index: int, task: str, *arguments: object) -> Any:
        with self._in_stage(self._rows[index], task):
            return await self._children[index].ask(_STAGE_SHARE * self._seconds, task, *arguments)

    @contextlib.contextmanager
    def _in_stage(self, row: Row, stage: str) -> Iterator[None]:
        self._enter(row, stage)
        start = time.monotonic()
        try:
            yield
        finally:
            row.stage_seconds[stage] = round(time.monotonic() - start, 2)

    def _enter(self, row: Row, state: str) -> None:
        row.state = state
        self._results.write()
        slowdown = paired.slowdown(row.rounds)
        emulated = ", emulated" if self._cards.sizes_bytes else ""
        self._say(f"{row.run}: {state}" + (f"; slowdown {slowdown}{emulated}" if slowdown else ""))

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._started:5.0f} s  {text}", flush=True)
