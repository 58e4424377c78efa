"""The benchmark's hold on one of its processes, and the turns in which they have the card to themselves."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from mtflms.launcher.software_cards import SoftwareCards

_ROOT = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.02
_LOG_END_BYTES = 100_000  # Of each end of a log: running out of memory prints megabytes.
_LONGEST_ANSWER_BYTES = 1 << 24


class RunFailedError(Exception):
    """Its message is what the row says."""


async def until(is_so: Callable[[], object]) -> None:
    while not is_so():
        await asyncio.sleep(_POLL_SECONDS)


class Child:
    """A process of card_worker.py. Once it has failed, it is ended, and every request raises RunFailedError."""

    def __init__(self, log: Path) -> None:
        self.failure = ""
        self._log = log
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, cards: SoftwareCards, **variables: str) -> int:
        """Returns its pid."""
        environment = {"TF_CPP_MIN_LOG_LEVEL": "1", "NO_GCE_CHECK": "true", **os.environ, "PYTHONHASHSEED": "0"}
        with self._log.open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-m", "benchmarks.card_worker", json.dumps(dataclasses.astuple(cards))),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=_ROOT,
                env=environment | variables,
                limit=_LONGEST_ANSWER_BYTES,
            )
        return self._process.pid

    async def ask(self, limit_seconds: float, task: str, *arguments: object) -> Any:
        """Calls a method of card_tasks.Tasks."""
        if not self.failure:
            self._process.stdin.write(json.dumps([task, *arguments]).encode() + b"\n")
            try:
                answer = await asyncio.wait_for(self._answer(), limit_seconds)
            except asyncio.TimeoutError:
                answer = {"failure": f"no answer in {limit_seconds:.0f} s"}
            if "result" in answer:
                return answer["result"]
            self.failure = answer["failure"]
            self.kill()
        raise RunFailedError(self.failure)

    async def _answer(self) -> dict[str, Any]:
        if (line := await self._process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        status = await self._process.wait()
        return {"failure": f"crashed with {f'signal {-status}' if status < 0 else f'status {status}'}"}

    def kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def end(self, limit_seconds: float) -> None:
        """Waits until its memory is free. A process that is stuck in the driver is not waited for any longer."""
        self.kill()
        if self._process:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._process.wait(), limit_seconds)

    def log(self) -> str:
        data = self._log.read_bytes() if self._log.exists() else b""
        if len(data) > 2 * _LOG_END_BYTES:
            data = data[:_LOG_END_BYTES] + b"\n[...]\n" + data[-_LOG_END_BYTES:]
        return data.decode(errors="replace")


class Turns:
    """A lock that goes to the lowest rank that waits for it."""

    def __init__(self) -> None:
        self._waiting: set[int] = set()
        self._holder: int | None = None
        self._lapses_at = 0.0

    @contextlib.asynccontextmanager
    async def take(self, rank: int, lapse_seconds: float = float("inf")) -> AsyncIterator[None]:
        """After `lapse_seconds` the block goes on, but the next in line no longer waits for it."""
        self._waiting.add(rank)
        try:
            await asyncio.sleep(_POLL_SECONDS)  # Or one that asks again at once would never let a lower rank in.
            await until(lambda: time.monotonic() >= self._lapses_at and rank == min(self._waiting))
        finally:
            self._waiting.remove(rank)
        self._holder, self._lapses_at = rank, time.monotonic() + lapse_seconds
        try:
            yield
        finally:
            if self._holder == rank:
                self._holder, self._lapses_at = None, 0.0
