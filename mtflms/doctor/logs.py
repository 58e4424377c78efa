"""Diagnoses a log: tells the root cause from its consequences, and from what later lines overrule."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from mtflms.doctor import last_lines
from mtflms.doctor.codes import EXAMINE, FIXES, FOLLOWS_FROM
from mtflms.doctor.diagnosis import Diagnosis
from mtflms.doctor.logtext import BLOCK_BYTES, CutShortError, Tail, printable, windows
from mtflms.doctor.rules import GPU_SEEN, NEW_RUN, PROCESS_START, RULES
from mtflms.doctor.scan import Facts, Rule, Scanner, Sighting
from mtflms.errors import ConfigError
from mtflms.findings import SEVERITIES, Finding, Severity
from mtflms.units import MIB

_MAX_EVIDENCE = 6
_TAIL_BYTES = 16 * MIB
# These say that something is wrong, but not what. They rule out `healthy`, and a known cause makes them needless.
_DOUBTS = ("no_gpu", "unexplained_error")
_FATAL = {rule.name for rule in RULES if rule.severity == "fatal"}
_CAPTURE = "Capture stderr too, with nothing silenced: TF_CPP_MIN_LOG_LEVEL=0 YOUR_COMMAND 2>&1 | tee run.log"


@dataclass(frozen=True)
class _Match:
    rule: Rule
    seen: Sighting
    overruled_by: Sighting | None
    quoted: Facts

    @property
    def code(self) -> str:
        return self.rule.code.format(*self.seen.details[-1:])

    @property
    def severity(self) -> Severity:
        return self.rule.overruled_to if self.overruled_by else self.rule.severity

    @property
    def message(self) -> str:
        named = {name: ", ".join(seen.details) for name, seen in self.quoted.items()}
        return self.rule.message.format(", ".join(self.seen.details), **named)


def diagnose_stream(stream: IO[bytes], name: str = "The log", lines_before: int = 0) -> Diagnosis:
    """Reads a log to its end, in constant memory. It may be compressed."""
    scanner, tail, notes = Scanner(RULES), Tail(lines_before), []
    try:
        for window in windows(stream, name, lines_before, tail):
            scanner.feed(window)
    except CutShortError as error:
        if not scanner.saw_text:
            raise ConfigError(f"{name} cannot be unpacked: {printable(str(error))}.", "Copy it again.") from None
        message = "The compressed log breaks off. Only what comes before the break was read."
        notes.append(Finding("incomplete_log", "warning", message, "Copy it again."))
    if not scanner.saw_text:
        return Diagnosis.of([Finding("incomplete_log", "warning", "The log is empty.", _CAPTURE)], works=False)
    for fault in last_lines.faults(tail):
        scanner.add_at_end(*fault)
    return _judge(scanner.sightings, notes)


def diagnose_text(text: str) -> Diagnosis:
    return diagnose_stream(io.BytesIO(text.encode(errors="replace")))


def diagnose_file(path: str | Path) -> Diagnosis:
    name = printable(str(path))
    try:
        with Path(path).open("rb") as file:
            return diagnose_stream(file, name)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {name}: {error.strerror}.", "Give a log file, or - for standard input."
        ) from None


def diagnose_end_of_run(log_path: str | Path | None, skip_bytes: int = 0, last_words: str = "") -> Diagnosis:
    """Diagnoses the end of a run's own log, followed by `last_words`. It is quick, and a bad log counts as none."""
    tail, lines_before = b"", 0
    try:
        if log_path is not None and Path(log_path).is_file():
            size_bytes = Path(log_path).stat().st_size
            left_bytes = max(skip_bytes if skip_bytes <= size_bytes else 0, size_bytes - _TAIL_BYTES)
            with Path(log_path).open("rb") as file:
                while block := file.read(min(left_bytes, BLOCK_BYTES)):
                    lines_before, left_bytes = lines_before + block.count(b"\n"), left_bytes - len(block)
                tail = file.read(_TAIL_BYTES).removesuffix(b"\n") + b"\n"
        return diagnose_stream(io.BytesIO(tail + last_words.encode(errors="replace")), lines_before=lines_before)
    except (OSError, ConfigError):
        return diagnose_end_of_run(None, 0, last_words) if log_path else Diagnosis("undetermined", ())


def _judge(sightings: Facts, notes: list[Finding]) -> Diagnosis:
    matches = list(_matches(sightings))
    faults = [match for match in matches if match.severity in ("fatal", "cause")]
    faults = [match for match in faults if not _gives_way(match, faults)]
    fault_codes = {match.code for match in faults}
    quoted = {number for match in matches if faults and match.code not in _DOUBTS for number in match.seen.quotes}
    is_explained = any(not match.rule.last_resort for match in faults)
    doubted = any(match.code in _DOUBTS and not match.overruled_by for match in matches)
    findings = []
    for code in dict.fromkeys(match.code for match in matches):
        same = [match for match in matches if match.code == code]
        standing = [match for match in same if not match.overruled_by]
        adds_a_line = any(match.seen.quotes.keys() - quoted for match in standing)
        if code in _DOUBTS and code not in fault_codes and (is_explained or not adds_a_line):
            continue
        finding = _finding(code, standing or same)
        if finding.is_root_cause and code not in fault_codes:
            finding = dataclasses.replace(finding, severity="warning", message=f"Also: {finding.message}")
        elif finding.is_root_cause and (causes := [c for c in FOLLOWS_FROM.get(code, ()) if c in fault_codes]):
            message = f"{finding.message} Cure {causes[0]} first: this is likely to go with it."
            finding = dataclasses.replace(finding, severity="warning", message=message)
        findings.append(finding)
    if faults or doubted:
        return Diagnosis.of(findings + notes, works=False)
    health = _health(sightings)
    return Diagnosis.of([*health, *findings, *notes], works=all(found.severity == "harmless" for found in health))


def _health(facts: Facts) -> list[Finding]:
    """Says what a log with no fault shows: a GPU and steps, or which of the two it lacks."""
    gpu = next((facts[name] for name in GPU_SEEN if name in facts), None)
    if not gpu:
        message = "No line says whether TensorFlow had a GPU, and none shows a known fault."
        return [Finding("incomplete_log", "warning", message, f"{_CAPTURE}. {EXAMINE}")]
    steps = _steps(facts)
    if steps:
        message = "TensorFlow has a GPU, training made progress, and nothing after its last step tells of a fault."
        return [Finding("gpu_in_use", "harmless", message, evidence=_evidence([gpu]) + _evidence([steps]))]
    message = "No line shows a training step. The run is still starting, hangs, died in silence, or logs no steps."
    fix = "If it still runs: py-spy dump --pid PID. To log stdout too: python -u PROGRAM 2>&1 | tee run.log"
    has_gpu = Finding("gpu_in_use", "harmless", "TensorFlow has a GPU.", evidence=_evidence([gpu]))
    return [Finding("no_progress", "warning", message, fix), has_gpu]


def _steps(facts: Facts) -> Sighting | None:
    """Returns the lines that show that the last process in the log trained."""
    steps = [facts[name] for name in ("progress", "named_bar") if name in facts]
    if {"gpu_created", "kernel_ran", "bar"} <= facts.keys():
        steps += [facts["bar"]] * (facts["gpu_created"].first < facts["kernel_ran"].last < facts["bar"].last)
    started = facts[PROCESS_START].last if PROCESS_START in facts else -1
    return next((seen for seen in steps if seen.last > started), None)


def _matches(sightings: Facts) -> Iterator[_Match]:
    """Yields the rules that apply, in the order of their first lines."""
    facts = dict(sightings)
    if "gpu_created" in facts and "progress" in facts and facts["progress"].last > facts["gpu_created"].last:
        facts[NEW_RUN] = facts["gpu_created"]
    for rule in sorted((rule for rule in RULES if rule.code and rule.name in facts), key=lambda r: facts[r.name].first):
        if not _applies(rule, facts):
            continue
        seen = facts[rule.name]
        names = (*rule.overruled_by, NEW_RUN) if rule.severity == "fatal" else rule.overruled_by
        later = next((facts[name] for name in names if name in facts and facts[name].last > seen.last), None)
        yield _Match(rule, seen, later, {name: facts[name] for name in rule.quotes})


def _applies(rule: Rule, facts: Facts) -> bool:
    if (rule.needs and facts.keys().isdisjoint(rule.needs)) or (rule.provided and not rule.provided(facts)):
        return False
    # What ended an earlier run says nothing about a later one's lines.
    run_start = facts[NEW_RUN].last if NEW_RUN in facts and facts[NEW_RUN].last < facts[rule.name].last else -1
    return not any(name in facts and (name not in _FATAL or facts[name].last > run_start) for name in rule.unless)


def _gives_way(match: _Match, faults: list[_Match]) -> bool:
    if match.rule.last_resort:
        return any(other.severity == "fatal" and not other.rule.last_resort for other in faults)
    # Lines that every import prints on a machine with no CUDA do not explain an unrelated death.
    return match.rule.weak and any(
        other.severity == "fatal" and match.code not in (other.code, *FOLLOWS_FROM.get(other.code, ()))
        for other in faults
    )


def _finding(code: str, matches: list[_Match]) -> Finding:
    severity = min((match.severity for match in matches), key=SEVERITIES.index)
    matches = sorted(
        matches, key=lambda match: (SEVERITIES.index(match.severity), match.rule.weak, match.rule.last_resort)
    )
    message = " ".join(match.message for match in matches)
    sightings = [seen for match in matches for seen in (match.seen, *match.quoted.values())]
    later = [match.overruled_by for match in matches if match.overruled_by]
    fix = matches[0].rule.fix or FIXES.get(code, "")
    if not isinstance(fix, str):
        fix = fix([detail for match in matches for detail in match.seen.details])
    return Finding(
        code,
        severity,
        message + " A later line shows that the run got past this." * bool(later),
        "" if later else fix,
        _evidence(sightings, 1 if severity == "harmless" else _MAX_EVIDENCE),
    )


def _evidence(sightings: list[Sighting], limit: int = 1) -> tuple[str, ...]:
    """Quotes the first line of each sighting before the second of any."""
    ranked = sorted((rank, quote) for seen in sightings for rank, quote in enumerate(sorted(seen.quotes.items())))
    quotes = list({number: (number, text) for _, (number, text) in ranked}.values())
    return tuple(f"line {number}: {text}" for number, text in sorted(quotes[:limit]))
