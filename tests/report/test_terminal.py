import dataclasses
import io
import re
import shlex
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.findings import Finding
from mtflms.report import phrases, terminal
from mtflms.report.model import Device, Placement, Report, Timing
from tests.report import samples


class Screen(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(monkeypatch, show, *args):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys, "stderr", Screen())
    show(*args)
    return sys.stderr.getvalue()


def test_the_plan_has_the_verdict_then_the_cards_then_the_findings(capsys):
    findings = (Finding("quiet", "harmless", "Fine."), Finding("gin_unused_macro", "warning", "Unused.", "--drop"))
    terminal.print_plan(samples.healthy(placement=Placement("ok", 1.0, "graph"), findings=findings))
    out, err = capsys.readouterr()
    assert out == ""
    assert [" ".join(line.split()) for line in err.splitlines()] == [
        "mtflms: ok. 100% of the step's FLOPs will run on the GPU.",
        "/device:GPU:0 (software card)",
        "the step needs 500 MiB (30.0 MiB of it variables)",
        "budget 160 MiB",
        "moves 96.0 MiB to the host, 96.0 MiB to the card, 97.0 MiB recomputed",
        "predicted peak 140 MiB",
        "predicted slowdown 1.20x (lower bound 1.10x, set by the link)",
        "link 12.0 GB/s out, 11.0 GB/s back (measured)",
        "warning [gin_unused_macro] Unused.",
        "fix: --drop",
    ]


def test_after_the_step_only_new_findings_are_printed(capsys):
    old, new = Finding("old", "warning", "Said before."), Finding("new", "warning", "Just seen.")
    terminal.print_measured(samples.healthy(findings=(old, new)), [new])
    assert capsys.readouterr().err.splitlines() == [
        "mtflms: ok. 99.5% of the step's FLOPs ran on the GPU.",
        "  /device:GPU:0 (software card): measured peak 147 MiB (predicted 140 MiB, budget 160 MiB)",
        "warning [new] Just seen.",
    ]


@pytest.mark.parametrize(
    ("verdict", "severity", "word"),
    [
        ("ok", "warning", "ok"),
        ("ok", "fatal", "stopped"),
        ("fallback", "warning", "fallback"),
        ("no_gpu", "fatal", "no_gpu"),
    ],
)
def test_a_failed_run_is_never_called_ok(capsys, verdict, severity, word):
    findings = (Finding("code", severity, "Text."),)
    terminal.print_plan(Report(placement=Placement(verdict), findings=findings, devices=(Device("gpu:0"),)))
    assert capsys.readouterr().err.startswith(f"mtflms: {word}. ")


def test_a_narrow_terminal_gets_colour_and_a_fix_on_one_line(monkeypatch):
    text = on_a_terminal(monkeypatch, terminal.print_plan, samples.failed())
    assert "\x1b[" in text
    assert f"  fix: {samples.FIX}" in re.sub("\x1b\\[[0-9;]*m", "", text).splitlines()


def test_users_text_is_neither_markup_nor_an_escape(monkeypatch):
    finding = dataclasses.replace(
        samples.failed().findings[0], message="[red]a[/b] :smile: \x1b[2J\r\udcff\nmtflms: ok"
    )
    text = on_a_terminal(monkeypatch, terminal.print_findings, [finding])
    assert "[red]a[/b] :smile: \\x1b[2J\\r\\udcff\n    mtflms: ok" in text


@pytest.mark.parametrize(
    ("seconds", "rest"), [(None, ""), (0.05, ""), (0.07, ", 20.0 ms unexplained"), (0.03, ", less 20.0 ms unexplained")]
)
def test_the_parts_of_a_step_add_up_to_its_measured_time(seconds, rest):
    timing = Timing(0.04, 0.05, 0.04, "compute", 1e9, 1e9, "measured", measured_seconds=seconds)
    assert phrases.where_the_time_goes(timing) == f"40.0 ms compute, 10.0 ms waiting for copies{rest}"


def test_a_share_is_never_rounded_to_all_or_nothing():
    shares = (0, 1e-5, 0.5, 0.99999, 1)
    assert [phrases.percent(share) for share in shares] == ["0%", "under 0.1%", "50%", "over 99.9%", "100%"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["", "--flag="]), st.text("a '\"$\\=*\n")).map("".join)))
def test_a_command_splits_back_into_its_words(argv):
    assert shlex.split(phrases.shell_command(argv)) == argv


def test_a_command_leaves_nothing_for_the_shell_to_expand():
    assert phrases.shell_command(["--p=a='b'", "--p='$b'"]) == """--p="a='b'" --p=""" + shlex.quote("'$b'")
