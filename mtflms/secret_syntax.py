"""Finds the secrets in a text: by the name before them, by their place in a URL, or by their shape.

Note [Linear scans]
A log or a Gin file can be large, and comes from anywhere. So each pattern here can start only once in a run of the
characters that it repeats, and the scan for names goes on from the end of each value that it has read.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from mtflms.secret_names import Secrecy, secrecy

MASK = "<redacted-secret>"


class Found(NamedTuple):
    """Where a secret stands. `quote` goes around its mask, so that JSON and Gin stay well formed."""

    start: int
    end: int
    quote: str = ""


_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|npm|gsk|r8|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}
      | (?:github_pat_|dckr_pat_|wandb_v1_|glpat-|nvapi-|GOCSPX-|pypi-AgE|AIza|xox[abeprs]-|xapp-)[\w-]{16,}
      | ya29\.[\w.-]{16,} | (?:AKIA|ASIA)[A-Z0-9]{16,} | dapi[0-9a-f]{32,}
      | (?<![_-])(?: sk-(?=[\w-]*[A-Z0-9])[\w-]{20,} | eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]* | SG\.[\w-]{16,}\.[\w-]{16,} )
    )""",
    re.VERBOSE | re.ASCII,
)
# In each, the last group that takes part is the secret.
_IN_CONTEXT = tuple(
    map(
        re.compile,
        (
            r"""://([^\s/?#"]+)@""",
            # A password is often not escaped, so it may hold `/` and `#`. A port is not a password.
            r"""://([^\s/:@"\[]*:(?!\d+[/?#,])(?:(?!://)[^\s"])*)@""",
            r"""(?<![^\s='"])[\w.-]+:([^\s:@/'"=]+)@(?!sha256:)\w""",
            r"(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks)/([\w/-]+)",
            r"api\.telegram\.org/bot([\w:-]+)",
            r"\b[Bb]earer +(?![a-z]{1,15}\b(?![-_+/=~]))([\w.~+/=-]{6,})",
            r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(.+?)(?:-----END |\Z)",
        ),
    )
)
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)(?:
        (?P<quote>\\*["'])?\]?(?P<sign>[ \t]*(?:=>|:=|=(?!=)|:(?![:=]|//))(?:[ \t]|\\\r?\n)*)
      | (?P<comma>\\*["'],\s*(?=\\*["']))
      | [ \t]+(?:\\\r?\n[ \t]*)?
    )""",
    re.VERBOSE,
)
_SHELL_QUOTE = r"""'"'"'|'\\''"""  # How a shell command holds a single quote inside single quotes.
_QUOTE = _SHELL_QUOTE + r"""|"{3}|'{3}|\\{0,7}["']"""
_OPENING = re.compile(rf"(?:[bBrRuU]{{1,2}})?({_QUOTE})")
_NEXT_STRING = re.compile(r"(?:[ \t]|\\\r?\n)*(?=[\"'])")
_IN_BRACKETS = re.compile(rf"[\[\](){{}}]|(?<=\s)#.*|{_QUOTE}")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|digest|negotiate|ntlm|apikey|aws4-hmac-sha256) +")
_LINE_START = re.compile(r"(?:\A|\n)[ \t]*(?:export )?\Z")
_SPACE = re.compile(r"\s+")
_NEXT_LINE = re.compile(r"(?:[|>][-+]?)?\r?\n(?=[ \t])")
_ENDS = {
    "line": re.compile(r"[\r\n]|\Z"),
    "text": re.compile(r"\Z"),
    "run": re.compile(r"\s|\Z"),
    "query": re.compile(r"""[\s&#"']|\\["']|\Z"""),
    "item": re.compile(r"[\s,\]}]|\Z"),
    "word": re.compile(r"""\s|[,;&][\w.-]{1,64}=|(?<!\\)\\*["'](?![^\s,:\]})])|\Z"""),
    "argument": re.compile(r"[,;&][\w.-]{1,64}=|\Z"),
}
_NO_VALUE = re.compile(r"(?i)(?:true|false|none|null|nan)?[,.;)\]}]*|\[\]|\{\}|\(\)")
_REFERENCE = re.compile(r"(?:%[A-Za-z_][\w./]*|@[A-Za-z_][\w./]*\(\)|\$\{?[A-Z][A-Z_]*\}?)(?:[,\])}]*|\s+#.*)")
_SPECIAL_TOKEN = re.compile(r"<[/|]?\w{1,20}\|?>|\[[A-Z]{1,8}\]|\W{1,2}")


def shaped(text: str) -> Iterator[Found]:
    """The tokens that services issue, which need no name."""
    return (Found(*match.span()) for match in _SHAPES.finditer(text))


def unnamed(text: str) -> Iterator[Found]:
    """Shaped tokens, private keys, and the credentials in URLs and headers."""
    yield from shaped(text)
    for pattern in _IN_CONTEXT:
        yield from (Found(*match.span(match.lastindex or 0)) for match in pattern.finditer(text))


def named(
    text: str, macros: Container[str] = (), *, is_argument: bool = False, with_references: bool = False
) -> Iterator[Found]:
    """The values of secret names, and of these Gin macros.

    In an argument of a command, a space ends no value. A value such as `%MACRO` counts only `with_references`.
    """
    position, enclosing = 0, ""
    while match := _NAME.search(text, position):
        before = text[match.start() - 1 : match.start()]
        if match.start() != position or before != "=":  # Else as in '--flag=name=value', still inside the quotes.
            enclosing = before if before in ("'", '"') else ""
        name, position = match["name"], match.end()
        is_pair = match["comma"] and text.endswith("(" + before, 0, match.start()) and secrecy(name) == "always"
        if not (match["sign"] or is_pair or takes_secret(name)):
            continue
        is_in_query = before in ("?", "&") or text.endswith("&amp;", 0, match.start())
        level = "always" if name in macros else secrecy(name, is_in_query)
        if level == "never" or (not match["sign"] and text.startswith(("--", "'--", '"--'), position)):
            continue
        if match["sign"] == ":" and re.match(r"\d{1,2}\b", text[position : position + 3]) and not match["quote"]:
            continue  # A tensor's name.
        if is_in_query:
            ends_with = "query"
        elif match["quote"] and ":" in match["sign"]:
            ends_with = "item"
        elif is_argument:
            ends_with = "argument" if match.start() else "text"
        else:
            ends_with = enclosing if enclosing and not match["quote"] else _bare_extent(text, match)
        found, position = _value(text, match, ends_with)
        value = text[found.start : found.end]
        if position == found.end and is_reference(value):
            if with_references and level != "unless_ordinary":
                yield found
        elif is_secret(value, level):
            yield found


def takes_secret(word: str) -> bool:
    """Whether this is a flag whose value, in the next word, may be a secret."""
    is_flag = re.fullmatch(r"--?[A-Za-z][\w.-]*", word) and not word.startswith(("--no-", "--no_"))
    return bool(is_flag) and secrecy(word) != "never"


def is_secret(value: str, level: Secrecy) -> bool:
    """Whether a name of this secrecy hides this value."""
    if level == "never" or value == MASK or _NO_VALUE.fullmatch(value):
        return False
    if level == "unless_special_token":
        return not _SPECIAL_TOKEN.fullmatch(value)
    return level == "always" or not is_ordinary(value)


def is_reference(value: str) -> bool:
    """Whether it only says where a value is: a Gin macro or configurable, or a shell's variable."""
    return bool(_REFERENCE.fullmatch(value))


def is_ordinary(value: str) -> bool:
    """Whether it reads as words, a path or a small number, and not as something drawn at random."""
    parts = re.split(r"""[\s_/.,:~'"()\[\]{}<>-]+""", value)
    return all(re.fullmatch(r"[A-Z]?[a-z]{0,15}\d?|v?\d{1,6}", part) for part in parts)


def strings_in(text: str) -> Iterator[str]:
    """The contents of the quoted strings, but for the keys of a dict."""
    position = 0
    while opening := _OPENING.search(text, position):
        end, position = _closing(text, opening.end(), opening[1])
        if not text.startswith(":", position):
            yield text[opening.end() : end]


def _bare_extent(text: str, match: re.Match[str]) -> str:
    """A header, and a line of YAML or of an INI file, has spaces in its value."""
    sign = match["sign"] or ""
    if ":" in sign and match["name"].lower().endswith(("authorization", "cookie")):
        return "line"
    return "line" if " " in sign and _LINE_START.search(text, max(0, match.start() - 40), match.start()) else "word"


def _value(text: str, match: re.Match[str], ends_with: str) -> tuple[Found, int]:
    """Returns the value after a name, less its quotes, and where the scan goes on."""
    start = match.end()
    if match["quote"] and (gap := _SPACE.match(text, start)):
        start = gap.end()
    if ":" in (match["sign"] or "") and (below := _NEXT_LINE.match(text, start)):
        return _indented_below(text, match.start(), below.end())
    if opening := _OPENING.match(text, start):
        if opening[1] == ends_with and _NO_VALUE.fullmatch(text[opening.end() : opening.end() + 1].strip()):
            return Found(start, start), start  # As in '--password=', where the quote closes.
        is_statement = (match["sign"] or "").endswith((" ", "\n")) and "=" in match["sign"]
        return _strings(text, opening, joins=is_statement, is_nested=ends_with == '"')
    if text.startswith(("[", "(", "{"), start):
        end = _after_brackets(text, start)
        if text[end : end + 1].isalnum():  # A password that only starts with a bracket.
            end = _bare_end(text, end, ends_with)
        return Found(start, end, match["quote"] or "'"), end
    if ends_with != "query" and (scheme := _SCHEME.match(text, start)):
        start = scheme.end()
    end = _bare_end(text, start, ends_with)
    return Found(start, end, match["quote"] if ends_with == "item" else ""), end


def _bare_end(text: str, start: int, ends_with: str) -> int:
    if ends_with not in _ENDS:
        return _closing(text, start, ends_with)[0]
    end = _ENDS[ends_with].search(text, start)
    return end.start() if end else len(text)


def _strings(text: str, opening: re.Match[str], joins: bool, is_nested: bool) -> tuple[Found, int]:
    """Gin and Python join strings that follow each other, and a shell joins all that touch."""
    end, after = _closing(text, opening.end(), opening[1], is_nested)
    while joins and (gap := _NEXT_STRING.match(text, after)) and (more := _OPENING.match(text, gap.end())):
        if more[1] != opening[1] and gap.end() == after:
            break  # It closes the quotes around the whole binding.
        end, after = _closing(text, more.end(), more[1], is_nested)
    if text[after : after + 1].isalnum():
        end = after = _bare_end(text, after, "run")
    return Found(opening.end(), end), max(after, end)


def _closing(text: str, start: int, quote: str, is_nested: bool = False) -> tuple[int, int]:
    """Returns where a string's content ends, and where its closing quote does. It may have been cut short."""
    for match in _in_string(quote, is_nested).finditer(text, start):
        if match[1]:
            return match.start(), match.end() if match[1] == quote else match.start()
    return len(text), len(text)


@functools.cache
def _in_string(quote: str, is_nested: bool) -> re.Pattern[str]:
    """Matches an escape, or as its group the string's end. Nested in double quotes, each backslash is doubled."""
    end = re.escape(quote) + ("" if quote in ('"""', "'''") else r"|\n")
    if quote.startswith("\\"):  # Inside escaped quotes, a quote of the content has three backslashes.
        return re.compile(rf"""({end})|\\{{3}}["']|\\{{2}}""")
    if is_nested and quote == "'":
        return re.compile(rf"({end})|\\{{4}}|\\{{1,2}}'")
    in_shell = rf"\\?(?:{_SHELL_QUOTE})|" if quote == "'" else ""
    return re.compile(rf"{in_shell}({end})|\\(?s:.)")


def _after_brackets(text: str, position: int) -> int:
    depth = 0
    while match := _IN_BRACKETS.search(text, position):
        position = match.end()
        if match[0] in "[({":
            depth += 1
        elif match[0] in "])}":
            depth -= 1
            if not depth:
                return position
        elif not match[0].startswith("#"):
            position = _closing(text, position, match[0])[1]
    return len(text)


def _indented_below(text: str, name_start: int, start: int) -> tuple[Found, int]:
    """YAML puts a long value under its name. So does a block of Gin its bindings, which have names of their own."""
    indent = re.search(r"(?:\A|\n)([ \t]*)\Z", text[max(0, name_start - 80) : name_start])
    deeper = rf"{indent[1]}[ \t]+(?![ \t]|\w+ = )" if indent else "(?!)"
    block = re.compile(rf"{deeper}(.*(?:\n{deeper}.*)*)").match(text, start)
    return (Found(*block.span(1)), block.end()) if block else (Found(start, start), start)
