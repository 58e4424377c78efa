"""`make bench-card` on a software card, with runs that hang, crash and run out of memory among those that work."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import card, card_runs, paired
from tests import processes

COMMAND = [sys.executable, "-m", "benchmarks.card"]
RUNS = {
    "stock": "selftest-small,100,stock",
    "hung": "selftest-small,20,mtflms",
    "crashed": "selftest-small,21,mtflms",
    "full": "selftest-small,8,stock",
    "third": "selftest-small,1/3,mtflms",
    "costs": "selftest-small,50,costs",
}


class Bench:
    def __init__(self, folder, names, seconds):
        self.folder, self._names = folder, names
        flags = ["--softgpu=256MiB", f"--results={folder}", f"--seconds={seconds}", *map(RUNS.get, names)]
        self.process = subprocess.Popen([*COMMAND, *flags], env=processes.environment(), stdout=subprocess.DEVNULL)

    def rows(self):
        """The file is read while it is being replaced, and must always be whole."""
        with contextlib.suppress(FileNotFoundError):
            return dict(zip(self._names, json.loads((self.folder / "rows.json").read_text())["rows"], strict=True))

    def wait_for(self, name, is_so):
        while not ((rows := self.rows()) and is_so(rows[name])):
            assert self.process.poll() is None, rows
            time.sleep(0.02)
        return rows[name]

    def send(self, name, number):
        child = psutil.Process(self.wait_for(name, lambda row: row["pid"])["pid"])
        child.send_signal(number)
        return child

    def close(self):
        self.process.terminate()
        self.process.wait(60)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    with contextlib.closing(Bench(tmp_path_factory.mktemp("card"), list(RUNS), 240)) as bench:
        hung = bench.send("hung", signal.SIGSTOP)
        bench.send("crashed", signal.SIGKILL)
        for name in ("full", "third", "costs"):
            bench.wait_for(name, lambda row: row["state"].startswith(("done", "failed")))
        rows = bench.rows()
        table, costs = ((bench.folder / name).read_text() for name in ("table.md", "costs.json"))
    return SimpleNamespace(rows=rows, table=table, costs=json.loads(costs), hung=hung, bench=bench)


def test_rows_are_written_while_an_earlier_one_still_hangs(troubled):
    assert {name: row["state"] for name, row in troubled.rows.items()} == {
        "stock": "done",
        "hung": "build",
        "crashed": "failed in build: crashed with signal 9",
        "full": "failed in first step: out of memory",
        "third": "done",
        "costs": "done",
    }


def test_a_third_of_stocks_peak_gives_stocks_losses(troubled):
    stock, third = troubled.rows["stock"], troubled.rows["third"]
    assert 0 <= third["card_mib"] - stock["peak_bytes"] / 3 / 2**20 < 1
    assert 0 < third["peak_bytes"] <= third["card_mib"] << 20
    assert len(set(third["losses"])) == 5
    assert third["losses"] == pytest.approx(stock["losses"], rel=1e-4)
    assert third["loss_gap"] <= 1e-4


def test_the_table_gives_the_slowdown_of_steps_taken_in_turn_and_calls_it_emulated(troubled):
    rounds = troubled.rows["third"]["rounds"]
    assert [theirs for _, theirs in rounds] == troubled.rows["stock"]["seconds"][-len(rounds) :]
    assert f"| {paired.slowdown(rounds)} | {len(rounds)} |" in troubled.table
    assert "Times are emulated" in troubled.table


def test_every_large_op_and_copies_both_ways_are_recorded(troubled):
    costs, step = troubled.costs, troubled.costs["steps"]["selftest-small"]
    assert costs["card"]["emulated"] and costs["card"]["versions"]["tensorflow"]
    assert sum(op["count"] for op in step["ops"].values()) > max(step["kernels"] / 2, 5 * len(step["ops"]))
    assert costs["link"]["source"] == "measured" and not costs["roofline"]["overlaps"]
    assert [row["how"] for row in step["measured"]] == ["stock", "mtflms"]


def test_told_to_stop_it_ends_its_children_and_says_what_is_unfinished(troubled):
    assert troubled.bench.process.returncode == 1
    assert not troubled.hung.is_running()
    assert troubled.bench.rows()["hung"]["state"] == "stopped in build"


def test_it_ends_by_itself_though_a_run_never_answers(tmp_path):
    with contextlib.closing(Bench(tmp_path, ["hung"], 10)) as bench:
        hung = bench.send("hung", signal.SIGSTOP)
        assert bench.process.wait(120) in (1, 3)  # On a busy machine, the check of the card runs out of time too.
    assert not hung.is_running()
    assert bench.rows()["hung"]["state"].startswith(("stopped in build", "failed in build: no answer"))


def test_with_no_card_it_says_so_and_how_to_rehearse():
    said = processes.run([*COMMAND, "--check"]).expect(3).stderr.splitlines()[-1]
    assert "sees no GPU" in said and "--softgpu" in said


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("t5-small,4000", "like t5-small,1000,mtflms"),
        ("t5-huge,4000,stock", "t5-base"),
        ("t5-small,4000,magic", "swap only"),
        ("t5-small,4GiB,stock", "give MiB"),
        ("t5-small,1/0,stock", "give MiB"),
        ("t5-small,1/3,mtflms", "put t5-small,MIB,stock before it"),
        ("t5-small,4000,stock t5-small,recompute,mtflms", "put t5-small,MIB,recompute_grads before it"),
        ("selftest,4000,recompute_grads", "use t5-base"),
        ("--seconds=1", "give 10 or more"),
        ("--softgpu=4", "with its unit"),
        (f"--results={__file__}", "name another folder"),
    ],
)
def test_bad_input_is_refused_with_its_cure(words, cure, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["card", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        card.main()
    assert cure in capsys.readouterr().err


def test_on_a_real_card_each_share_has_its_peak_before_it():
    runs = card_runs.FOR_A_REAL_CARD
    sizers = {str(run): card_runs.sized_by(index, runs) for index, run in enumerate(runs)}
    assert runs[sizers["t5-base,1/3,mtflms"]].how == "stock"
    assert runs[sizers["t5-base,recompute,mtflms"]].how == "recompute_grads"
