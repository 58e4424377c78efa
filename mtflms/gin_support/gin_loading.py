"""Parses Gin files and `--gin_param` values one statement at a time.

So each error can name its file and line, an old operative config can lose just what is stale in it, and later
checks can ask who bound a value.
"""

from __future__ import annotations

import difflib
import importlib.util
import itertools
import re
import tokenize
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

import gin
from gin import config as gin_config
from gin import config_parser
from gin.config import Configurable, ParseContext
from gin.config_parser import BindingStatement, ImportStatement, IncludeStatement

from mtflms import redaction
from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.gin_support import gin_files, gin_state

MAX_INCLUDE_DEPTH = 200  # Well within Python's stack.

Kind = Literal["command", "file", "packaged", "operative", "tpu_operative"]

_BARE_VALUE = re.compile(r"""\s*([\w./]+)\s*=\s*([^\s'"\[({@%](?:[^\n]*\S)?)\s*""")
_GIN_LITERAL = re.compile(r"True|False|None|-?(0|[1-9][\d_]*|(\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_OPERATIVE_HEADING = re.compile(r"(?m)^# Parameters for \S+:$")


@dataclass(frozen=True)
class Origin:
    """Where a statement stands. An operative config records a past run, so its values are not the user's wishes."""

    kind: Kind
    place: str
    order: int = field(default_factory=itertools.count().__next__)

    @property
    def is_operative(self) -> bool:
        return self.kind in ("operative", "tpu_operative")

    @property
    def is_by_hand(self) -> bool:
        return self.kind in ("command", "file")


# One for the process, as is Gin's config, which it annotates. The value tells whether code has bound another since.
_origins: dict[gin_state.Key, tuple[object, Origin]] = {}


def origin_of(key: gin_state.Key) -> Origin | None:
    """Who bound what is bound now. None if nothing is, or if Python code did."""
    value, origin = _origins.get(key, (None, None))
    return origin if gin_state.bound_to(key) is value else None


@dataclass
class Loader:
    """Applies statements to Gin's global config.

    Attributes:
        stale_names: Configurables that are known to be gone. Their bindings are dropped from any file.
        drop_all_unknown: Whether to treat every file as an old operative config.
    """

    stale_names: Collection[str] = ()
    drop_all_unknown: bool = False
    macros_mentioned: set[str] = field(default_factory=set)
    _dropped: list[str] = field(default_factory=list)
    _masked: dict[gin_state.Key, tuple[str, Origin]] = field(default_factory=dict)

    def load(self, files: Iterable[str] = (), params: Iterable[str] = ()) -> None:
        """Parses the files, then the `--gin_param` values."""
        for name in files:
            self._load_file(name, (), "--gin_file")
        with gin_config._parse_scope() as context:
            for param in params:
                self._load_text(_quoted_if_own(param), "command", None, (), context)
        gin_config._IMPORTS.update(context.imports)
        for binding, origin in self._masked.values():
            raise ConfigError(
                f"{origin.place}: {binding} has a mask where a secret was.",
                "Put the real value there, or add a --gin_param that binds it.",
            )

    def findings(self) -> list[Finding]:
        """What was dropped, if anything was."""
        if not self._dropped:
            return []
        message = f"Dropped {len(self._dropped)} Gin statement(s) naming things that the installed packages lack."
        fix = "Nothing, for a released config. If one is yours, check its spelling or add --module_import=MODULE."
        return [Finding("gin_stale_config", "warning", message, fix, tuple(self._dropped))]

    def _load_file(self, name: str, parents: tuple[str, ...], asked_by: str) -> None:
        path, text = gin_files.read(name, parents[-1] if parents else None, asked_by)
        if path in parents or len(parents) >= MAX_INCLUDE_DEPTH:
            raise ConfigError(
                f"{asked_by} includes {name!r} in a circle, or more than {MAX_INCLUDE_DEPTH} files deep.",
                "Remove that line.",
            )
        kind: Kind = "packaged" if gin_files.is_packaged(path) else "file"
        if "operative_config" in path.rpartition("/")[2] or _OPERATIVE_HEADING.search(text):
            kind = "tpu_operative" if "tpu_mesh_shape" in text else "operative"
        with gin_config._parse_scope() as context:
            self._load_text(text, kind, path, (*parents, path), context)
        gin_config._IMPORTS.update(context.imports)

    def _load_text(
        self, text: str, kind: Kind, path: str | None, parents: tuple[str, ...], context: ParseContext
    ) -> None:
        redaction.of_process().learn(text)
        flag = "" if path else f"--gin_param {redaction.of_process().argument(text)[:200]!r}"

        def place(line: int | None) -> str:
            return flag or f"{path}, line {line or 1}"

        parser = None
        try:
            parser = config_parser.ConfigParser(text + "\n", _Delegate())
            for statement in parser:
                origin = Origin(kind, place(statement.location.line_num))
                if isinstance(statement, BindingStatement):
                    self._bind(statement, origin)
                elif isinstance(statement, ImportStatement):
                    self._import(statement, origin, context)
                elif isinstance(statement, IncludeStatement):
                    self._load_file(statement.filename, parents, origin.place)
        except (SyntaxError, tokenize.TokenError, RecursionError, LookupError, TypeError, ValueError) as error:
            line = min(parser.current_token.start[0], text.rstrip().count("\n") + 1) if parser else 1
            source = text.split("\n")[line - 1]
            if redaction.MASK in source:
                raise ConfigError(
                    f"{place(line)} has a mask where a secret was.", "Put the real value there."
                ) from None
            # Gin quotes the word that it stopped at, which may be any part of a secret.
            is_private = isinstance(error, SyntaxError) and _has_secret(text, line)
            reason = "Gin cannot parse this value." if is_private else _reason(error)
            raise ConfigError(f"{place(line)}: {reason}", _syntax_fix(source, path is None)) from None

    def _import(self, statement: ImportStatement, origin: Origin, context: ParseContext) -> None:
        try:
            context.process_import(statement)
        except ImportError as error:
            self._dropped.append(f"{origin.place}: {statement.format()} ({error})")

    def _bind(self, statement: BindingStatement, origin: Origin) -> None:
        scope, selector, parameter, value, _ = statement
        name = "/".join(filter(None, (scope, selector)))
        binding = f"{name}.{parameter}" if parameter else name
        items = list(gin_config._iterate_flattened_values(value))
        gone = [item.selector for item in items if isinstance(item, _Unknown)]
        configurable = _lookup(selector) if parameter else None
        # Mesh TF's `train_model` was once configurable, and its old bindings are not meant for ours.
        if parameter and (not configurable or (selector in self.stale_names and configurable.module == "mtflms")):
            gone.insert(0, selector)
        lenient = origin.is_operative or self.drop_all_unknown
        if gone and (lenient or gone[0] in self.stale_names):
            self._dropped.append(f"{origin.place}: {binding} (there is no {gone[0]})")
            return
        if gone:
            raise ConfigError(
                f"{origin.place}: no configurable is called {gone[0]!r}.", _unknown_name_fix(gone[0], statement)
            )
        try:
            key = gin_state.key_of(binding) if parameter else gin_state.macro_key(name)
        except ValueError as error:
            if not lenient:
                raise ConfigError(f"{origin.place}: {error}", _unknown_parameter_fix(configurable, statement)) from None
            self._dropped.append(f"{origin.place}: {binding} (there is no such parameter)")
            return
        if origin.is_operative and _needs_missing_package(key, value):
            self._dropped.append(f"{origin.place}: {binding} (it needs tensor2tensor)")
            return
        gin.bind_parameter(key, value)
        _origins[key] = (value, origin)
        self._masked.pop(key, None)
        if any(isinstance(item, str) and redaction.MASK in item for item in items):
            self._masked[key] = (binding, origin)
        self.macros_mentioned.update(gin_state.macros_in(value))


_Unknown = gin_config._UnknownConfigurableReference


class _Delegate(gin_config.ParserDelegate):
    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> object:
        if _lookup(scoped_selector.rpartition("/")[2]):
            return super().configurable_reference(scoped_selector, evaluate)
        return _Unknown(scoped_selector, evaluate)


def _lookup(selector: str) -> Configurable | None:
    try:
        return gin_config._parse_context().get_configurable(selector)
    except (NameError, AttributeError):  # Dynamic registration's ways to say that there is none.
        return None


def _needs_missing_package(key: gin_state.Key, value: object) -> bool:
    is_custom_packing = key[1].endswith(".pack_dataset") and key[2] == "use_custom_ops" and value is True
    return is_custom_packing and importlib.util.find_spec("tensor2tensor") is None


def _quoted_if_own(param: str) -> str:
    """The shell eats one pair of quotes, so text for our own settings may come without Gin's."""
    match = _BARE_VALUE.fullmatch(param)
    if not match or _GIN_LITERAL.fullmatch(match[2]):
        return param
    selector = match[1].rpartition("/")[2].rpartition(".")[0]
    is_own = selector and any(map(gin_state.is_own, gin_state.matching_selectors(selector)))
    return f"{match[1]} = {match[2]!r}" if is_own else param


def _has_secret(text: str, line: int) -> bool:
    """Whether this line is, or may be a part of, a secret's binding."""
    lines = text.split("\n")[:line]
    return not redaction.redacted("\n".join(lines)).endswith(lines[-1])


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError) or (
        isinstance(error, tokenize.TokenError) and "too many nested" in str(error)
    ):
        return "the value is nested too deeply."
    if isinstance(error, tokenize.TokenError):
        return "a bracket or a quote is never closed."
    text = str(error.args[0] if error.args else error).strip().split("\n")
    return "Gin cannot parse this: " + text[-1].strip() if isinstance(error, SyntaxError) else text[0]


def _syntax_fix(source: str, is_flag: bool) -> str:
    if re.search("[\u2018\u2019\u201c\u201d\u00a0]", source):
        return "Retype it with straight quotes and plain spaces."
    match = _BARE_VALUE.fullmatch(source)
    if is_flag and (bare_list := re.fullmatch(r"([\w./]+)=\[([\w:/, ]+)\]", source)):
        return gin_flag(bare_list[1], [item.strip() for item in bare_list[2].split(",")])
    if not match or _GIN_LITERAL.fullmatch(match[2]):
        example = f" Quote all of it for the shell: {gin_flag('utils.run.mesh_devices', ['gpu:0'])}"
        return "Write NAME = VALUE, where the value is a Python literal." + example * is_flag
    value = {"true": True, "false": False, "none": None}.get(match[2].lower(), match[2])
    return gin_flag(match[1], value) if is_flag else f"{match[1]} = {value!r}"


def _unknown_name_fix(selector: str, statement: BindingStatement) -> str:
    names = {name.rpartition(".")[2].lower(): name for name in gin_state.parameters()}
    close = difflib.get_close_matches(selector.rpartition(".")[2].lower(), names, n=1, cutoff=0.75)
    if not close:
        return "Check the spelling, or import the module that defines it with an `import` line or --module_import."
    name = gin_state.short_name(names[close[0]])
    if selector == statement.selector and statement.arg_name in gin_state.parameters()[names[close[0]]]:
        return _rebinding(statement, name, statement.arg_name)
    return f"Did you mean {name}?"


def _unknown_parameter_fix(configurable: Configurable, statement: BindingStatement) -> str:
    known = gin_state.parameters().get(configurable.selector, [])
    close = difflib.get_close_matches(statement.arg_name.lower(), set(known) - {statement.arg_name}, n=1)
    return _rebinding(statement, statement.selector, close[0]) if close else f"It has: {', '.join(known)}."


def _rebinding(statement: BindingStatement, selector: str, parameter: str) -> str:
    binding = f"{statement.scope}/{selector}.{parameter}".lstrip("/")
    return f"Replace it with {gin_flag(binding, statement.value)}"
