"""Keeps docs/troubleshooting.md in step with the rules."""

import re

from mtflms.doctor.codes import FIXES, FOLLOWS_FROM
from mtflms.doctor.rules import RULES
from tests.processes import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()
SECTIONS = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL))
ROWS = dict(re.findall(r"^\| `(\w+)` \|(.*)", PAGE, re.MULTILINE))


def quoted(text, label=""):
    listed = re.search(rf"^- {label}: (.*?)(?=^- |\Z)", text, re.MULTILINE | re.DOTALL) if label else [text, text]
    return set(re.findall(r"`([^`]+)`", listed[1])) if listed else set()


def phrases(code):
    return {sign.phrase for rule in RULES if rule.code == code for sign in rule.signs}


def test_each_fault_lists_exactly_its_rules_phrases_and_its_causes():
    faults = {rule.code for rule in RULES if rule.code.isidentifier() and rule.severity != "harmless"} | set(FIXES)
    assert set(SECTIONS) == faults
    for code, section in SECTIONS.items():
        assert quoted(section, "Lines") == phrases(code), code
        assert quoted(section, "Ranks below") == set(FOLLOWS_FROM.get(code, ())), code


def test_each_harmless_rule_has_its_row():
    for rule in RULES:
        if rule.code and rule.severity == "harmless":
            assert quoted(ROWS[rule.code].split("|")[0]) == phrases(rule.code), rule.code


def test_every_code_that_the_doctor_gives_is_on_the_page():
    source = "".join(path.read_text() for path in (ROOT / "mtflms/doctor").glob("*.py"))
    codes = set(re.findall(r'Finding\(\s*"(\w+)"', source))
    assert "slow_link" in codes
    assert codes <= SECTIONS.keys() | ROWS.keys()
