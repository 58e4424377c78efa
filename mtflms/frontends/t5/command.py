"""Runs T5's `mesh_transformer_main.main` unchanged, with the cures that it needs off TPU patched in around it."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import tensorflow.compat.v1 as tf
from absl import flags
from mesh_tensorflow.transformer import utils
from t5.models import mesh_transformer_main

from mtflms import patches
from mtflms.errors import ConfigError
from mtflms.frontends.mesh import transformer
from mtflms.frontends.t5 import (
    checkpoints,
    off_tpu,
    plain_outputs,
    task,
    text_inputs,
    train_steps,
    usage_errors,
    vocabulary,
)
from mtflms.gin_support import gin_loading, gin_state
from mtflms.patches import Stock
from mtflms.redaction import redacted_argv
from mtflms.report.model import Mode

FLAGS = flags.FLAGS

Configure = Callable[[gin_loading.Loader, list[str], list[str]], Path]


def run(argv: list[str], configure: Configure) -> None:
    """Call it with absl's flags parsed. `configure` loads the Gin files and values, and returns a local folder."""
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.INFO)
    _import_user_modules()
    vocabulary.register_bytes()
    real_argv = sys.argv
    with contextlib.ExitStack() as stack, usage_errors.explained():

        def parse_gin(stock: Stock, skip_unknown: bool | Collection[str] = False, finalize_config: bool = True) -> None:
            sys.argv = real_argv
            del finalize_config  # T5 finalizes it later.
            for folder in FLAGS.gin_location_prefix:
                gin_state.add_to_search_path(folder)
            loader = gin_loading.Loader(() if isinstance(skip_unknown, bool) else skip_unknown, skip_unknown is True)
            defaults = str(Path(utils.__file__).parent / "gin" / "defaults.gin")
            folder = configure(loader, [defaults, *(FLAGS.gin_file or ())], FLAGS.gin_param or [])
            for patch in _patches(folder):
                stack.enter_context(patch)

        stack.enter_context(patches.MESH_PARSE_GIN.added(parse_gin))
        # T5 records `sys.argv` in the model_dir just before it parses Gin, so until then its secrets are masked.
        sys.argv = redacted_argv(real_argv)
        try:
            mesh_transformer_main.main(argv)
        finally:
            sys.argv = real_argv


def report_mode() -> Mode:
    return transformer.report_mode(_mode())


def _mode() -> str:
    return FLAGS.mode if FLAGS.use_model_api else gin_state.value_of("utils.run.mode", "train")


def _import_user_modules() -> None:
    for name in FLAGS.module_import:
        try:
            importlib.import_module(name)
        except (ModuleNotFoundError, ValueError, TypeError) as error:
            is_ours = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            if not is_ours and name and not name.startswith("."):
                raise
            module = name.removesuffix(".py").strip("./").replace("/", ".")
            raise ConfigError(
                f"--module_import names {name!r}, which is not a module in this folder or on PYTHONPATH.",
                f"--module_import={module}" if module and module != name else "Check the name, or set PYTHONPATH.",
            ) from None


def _patches(folder: Path) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Checks the parsed config, and yields the patches that it calls for."""
    mode = _mode()
    usage_errors.check_inputs(mode)
    is_training = mode in ("train", "finetune")
    uses_task_flag = FLAGS.use_model_api and (FLAGS["mixture_or_task"].present or is_training or mode == "eval")
    named_task = FLAGS.mixture_or_task if uses_task_flag else None
    chooser = vocabulary.Chooser.from_gin(FLAGS.model_dir, FLAGS.pretrained_model_dir, named_task, bool(FLAGS.tpu))
    task.register_if_named(
        named_task or chooser.task_name(), _split_needed(mode), is_training, chooser, folder / "data"
    )
    if is_training:
        task.clean_stock_tsv_files(folder / "data")
        if files := chooser.files_to_keep():
            yield vocabulary.kept_with_model(files, FLAGS.model_dir)
        yield train_steps.checked()
    else:
        yield checkpoints.waits_announced()
    yield patches.T5_GET_VOCABULARY.added(lambda stock, task_name=None: chooser.choose(task_name))
    yield patches.MESH_READ_INPUTS.added(text_inputs.read)
    yield patches.MESH_WRITE_LINES.added(plain_outputs.write_both)
    yield patches.T5_FINETUNE.added(off_tpu.finetune_as_main_calls_it)
    yield patches.T5_TRAIN.added(off_tpu.train_with_schedule_length)
    if not FLAGS.tpu:
        yield patches.MESH_GET_ESTIMATOR.added(off_tpu.with_chosen_dtypes())
        if not mode.startswith("export"):
            yield patches.MESH_GET_ESTIMATOR.added(off_tpu.scoring_ids)
    if FLAGS.use_model_api:
        off_tpu.pass_mesh_to_model_api()
        if mode == "eval":  # The model API writes there, but never makes the folder.
            tf.io.gfile.makedirs(FLAGS.eval_summary_dir or f"{FLAGS.model_dir}/{FLAGS.eval_split}_eval")


def _split_needed(mode: str) -> str | None:
    if mode in ("train", "finetune"):
        return "train"
    if FLAGS.use_model_api:
        return FLAGS.eval_split if mode == "eval" else None
    is_on_dataset = mode in ("eval", "score_eval", "perplexity_eval", "score_from_dataset")
    return gin_state.value_of("utils.run.dataset_split", "train") if is_on_dataset else None
