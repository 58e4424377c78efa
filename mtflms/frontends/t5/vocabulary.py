"""Chooses a run's vocabulary. T5 itself overwrites the user's binding, by default with a file in Google Cloud."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import gin
import sentencepiece
import seqio
import tensorflow.compat.v1 as tf
from t5.data.utils import DEFAULT_EXTRA_IDS, DEFAULT_SPM_PATH

from mtflms import patches
from mtflms.errors import ConfigError
from mtflms.files import read_bytes, write_atomically
from mtflms.findings import Finding, gin_flag
from mtflms.gin_support import gin_files, gin_state
from mtflms.runtime import journal
from mtflms.runtime.process import PROCESS
from mtflms.units import MIB

FILE_NAME = "spiece.model"
MAX_FILE_BYTES = 64 * MIB
MAX_EXTRA_IDS = 100_000

Vocabularies: TypeAlias = seqio.Vocabulary | tuple[seqio.Vocabulary, ...]  # A pair is for inputs and targets.

_FIX = gin_flag("SentencePiece.model_file", FILE_NAME)


@gin.configurable(module="mtflms")
@dataclass(frozen=True)
class SentencePiece:
    """A SentencePiece model, and the number of sentinel ids that T5 adds to it."""

    model_file: str | None = None
    extra_ids: int = DEFAULT_EXTRA_IDS

    def __post_init__(self) -> None:
        if not isinstance(self.model_file, str | None):
            raise ConfigError(f"SentencePiece.model_file is {self.model_file!r}, not a path.", _FIX)
        if type(self.extra_ids) is not int or not 0 <= self.extra_ids <= MAX_EXTRA_IDS:
            raise ConfigError(
                f"SentencePiece.extra_ids is {self.extra_ids!r}, not a whole number from 0 to {MAX_EXTRA_IDS}.",
                gin_flag("SentencePiece.extra_ids", DEFAULT_EXTRA_IDS),
            )


@dataclass(frozen=True)
class Chooser:
    """In order: SentencePiece.model_file, `run.vocabulary`, the task's own, and a spiece.model beside the weights."""

    model_dir: str
    folders: tuple[str, ...]
    bound_vocabulary: object
    named_task: str | None
    is_on_tpu: bool

    @classmethod
    def from_gin(cls, model_dir: str, pretrained_dir: str, named_task: str | None, is_on_tpu: bool) -> Chooser:
        """Call it before T5 overwrites `run.vocabulary`."""
        bound = gin_state.value_of("utils.run.vocabulary")
        start = gin_state.value_of("utils.run.init_checkpoint")
        start_folders = (start, start.rpartition("/")[0] or ".") if isinstance(start, str) and start else ()
        folders = tuple(filter(None, (model_dir, pretrained_dir, *start_folders)))
        is_t5s_own = gin_state.refers_to(bound, "get_vocabulary")
        return cls(model_dir, folders, None if is_t5s_own else bound, named_task, is_on_tpu)

    def task_name(self) -> str | None:
        return gin_state.value_of("%MIXTURE_NAME")

    def choose(self, task_name: str | None = None) -> Vocabularies:
        """Stands in for `t5.models.utils.get_vocabulary`."""
        config = SentencePiece()
        if config.model_file:
            return _load(config.model_file, config.extra_ids)
        if self.bound_vocabulary is not None:
            return gin_state.evaluated(self.bound_vocabulary)
        name = self.named_task or task_name or self.task_name()
        is_known = name in {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}
        of_task = patches.T5_GET_VOCABULARY.stock(name) if is_known or (self.is_on_tpu and not name) else None
        if of_task is not None and (self.is_on_tpu or not _is_in_the_cloud(of_task)):
            return of_task
        if found := self._beside_weights():
            return _load(str(found), config.extra_ids)
        if of_task is not None:
            message = f"The vocabulary of the task {name!r} is {DEFAULT_SPM_PATH}. Offline, the run waits for it."
            journal.note(Finding("remote_vocabulary", "warning", message, _FIX))
            return of_task
        if name and name != "tsv":
            raise ConfigError(
                f"No task or mixture is called {name!r}.", "Check MIXTURE_NAME, or add --module_import=MODULE."
            )
        raise ConfigError(f"No vocabulary is named, and {self.model_dir} has no {FILE_NAME}.", _FIX)

    def file_to_keep(self) -> bytes | None:
        """A local vocabulary that the model_dir lacks. Raises if it holds another."""
        chosen = self.choose()
        files = {getattr(each, "sentencepiece_model_file", None) for each in _each(chosen)}
        source = files.pop() if len(files) == 1 else None
        if not source or gin_files.is_remote(str(source)) or gin_files.is_remote(self.model_dir):
            return None
        content, kept = read_bytes(source, MAX_FILE_BYTES), Path(self.model_dir) / FILE_NAME
        if not kept.exists():
            return content
        if read_bytes(kept, MAX_FILE_BYTES) != content:
            raise ConfigError(
                f"The model in {self.model_dir} goes with {kept}, and {source} is another vocabulary.",
                f"Give a new --model_dir, or {gin_flag('SentencePiece.model_file', str(kept))}",
            )
        return None

    def _beside_weights(self) -> Path | None:
        paths = (Path(folder) / FILE_NAME for folder in self.folders if not gin_files.is_remote(folder))
        return next((path for path in paths if path.is_file()), None)


@contextlib.contextmanager
def kept_with_model(content: bytes, model_dir: str) -> Iterator[None]:
    """Puts the vocabulary where later runs find it, once training starts. A run that is refused ties nothing down."""

    class Hook(tf.train.SessionRunHook):
        def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
            write_atomically(Path(model_dir) / FILE_NAME, content)

    with PROCESS.with_training_hook(lambda spec, batch_size: Hook()):
        yield


def _each(vocabulary: Vocabularies) -> tuple[seqio.Vocabulary, ...]:
    return vocabulary if isinstance(vocabulary, tuple) else (vocabulary,)


def _is_in_the_cloud(vocabulary: Vocabularies) -> bool:
    return all(getattr(each, "sentencepiece_model_file", None) == DEFAULT_SPM_PATH for each in _each(vocabulary))


def _load(path: str, extra_ids: int) -> seqio.Vocabulary:
    if not gin_files.is_remote(path):
        path = str(Path(path).expanduser())
        model, content = sentencepiece.SentencePieceProcessor(), read_bytes(path, MAX_FILE_BYTES)
        try:
            model.LoadFromSerializedProto(content)
        except (RuntimeError, OSError, ValueError):
            raise ConfigError(
                f"The vocabulary {path} is not a SentencePiece model.", "Give the .model file, not the .vocab file."
            ) from None
        if (model.pad_id(), model.eos_id()) != (0, 1):
            message = f"T5 pads with id 0 and ends with id 1, but {path} has {model.pad_id()} and {model.eos_id()}."
            fix = "Train the vocabulary with pad_id=0, eos_id=1, unk_id=2 and bos_id=-1."
            journal.note(Finding("vocabulary_ids", "warning", message, fix))
    return seqio.SentencePieceVocabulary(path, extra_ids)
