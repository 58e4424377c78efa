"""`mtflms t5`: T5's own `t5_mesh_transformer`, in this process, within a memory budget."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from mtflms import compat
from mtflms.errors import ConfigError
from mtflms.gin_support import gin_files, gin_loading
from mtflms.launcher import launch, quiet
from mtflms.launcher.software_cards import SoftwareCards

_STOCK_MODEL_DIR = "/tmp/transformer_standalone"
_HELP = """\
usage: mtflms [--softgpu SIZE[,SIZE]] t5 --model_dir=DIR [--gin_file=FILE ...] [--gin_param=BINDING ...] [FLAGS]

Runs t5_mesh_transformer, with all its flags and modes, within a memory budget.

  mtflms t5 --model_dir=run --gin_file=models/t5.1.0.small.gin --gin_file=tsv.gin --gin_file=finetune.gin \\
      --gin_param=TsvTask.train=train.tsv --gin_param=SentencePiece.model_file=spiece.model \\
      --gin_param=SwapConfig.budget=12GiB

flags:
  --model_dir=DIR         checkpoints; the log, the report and mtflms' own bindings go to DIR/mtflms/
  --gin_file=FILE         a path, one of T5's own files, or a preset; later files override earlier ones
  --gin_param=BINDING     overrides the files
  --module_import=MODULE  registers your own seqio tasks; name one with --gin_param="MIXTURE_NAME='NAME'"
  --use_model_api         with --mode=train|finetune|eval|predict|score|export_predict|export_score
  --verbose               shows the whole log
  --helpfull              lists every flag of t5_mesh_transformer (this imports TensorFlow)

bindings:
  SwapConfig.budget            12GiB, 80%, or auto (all of each card)
  PlacementConfig.on_fallback  error, warn or ignore, for work that would run off the GPU
  TsvTask.train, .validation   TSV, CSV or JSON Lines files, for tsv.gin
  TsvTask.input_column         with .target_column: a name, or a position from 1; a table of two columns needs neither
  TsvTask.encoding             that of the tables and of the files to predict from; utf-8 unless it is bound
  SentencePiece.model_file     the vocabulary; later runs find it in the model_dir. For bytes, add bytes.gin
  utils.run.mesh_shape         such as 'model:2'; with utils.run.mesh_devices, it defaults to the cards that are there

presets:
"""


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    if not argv or {"-h", "-help", "--help", "--helpshort", "-?"} & set(argv):
        presets = sorted(str(path.relative_to(gin_files.PRESETS)) for path in gin_files.PRESETS.rglob("*.gin"))
        print(_HELP + "\n".join(f"  {name}" for name in presets), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else ConfigError.exit_status
    stock_argv = ["mtflms t5", *(word for word in argv if word != "--verbose")]
    if {"--helpfull", "--helpxml"} & set(argv):
        _import_t5()
        with contextlib.suppress(SystemExit):
            app.run(print, stock_argv)
        return 0
    with launch.launched(_model_dir(stock_argv), verbose="--verbose" in argv) as this:
        launch.start_tensorflow(cards, needs=["tensorflow-text"])
        _import_t5()
        try:
            app.run(functools.partial(_run, this), stock_argv, flags_parser=_parse_flags)
        except SystemExit as stop:  # How absl returns.
            if stop.code:
                raise
    return 0


def _model_dir(argv: list[str]) -> str:
    """Read ahead of the other flags, which only importing TensorFlow defines, since the log has to catch that."""
    early = flags.FlagValues()
    model_dir = flags.DEFINE_string("model_dir", _STOCK_MODEL_DIR, "", flag_values=early)
    try:
        early(argv, known_only=True)
    except flags.Error as error:
        raise _bad_flag(error) from None
    if not model_dir.value:
        raise ConfigError("--model_dir is empty.", "--model_dir=run")
    return model_dir.value


def _import_t5() -> None:
    compat.install()
    try:
        import t5.models.mesh_transformer_main  # noqa: F401
    except ModuleNotFoundError as error:
        raise ConfigError(f"`mtflms t5` needs the package {error.name}.", "pip install 'mtflms[t5]'") from None


def _parse_flags(argv: list[str]) -> list[str]:
    try:
        rest = flags.FLAGS(argv)
    except flags.Error as error:
        raise _bad_flag(error) from None
    if rest[1:]:
        raise ConfigError(
            f"{rest[1]!r} is not a flag, nor the value of one.",
            'Quote a flag that has spaces in it, as in --gin_param="SwapConfig.budget=12 GB".',
        )
    return rest


def _bad_flag(error: flags.Error) -> ConfigError:
    if getattr(error, "flagname", "").startswith("softgpu"):
        return ConfigError("--softgpu belongs before the command.", "mtflms --softgpu SIZE t5 ...")
    return ConfigError(str(error).rstrip(".") + ".", "`mtflms t5 --help` lists the flags.")


def _run(this: launch.Launch, argv: list[str]) -> None:
    from mtflms.frontends.t5 import command

    quiet.drop_absl_handler()
    # As under `python -m`, but last, so that a folder here cannot shadow a package.
    sys.path.append(str(Path.cwd()))

    def configure(loader: gin_loading.Loader, files: list[str], params: list[str]) -> Path:
        try:
            launch.load_gin(loader, files, params, read_by_code=["MIXTURE_NAME"])
        finally:
            this.log_command()
            this.set_mode(command.report_mode())
        watching.enter_context(launch.training_watched())
        return this.folder

    with contextlib.ExitStack() as watching:
        command.run(argv, configure)
