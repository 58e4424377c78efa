"""Builds a command's graph with the settings that are asked for, each time in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mtflms.errors import ConfigError
from mtflms.tune import forks
from mtflms.tune.capture import Built, Capture, Sizes
from mtflms.tune.command import Command, Facts, Knobs, Setting
from mtflms.tune.interception import Interception, Runner
from mtflms.tune.machine import Machine

# Large enough that few models have one in a dimension, and small enough for any model's longest sequence.
_PRIMES = (53, 59, 61, 67, 71, 73, 79, 83, 89, 97, 101, 103, 107, 109, 113, 127)


class Workbench:
    """`folder` is scratch space. With `verbose`, the command's own output shows."""

    def __init__(self, command: Command, machine: Machine, runner: Runner, folder: Path, verbose: bool = False) -> None:
        self._machine = machine
        self._command, self._runner, self._folder, self._verbose = command, runner, folder, verbose
        self._numbers = itertools.count()
        self._primes = list(_PRIMES)
        self._facts: dict[Setting, Facts] = {}

    @property
    def knobs(self) -> Knobs:
        return self._command.knobs or self.facts(Setting()).knobs

    def facts(self, setting: Setting) -> Facts:
        """Fills in what the setting leaves to the command, without building the model."""
        if setting not in self._facts:
            with self._running(setting, lambda run: functools.partial(run.facts, self._machine)) as call:
                self._facts[setting] = call()
            _require_applied(setting, self._facts[setting].setting)
        return self._facts[setting]

    def build(self, setting: Setting) -> Capture:
        with self._built(setting) as ask:
            capture = ask("read")
        _require_applied(setting, capture.setting)
        return capture

    @contextlib.contextmanager
    def resizable(self, like: Setting, vary_lengths: bool) -> Iterator[Callable[[Setting], Capture]]:
        """Builds once, and yields a function that reads any setting with the same mesh. See Note [Marked sizes].

        Either all of them have several microbatches, or none has.
        """
        while len(self._primes) >= len(wanted := _varied(like, vary_lengths)):
            primes = self._primes[: len(wanted)]
            with self._built(_marked(like, primes)) as ask:
                if taken := [prime for prime in primes if ask("uses", prime)]:
                    self._primes = [prime for prime in self._primes if prime not in taken]
                    continue

                def read(setting: Setting, primes: Sequence[int] = primes) -> Capture:
                    sizes: Sizes = dict(zip(primes, _varied(setting, vary_lengths), strict=True))
                    return dataclasses.replace(ask("read", sizes), setting=setting)

                yield read
                return
        raise ConfigError("The model's dimensions change with its batch or length.", "Try each with `mtflms plan`.")

    def step_seconds(self, setting: Setting, gin_flags: Sequence[str]) -> float:
        """Really trains, on this machine's cards. `gin_flags` are mtflms' own."""
        with self._running(setting, lambda run: run.step_seconds, gin_flags) as call:
            return call()

    def _built(self, setting: Setting) -> contextlib.AbstractContextManager[Callable[..., Any]]:
        def start(run: Interception) -> Callable[..., Any]:
            built = run.build(self._machine, Built)
            return lambda method, *args: getattr(built, method)(*args)

        return self._running(setting, start)

    @contextlib.contextmanager
    def _running(
        self, setting: Setting, start: Callable[[Interception], Callable[..., Any]], gin_flags: Sequence[str] = ()
    ) -> Iterator[Callable[..., Any]]:
        own = self._command.args
        args = (*own, *gin_flags) if self._command.kind == "t5" else (*gin_flags, *own)
        flags = self.knobs.flags(setting) if setting != Setting() else []
        command = dataclasses.replace(self._command, args=(*args, *flags))
        folder = self._folder / f"run-{next(self._numbers)}"
        folder.mkdir()
        log = None if self._verbose else folder / "output.log"
        try:
            with forks.serving(lambda: start(Interception(command, self._runner, folder / "dirs")), log) as call:
                yield call
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _varied(setting: Setting, vary_lengths: bool) -> list[int]:
    """The sequences that a replica takes at once, how often if more than once, and the lengths."""
    assert setting.batch
    counts = [setting.microbatch or setting.batch] + [setting.microbatches] * (setting.microbatches > 1)
    return counts + [length for _, length in setting.lengths or () if vary_lengths]


def _marked(like: Setting, primes: Sequence[int]) -> Setting:
    rest = list(primes)
    at_once, times = rest.pop(0), rest.pop(0) if like.microbatches > 1 else 1
    lengths = tuple(zip(dict(like.lengths or ()), rest, strict=True)) if rest else like.lengths
    microbatch = like.microbatch and at_once
    return dataclasses.replace(like, batch=like.replicas * at_once * times, microbatch=microbatch, lengths=lengths)


def _require_applied(asked: Setting, found: Setting) -> None:
    for name in ("batch", "lengths", "microbatch", "mesh"):
        if getattr(asked, name) not in (None, getattr(found, name)):
            raise ConfigError(
                f"The command was given the {name} {getattr(asked, name)}, and trains with {getattr(found, name)}.",
                "mtflms sets it through `utils.run`, which --use_model_api bypasses. Use the command's own flags.",
            )
