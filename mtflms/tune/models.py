"""Models by name. Each is a real training command, on a few lines of stand-in data."""

from __future__ import annotations

import difflib
import importlib.util
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import write_atomically
from mtflms.gin_support.gin_files import PRESETS
from mtflms.tune.command import GIN_KNOBS, Command, Knobs

T5_LENGTHS = (("inputs", 512), ("targets", 128))  # As in finetune.gin.

_BERTS = {"bert-base": (12, 768, 12), "bert-large": (24, 1024, 16)}  # Layers, width and heads.
_BERT_POSITIONS = 512
_T5_VOCABULARY = 32_100
_MT5_EMBEDDING_ROWS = 250_112


def names() -> list[str]:
    return [*sorted(path.stem for path in (PRESETS / "models").glob("*.gin")), *_BERTS]


def canonical(text: str) -> str:
    """Also takes a name as the Hugging Face Hub spells it."""
    name = re.sub(r"[\s_]+", "-", text.strip().lower().rpartition("/")[2]).replace("v1-1", "v1.1")
    name = name.removesuffix("-uncased")
    if name not in names():
        close = difflib.get_close_matches(name, names(), n=1, cutoff=0.8)
        raise ConfigError(
            f"--model is {text!r}, which is not a model's name.",
            f"--model {close[0]}" if close else f"The names are {', '.join(names())}. Or give your own command.",
        )
    return name


def command_for(name: str, gin_flags: Sequence[str], folder: Path, write_task: Callable[[Path], None]) -> Command:
    """`write_task` puts a train.tsv and a spiece.model into a folder."""
    for package in ("bert",) if name in _BERTS else ("t5", "sentencepiece"):
        if importlib.util.find_spec(package) is None:
            fix = "pip install bert-tensorflow" if package == "bert" else "pip install 'mtflms[t5]'"
            raise ConfigError(f"--model {name} needs the package {package}.", fix)
    if name in _BERTS:
        return _bert(name, gin_flags, folder)
    import sentencepiece

    write_task(folder)
    vocabulary = str(folder / "spiece.model")
    bindings: dict[str, object] = {"TsvTask.train": str(folder / "train.tsv")}
    if not name.startswith("byt5-"):
        bindings["SentencePiece.model_file"] = vocabulary
        bindings["SentencePiece.extra_ids"] = _T5_VOCABULARY - len(sentencepiece.SentencePieceProcessor(vocabulary))
    if name.startswith("mt5-"):  # Mesh TF rounds the stand-in's size up to a multiple of this.
        bindings["Unitransformer.vocab_divisor"] = _MT5_EMBEDDING_ROWS
    files = [f"--gin_file={PRESETS / file}" for file in (f"models/{name}.gin", "tsv.gin", "finetune.gin")]
    params = [f"--gin_param={binding}={value!r}" for binding, value in bindings.items()]
    return Command("t5", (*files, *params, *gin_flags), GIN_KNOBS)


def _bert(name: str, gin_flags: Sequence[str], folder: Path) -> Command:
    """Google's classifier."""
    layers, width, heads = _BERTS[name]
    config = {"vocab_size": 30522, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    config |= {"intermediate_size": 4 * width, "max_position_embeddings": _BERT_POSITIONS, "type_vocab_size": 2}
    write_atomically(folder / "bert_config.json", json.dumps(config))
    write_atomically(folder / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\nyes\nno\n")
    write_atomically(folder / "train.tsv", "a\t1\t\tyes\nb\t0\t\tno\n")
    flags = {
        "task_name": "cola",
        "do_train": "true",
        "data_dir": folder,
        "output_dir": folder / "out",
        "vocab_file": folder / "vocab.txt",
        "bert_config_file": folder / "bert_config.json",
        "num_train_epochs": 1_000_000,
        "train_batch_size": 8,
        "max_seq_length": _BERT_POSITIONS,
    }
    args = (*gin_flags, "-m", "bert.run_classifier", *(f"--{flag}={value}" for flag, value in flags.items()))
    return Command("run", args, Knobs(None, "train_batch_size", "max_seq_length", _BERT_POSITIONS))
