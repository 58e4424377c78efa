"""What every launcher does around a user's program: a quiet log, checked Gin, progress, and a report of a failure."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import sys
import tempfile
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from mtflms import doctor
from mtflms.compat import removed
from mtflms.config import PlacementConfig, SwapConfig
from mtflms.doctor import installed, sidecar
from mtflms.errors import ConfigError, DoesNotFitError, MtflmsError, PlacementError
from mtflms.files import report_folder
from mtflms.findings import Finding, gin_flag
from mtflms.gin_support import gin_checks, gin_loading
from mtflms.launcher import quiet
from mtflms.launcher.console import say
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.redaction import redacted, redacted_argv
from mtflms.report import terminal
from mtflms.report.model import Mode
from mtflms.runtime import failures, journal

LOG_NAME = "run.log"


class Launch:
    """One run of a launcher.

    Attributes:
        folder: `<model_dir>/mtflms`, or a temporary folder if the model_dir is remote, read-only or unknown.
        mode: Which report a failure goes into.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log_path = folder / LOG_NAME
        self.mode: Mode = "train"
        self._watcher = contextlib.ExitStack()
        self._has_logged_command = False

    def set_mode(self, mode: Mode) -> None:
        if mode != self.mode:
            self.mode = mode
            self._watch()

    def log(self, text: str) -> None:
        self._append(redacted(text))

    def log_command(self) -> None:
        """Logs the command line, once. Call it after `load_gin`: only the Gin files tell that a macro is a secret."""
        if not self._has_logged_command:
            self._has_logged_command = True
            self._append(f"mtflms: the command: {shlex.join(redacted_argv(sys.orig_argv))}\n")

    def _append(self, text: str) -> None:
        with contextlib.suppress(OSError), self.log_path.open("a", errors="backslashreplace") as log:
            log.write(text)

    def _watch(self) -> None:
        self._watcher.close()
        self._watcher.enter_context(sidecar.watch(self.folder, self.log_path, self.mode, sys.stderr.fileno()))


@contextlib.contextmanager
def launched(model_dir: str | None, verbose: bool) -> Iterator[Launch]:
    """Enter this before TensorFlow is imported. Whatever the block raises comes out as a plain MtflmsError."""
    launch = Launch(_writable_folder(model_dir))
    with quiet.logging_to(launch.log_path, verbose), launch._watcher:
        launch._watch()
        try:
            try:
                yield launch
            finally:
                launch.log_command()
            _log_verdict(launch)
        except MtflmsError as error:
            raise _recorded(without_gin_trail(error), launch) from None
        except Exception as error:
            raise _explained(error, launch) from None


def _log_verdict(launch: Launch) -> None:
    """The terminal's lines bypass the log, and `mtflms doctor` needs them to judge it."""
    if report := journal.latest():
        codes = [f"mtflms: [{f.code}] {f.message}\n" for f in report.findings if f.code == "no_gpu"]
        launch.log("mtflms: ok.\n" if report.placement.verdict == "ok" else "".join(codes))


def start_tensorflow(cards: SoftwareCards, needs: Collection[str] = ()) -> None:
    """Imports TensorFlow with these cards, and sets how they will be opened. Call it before any of the user's code.

    `needs` names the packages that the command cannot do without, besides TensorFlow and Estimator.
    """
    _check_versions({"tensorflow", "tensorflow-estimator", *needs})
    removed.prefer_keras_2()
    cards.install()
    from mtflms.devices.options import ask_for_exact_chunks_early

    ask_for_exact_chunks_early()


def _check_versions(needed: set[str]) -> None:
    build = installed.find_build()
    for name, clash in installed.clashes(build).items():
        if name in needed:
            raise ConfigError(clash.message, clash.fix, code=clash.code)
        if clash.is_root_cause:  # But only if the program imports it.
            journal.note(dataclasses.replace(clash, severity="warning"))
    if finding := installed.untested(build):
        journal.note(finding)


def load_gin(
    loader: gin_loading.Loader, files: Iterable[str], params: Iterable[str], read_by_code: Collection[str] = ()
) -> None:
    """Parses and checks a command's Gin flags, so that a bad value fails now and not after the model is built."""
    loader.load(files, params)
    for finding in (*loader.findings(), *gin_checks.check_macros(loader.macros_mentioned, read_by_code)):
        journal.note(finding)
    SwapConfig()
    PlacementConfig()


@contextlib.contextmanager
def training_watched() -> Iterator[None]:
    """Wraps every Estimator from now on. Call it after `load_gin`. Training shows its progress, and can resume."""
    from mtflms.frontends.enable import enable
    from mtflms.launcher import progress, resuming

    enable()
    with progress.shown(), resuming.kept_resumable():
        yield


def _writable_folder(model_dir: str | None) -> Path:
    if model_dir and "://" not in model_dir:
        folder = Path(report_folder(model_dir))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / LOG_NAME).open("ab").close()
            return folder
        except (OSError, ValueError) as error:
            if not _is_folder(model_dir):
                reason = getattr(error, "strerror", error)
                raise ConfigError(
                    f"--model_dir is {model_dir!r}, which cannot be made a folder: {reason}.",
                    "Give a folder that exists, or that you may create.",
                ) from None
    folder = Path(tempfile.mkdtemp(prefix="mtflms-"))
    say(f"the log is {folder / LOG_NAME}")
    return folder


def _is_folder(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return Path(path).is_dir()
    return False


def without_gin_trail(error: MtflmsError) -> MtflmsError:
    """Returns the error without the line that Gin adds for each configurable that it passes through."""
    kind = next(k for k in (ConfigError, PlacementError, DoesNotFitError, MtflmsError) if isinstance(error, k))
    plain = kind(error.finding.message)
    plain.finding = error.finding
    return plain


def _recorded(error: MtflmsError, launch: Launch, causes: Sequence[Finding] = ()) -> MtflmsError:
    launch.log(f"mtflms: {error}\n")
    failures.publish(error, str(launch.folder), launch.mode, causes)
    return error


def _explained(error: Exception, launch: Launch) -> MtflmsError:
    """Shows a library's error in full unless its cause is known, and then in the log."""
    causes = [for_this_run(cause) for cause in doctor.explain_exception(error, launch.log_path)]
    trace = "".join(map(redacted, traceback.format_exception(error)))
    launch.log(trace)
    if causes:
        terminal.print_findings(causes)
    else:
        print(trace, file=sys.stderr, end="")
    first_line = next((line.strip() for line in redacted(str(error)).split("\n") if line.strip()), "")
    failure = MtflmsError(f"{type(error).__name__}: {first_line[:300]}", f"The whole log is {launch.log_path}")
    return _recorded(failure, launch, causes)


def for_this_run(cause: Finding) -> Finding:
    """Gives an out-of-memory finding a fix that suits this run. The doctor's own fix is to start using mtflms."""
    report = journal.latest()
    if cause.code != "device_oom" or report is None:
        return cause
    if report.action == "disabled":
        return dataclasses.replace(cause, fix=gin_flag("SwapConfig.enabled", True))
    from mtflms.runtime.recovery import budget_to_try

    has_budget = any(device.budget_bytes for device in report.devices)
    return dataclasses.replace(cause, fix=budget_to_try(report)) if has_budget else cause
