"""Holds the manual to the product. Its commands are run by test_docs_commands.py and the tutorials' tests."""

import itertools
import re
import shlex

import pytest

from tests import surface
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", " ").splitlines()]


@each_page
def test_each_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", page.read_text())):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


@each_page
def test_each_command_and_its_flags_exist(page):
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    for words in command_lines(page):
        if words[:1] == ["make"]:
            assert words[1] in targets
        if words[:1] == ["mtflms"]:
            at, command = next((at, word) for at, word in enumerate(words) if word in surface.commands())
            own = itertools.takewhile(lambda word: not re.fullmatch(r"t5|run|-m|.*\.py", word), words[at + 1 :])
            for flags, known in ((words[:at], surface.flags_of()), (own, surface.flags_of(command))):
                assert {word.partition("=")[0] for word in flags if word.startswith("--")} <= set(known), words


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in readme] == []


def test_every_command_is_in_the_manual():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert re.findall(r"(?m)^\| `mtflms (\w+)", page) == surface.commands()
