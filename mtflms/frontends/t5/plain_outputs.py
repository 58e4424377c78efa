"""Writes predictions as plain UTF-8 too. Stock writes each as a Python literal, such as b'sch\\xc3\\xb6n'."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from mtflms.files import write_atomically
from mtflms.gin_support import gin_files
from mtflms.patches import Stock


def write_both(stock: Stock, lines: Iterable[object], filename: str) -> None:
    """Wraps `write_lines_to_file`. A file that stock writes as text gets no second one."""
    items = list(lines)
    stock(items, filename)
    if not any(isinstance(item, bytes) for item in items):
        return
    # Outputs go with inputs by their line numbers, so nothing that a reader takes for a line's end may stay.
    texts = [" ".join(_text(item).splitlines()) for item in items]
    # Not OUTPUT-STEP.txt: programs find the latest predictions by the pattern OUTPUT-*.
    stepped = re.fullmatch(r"(.*?)(?:\.txt)?-(\d+)", filename, re.DOTALL)
    path = f"{stepped[1]}.{stepped[2]}.txt" if stepped else f"{filename}.txt"
    if gin_files.is_remote(path):
        stock(texts, path)
    else:
        write_atomically(path, "".join(f"{text}\n" for text in texts))
    if stepped:
        print(f"mtflms: the predictions are in {path}", file=sys.stderr, flush=True)


def _text(item: object) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)
