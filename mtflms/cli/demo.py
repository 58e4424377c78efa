"""`mtflms demo`: stock T5 runs out of memory on a small card, and then trains on it through mtflms."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mtflms.cli import demo_task
from mtflms.cli.flags import Parser
from mtflms.doctor import child, hardware
from mtflms.errors import ConfigError, MtflmsError
from mtflms.files import write_atomically
from mtflms.launcher.launch import LOG_NAME
from mtflms.launcher.software_cards import SoftwareCards
from mtflms.report import history, store
from mtflms.units import MIB, format_size, size_to_paste

CARD_VARIABLE = "MTFLMS_DEMO_CARD_MIB"

_CARD_BYTES = 96 * MIB
_PROBE_SECONDS = 120
_CONFIG = """\
include 'models/t5-mini.gin'
include 'mesh/one_card.gin'
include 'tsv.gin'
include 'finetune.gin'

num_layers = 2
d_model = 128
d_ff = 512
d_kv = 32

TsvTask.train = 'train.tsv'
SentencePiece.model_file = 'spiece.model'

utils.run.sequence_length = {'inputs': 256, 'targets': 128}
utils.run.train_steps = 20
constant_learning_rate.learning_rate = 0.03
"""


def main(argv: Sequence[str], cards: SoftwareCards) -> int:
    parser = Parser(prog="mtflms demo", description=__doc__)
    parser.add_argument("--dir", help="a new or empty folder to work in (a temporary one)")
    flags = parser.parse_args(argv)
    if not importlib.util.find_spec("t5"):
        raise ConfigError("The demo needs the T5 stack.", "pip install 'mtflms[t5]'")
    folder = _new_folder(flags.dir)
    if not cards.sizes_bytes and _has_real_card():
        size_bytes = _CARD_BYTES
        _say(f"The card is this machine's first GPU, capped at {format_size(size_bytes)}.")
    else:
        cards = cards if cards.sizes_bytes else SoftwareCards((_CARD_BYTES,))
        size_bytes = cards.sizes_bytes[0]
        _say(
            f"The card is a software card of {format_size(size_bytes)}: its limit is real, and its times are emulated."
        )

    _say(f"\n1. The task is to write spoken digits as figures. Its files and vocabulary are in {folder}")
    demo_task.write(folder)
    write_atomically(folder / "demo.gin", _CONFIG)

    _say("\n2. Stock T5, with swapping off:")
    _show_stock(folder, cards, size_bytes)

    _say("\n3. The same model on the same card, through mtflms:")
    status = _train(folder, cards, size_bytes, "run").returncode
    if status:
        return status if status > 0 else 1
    _sum_up(folder / "run" / "mtflms", size_bytes)
    return 0


def _say(text: str) -> None:
    print(text, flush=True)


def _new_folder(path: str | None) -> Path:
    try:
        folder = Path(path or tempfile.mkdtemp(prefix="mtflms-demo-")).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        problem = "it is not empty" if any(folder.iterdir()) else ""
    except OSError as error:
        problem = error.strerror or str(error)
    if problem:
        raise ConfigError(f"The demo cannot work in {path!r}: {problem}.", "Give a new folder with --dir, or none.")
    return folder


def _has_real_card() -> bool:
    """Asks the driver first, which is quick, and then whether TensorFlow can use what it has."""
    if not hardware.nvidia().cards and not hardware.amd().cards:
        return False
    code = "import tensorflow as tf; tell(cards=len(tf.config.list_physical_devices('GPU')))"
    if child.run_probe(code, _PROBE_SECONDS).facts.get("cards"):
        return True
    _say("This machine has a GPU that TensorFlow cannot use. `mtflms doctor` says why.")
    return False


def _train(
    folder: Path, cards: SoftwareCards, size_bytes: int, model_dir: str, *bindings: str, stderr: int | None = None
) -> subprocess.CompletedProcess[bytes]:
    words = ["t5", f"--model_dir={model_dir}", "--gin_file=demo.gin", *(f"--gin_param={each}" for each in bindings)]
    sizes = ",".join(map(size_to_paste, cards.sizes_bytes))
    _say(f"$ mtflms {shlex.join([f'--softgpu={sizes}'] * bool(sizes) + words)}")
    words = [*cards.as_flags(), *words, "--module_import=mtflms.cli.demo_card"]
    command = child.python_command(f"from mtflms.cli.main import main; sys.exit(main({words!r}))")
    environment = {**os.environ, CARD_VARIABLE: str(size_bytes / MIB), "NO_GCE_CHECK": "true"}
    return subprocess.run(command, cwd=folder, env=environment, stderr=stderr, check=False)


def _show_stock(folder: Path, cards: SoftwareCards, size_bytes: int) -> None:
    run = _train(folder, cards, size_bytes, "stock", "SwapConfig.enabled=False", stderr=subprocess.PIPE)
    if run.returncode == 0:
        _say("It trained: this card is large enough for stock. Try a smaller one.")
        return
    failure = re.search(r"OOM when allocating .*|Dst tensor is not initialized.*", _log_in(folder / "stock" / "mtflms"))
    if not failure:
        sys.stderr.write(run.stderr.decode(errors="replace"))
        raise MtflmsError("The stock run failed, and not for want of memory.", "See its output above.")
    _say(f"It ran out of memory: {failure[0]}")


def _log_in(folder: Path) -> str:
    log = folder / LOG_NAME
    return log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""


def _sum_up(folder: Path, size_bytes: int) -> None:
    report = store.read(store.report_path(folder))
    first, last = report.progress[0].loss, history.recent_loss(report.progress)
    change = f"from {history.loss_text(first)} to {history.loss_text(last)}"
    if not last < first:
        raise MtflmsError(f"The loss did not fall: it went {change}.", f"See {folder}.")
    card = report.devices[0]
    _say(f"\nThe loss fell {change} in {report.progress[-1].step} steps.")
    if card.unswapped_peak_bytes and card.measured_peak_bytes:
        _say(
            f"A step that needs {format_size(card.unswapped_peak_bytes)} peaked at "
            f"{format_size(card.measured_peak_bytes)}, on a card of {format_size(size_bytes)}."
        )
    _say(f"The report is {store.report_path(folder).with_suffix('.html')}")
