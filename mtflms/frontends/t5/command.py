"""Runs T5's `mesh_transformer_main.main` unchanged, with the cures that it needs off TPU patched in around it."""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow.compat.v1 as tf
from absl import flags
from mesh_tensorflow.transformer import utils
from t5.models import mesh_transformer_main, mtf_model
from t5.models import utils as t5_utils

from mtflms.errors import ConfigError
from mtflms.frontends.mesh import transformer
from mtflms.frontends.t5 import checkpoints, off_tpu, task, text_inputs, train_steps, usage_errors, vocabulary
from mtflms.gin_support import gin_loading, gin_state
from mtflms.redaction import redacted_argv
from mtflms.report.model import Mode

FLAGS = flags.FLAGS

Configure = Callable[[gin_loading.Loader, list[str], list[str]], Path]


def run(argv: list[str], configure: Configure) -> None:
    """Call it with absl's flags parsed. `configure` loads the Gin files and values, and returns a local folder."""
    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.INFO)
    _import_user_modules()
    with contextlib.ExitStack() as patches, usage_errors.explained():

        def parse_gin(skip_unknown: Any = False, finalize_config: bool = True) -> None:
            del finalize_config  # T5 finalizes it later.
            for folder in FLAGS.gin_location_prefix:
                gin_state.add_to_search_path(folder)
            loader = gin_loading.Loader(() if isinstance(skip_unknown, bool) else skip_unknown, skip_unknown is True)
            defaults = str(Path(utils.__file__).parent / "gin" / "defaults.gin")
            folder = configure(loader, [defaults, *(FLAGS.gin_file or ())], FLAGS.gin_param or [])
            for patch in _patches(folder):
                patches.enter_context(patch)

        patches.enter_context(mock.patch.object(utils, "parse_gin_defaults_and_flags", parse_gin))
        # T5 records `sys.argv` in the model_dir, and uses the module for nothing else.
        masked = types.SimpleNamespace(argv=redacted_argv(sys.argv))
        patches.enter_context(mock.patch.object(mesh_transformer_main, "sys", masked))
        mesh_transformer_main.main(argv)


def report_mode() -> Mode:
    return transformer.report_mode(_mode())


def _mode() -> Any:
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


def _patches(folder: Path) -> Iterator[contextlib.AbstractContextManager[Any]]:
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
        if content := chooser.file_to_keep():
            yield vocabulary.kept_with_model(content, FLAGS.model_dir)
        yield train_steps.checked()
    else:
        yield checkpoints.waits_announced()
    yield mock.patch.object(t5_utils, "get_vocabulary", chooser.choose)
    yield mock.patch.object(utils, "get_inputs_from_file", text_inputs.as_saved(utils.get_inputs_from_file))
    yield mock.patch.object(
        mtf_model.MtfModel, "finetune", off_tpu.finetune_as_main_calls_it(mtf_model.MtfModel.finetune)
    )
    yield mock.patch.object(mtf_model.MtfModel, "train", off_tpu.train_with_schedule_length(mtf_model.MtfModel.train))
    if not FLAGS.tpu:
        yield mock.patch.object(utils, "get_estimator", off_tpu.with_chosen_dtypes(utils.get_estimator))
        if not mode.startswith("export"):
            yield mock.patch.object(utils, "get_estimator", off_tpu.scoring_ids(utils.get_estimator))
    if FLAGS.use_model_api:
        off_tpu.pass_mesh_to_model_api()
        if mode == "eval":  # The model API writes there, but never makes the folder.
            tf.io.gfile.makedirs(FLAGS.eval_summary_dir or f"{FLAGS.model_dir}/{FLAGS.eval_split}_eval")


def _split_needed(mode: Any) -> str | None:
    if mode in ("train", "finetune"):
        return "train"
    if FLAGS.use_model_api:
        return FLAGS.eval_split if mode == "eval" else None
    is_on_dataset = mode in ("eval", "score_eval", "perplexity_eval", "score_from_dataset")
    return gin_state.value_of("utils.run.dataset_split", "train") if is_on_dataset else None
