"""The seqio task 'tsv', made from a user's own files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gin
import seqio
import tensorflow.compat.v1 as tf
from t5.evaluation import metrics

from mtflms.errors import ConfigError
from mtflms.files import write_atomically
from mtflms.findings import Finding, gin_flag
from mtflms.integrations import gin_files, gin_state, journal
from mtflms.integrations.t5 import tsv, vocabulary

NAME = "tsv"

_SPLITS = ("train", "validation", "test")
_SHUFFLE_ROWS = 1_000_000


@gin.configurable(module="mtflms")
@dataclass(frozen=True)
class TsvTask:
    """The file of INPUT<tab>TARGET lines for each split. `header` says whether they have one; None guesses."""

    train: str | None = None
    validation: str | None = None
    test: str | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        for split in _SPLITS:
            if not isinstance(path := getattr(self, split), str | None):
                raise ConfigError(f"TsvTask.{split} is {path!r}, not a path.", gin_flag(f"TsvTask.{split}", "FILE"))
        if not isinstance(self.header, bool | None):
            raise ConfigError(f"TsvTask.header is {self.header!r}.", "Give True, False or None, without quotes.")


def register_if_named(name: str | None, split: str | None, chooser: vocabulary.Chooser, folder: Path) -> None:
    """Checks the files and registers the task, if it is the run's and the run needs a `split` of it.

    Clean copies of the files go into `folder`.
    """
    config = TsvTask()
    paths = {each: path for each in _SPLITS if (path := getattr(config, each))}
    if name != NAME or NAME in seqio.TaskRegistry.names():
        if paths and split:
            raise ConfigError(f"TsvTask is bound, but the run's task is {name!r}.", "Add --gin_file=tsv.gin last.")
        return
    if split is None:
        return
    if split not in paths:
        binding = f"TsvTask.{split}" if split in _SPLITS else "utils.run.dataset_split"
        value = f"{split}.tsv" if split in _SPLITS else "validation"
        raise ConfigError(f"This run reads the split {split!r}, which has no file.", gin_flag(binding, value))
    tables = {each: _read(path, config.header) for each, path in paths.items()}
    copy, rows = folder / f"{split}.tsv", len(tables[split].pairs)
    write_atomically(copy, tables[split].as_text())

    def lines(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        dataset = tf.data.TextLineDataset(str(copy))
        return dataset.shuffle(min(rows, _SHUFFLE_ROWS), seed=seed) if shuffle_files else dataset

    chosen = chooser.choose(NAME)
    inputs, targets = chosen if isinstance(chosen, tuple) else (chosen, chosen)
    seqio.TaskRegistry.add(
        NAME,
        source=seqio.FunctionDataSource(lines, splits=[split], num_input_examples={split: rows}),
        preprocessors=[_split_at_tab, seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        output_features={"inputs": seqio.Feature(inputs), "targets": seqio.Feature(targets)},
        metric_fns=[metrics.sequence_accuracy, metrics.bleu],
    )


def clean_stock_tsv_files(folder: Path) -> None:
    """Checks the files of T5's own `tsv_dataset_fn`, and points it at a clean copy of any that needs one."""
    binding = "mesh_transformer.tsv_dataset_fn.filename"
    bound = gin_state.value_of(binding)
    is_used = gin_state.refers_to(gin_state.value_of("utils.run.train_dataset_fn"), "tsv_dataset_fn")
    paths = list(bound) if isinstance(bound, list | tuple) else [bound]
    if not is_used or not all(isinstance(path, str) and not gin_files.is_remote(path) for path in paths):
        return
    for index, path in enumerate(paths):
        clean = _read(path, TsvTask().header).as_text().encode()
        if clean.rstrip(b"\n") != Path(path).read_bytes().rstrip(b"\n"):
            paths[index] = str(folder / f"train-{index}.tsv")
            write_atomically(paths[index], clean)
            gin_state.bind(gin_state.key_of(binding), paths)


def _read(path: str, header: bool | None) -> tsv.Table:
    table = tsv.read(Path(path).expanduser(), header)
    if table.header and header is None:
        message = f"The first row of {path}, {list(table.header)}, is taken for a header."
        journal.note(Finding("tsv_header", "harmless", message, f"If it is data: {gin_flag('TsvTask.header', False)}"))
    if lines := table.half_empty_lines:
        message = (
            f"{path} has {len(lines)} line(s) with an empty input or target, first line {lines[0]}. They are used."
        )
        journal.note(Finding("tsv_empty_cell", "warning", message, "Remove those that are not examples."))
    return table


@seqio.map_over_dataset
def _split_at_tab(line: Any) -> dict[str, Any]:
    source, target = tf.io.decode_csv(line, [""] * 2, field_delim="\t", use_quote_delim=False)
    return {"inputs": source, "targets": target}
