"""Tells the names under which people pass secrets from those of machine learning, such as `pad_token` and `key_dim`."""

from __future__ import annotations

import functools
import re
from typing import Literal

Secrecy = Literal["never", "unless_ordinary", "unless_special_token", "always"]


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Run together, as in PGPASSWORD and accesstoken.
_COMPOUND = re.compile(r"(.+?)(password|passwd|passphrase|secret|token|key|pwd)")
_SECRET = _set("password passwords passwd passphrase passcode secret secrets credential credentials creds")
_SECRET_AT_THE_END = _set("pwd auth authorization bearer cookie cookies jwt sas sshpass pgpass")
# As a last word, these say something about a secret, and are not one.
_ABOUT = _set(
    "file files filename path dir folder name names id ids env var url uri endpoint type kind mode method provider "
    "helper header prefix len length size count limit min max ttl expiry timeout required enabled stdin prompt"
)
# Before `token` or `key`, these make it a credential.
_CREDENTIAL = _set(
    "access account admin api app auth aws azure bearer bot client comet consumer deploy encryption gcp gh github "
    "gitlab hf hmac hub huggingface licence license master neptune oauth openai private refresh security service "
    "session shared signing slack ssh storage subscription wandb"
)
# Before `token`, these make it a piece of text.
_TEXT = _set(
    "add additional at begin blank bos class cls decoder delimiter each empty encoder end eod eol eos eot every extra "
    "first image input label last mask masked max min n new newline next null num of oov output pad padding per "
    "placeholder pool pooling prefix prev sentinel sep separator sos source space special src start stop sub suffix "
    "target tgt to unexpected unk unknown unused word"
)
# Before `pass`, these make it a sweep over a graph or over data.
_SWEEP = _set("backward band by first forward grappler high last low multi one per second single two layout")
# In a URL's query, these sign it or stand for its owner.
_IN_QUERY = _set("sig signature hmac code key apikey keyid accesskeyid awsaccesskeyid")


@functools.lru_cache(maxsize=4096)
def secrecy(name: str, is_in_query: bool = False) -> Secrecy:
    """Says whether a value under this name is a secret. Of `scope/module.function.parameter`, the end counts."""
    *owners, last = name.rstrip(".").split(".")
    words = _words(last)
    if owners and words in (["key"], ["token"], ["value"]):  # As in `api.key`, `pad.token` and `secret.value`.
        words = _words(owners[-1])[-1:] + words
    if words[-1:] == ["value"]:
        words.pop()
    if not words:
        return "never"
    before, end = (["", *words])[-2:]
    if is_in_query and (end in _IN_QUERY or "".join(words) in _IN_QUERY):
        return "always"
    if end in _ABOUT and (before, end) != ("secret", "id"):
        return "never"
    pairs = zip(words, words[1:], strict=False)  # noqa: RUF007
    if (
        not _SECRET.isdisjoint(words)
        or end in _SECRET_AT_THE_END
        or any(first in _CREDENTIAL and second in ("token", "key") for first, second in pairs)
        or (before in _CREDENTIAL and end in ("tokens", "keys", "pat"))
    ):
        return "always"
    if end == "token":
        return "never" if before in _TEXT else "unless_special_token"
    if end in ("pass", "pw"):
        return "never" if before in _SWEEP else "always"
    return "unless_ordinary" if end in ("key", "pat") else "never"


def _words(name: str) -> list[str]:
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        compound = _COMPOUND.fullmatch(word)
        words += compound.groups() if compound else [word]
    return words
