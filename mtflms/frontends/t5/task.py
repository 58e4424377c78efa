"""The seqio task 'tsv', made from a user's own files."""

from __future__ import annotations

import filecmp
import sys
from collections.abc import Mapping
from pathlib import Path

import seqio
import tensorflow.compat.v1 as tf
from t5.evaluation import metrics

from mtflms.errors import ConfigError
from mtflms.findings import gin_flag
from mtflms.frontends.t5 import copies, spelling, tsv, vocabulary
from mtflms.frontends.t5.tsv_bindings import SPLITS, TsvTask
from mtflms.gin_support import gin_files, gin_state
from mtflms.runtime import journal

NAME = "tsv"

_MAX_CHARACTERS_A_TOKEN = 100  # SentencePiece's pieces have at most 16, unless it is told otherwise.


def register_if_named(
    name: str | None, split: str | None, is_training: bool, chooser: vocabulary.Chooser, folder: Path
) -> None:
    """Checks the files and registers the task, if it is the run's and the run needs a `split` of it.

    Clean copies of the files go into `folder`.
    """
    config = TsvTask()
    paths = {each: path for each in SPLITS if (path := getattr(config, each))}
    if name != NAME or NAME in seqio.TaskRegistry.names():
        if paths and split:
            raise ConfigError(f"TsvTask is bound, but the run's task is {name!r}.", "Add --gin_file=tsv.gin last.")
        return
    if split is None:
        return
    if split not in paths:
        binding = f"TsvTask.{split}" if split in SPLITS else "utils.run.dataset_split"
        value = f"{split}.tsv" if split in SPLITS else "validation"
        raise ConfigError(f"This run reads the split {split!r}, which has no file.", gin_flag(binding, value))
    chosen = chooser.choose(NAME)
    inputs, targets = chosen if isinstance(chosen, tuple) else (chosen, chosen)
    added = "".join(token.content for token in getattr(targets, "added", ()))
    kept = "".join(own for own in copies.STAND_INS if own in added)
    table = {each: _read(path, kept) for each, path in paths.items()}[split]
    _show(table)
    for finding in spelling.findings(table, inputs, targets):
        journal.note(finding)
    is_shuffled = is_training and gin_state.value_of("mesh_train_dataset_fn.shuffle", True)
    copy = copies.write(table, folder / f"{split}.tsv", may_reorder=bool(is_shuffled))

    def lines(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        return lines_of(copy, shuffle_files, seed)

    def as_predicted(text: str | bytes, is_target: bool = False, **_: object) -> str | bytes:
        """No ids say whether a space stood beside an added token, so a right prediction can differ from the table."""
        return targets.decode(targets.encode(text)) if is_target else text

    seqio.TaskRegistry.add(
        NAME,
        source=seqio.FunctionDataSource(lines, splits=[split], num_input_examples={split: len(table.pairs)}),
        preprocessors=[
            _split_at_tab,
            *[_restore_breaks] * bool(kept),
            *[_cut_long_cells] * is_training,
            seqio.preprocessors.tokenize,
            seqio.preprocessors.append_eos_after_trim,
        ],
        output_features={"inputs": seqio.Feature(inputs), "targets": seqio.Feature(targets)},
        postprocess_fn=as_predicted if added else None,
        metric_fns=[metrics.sequence_accuracy, metrics.bleu],
    )


def lines_of(copy: copies.Copy, is_shuffled: bool, seed: int | None) -> tf.data.Dataset:
    """Each line once. No more than one part is in memory."""
    parts = [str(part) for part in copy.parts]
    if not is_shuffled:
        return tf.data.TextLineDataset(parts)

    def shuffled(part: str | tf.Tensor) -> tf.data.Dataset:
        return tf.data.TextLineDataset(part).shuffle(copy.buffer_rows, seed=seed)

    if len(parts) == 1:
        return shuffled(parts[0])
    return tf.data.Dataset.from_tensor_slices(parts).shuffle(len(parts), seed=seed).flat_map(shuffled)


def clean_stock_tsv_files(folder: Path) -> None:
    """Checks the files of T5's own `tsv_dataset_fn`, and points it at a clean copy of any that needs one."""
    binding = "mesh_transformer.tsv_dataset_fn.filename"
    bound = gin_state.value_of(binding)
    is_used = gin_state.refers_to(gin_state.value_of("utils.run.train_dataset_fn"), "tsv_dataset_fn")
    paths = list(bound) if isinstance(bound, list | tuple) else [bound]
    if not is_used or not all(isinstance(path, str) and not gin_files.is_remote(path) for path in paths):
        return
    for index, path in enumerate(paths):
        copy = folder / f"train-{index}.tsv"
        if copy.is_file() and copy.resolve() == Path(path).resolve():  # From the operative config of an earlier run.
            continue
        table = _read(path)
        _show(table)
        copies.write(table, copy, may_reorder=False)
        if Path(path) == table.path and filecmp.cmp(copy, path, shallow=False):
            copy.unlink()
        else:
            paths[index] = str(copy)
            gin_state.bind(gin_state.key_of(binding), paths)


def _read(path: str, kept: str = "") -> tsv.Table:
    table = tsv.read(Path(path).expanduser(), kept=kept)
    for finding in table.findings:
        journal.note(finding)
    return table


def _show(table: tsv.Table) -> None:
    """Prints the first example. It is no finding, since a report is for sharing and the examples may not be."""
    print(f"mtflms: {table.describe()}", file=sys.stderr, flush=True)


@seqio.map_over_dataset
def _split_at_tab(line: tf.Tensor) -> dict[str, tf.Tensor]:
    source, target = tf.io.decode_csv(line, [""] * 2, field_delim="\t", use_quote_delim=False)
    return {"inputs": source, "targets": target}


@seqio.map_over_dataset
def _restore_breaks(cells: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    for character, stand_in in copies.STAND_INS.items():
        cells = {name: tf.strings.regex_replace(cell, stand_in, character) for name, cell in cells.items()}
    return cells


def _cut_long_cells(dataset: tf.data.Dataset, sequence_length: Mapping[str, int] | None) -> tf.data.Dataset:
    """Training reads only a cell's first tokens, but seqio would tokenize all of it and keep its text in a buffer."""
    lengths = sequence_length or {}

    def cut(cells: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return cells | {
            name: tf.strings.substr(cell, 0, lengths[name] * _MAX_CHARACTERS_A_TOKEN, unit="UTF8_CHAR")
            for name, cell in cells.items()
            if name in lengths
        }

    return dataset.map(cut)
