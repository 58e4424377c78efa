"""The tokens that `add_tokens` gave a tokenizer in Transformers, from any of the three files that may list them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mtflms.convert.recipe import some
from mtflms.convert.source import Settings, Source
from mtflms.errors import ConfigError
from mtflms.saved_vocabulary import MAX_ADDED_TOKENS, AddedToken, misplaced

_KEY = "added_tokens_decoder"
_FLAGS = ("special", "normalized", "single_word", "lstrip", "rstrip")


def of(
    source: Source, tokenizer_config: Settings, known: Sequence[str], rows: int, is_built_in: Callable[[str], object]
) -> tuple[AddedToken, ...]:
    """By their ids. Each is one of the `known` tokens, or follows them. Transformers lists its own special ones too."""
    fix = "Save the tokenizer again in Transformers, with the model that it was used for."
    try:
        listed = {token.id: token for token in _listed(source, tokenizer_config)}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(f"The tokenizer of {source.name} has a damaged list of added tokens.", fix) from None
    added = [own for _, own in sorted(listed.items()) if len(known) <= own.id < rows or not is_built_in(own.content)]
    if len(added) > MAX_ADDED_TOKENS:
        raise ConfigError(f"{source.name} has {len(added):,} added tokens.", f"Keep at most {MAX_ADDED_TOKENS:,}.")
    check(added, known, rows, source.name, fix)
    return tuple(added)


def check(added: Sequence[AddedToken], known: Sequence[str], rows: int, model: str, fix: str) -> None:
    if own := misplaced(added, known):
        problem = f"which is not its place in or after the {len(known):,} others"
    elif own := next((own for own in added if own.id >= rows), None):
        problem = f"but the model has room for {rows:,}"
        fix = "Call model.resize_token_embeddings(len(tokenizer)) in Transformers, and save both again."
    if own:
        raise ConfigError(f"The tokenizer of {model} adds {own.content[:80]!r} with the id {own.id:,}, {problem}.", fix)


def named(added: Sequence[AddedToken]) -> str:
    return some([repr(token.content[:80]) for token in added])


def as_settings(added: Sequence[AddedToken]) -> dict[str, object]:
    """For tokenizer_config.json."""
    entries = [dataclasses.asdict(token) for token in added]
    return {_KEY: {str(entry.pop("id")): entry for entry in entries}} if added else {}


def _listed(source: Source, tokenizer_config: Settings) -> Iterator[AddedToken]:
    def token(number: int, entry: dict[str, Any]) -> AddedToken:
        return AddedToken(number, entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})

    if by_id := tokenizer_config.get(_KEY, dict, {}):
        yield from (token(int(number), entry) for number, entry in by_id.items())
    elif entries := source.optional_settings("tokenizer.json").get("added_tokens", list, []):
        yield from (token(entry["id"], entry) for entry in entries)
    else:
        special = tokenizer_config.get("additional_special_tokens", list, [])
        for content, number in source.optional_settings("added_tokens.json").values.items():
            yield AddedToken(number, content, special=content in special, normalized=content not in special)
