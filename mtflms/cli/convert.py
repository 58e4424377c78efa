"""`mtflms convert`: Hugging Face weights to a checkpoint and back, and what to do with the result."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress

from mtflms.cli.flags import Parser
from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.launcher.console import unwinding_on_sigterm
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.report.phrases import shell_command
from mtflms.report.terminal import print_findings

if TYPE_CHECKING:
    from mtflms.convert.conversion import Conversion
    from mtflms.convert.export import Export

_EXTRA = ("huggingface_hub", "safetensors", "sentencepiece")


def _parser() -> Parser:
    parser = Parser(
        prog="mtflms convert",
        description="Turns a T5, Flan-T5, mT5, ByT5 or BERT from Hugging Face into a TensorFlow checkpoint, or back.",
        epilog="examples:\n  mtflms convert google-t5/t5-small t5-small\n  mtflms convert --to hf tuned tuned-hf",
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hub or its folder; with --to hf, a model_dir or a checkpoint"
    )
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder for the weights, vocabulary and config")
    parser.add_argument("--to", choices=("tf", "hf"), default="tf", help="TensorFlow's format, or Hugging Face's (tf)")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub (main)")
    back = parser.add_argument_group("with --to hf, in place of what is found with the checkpoint")
    back.add_argument("--config", metavar="FILE", type=Path, help="operative_config.gin, or bert_config.json")
    back.add_argument("--vocab", metavar="FILE", help="a SentencePiece model, `bytes`, or BERT's vocab.txt")
    back.add_argument("--do_lower_case", choices=("true", "false"), type=str.lower, help="as BERT was trained")
    return parser


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    flags = _parser().parse_args(argv)
    for name in ("revision",) if flags.to == "hf" else ("config", "vocab", "do_lower_case"):
        if getattr(flags, name) is not None:
            raise ConfigError(f"--{name} does not go with --to {flags.to}.", f"Drop --{name}, or change --to.")
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ConfigError(
            f"mtflms convert needs the extra [hub]: {', '.join(missing)} cannot be imported.",
            'In the mtflms checkout, run: pip install ".[hub]"',
        )
    if not flags.folder or "://" in flags.folder:
        raise ConfigError(
            f"DIR is {flags.folder!r}, which is not a local folder.", "Name a new folder on this machine."
        )
    # TensorFlow only reads and writes files here, so all that it says about cards is noise.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        folder = _as_written_in_commands(flags.folder)
        print(_to_hf(flags, folder) if flags.to == "hf" else _to_tf(flags, folder, cards))
    except OSError as error:
        raise ConfigError(
            f"Cannot convert into {flags.folder}: {error}.", "Check the paths, their permissions and the free space."
        ) from None
    return 0


def _to_tf(flags: argparse.Namespace, folder: Path, cards: SoftwareCards) -> str:
    from mtflms.convert.conversion import Conversion

    if Path(flags.model, "checkpoint").is_file() and not Path(flags.model, "config.json").exists():
        command = shell_command(["mtflms", "convert", "--to", "hf", flags.model, flags.folder])
        raise ConfigError(f"{flags.model} is in TensorFlow's format already.", command)
    conversion = Conversion.prepare(flags.model, folder, flags.revision)
    recipe = conversion.recipe
    _write(conversion, flags.model, conversion.warnings())
    jobs = (f"\n\n{job}:\n  {shell_command(['mtflms', *cards.as_flags(), *words])}" for job, words in recipe.commands)
    return f"Wrote {folder}: {', '.join([recipe.checkpoint, *recipe.files])}" + "".join(jobs)


def _to_hf(flags: argparse.Namespace, folder: Path) -> str:
    from mtflms.convert.export import Export
    from mtflms.convert.recipe import Given

    is_lowercase = None if flags.do_lower_case is None else flags.do_lower_case == "true"
    export = Export.prepare(flags.model, folder, Given(flags.config, flags.vocab, is_lowercase))
    recipe = export.recipe
    _write(export, f"{export.saved.prefix}, with {' and '.join(map(str, recipe.made_from))}", recipe.warnings)
    return (
        f"Wrote {folder}: {', '.join(['safetensors', *recipe.documents, *recipe.files])}\n\nIn Transformers:\n"
        f"  tokenizer = transformers.AutoTokenizer.from_pretrained({str(folder)!r})\n"
        f"  model = transformers.{recipe.auto_class}.from_pretrained({str(folder)!r})"
    )


def _write(job: Conversion | Export, source: str, warnings: list[str]) -> None:
    print(f"{source}: {job.recipe.title}, {job.parameters:,} parameters", file=sys.stderr)
    print_findings(Finding("conversion_differs", "warning", text) for text in warnings)
    with unwinding_on_sigterm(), _progress(job.parameters) as advance:
        job.write(advance)


def _as_written_in_commands(text: str) -> Path:
    """The commands add to the folder's name, and TensorFlow cannot follow a dangling link."""
    folder = Path(text)
    return Path(os.path.realpath(folder)) if folder.name in ("", "..") or folder.is_symlink() else folder


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line for each quarter in a log."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("converting", total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if 4 * done // total > 4 * (done - amount) // total:
            print(f"converting: {100 * done // total}%", file=sys.stderr)

    yield advance
