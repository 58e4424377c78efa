"""A SentencePiece vocabulary that reads the tokens which were added in Transformers, as Transformers does."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import sentencepiece
import seqio
import tensorflow.compat.v1 as tf
import tensorflow_text
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from mtflms import saved_vocabulary
from mtflms.errors import ConfigError
from mtflms.saved_vocabulary import SENTINEL, SPACE, AddedToken


class WithAddedTokens(seqio.SentencePieceVocabulary):
    """Text is cut at each added token, the longest first, and each stretch between them is encoded by itself.

    So it is at the sentinels and at `</s>`, which an added `<` would otherwise take apart.
    """

    def __init__(self, path: str, extra_ids: int, added: Sequence[AddedToken]) -> None:
        super().__init__(path, extra_ids)
        proto = ModelProto.FromString(super().sp_model)
        self._size = len(proto.pieces)
        words = (own.piece.removeprefix(SPACE) for own in proto.pieces)
        self._ids = {word: number for number, word in enumerate(words) if SENTINEL.fullmatch(word)}
        special = (proto.SentencePiece.CONTROL, proto.SentencePiece.UNKNOWN)
        self._ids |= {own.piece: number for number, own in enumerate(proto.pieces) if own.type in special}
        if lost := saved_vocabulary.misplaced(added, [own.piece for own in proto.pieces]):
            raise ConfigError(
                f"The model has {lost.content!r} at the id {lost.id:,}, and {path} with {extra_ids} sentinels "
                "does not leave it that place.",
                "Unbind SentencePiece.model_file and SentencePiece.extra_ids.",
            )
        for token in added:
            self._ids[token.content] = token.id
            if token.id >= self._size:
                proto.pieces.add(piece=token.content, type=proto.SentencePiece.USER_DEFINED)
        self.added, self._content = tuple(added), proto.SerializeToString()
        # Backwards, a token comes before each that it begins with.
        self._pattern = f"({'|'.join(map(re.escape, sorted(self._ids, reverse=True)))})"

    @property
    def vocab_size(self) -> int:
        """Without the added tokens: span corruption counts its sentinels down from here."""
        return self._size

    @property
    def sp_model(self) -> bytes:
        return self._content

    @property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        return _processor(self.sentencepiece_model_file, self._content)

    def _encode(self, s: str | bytes) -> list[int]:
        parts = re.split(self._pattern, tf.compat.as_text(s))
        return [
            own for part in parts for own in ([self._ids[part]] if part in self._ids else self.tokenizer.encode(part))
        ]

    def _encode_tf(self, s: str | tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
        if isinstance(s, tf.RaggedTensor):
            return s.with_values(self._encode_tf(s.values))
        if (rank := (texts := tf.convert_to_tensor(s)).shape.rank or 0) > 1:
            return self._encode_tf(tf.RaggedTensor.from_tensor(texts))
        parts = tensorflow_text.regex_split(tf.reshape(texts, [-1]), self._pattern, self._pattern)
        # No lookup table, which each session would have to initialize.
        places = tf.unique(tf.concat([list(self._ids), parts.values], 0)).idx[len(self._ids) :]
        is_added = places < len(self._ids)
        whole = tf.gather(list(self._ids.values()), tf.boolean_mask(places, is_added))
        added = tf.RaggedTensor.from_row_lengths(whole, tf.cast(is_added, tf.int64))
        others = self.tf_tokenizer.tokenize(tf.where_v2(is_added, "", parts.values))
        ids = parts.with_values(tf.concat([added, others], 1)).merge_dims(1, 2)
        return ids if rank else ids.values


_processor = functools.cache(saved_vocabulary.processor)
