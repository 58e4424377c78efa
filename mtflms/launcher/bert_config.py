"""Lets BERT's programs read their config as people save it. They take only plain UTF-8 themselves."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtflms.errors import ConfigError
from mtflms.files import read_text

_FLAG = "--bert_config_file"


@contextlib.contextmanager
def cleaned(args: Sequence[str]) -> Iterator[list[str]]:
    """Yields `args`, with a clean copy in place of a config that needs one."""
    words = list(args)
    with contextlib.ExitStack() as stack:
        for number, word in enumerate(args):
            prefix = f"{_FLAG}=" if word.startswith(f"{_FLAG}=") else ""
            path = Path(word.removeprefix(prefix))
            if (prefix or (number and args[number - 1] == _FLAG)) and path.is_file():
                text = _checked(path)
                if text.encode() != path.read_bytes().replace(b"\r\n", b"\n"):
                    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mtflms-")), path.name)
                    copy.write_text(text, encoding="utf-8")
                    words[number] = f"{prefix}{copy}"
        yield words


def _checked(path: Path) -> str:
    text = read_text(path)
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}, is not JSON: {error.msg}.", "Correct that line.") from None
    return text
