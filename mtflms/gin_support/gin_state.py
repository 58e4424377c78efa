"""Reads Gin's bindings and registry without calling a configurable, which Gin's public functions cannot do."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gin
from gin import config as gin_config

Key = tuple[str, str, str]  # Scope, full selector and parameter. A macro's name is its scope.
Bindings = dict[Key, Any]

MACRO = "gin.macro"
UNBOUND = object()


def key_of(binding: str) -> Key:
    """Returns the one key behind every spelling of a binding, such as 'run.mode' and 'utils.run.mode'."""
    return gin_config.ParsedBindingKey.parse(binding).scope_selector_arg


def macro_key(name: str) -> Key:
    return (name, MACRO, "value")


def bindings() -> Bindings:
    """All that is bound, with references left as they are."""
    return _flat(gin_config._CONFIG)


def bound_to(key: Key) -> object:
    """One of `bindings()`, or UNBOUND, without the cost of listing them all."""
    return gin_config._CONFIG.get(key[:2], {}).get(key[2], UNBOUND)


def operative_bindings() -> Bindings:
    """All that configurables have been called with so far."""
    with gin_config._OPERATIVE_CONFIG_LOCK:
        return _flat(gin_config._OPERATIVE_CONFIG)


def _flat(config: Mapping[tuple[str, str], Mapping[str, object]]) -> Bindings:
    return {(*owner, name): value for owner, values in config.items() for name, value in values.items()}


def to_text(chosen: Bindings) -> str:
    """Returns a Gin file of these bindings, under every import that has been parsed."""
    config: dict[tuple[str, str], dict[str, object]] = {}
    for (scope, selector, name), value in chosen.items():
        config.setdefault((scope, selector), {})[name] = value
    return gin_config._config_str(config)


def references(value: object) -> list[gin_config.ConfigurableReference]:
    """The `@configurable` and `%macro` references anywhere in a value."""
    return list(gin_config.iterate_references([value]))


def macros_in(value: object) -> list[str]:
    return ["/".join(ref.scopes) for ref in references(value) if ref.configurable.selector == MACRO]


def value_of(binding: str, default: object = None) -> Any:
    """Returns what is bound, in the binding's scope or outside it, with macros expanded."""
    scope, selector, name = key_of(binding)
    bound = gin_config._get_bindings(selector, scope.split("/"))
    return _expanded(bound[name], ()) if name in bound else default


def _expanded(value: Any, within: tuple[str, ...]) -> Any:
    if isinstance(value, gin_config.ConfigurableReference) and value.configurable.selector == MACRO:
        name = "/".join(value.scopes)
        bound = gin_config._CONFIG.get((name, MACRO), {})
        return _expanded(bound["value"], (*within, name)) if bound and name not in within else value
    if type(value) in (list, tuple):
        return type(value)(_expanded(item, within) for item in value)
    if type(value) is dict:
        return {key: _expanded(item, within) for key, item in value.items()}
    return value


def evaluated(value: object) -> Any:
    """Returns a bound value as a configurable would get it. This one does call what the value refers to."""
    return copy.deepcopy(value) if references(value) else value


def refers_to(value: object, name: str) -> bool:
    """Whether the value is a reference to a configurable of that name."""
    return isinstance(value, gin_config.ConfigurableReference) and value.configurable.name == name


def bind(key: Key, value: object) -> None:
    """Binds a value, or removes the binding if it is UNBOUND, even in a locked config."""
    if value is UNBOUND:
        gin_config._CONFIG.get(key[:2], {}).pop(key[2], None)
    else:
        gin_config._CONFIG.setdefault(key[:2], {})[key[2]] = value


@contextlib.contextmanager
def bound(values: Mapping[str, object]) -> Iterator[None]:
    """Binds these values for the length of a block."""
    before = bindings()
    keyed = {key_of(binding): value for binding, value in values.items()}
    for key, value in keyed.items():
        bind(key, value)
    try:
        yield
    finally:
        for key in keyed:
            bind(key, before.get(key, UNBOUND))


def is_own(selector: str) -> bool:
    """Whether a full selector names one of mtflms' configurables."""
    return selector.startswith("mtflms.")


def matching_selectors(selector: str) -> list[str]:
    return list(gin_config._REGISTRY.matching_selectors(selector))


def parameters() -> dict[str, list[str]]:
    """Each registered configurable's full selector, with the parameters that can be bound."""
    found = {}
    for selector, configurable in gin_config._REGISTRY.items():
        function = configurable.wrapped.__init__ if inspect.isclass(configurable.wrapped) else configurable.wrapped
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(function).parameters.values()
            named = (p.name for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
            allowed = (name for name in named if name in (configurable.allowlist or [name]))
            found[selector] = [name for name in allowed if name not in ("self", *(configurable.denylist or ()))]
    return {selector: names for selector, names in found.items() if not selector.startswith("gin.")}


def short_name(selector: str) -> str:
    """The shortest selector for a configurable, but for `utils.run`, which is known by that name."""
    short = gin_config._REGISTRY.minimal_selector(selector)
    return "utils.run" if short == "run" and selector.endswith(".utils.run") else short


def search_path() -> list[str]:
    return list(gin_config._LOCATION_PREFIXES)


def add_to_search_path(folder: str) -> None:
    if folder not in search_path():
        gin.add_config_file_search_path(folder)
