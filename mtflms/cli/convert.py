"""`mtflms convert`: Hugging Face weights to a checkpoint, and the command that fine-tunes it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from mtflms.cli.flags import Parser
from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.launcher.console import unwinding_on_sigterm
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.report.phrases import shell_command
from mtflms.report.terminal import print_findings

_EXTRA = ("huggingface_hub", "safetensors", "sentencepiece")


def _parser() -> Parser:
    parser = Parser(
        prog="mtflms convert",
        description="Turns a T5, T5 v1.1, Flan-T5 or BERT from Hugging Face into a TensorFlow checkpoint.",
        epilog="example: mtflms convert google-t5/t5-small t5-small",
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder with safetensors weights")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder for the checkpoint, vocabulary and config")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub (main)")
    return parser


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    flags = _parser().parse_args(argv)
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ConfigError(
            f"mtflms convert needs the extra [hub]: {', '.join(missing)} cannot be imported.",
            'In the mtflms checkout, run: pip install ".[hub]"',
        )
    if not flags.folder or "://" in flags.folder:
        raise ConfigError(
            f"DIR is {flags.folder!r}, which is not a local folder.", "Name a new folder on this machine."
        )
    # TensorFlow only writes files here, so all that it says about cards is noise.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from mtflms.convert.conversion import Conversion

    try:
        folder = _as_written_in_commands(flags.folder)
        conversion = Conversion.prepare(flags.model, folder, flags.revision)
        print(f"{flags.model}: {conversion.recipe.title}, {conversion.parameters:,} parameters", file=sys.stderr)
        print_findings(Finding("conversion_differs", "warning", text) for text in conversion.warnings())
        with unwinding_on_sigterm(), _progress(conversion.parameters) as advance:
            conversion.write(advance)
    except OSError as error:
        raise ConfigError(
            f"Cannot convert into {flags.folder}: {error}.", "Check the paths, their permissions and the free space."
        ) from None
    print(f"Wrote {folder}: {', '.join([conversion.recipe.checkpoint, *conversion.recipe.files])}")
    for job, words in conversion.recipe.commands:
        print(f"\n{job}:\n  {shell_command(['mtflms', *cards.as_flags(), *words])}")
    return 0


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
