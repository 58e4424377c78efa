"""`mtflms doctor --codes` is the one list of codes, so it is held to the source."""

import re

from mtflms.cli.main import main
from mtflms.doctor import catalogue
from mtflms.doctor.codes import FIXES
from mtflms.doctor.rules import RULES
from tests.processes import ROOT

SOURCE = "".join(path.read_text() for path in (ROOT / "mtflms").rglob("*.py") if path.name != "catalogue.py")


def test_it_has_every_code_that_is_given_and_no_other():
    given = set(re.findall(r'(?:Finding\(\s*|\bcode=|_code = )"(\w+)"', SOURCE))
    given |= {rule.code for rule in RULES if rule.code.isidentifier()} | set(FIXES)
    assert {"slow_link", "does_not_fit", "numa"} < given
    assert given - set(catalogue.entries()) == set()
    assert [code for code in catalogue.entries() if f'"{code}"' not in SOURCE] == []


def test_the_manual_names_only_codes_that_there_are():
    named = re.findall(r"`\[(\w+_\w+)\]`", "".join(path.read_text() for path in (ROOT / "docs").glob("*.md")))
    assert named
    assert set(named) - set(catalogue.entries()) == set()


def test_the_doctor_prints_each_with_the_cure_that_it_would_give(capsys):
    assert main(["doctor", "--codes"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"(?m)^\[(\w+)\] \S", printed) == list(catalogue.entries())
    assert f"[device_oom] The card is full.\n  fix: {FIXES['device_oom']}\n" in printed
    assert main(["doctor", "--codes", "train.log"]) == 2
