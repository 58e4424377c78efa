"""The values in an operative config, as plain data. Nothing is imported or bound, so stale names do no harm."""

from __future__ import annotations

import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gin import config_parser

from mtflms.errors import ConfigError
from mtflms.files import read_text

_FIX = "Give the operative_config.gin that training wrote, with --config FILE."


@dataclass(frozen=True)
class Reference:
    """`@name`, without its scope and module."""

    name: str

    def __repr__(self) -> str:
        return f"@{self.name}"


@dataclass(frozen=True)
class _Macro:
    name: str


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Reference:
        return Reference(_last_word(scoped_selector))

    def macro(self, name: str) -> _Macro:
        return _Macro(name)


class GinValues:
    """A setting is named as `Class.parameter`, with no module."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values: dict[tuple[str, str], object] = {}
        self._macros: dict[str, object] = {}
        for statement in _statements(path):
            if isinstance(statement, config_parser.IncludeStatement):
                raise ConfigError(f"{path} includes {statement.filename!r}, so it is no operative config.", _FIX)
            if isinstance(statement, config_parser.BindingStatement):
                scope, selector, parameter, value, _ = statement
                if parameter:
                    self._values[scope, f"{_last_word(selector)}.{parameter}"] = value
                else:
                    self._macros["/".join(filter(None, (scope, selector)))] = value

    def get(self, setting: str, default: object, scope: str = "") -> object:
        """What is bound in the scope, or else outside it."""
        value = self._values.get((scope, setting), self._values.get(("", setting), default))
        try:
            return self._expanded(value)
        except RecursionError:
            raise ConfigError(f"{self.path} sets {setting} from macros that go in a circle.", _FIX) from None

    def _expanded(self, value: object) -> object:
        if isinstance(value, _Macro):
            if value.name not in self._macros:
                raise ConfigError(f"{self.path} reads the macro {value.name}, and does not set it.", _FIX)
            return self._expanded(self._macros[value.name])
        return [self._expanded(item) for item in value] if isinstance(value, list | tuple) else value


def _statements(path: Path) -> Iterator[object]:
    text, parser = read_text(path), None
    try:
        parser = config_parser.ConfigParser(text + "\n", _Delegate())
        yield from parser
    except (SyntaxError, tokenize.TokenError, RecursionError, LookupError, TypeError, ValueError):
        # Gin's own message quotes the line, which may hold a secret.
        line = parser.current_token.start[0] if parser else 1
        raise ConfigError(f"{path}, line {line}: Gin cannot parse this.", _FIX) from None


def _last_word(selector: str) -> str:
    return selector.rpartition("/")[2].rpartition(".")[2]
