"""Checks a parsed Gin config for what Gin itself lets through: macros that nothing reads, or that nothing sets."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from mtflms.errors import ConfigError
from mtflms.findings import Finding, gin_flag
from mtflms.gin_support import gin_loading, gin_state

MAX_MACRO_DEPTH = 128  # Gin's own evaluation runs out of Python's stack not far beyond.
MAX_SPELLING_SEARCHES = 20  # Each one compares a name with every macro that is read.

_UNUSED = "gin_unused_macro"
_RUN = "mesh_tensorflow.transformer.utils.run"


def check_macros(mentioned: Collection[str] = (), read_by_code: Collection[str] = ()) -> list[Finding]:
    """Returns a warning for each macro of the user's that nothing reads.

    Raises ConfigError if such a macro is on the command line and has the name of a parameter, or if a macro is read
    and never set. A macro in a file is let off if any statement has `mentioned` it: files override each other.
    """
    bound = gin_state.bindings()
    read = _macros_read(bound) | set(read_by_code)
    parameters = gin_state.parameters()
    owners, spellings = _likeliest_owners(parameters, bound), _spellings(parameters, read)
    findings, searches = [], 0
    for key, value in bound.items():
        name, origin = key[0], gin_loading.origin_of(key)
        if key[1] != gin_state.MACRO or name in read or origin is None or not origin.is_by_hand:
            continue
        if origin.kind == "file" and name in mentioned:
            continue
        message = f"{origin.place} sets the macro {name!r}, which nothing reads, so it changes nothing."
        meant = _binding_named(name, owners)
        if meant and origin.kind == "command":
            cure = gin_loading.origin_of(gin_state.key_of(meant))
            if cure and cure.order > origin.order and gin_state.value_of(meant) == value:
                continue  # The fix has been pasted after it.
            raise ConfigError(message, gin_flag(meant, value), code=_UNUSED)
        if not meant and searches < MAX_SPELLING_SEARCHES:
            searches += 1
            close = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
            meant = spellings[close[0]] if close else ""
        findings.append(Finding(_UNUSED, "warning", message, gin_flag(meant, value) if meant else "Remove it."))
    return findings


def check_macros_bound_from_python() -> list[Finding]:
    """Warns of each unread macro that is named like a parameter of Mesh TF's `run`. It is all that is surely a slip."""
    bound = gin_state.bindings()
    read = {name for value in bound.values() for name in gin_state.macros_in(value)}
    return [
        Finding(
            _UNUSED,
            "warning",
            f"Nothing reads the macro {name!r}, so it changes nothing.",
            gin_flag(f"utils.run.{name}", bound[key]),
        )
        for name in gin_state.parameters().get(_RUN, ())
        if (key := gin_state.macro_key(name)) in bound and name not in read and not gin_loading.origin_of(key)
    ]


def _macros_read(bound: gin_state.Bindings) -> set[str]:
    read: set[str] = set()

    def follow(key: gin_state.Key, within: tuple[str, ...]) -> None:
        for name in gin_state.macros_in(bound[key]):
            origin = gin_loading.origin_of(key)
            place = origin.place if origin else key[2]
            if name in within or len(within) >= MAX_MACRO_DEPTH:
                message = f"{place}: the macro {name!r} is set from itself, or over {MAX_MACRO_DEPTH} macros deep."
                raise ConfigError(message, "Give it a value.")
            if gin_state.macro_key(name) not in bound:
                raise ConfigError(f"{place} reads the macro {name!r}, which nothing sets.", gin_flag(name, "VALUE"))
            if name not in read:
                follow(gin_state.macro_key(name), (*within, name))
                read.add(name)

    for key in bound:
        if key[1] != gin_state.MACRO:
            follow(key, ())
    return read


def _likeliest_owners(parameters: dict[str, list[str]], bound: gin_state.Bindings) -> dict[str, str]:
    """For each parameter's name, the configurable that a macro of that name was most likely meant for."""
    is_bound, in_use = {key[1:] for key in bound}, {key[1] for key in bound}
    ranked = sorted(
        (owner != _RUN, not gin_state.is_own(owner), (owner, name) not in is_bound, owner not in in_use, owner, name)
        for owner, names in parameters.items()
        for name in names
    )
    return {name: owner for *_, owner, name in reversed(ranked)}


def _binding_named(macro: str, owners: dict[str, str]) -> str:
    """The binding that a macro named like a parameter was most likely meant to be, else ''."""
    scope, _, name = macro.rpartition("/")
    return f"{scope}/{gin_state.short_name(owners[name])}.{name}".lstrip("/") if name in owners else ""


def _spellings(parameters: dict[str, list[str]], read: set[str]) -> dict[str, str]:
    """What a macro may be a misspelling of, by its lower case: a macro that is read, or a binding of `utils.run`."""
    names = {name: f"utils.run.{name}" for name in parameters.get(_RUN, ())}
    return names | {name.lower(): name for name in sorted(read)}
