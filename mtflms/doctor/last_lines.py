"""Judges what a log says after its last training step.

Note [Endings]: a run can die in more ways than rules can list. So the burden is on the ending: no line after the last
step may sound like a failure, and the last of them must be of a kind that a working run prints. Any other ending is
quoted, and rules out `healthy`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mtflms.doctor import progress, shell_notices
from mtflms.doctor.logtext import Tail, shortened, without_prefixes
from mtflms.doctor.rules import PROCESS_START, RULES
from mtflms.doctor.scan import LAUNCH, Rule

_MAX_LINE_LENGTH = 4000
_HARMLESS = tuple(rule for rule in RULES if rule.code and rule.severity == "harmless")
(_START,) = (rule for rule in RULES if rule.name == PROCESS_START)

# A bar is redrawn after \r or \b, and the next message lands on its line. A pasted log may have no line ends at all.
_BREAK = re.compile(
    r"[\r\b]+|(?<=[^\[\s>])\s?(?=\d{4}-\d\d-\d\d [\d:.]+: [IWEF] |[IWEF]\d{4} \d\d:\d\d:|"
    r"(?<![A-Z])(?:INFO|WARNING|ERROR):\w+:|Traceback \()"
)
_TO_LAST_FIGURE = r".*(?:\d\.\d+(?:e-\d+)?|/step|/s\]|/it\])[\])]?"
# A figure's unit or the next one's name is in lower case, or stands apart. A message starts right where the cursor was.
_TO_MESSAGE = re.compile(_TO_LAST_FIGURE + r"(?=[A-Z][a-z]{2}|\^C|[^\x00-\x7f]{2}|\[\w|[a-z]{3,}(?:\.\w+)?: )")
_LEVEL = re.compile(
    r"^.{0,80}?(?:(?<![\w.])([IWEF]) \S{1,300}:\d+\]|\b([IWEF])\d{4} [\d:.]+ |"
    r"\b(?:(I)NFO|(W)ARN(?:ING)?|(E)RROR|(C)RITICAL|(D)EBUG)\b|: \w*(W)arning: )"
)
_PROMPT = re.compile(
    r"^(?:\(\S+\) ?)?(?:\[?[\w.-]+@[\w.-]+[^$#]*[$#%]|(?:PS )?[A-Z]:\\[^>]*>|[$#%](?=\s|$)|>>>|In \[\d*\]:)"
)
_ALARM = re.compile(
    r"""(?<![\w/.-])(?:
        fail(?:s|ed|ure|ing)? | fatal | abort\w* | crash\w* | kill(?:ed|ing) | died | dead(?:lock)? | terminat\w+
      | cancel+ed | preempt\w+ | evicted | timed?\ ?out | corrupt\w* | unable\ to | cannot | could\ ?n[o']t | denied
      | refused | broken\ pipe | out.of.memory | exceeded | stalled | hung | exception | signal\ \d+ | not\ found
      | unexpected(?:ly)? | trap | reset\ by | disconnected | (?:wall|run)?\ ?time\ ?limit
    )(?![\w/-])(?!\s*[:=]\s*(?:0|false|none)\b)
    | (?<!squared\ )(?<!absolute\ )\berror\b(?!\ rate|[\s:=(]*(?:is\ |of\ )?-?\d+[.%])
    | (?-i:\b[A-Z]\w+(?:Error|Exception)\b(?![\s:=]*\d+\.\d))
    | (?:(?:exit(?:ed)?|return(?:ed)?)[\ _]?(?:with\ )?(?:code|status|value)|\brc)\W{0,3}(?:[1-9]|null)
    | (?::\ +\d+|\[\d+\][+-])\ +(?!done|running|已?完成)[^\W\d][^:]{1,40}?\S\ {3,}\S  # A shell reports a job's end.
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A logger's INFO and WARNING lines quote data and harmless errors, so only these count in them.
_ALARM_AT_ANY_LEVEL = re.compile(r"\bSIG[A-Z]{3,4}\b|(?i:\brestarting kernel|\bkernel \S+ restarted)")
_ORDINARY = re.compile(
    r"""(?<![\d.])\d+\.\d+(?![.\d]) | ^(?:[\ -~]*[:=])?[\W\d]*\d[\s\])}%.,]*$    # A result or a count.
    | \b(?:time|took|elapsed|duration|in)\b.*\d\ ?(?:m?s|sec|seconds|min|minutes|h|hours)\W*$
    | ^<[\w.]+\ (?:object\ )?at\ 0x | ^wandb:
    | ^\W*(?:epoch|step|iteration)\W*\d | \d+/\d+\ +\[ | \d%\|    # A step that has begun.
    | \b(?:done|finish\w*|complete\w*|success\w*|sav(?:ed|ing)|written|wrote|early\ stopping|best)\b
    | ^\W*(?:the\ )?end\b | \b(?:training|run)\ end(?:ed|s)?\b
    | \b(?:export|evaluat|validat)(?:ed|ing)\b
    | 完成 | (?:code|status|代码)\W*0\W*$""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    level: str  # The first letter of a logger's level, or empty. A line that continues a message has its level.

    def shows(self, rule: Rule) -> bool:
        return any(sign.is_in(self.text) for sign in rule.signs)


def faults(tail: Tail) -> list[tuple[str, int, str]]:
    """Returns (rule's name, line's number, quote) for each line after the last step that may have ended the run."""
    has_step, after = _since_last_step(list(_lines(tail)))
    found = [(rule, line) for line in after if (rule := shell_notices.rule_for(line.text) or _fault(line))]
    if has_step and after and not found and not _is_ordinary(after[-1]):
        found = [("unknown_ending", after[-1])]
    return [(rule, line.number, shortened(line.text)) for rule, line in found]


def _lines(tail: Tail) -> Iterator[_Line]:
    level, margin, goes_on, is_in_trace = "", 0, False, False
    for number, whole in tail.lines():
        for piece in _BREAK.split(whole):
            text = without_prefixes(piece)[-_MAX_LINE_LENGTH:]
            if not re.search(r"[^\W_]|\ufffd", text) or _PROMPT.match(text):
                continue
            own, indent = _LEVEL.match(piece), len(piece) - len(piece.lstrip(" \t>"))
            is_indented = indent > margin and not own  # A pasted log may be indented as a whole.
            margin = margin if is_indented and level else indent
            # A heading's message goes on in the next line. A traceback goes on to its first line that is not indented.
            is_heading = text.strip() == "Instructions for updating:"
            is_in_trace = goes_on and (text.startswith("Traceback") or (is_in_trace and is_indented))
            goes_on |= level in ("I", "W") and (is_indented or is_heading)
            if text.startswith("Exception ignored in"):  # Python says so itself, of a finalizer that fails at exit.
                level, goes_on = "W", True
            else:
                level, goes_on = own[own.lastindex or 0] if own else level * goes_on, is_heading or is_in_trace
            yield _Line(number, text.strip(), level)


def _since_last_step(lines: list[_Line]) -> tuple[bool, list[_Line]]:
    """Returns whether the last process has a step among these lines, and what follows it, less Ctrl-C's traceback."""
    after: list[_Line] = []
    is_in_interrupt = was_interrupted = has_step = False
    # The very last bar may have been drawn as Python exited, after the fault. Then the one before it is the last step.
    if lines and lines[-1].shows(progress.BAR) and any(line.shows(progress.BAR) for line in lines[:-1]):
        *lines, bar = lines
        landed = _landed_on(bar)
        after = [landed if landed.text else replace(bar, level="I")]
    for line in reversed(lines):
        if LAUNCH in line.text or line.shows(_START):
            break
        if line.shows(progress.STEPS) or line.shows(progress.BAR):
            has_step = True
            after.append(_landed_on(line))
            break
        if line.text.startswith(("KeyboardInterrupt", "mtflms: interrupted")):
            after, is_in_interrupt, was_interrupted = [], line.text.startswith("K"), True
        elif is_in_interrupt:
            is_in_interrupt = "Traceback" not in line.text
        else:
            after.append(line)
    # With no traceback, "^C" is how Colab shows a kill for want of RAM.
    return has_step, [line for line in reversed(after) if line.text and not (line.text == "^C" and was_interrupted)]


def _landed_on(step: _Line) -> _Line:
    """Returns the message that was printed on a step's unfinished line, which is empty if there is none."""
    glued = _TO_MESSAGE.match(step.text)
    figures = glued or re.match(_TO_LAST_FIGURE, step.text)
    rest = step.text[figures.end() :] if figures else step.text
    is_message = glued or _ALARM.search(rest) or shell_notices.rule_for(rest)
    return _Line(step.number, rest.strip() if is_message else "", "")


def _fault(line: _Line) -> str | None:
    if line.level == "F":
        return "fatal_line"
    is_error = line.level in ("E", "C") or _ALARM_AT_ANY_LEVEL.search(line.text)
    is_alarming = is_error or (not line.level and _ALARM.search(line.text))
    return "alarming_line" if is_alarming and not any(map(line.shows, _HARMLESS)) else None


def _is_ordinary(line: _Line) -> bool:
    return bool(line.level or _ORDINARY.search(line.text)) or any(map(line.shows, _HARMLESS))
