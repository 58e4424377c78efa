"""A small text task with its vocabulary: writing spoken digits as figures."""

from __future__ import annotations

import io
import random
from pathlib import Path

from mtflms.files import write_atomically

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def write(folder: Path, examples: int = 2000) -> None:
    """Writes train.tsv, validation.tsv and spiece.model. The same call gives the same files."""
    import sentencepiece

    chance = random.Random(0)
    numbers = [chance.choices(range(10), k=chance.randint(3, 9)) for _ in range(examples + 16)]
    pairs = [(f"in figures: {' '.join(_DIGITS[d] for d in digits)}", " ".join(map(str, digits))) for digits in numbers]
    for name, part in (("train", pairs[:examples]), ("validation", pairs[examples:])):
        write_atomically(folder / f"{name}.tsv", "".join(f"{source}\t{target}\n" for source, target in part))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for pair in pairs for text in pair),
        model_writer=model,
        model_type="word",
        vocab_size=64,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        # T5's special ids.
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    write_atomically(folder / "spiece.model", model.getvalue())
