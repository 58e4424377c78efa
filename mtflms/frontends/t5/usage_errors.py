"""Turns the mistakes that people make with the T5 command into errors that name the value and the cure."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterator
from pathlib import Path

import tensorflow.compat.v1 as tf
from absl import flags

from mtflms.errors import ConfigError, MtflmsError, PlacementError
from mtflms.findings import gin_flag
from mtflms.frontends.t5 import checkpoints, text_inputs
from mtflms.gin_support import gin_files, gin_state

FLAGS = flags.FLAGS

_EVAL_MODES = ("eval", "score_eval", "perplexity_eval")
_EXPORT_MODES = ("export", "export_infer", "export_score")
_MODES = ("train", "infer", "score_from_strings", "score_from_dataset", *_EVAL_MODES, *_EXPORT_MODES)
_SAME_MODEL = "Describe the model that was saved: put --gin_file=DIR/operative_config.gin first, with its vocabulary."
# What the libraries raise for a mistake that only they can see, with the cure.
_LATE_MISTAKES = (
    (
        r"checkpoint_mode is set to.*|Must specify a single checkpoint.*",
        "--checkpoint_mode=specific --checkpoint_steps=N",
    ),
    (r"Required bindings for .*", "Bind each with --gin_param."),
    (r".* set to `%gin.REQUIRED` but not .*", "Bind it with --gin_param."),
    (r"Must provide eval_dataset_fn.*|for perplexity_eval, must .*", "Add --gin_file=tsv_eval.gin, or T5's eval.gin."),
    (r"mode==\"train\" requires.*", gin_flag("utils.run.dataset_split", "train")),
    (r"`sequence_length` must be .*", gin_flag("utils.run.sequence_length", {"inputs": 512, "targets": 128})),
    (r"unknown model_type", gin_flag("utils.run.model_type", "bitransformer")),
    (r"No Task or Mixture found with name \S+", "Check MIXTURE_NAME, or add --module_import=MODULE."),
    (r".* does not exist in any of the task cache .*", gin_flag("mesh_train_dataset_fn.use_cached", False)),
    (r"len\(inputs\) must divide.*|Expected only one target.*", "Give as many targets as inputs."),
    (r"Key \S+ not found in checkpoint|Assign requires shapes of both tensors to match.*", _SAME_MODEL),
    (r"Shape of variable .* doesn't match with shape of tensor .*", _SAME_MODEL),
)


def check_inputs(mode: str) -> None:
    """Checks the mode and the files that it reads, before anything is built."""
    if FLAGS.use_model_api:
        _check_model_api(mode)
        return
    if FLAGS.mode:
        raise ConfigError(f"--mode={FLAGS.mode} is for the model API.", "Add --use_model_api, or bind utils.run.mode.")
    if mode not in _MODES:
        close = difflib.get_close_matches(str(mode).lower().replace("predict", "infer"), _MODES, n=1, cutoff=0)
        raise ConfigError(
            f"utils.run.mode is {mode!r}, not one of {', '.join(_MODES)}.", gin_flag("utils.run.mode", close[0])
        )
    if mode == "train":
        _check_training()
        return
    checkpoints.settle(mode)
    if mode in _EXPORT_MODES and not gin_state.value_of("utils.run.export_path"):
        raise ConfigError("utils.run.export_path is not set.", gin_flag("utils.run.export_path", "exported"))
    texts = {
        "infer": ["decode_from_file.input_filename"],
        "score_from_strings": ["score_from_strings.inputs", "score_from_strings.targets"],
    }
    for binding in texts.get(mode, ()):
        if isinstance(path := gin_state.value_of(binding), str):
            text_inputs.check(binding, path)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Within this block, a library's error about the user's input becomes one of ours."""
    try:
        yield
    except MtflmsError:
        raise
    except (ValueError, RuntimeError, AssertionError, tf.errors.OpError) as error:
        text = str(error)
        if uneven := re.search(r".*not divisible by mesh dimension.*", text):
            fix = gin_flag("utils.run.mesh_shape", "") + " " + gin_flag("utils.run.mesh_devices", ["gpu:0"])
            raise PlacementError(uneven[0], fix, code="mesh_mismatch") from error
        for pattern, fix in _LATE_MISTAKES:
            if match := re.search(pattern, text):
                raise ConfigError(match[0].strip().rstrip(".") + ".", fix) from error
        raise


def _check_training() -> None:
    if gin_state.value_of("utils.run.train_dataset_fn") is None:
        raise ConfigError(
            "There is nothing to train on: utils.run.train_dataset_fn is not bound.",
            "Add --gin_file=tsv.gin --gin_param=TsvTask.train=FILE, or --gin_file=dataset.gin and a MIXTURE_NAME.",
        )
    steps = gin_state.value_of("utils.run.train_steps", 1)
    if not gin_state.references(steps) and (type(steps) is not int or steps < 1):
        whole = int(steps) if isinstance(steps, float) and 1 <= steps < 2**63 else 1000
        raise ConfigError(
            f"utils.run.train_steps is {steps!r}, not a whole number above 0.", gin_flag("utils.run.train_steps", whole)
        )
    start = gin_state.value_of("utils.run.init_checkpoint")
    if isinstance(start, str) and start and not gin_files.is_remote(start):
        try:
            tf.train.load_checkpoint(start)
        except (ValueError, tf.errors.OpError):
            beside = tf.train.latest_checkpoint(str(Path(start).parent))
            raise ConfigError(
                f"utils.run.init_checkpoint is {start!r}, which is not a checkpoint.",
                gin_flag("utils.run.init_checkpoint", beside) if beside else "Give a prefix: DIR/model.ckpt-STEP.",
            ) from None


def _check_model_api(mode: str | None) -> None:
    if mode is None:
        raise ConfigError("--use_model_api needs a mode.", "--mode=train")
    if mode in ("train", "finetune") and FLAGS.train_steps < 1:
        raise ConfigError(f"--train_steps is {FLAGS.train_steps}, not a number above 0.", "--train_steps=1000")
    if mode != "train":
        checkpoints.check_model_api(mode)
    for name in {"predict": ["input_file"], "score": ["input_file", "target_file"]}.get(mode, ()):
        text_inputs.check(f"--{name}", getattr(FLAGS, name))
