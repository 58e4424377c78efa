"""`mtflms run`: an unmodified program, in this process, within a memory budget."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gin

from mtflms import doctor, patches
from mtflms.cli.flags import Parser
from mtflms.doctor import sidecar
from mtflms.errors import ConfigError, MtflmsError
from mtflms.files import report_folder
from mtflms.findings import Finding
from mtflms.gin_support import gin_loading, gin_state
from mtflms.launcher import bert_config, launch, quiet
from mtflms.launcher import program as program_module
from mtflms.launcher.console import say
from mtflms.launcher.program import Program
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.patches import Stock
from mtflms.redaction import redacted
from mtflms.report import terminal
from mtflms.report.model import Mode
from mtflms.runtime import failures, journal

if TYPE_CHECKING:
    from tensorflow_estimator.python.estimator.estimator import Estimator

_EXAMPLES = """\
examples:
  mtflms run train.py --its_own_flag=1
  mtflms run --gin_param=SwapConfig.budget=12GiB -m bert.run_classifier --task_name=cola ...

All that follows PROGRAM is its own. Each Estimator's report goes to <model_dir>/mtflms/, and that of a Keras model,
a tf.function or a Session to ./mtflms-report/."""
_MODES: dict[str, Mode] = {"train": "train", "evaluate": "eval", "predict": "infer"}
_NO_ESTIMATOR = Finding(
    "no_estimator",
    "warning",
    "In this process, the program made no Estimator and ran no model as a graph, so nothing was swapped or checked.",
    "Put @tf.function on an eager step. If it starts another program, put `mtflms run` before that one.",
)


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Program, list[str]]:
    """Returns mtflms' flags, the program, and the program's arguments."""
    parser = Parser(
        "mtflms run",
        "mtflms run [--gin_file F] [--gin_param P] [--tf1 | --tf2] (FILE | -m MODULE | SCRIPT) [ARGS]",
        "Runs an unmodified program, with swapping and placement checks on every step that it trains.",
        _EXAMPLES,
    )
    parser.add_argument("--gin_file", action="append", default=[], metavar="F", help="a file of mtflms' bindings")
    parser.add_argument("--gin_param", action="append", default=[], metavar="P", help="such as SwapConfig.budget=12GiB")
    version = parser.add_mutually_exclusive_group()
    version.add_argument("--tf1", action="store_true", help="run it as TensorFlow 1, with part of tf.contrib")
    version.add_argument("--tf2", action="store_true", help="run it as TensorFlow 2 (with neither, its source decides)")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    # Split by hand, since argparse would take a `--` out of the program's arguments.
    words, end = list(argv), 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        end += 2 if words[end] in ("--gin_file", "--gin_param") else 1
    flags = parser.parse_args(words[:end])
    rest = words[end + (words[end : end + 1] == ["--"]) :]
    if not rest:
        parser.error("there is no program to run")
    return flags, (Program.from_module if flags.is_module else Program.from_path)(rest[0]), rest[1:]


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    flags, program, args = parse(argv)
    _load_gin(flags.gin_file, flags.gin_param)
    with quiet.start_up_dropped():
        launch.start_tensorflow(cards)
        from mtflms.compat import python_keras, tf1
        from mtflms.frontends.mesh import unnamed_devices
        from mtflms.launcher import ibm_names

        use = None if flags.tf1 or flags.tf2 else program.tf1_use()
        if is_tf1 := bool(flags.tf1 or use):
            tf1.install(program.packages)
        python_keras.install(program.packages)
        ibm_names.install()
    if use:
        say(f"running as TensorFlow 1, for {use.name} in {use.path}, line {use.line}")
    before = journal.latest()  # A program may also call mtflms itself.
    with launch.training_watched(), unnamed_devices.filled_in(), _jobs_watched() as report_dirs:
        status: object = 0
        try:
            with bert_config.cleaned(args) as clean_args:
                program.run(clean_args)
        except SystemExit as stop:
            status = stop.code or 0
        except Exception as error:
            status = _fail(error, tf1.missing_symbol(error, is_tf1), report_dirs[-1] if report_dirs else None)
    if not report_dirs and not status and journal.latest() is before:
        terminal.print_findings([_NO_ESTIMATOR])
    if isinstance(status, int):
        return status
    print(status, file=sys.stderr)  # As Python does for sys.exit("text").
    return 1


def _load_gin(files: list[str], params: list[str]) -> None:
    try:
        launch.load_gin(gin_loading.Loader(), files, params)
    except ConfigError as error:
        if "no configurable is called" in error.finding.message and "--module_import" in error.finding.fix:
            fix = "Only mtflms' bindings go before the program. The program's own flags go after it."
            raise ConfigError(error.finding.message, fix) from None
        raise


@contextlib.contextmanager
def _jobs_watched() -> Iterator[list[str]]:
    """Yields a list that gains the report folder of each Estimator or other step. The sidecar follows the latest."""
    from mtflms.runtime.plan import Question
    from mtflms.runtime.process import PROCESS

    bindings, pid = gin_state.bindings(), os.getpid()
    report_dirs: list[str] = []

    def begin(folder: str) -> None:
        with gin.unlock_config():  # The program may have cleared Gin's config, and the command's bindings with it.
            for key in bindings.keys() - gin_state.bindings().keys():
                gin.bind_parameter(key, bindings[key])
        if report_dirs[-1:] != [folder] and os.getpid() == pid:
            watcher.close()
            watcher.enter_context(sidecar.watch(folder))
        report_dirs.append(folder)

    def init(stock: Stock, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        stock(estimator, *args, **kwargs)
        begin(report_folder(estimator.model_dir))

    def plans(question: Question) -> None:
        if question.job.find_step is None and question.report_dir:
            begin(question.report_dir)

    with contextlib.ExitStack() as watcher, patches.ESTIMATOR_INIT.added(init), PROCESS.announcing_to(plans):
        yield report_dirs


def _fail(error: Exception, known: MtflmsError | None, report_dir: str | None) -> int:
    """Raises what is mtflms' to explain. For the program's own error it does as Python does, and adds any causes."""
    calls = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    methods = [f.f_code.co_name for f in calls if f.f_globals.get("__name__", "").startswith("tensorflow_estimator.")]
    mode = next((_MODES[name] for name in reversed(methods) if name in _MODES), None)
    if known := launch.without_gin_trail(error) if isinstance(error, MtflmsError) else known:
        failures.publish(known, report_dir if mode else None, mode or "train")
        raise known from None
    trace = error.__traceback__
    while trace and _is_ours(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    if mode:
        causes = [launch.for_this_run(cause) for cause in doctor.explain_exception(error)]
        terminal.print_findings(causes)
        summary = redacted(traceback.format_exception_only(error)[0]).strip().partition("\n")[0]
        failures.publish(MtflmsError(summary[:300]), report_dir, mode, causes)
    return 1


def _is_ours(filename: str) -> bool:
    return filename in (__file__, program_module.__file__) or Path(filename).stem in ("runpy", "<frozen runpy>")
