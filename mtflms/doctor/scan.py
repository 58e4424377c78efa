"""What a rule is, and the one pass over a log that finds where each rule's phrases are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from mtflms.doctor.logtext import Window, squeeze
from mtflms.findings import Severity

_MAX_QUOTES, _MAX_DETAILS = 3, 10
_TRIES = 24  # For each phrase, from each end of a window: a line that repeats a million times costs no more.
LAUNCH = "mtflms: a new run:"  # The launchers append to one log, and start each run with this.
_LAUNCH = squeeze(LAUNCH.encode())


@dataclass(frozen=True)
class Sign:
    """A phrase of a log. See Note [squeezed text].

    `then` is a regular expression for what must follow in the squeezed text; its first group is the detail that the
    message and the fix may use. `when` tests its groups. `line` must be found in the line as it was written.
    """

    phrase: str
    then: str = ""
    line: str = ""
    when: Callable[..., bool] | None = None

    @cached_property
    def key(self) -> bytes:
        return squeeze(self.phrase.encode()).lower()

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        return re.compile(re.escape(self.key) + b"(?:" + self.then.encode() + b")", re.VERBOSE)

    def is_in(self, line: str) -> bool:
        return bool(self.pattern.search(squeeze(line.encode()).lower()) and re.search(self.line, line))


@dataclass(frozen=True)
class Rule:
    """Any of `signs` shows the fault `code`. A rule with no code is only a fact that other rules refer to by name.

    The rule is void without one of `needs`, or with one of `unless`, anywhere in the log. One of `overruled_by` after
    its last line leaves it as a remark of the severity `overruled_to`. A `weak` rule gives way to an unrelated
    fatal one, and a `last_resort`, which says only how the run ended, to any that says why.
    """

    name: str
    code: str
    severity: Severity
    message: str
    signs: tuple[Sign, ...]
    fix: str | Callable[[Sequence[str]], str] = ""
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    overruled_by: tuple[str, ...] = ()
    overruled_to: Severity = "warning"
    weak: bool = False
    last_resort: bool = False
    provided: Callable[[Facts], bool] | None = None  # A further condition, on all that the log shows.
    quotes: tuple[str, ...] = ()  # Facts whose lines are evidence too. The message may name one, for its details.


def fact(name: str, *signs: Sign) -> Rule:
    return Rule(name, "", "harmless", "", signs)


@dataclass
class Sighting:
    """Where one rule was seen. `first` and `last` order sightings even within one line."""

    first: int
    last: int
    quotes: dict[int, str] = field(default_factory=dict)
    details: list[str] = field(default_factory=list)


Facts = Mapping[str, Sighting]


class Scanner:
    """Collects a Sighting for each rule, by name, from the last run in the windows that it is fed in order."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._signs = [(rule.name, sign) for rule in rules for sign in rule.signs]
        self._times_seen = [0] * len(self._signs)
        self.sightings: dict[str, Sighting] = {}
        self.saw_text = False
        self._end = 0

    def feed(self, window: Window) -> None:
        text = window.squeezed
        self.saw_text |= bool(text)
        self._end = window.squeezed_before + len(text)
        if (launch := text.rfind(_LAUNCH, window.start, window.stop + len(_LAUNCH) - 1)) >= 0:
            self.sightings, self._times_seen, window.start = {}, [0] * len(self._signs), launch
        holds = cache(text.__contains__)  # Several signs share a phrase.
        for index, (_, sign) in enumerate(self._signs):
            if not holds(sign.key) or not sign.pattern.search(text, window.start):
                continue
            if self._times_seen[index] < _TRIES:
                for match in _accepted(sign, window, _forwards(sign, window)):
                    self._record(index, window, match)
            if last := next(_accepted(sign, window, _backwards(sign, window)), None):
                self._record(index, window, last)

    def add_at_end(self, name: str, line_number: int, quote: str) -> None:
        """Records a line for the rule `name` which nothing in the log overrules."""
        self._end += 1
        seen = self.sightings.setdefault(name, Sighting(self._end, self._end))
        seen.last = self._end
        if len(seen.quotes) == _MAX_QUOTES:
            seen.quotes.popitem()  # The first lines and the last say the most.
        seen.quotes.setdefault(line_number, quote)

    def _record(self, index: int, window: Window, match: re.Match[bytes]) -> None:
        self._times_seen[index] += 1
        place = window.squeezed_before + match.start()
        seen = self.sightings.setdefault(self._signs[index][0], Sighting(place, place))
        seen.first, seen.last = min(seen.first, place), max(seen.last, place)
        if len(seen.quotes) < _MAX_QUOTES and self._times_seen[index] <= _TRIES:
            quote = window.quote(*match.span())
            if quote not in seen.quotes.values():  # Python's lines come twice.
                seen.quotes.setdefault(window.line_number(match.start()), quote)
        if match.re.groups and match[1] and len(seen.details) < _MAX_DETAILS:
            detail = window.cased[slice(*match.span(1))].decode()
            if detail not in seen.details:
                seen.details.append(detail)


def _forwards(sign: Sign, window: Window) -> Iterator[re.Match[bytes]]:
    for _, match in zip(range(_TRIES), sign.pattern.finditer(window.squeezed, window.start), strict=False):
        if match.start() < window.stop:
            yield match


def _backwards(sign: Sign, window: Window) -> Iterator[re.Match[bytes]]:
    at = window.stop
    for _ in range(_TRIES):
        at = window.squeezed.rfind(sign.key, window.start, at + len(sign.key) - 1)
        if at < 0:
            return
        if match := sign.pattern.match(window.squeezed, at):
            yield match
    earlier = [match for match in sign.pattern.finditer(window.squeezed, window.start) if match.start() < at]
    yield from reversed(earlier[-_TRIES:])


def _accepted(sign: Sign, window: Window, matches: Iterator[re.Match[bytes]]) -> Iterator[re.Match[bytes]]:
    for match in matches:
        if sign.when and not sign.when(*(group.decode() for group in match.groups(b""))):
            continue
        if not sign.line or re.search(sign.line, re.sub(r"\r?\n", "", window.line(*match.span()))):
            yield match
