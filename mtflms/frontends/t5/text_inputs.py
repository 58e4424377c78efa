"""Reads the files to predict or score from: one example on each line."""

from __future__ import annotations

from mtflms.errors import ConfigError
from mtflms.files import read_text
from mtflms.frontends.t5.tsv_bindings import TsvTask
from mtflms.gin_support import gin_files
from mtflms.patches import Stock
from mtflms.units import MIB

MAX_FILE_BYTES = 512 * MIB  # Mesh TF holds all of their tokens in memory.


def check(setting: str, path: str) -> None:
    """Reads the file that a binding or flag names, so that a wrong one is refused before the model is built."""
    if gin_files.is_remote(path):
        return
    try:
        text = _text(path)
    except ConfigError as error:
        raise ConfigError(f"{setting} is {path!r}. {error.finding.message}", error.finding.fix) from None
    if not text:
        raise ConfigError(f"{setting} is {path!r}, which is empty.", "Put one example on each line.")


def read(stock: Stock, input_filename: str, ignore_comments: bool = False) -> list[str]:
    """Wraps Mesh TF's `get_inputs_from_file`, which takes only plain UTF-8."""
    if gin_files.is_remote(input_filename):
        return stock(input_filename, ignore_comments)
    # A blank line inside the file stays, so that the outputs keep their line numbers.
    lines = _text(input_filename).split("\n")
    return [line.rstrip() for line in lines if not (ignore_comments and line.startswith("#"))]


def _text(path: str) -> str:
    return read_text(path, MAX_FILE_BYTES, TsvTask().text_encoding()).rstrip()
