import json
import re

from tests import processes


def test_stock_runs_out_of_memory_and_mtflms_trains(tmp_path):
    done = processes.run_mtflms("demo", "--dir", tmp_path).expect(0)
    shown = done.stdout
    assert "software card" in shown
    assert "It ran out of memory" in shown
    first, last = map(float, re.search(r"loss fell from ([\d.]+) to ([\d.]+) in", shown).groups())
    assert last < 0.9 * first
    in_lines = [float(loss) for loss in re.findall(r"step \d+/20  loss ([\d.]+)", done.stderr)]
    assert (in_lines[0], in_lines[-1]) == (first, last)
    report = json.loads((tmp_path / "run/mtflms/report.json").read_text())
    assert (report["action"], report["placement"]["verdict"]) == ("rewritten", "ok")
    assert all(finding["severity"] == "harmless" for finding in report["findings"])


def test_it_will_not_write_among_other_files(tmp_path):
    (tmp_path / "train.tsv").write_text("mine")
    assert "not empty" in processes.run_mtflms("demo", "--dir", tmp_path).expect(2).stderr
    assert (tmp_path / "train.tsv").read_text() == "mine"
