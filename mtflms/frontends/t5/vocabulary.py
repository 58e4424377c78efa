"""Chooses a run's vocabulary. T5 itself overwrites the user's binding, by default with a file in Google Cloud."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import gin
import seqio
import tensorflow.compat.v1 as tf
from t5.data.utils import DEFAULT_SPM_PATH

from mtflms import patches, saved_vocabulary
from mtflms.errors import ConfigError
from mtflms.files import read_bytes, write_atomically
from mtflms.findings import Finding, gin_flag
from mtflms.frontends.t5.added_tokens import WithAddedTokens
from mtflms.gin_support import gin_files, gin_state
from mtflms.runtime import journal
from mtflms.runtime.process import PROCESS
from mtflms.saved_vocabulary import DEFAULT_EXTRA_IDS, MAX_EXTRA_IDS, PIECES_FILE_NAME, AddedToken, SavedVocabulary
from mtflms.units import MIB

MAX_FILE_BYTES = 64 * MIB

Vocabularies: TypeAlias = seqio.Vocabulary | tuple[seqio.Vocabulary, ...]  # A pair is for inputs and targets.

_FIX = gin_flag("SentencePiece.model_file", PIECES_FILE_NAME)


def register_bytes() -> None:
    """Makes `@seqio.ByteVocabulary()` a Gin value, unless a module of the user's has done so."""
    if not gin_state.matching_selectors("ByteVocabulary"):
        # Under our name, it stays out of the operative config, which stock has to load.
        gin.external_configurable(seqio.ByteVocabulary, module="mtflms.seqio")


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
    """In order: SentencePiece.model_file, `run.vocabulary`, the task's own, and the one saved with the weights."""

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
        folder, saved = self._beside_weights()
        chosen = self._choose(task_name, folder, saved)
        if saved.added and not isinstance(_each(chosen)[0], WithAddedTokens):
            message = (
                f"The model in {folder} has tokens that were added in Transformers, such as "
                f"{saved.added[0].content[:80]!r}, and the run's own vocabulary does not know them."
            )
            fix = "Give the examples as a table, with tsv.gin, and do not bind utils.run.vocabulary."
            journal.note(Finding("added_tokens_unused", "warning", message, fix))
        return chosen

    def _choose(self, task_name: str | None, folder: Path | None, saved: SavedVocabulary) -> Vocabularies:
        config = SentencePiece()
        is_bound = gin_state.value_of("SentencePiece.extra_ids") is not None
        extra_ids = config.extra_ids if is_bound or saved.is_bytes else saved.extra_ids
        if config.model_file:
            return _load(config.model_file, extra_ids, saved.added)
        if self.bound_vocabulary is not None:
            return gin_state.evaluated(self.bound_vocabulary)
        name = self.named_task or task_name or self.task_name()
        is_known = name in {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}
        of_task = patches.T5_GET_VOCABULARY.stock(name) if is_known or (self.is_on_tpu and not name) else None
        if of_task is not None and (self.is_on_tpu or not _is_in_the_cloud(of_task)):
            return of_task
        if saved.is_bytes:
            return seqio.ByteVocabulary(saved.extra_ids)
        if folder:
            return _load(str(folder / PIECES_FILE_NAME), extra_ids, saved.added)
        if of_task is not None:
            message = f"The vocabulary of the task {name!r} is {DEFAULT_SPM_PATH}. Offline, the run waits for it."
            journal.note(Finding("remote_vocabulary", "warning", message, _FIX))
            return of_task
        if name and name != "tsv":
            raise ConfigError(
                f"No task or mixture is called {name!r}.", "Check MIXTURE_NAME, or add --module_import=MODULE."
            )
        raise ConfigError(
            f"No vocabulary is named, and {self.model_dir} has no {PIECES_FILE_NAME}.",
            f"{_FIX}, or for a byte-level model --gin_file=bytes.gin",
        )

    def files_to_keep(self) -> dict[str, bytes]:
        """What the model_dir lacks of a local vocabulary. Raises if it holds another."""
        sides = _each(self.choose())
        if gin_files.is_remote(self.model_dir):
            return {}
        is_bytes = all(isinstance(side, seqio.ByteVocabulary) for side in sides)
        files = {getattr(side, "sentencepiece_model_file", None) for side in sides}
        source = files.pop() if len(files) == 1 else None
        if not is_bytes and (not source or gin_files.is_remote(str(source))):
            return {}
        folder = Path(self.model_dir)
        kept, saved = folder / PIECES_FILE_NAME, saved_vocabulary.read(folder)
        if saved and saved.is_bytes and not is_bytes:
            raise ConfigError(
                f"The model in {folder} goes with a vocabulary of bytes, and {source} is another.",
                f"Give a new --model_dir, or {gin_flag('SentencePiece.model_file', None)}",
            )
        content = read_bytes(source, MAX_FILE_BYTES) if source else None
        has_pieces = kept.exists() and not (saved and saved.is_bytes)
        if has_pieces and read_bytes(kept, MAX_FILE_BYTES) != content:
            raise ConfigError(
                f"The model in {self.model_dir} goes with {kept}, and {source or 'bytes'} is another vocabulary.",
                f"Give a new --model_dir, or {gin_flag('SentencePiece.model_file', str(kept))}",
            )
        used = SavedVocabulary(is_bytes, sides[0].extra_ids, getattr(sides[0], "added", ()))
        if saved and saved.added and not used.added:
            raise ConfigError(
                f"The model in {folder} goes with added tokens, which the run's vocabulary lacks.",
                "Give a new --model_dir, and this checkpoint as utils.run.init_checkpoint.",
            )
        record = {} if used == (saved or SavedVocabulary()) else {saved_vocabulary.FILE_NAME: used.to_json()}
        return record | ({PIECES_FILE_NAME: content} if content and not kept.exists() else {})

    def _beside_weights(self) -> tuple[Path | None, SavedVocabulary]:
        """The first folder that has a vocabulary, and what it says of it."""
        for folder in (Path(name) for name in self.folders if not gin_files.is_remote(name)):
            if (saved := saved_vocabulary.read(folder)) or (folder / PIECES_FILE_NAME).is_file():
                return folder, saved or SavedVocabulary()
        return None, SavedVocabulary()


@contextlib.contextmanager
def kept_with_model(files: dict[str, bytes], model_dir: str) -> Iterator[None]:
    """Puts the vocabulary where later runs find it, once training starts. A run that is refused ties nothing down."""

    class Hook(tf.train.SessionRunHook):
        def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
            for name, content in files.items():
                write_atomically(Path(model_dir) / name, content)

    with PROCESS.with_training_hook(lambda spec, batch_size: Hook()):
        yield


def _each(vocabulary: Vocabularies) -> tuple[seqio.Vocabulary, ...]:
    return vocabulary if isinstance(vocabulary, tuple) else (vocabulary,)


def _is_in_the_cloud(vocabulary: Vocabularies) -> bool:
    return all(getattr(each, "sentencepiece_model_file", None) == DEFAULT_SPM_PATH for each in _each(vocabulary))


def _load(path: str, extra_ids: int, added: tuple[AddedToken, ...]) -> seqio.Vocabulary:
    if not gin_files.is_remote(path):
        path = str(Path(path).expanduser())
        model = saved_vocabulary.processor(path, read_bytes(path, MAX_FILE_BYTES))
        if (model.pad_id(), model.eos_id()) != (0, 1):
            message = f"T5 pads with id 0 and ends with id 1, but {path} has {model.pad_id()} and {model.eos_id()}."
            fix = "Train the vocabulary with pad_id=0, eos_id=1, unk_id=2 and bos_id=-1."
            journal.note(Finding("vocabulary_ids", "warning", message, fix))
    return WithAddedTokens(path, extra_ids, added) if added else seqio.SentencePieceVocabulary(path, extra_ids)
