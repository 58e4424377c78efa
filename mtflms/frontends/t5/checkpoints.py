"""Checks the checkpoints that a run asks for. Stock takes the nearest step, or none, or waits, and does not say so."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow.compat.v1 as tf
from absl import flags

from mtflms import patches
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.gin_support import gin_state
from mtflms.patches import Stock
from mtflms.report import terminal

FLAGS = flags.FLAGS

_LATEST = -1
_EVAL_STEP, _EXPORT_STEP = "utils.run.eval_checkpoint_step", "utils.run.export_checkpoint_step"
_LISTED = 10


@dataclass(frozen=True)
class _Request:
    """The checkpoints that a mode is told to read.

    Attributes:
        steps: A step, a list of them, -1 for the latest, or 'all'.
        setting: The binding or flag that `steps` came from.
        flag_for: The flags to paste that ask for one step.
        reads_one: Whether the mode takes only one checkpoint.
        skip_until: 'all' leaves out the steps up to this one.
    """

    folder_flag: str
    steps: object
    setting: str
    flag_for: Callable[[int], str]
    reads_one: bool
    skip_until: int = -1

    def check(self) -> None:
        folder = getattr(FLAGS, self.folder_flag)
        saved = _saved_steps(folder)
        if not saved:
            raise ConfigError(
                f"--{self.folder_flag} is {folder!r}, which holds no checkpoint.", "Check the path, or train first."
            )
        listed = ", ".join(["…"] * (len(saved) > _LISTED) + [str(step) for step in saved[-_LISTED:]])

        def refusal(cause: str, step: int = saved[-1]) -> ConfigError:
            message = f"{self.setting} is {self.steps!r}, {cause}. The steps in {folder} are: {listed}."
            return ConfigError(message, self.flag_for(step))

        if self.steps == _LATEST and type(self.steps) is int:
            if not tf.train.latest_checkpoint(folder):
                raise refusal("but the file `checkpoint`, which names the latest, is missing or out of date")
            return
        if self.steps == "all":
            wanted: Sequence[object] = [step for step in saved if step > self.skip_until]
            if not wanted:
                raise refusal(f"which takes only the steps above {self.skip_until}")
        else:
            wanted = self.steps if isinstance(self.steps, list | tuple) else [self.steps]
        numbers = [step for step in wanted if type(step) is int]
        if not numbers or len(numbers) < len(wanted):
            raise refusal("not a step or a list of steps")
        if absent := [step for step in numbers if step not in saved]:
            nearest = min(saved, key=lambda step: abs(step - absent[0]))
            raise refusal(f"and no checkpoint has step {absent[0]}", nearest)
        if self.reads_one and len(set(numbers)) > 1:
            raise refusal("but this mode reads one checkpoint", max(numbers))


def _saved_steps(folder: str) -> list[int]:
    """The steps in the names of a folder's complete checkpoints, in order."""
    names = tf.io.gfile.listdir(folder) if folder and tf.io.gfile.isdir(folder) else ()
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"model\.ckpt-(\d+)\.index", name)))


def settle(mode: str) -> None:
    """Checks the steps that a mode of `utils.run` reads. It is any mode but training."""
    is_export = mode.startswith("export")
    reads_one = is_export or mode.startswith("score_from")
    binding = _EXPORT_STEP if is_export else _EVAL_STEP
    steps = gin_state.value_of(binding)
    if gin_state.references(steps) or (mode == "infer" and gin_state.value_of("infer_model.checkpoint_paths")):
        return
    if steps is None and not reads_one:
        return  # It follows a training run, whose first checkpoint may be yet to come.
    skip_until = gin_state.value_of("get_checkpoint_iterator.skip_until", 0)
    setting = _setting(binding)
    asked = _LATEST if steps is None else steps
    _Request("model_dir", asked, setting, lambda step: gin_flag(setting, step), reads_one, skip_until).check()
    # Given None, stock's scoring waits for a second checkpoint and then fails. Its export takes step 0 for None.
    if steps is None or (is_export and steps == 0):
        gin_state.bind(gin_state.key_of(binding), _LATEST if steps is None else [0])


def check_model_api(mode: str) -> None:
    """Checks the steps that a mode of the model API reads. It is any mode but training from scratch."""
    if not all(step.isdecimal() for step in FLAGS.checkpoint_steps):
        raise ConfigError(f"--checkpoint_steps is {FLAGS.checkpoint_steps}.", "Give whole numbers: 1000,2000")
    named = [int(step) for step in FLAGS.checkpoint_steps]
    _Request(
        "pretrained_model_dir" if mode == "finetune" else "model_dir",
        {"latest": _LATEST, "all": "all"}.get(FLAGS.checkpoint_mode, named),
        "--checkpoint_steps" if FLAGS.checkpoint_mode == "specific" else "The step for --checkpoint_mode",
        lambda step: f"--checkpoint_mode=specific --checkpoint_steps={step}",
        reads_one=mode not in ("eval", "predict"),
        skip_until=-1 if mode == "eval" else 0,
    ).check()


@contextlib.contextmanager
def waits_announced() -> Iterator[None]:
    """With no step named, a mode reads each new checkpoint for ever. Within this block it says so when it waits."""

    def announce(folder: str) -> None:
        message = f"No step is named, so this run waits for training to write a checkpoint in {folder}, until Ctrl-C."
        fix = f"To read the latest checkpoint once and exit: {gin_flag(_setting(_EVAL_STEP), _LATEST)}"
        terminal.print_findings([Finding("waiting_for_checkpoint", "warning", message, fix)])

    def checkpoints_iterator(stock: Stock, folder: str, *args: object, **kwargs: object) -> Iterator[str]:
        if not tf.train.latest_checkpoint(folder):
            announce(folder)
        for path in stock(folder, *args, **kwargs):
            yield path
            announce(folder)

    with patches.CHECKPOINTS_ITERATOR.added(checkpoints_iterator):
        yield


def _setting(binding: str) -> str:
    """The macro that a binding is set from, as in T5's own files, or else the binding."""
    bound = gin_state.bindings().get(gin_state.key_of(binding))
    macros = [] if isinstance(bound, list | tuple) else gin_state.macros_in(bound)
    return macros[0] if macros else binding
