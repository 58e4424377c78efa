import dataclasses
import itertools
import json
import subprocess
import sys

import pytest

from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.report import store
from mtflms.report.model import Device, Report, Span
from tests.report import samples

TWO_CARDS = samples.healthy(devices=(samples.card(), samples.card("/device:GPU:1", points=50)))


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("report", [TWO_CARDS, samples.failed(), samples.healthy(mode="eval")])
def test_a_report_reads_back_whole(tmp_path, report):
    store.write(report, str(tmp_path / "new"))
    assert store.read(store.report_path(tmp_path / "new", report.mode)) == report


def test_adding_a_finding_keeps_the_trace_and_the_page(tmp_path):
    store.write(samples.healthy(devices=(samples.card(points=9000),)), str(tmp_path))
    before = contents(tmp_path)
    report = store.read(tmp_path / "report.json")
    store.write(report, str(tmp_path))
    assert contents(tmp_path) == before

    store.write(dataclasses.replace(report, findings=(Finding("host_killed", "fatal", "Killed."),)), str(tmp_path))
    assert contents(tmp_path)["trace.json"] == before["trace.json"]
    assert "host_killed" in contents(tmp_path)["report.html"]


def cluster_task(role, index, *roles):
    return json.dumps({"cluster": {name: [] for name in roles}, "task": {"type": role, "index": index}})


@pytest.mark.parametrize(
    ("mode", "variable", "value", "suffix"),
    [
        ("train", "HOROVOD_RANK", "0", ""),
        ("eval", "HOROVOD_RANK", "0", ".eval"),
        ("infer", "HOROVOD_RANK", "2", ".infer.rank2"),
        ("train", "OMPI_COMM_WORLD_RANK", "1", ".rank1"),
        ("train", "HOROVOD_RANK", "../x", ""),
        ("train", "TF_CONFIG", cluster_task("chief", 0, "chief", "worker"), ""),
        ("train", "TF_CONFIG", cluster_task("worker", 0, "chief", "worker"), ".worker0"),
        ("train", "TF_CONFIG", cluster_task("worker", 0, "worker"), ""),
        ("train", "TF_CONFIG", cluster_task("../a", 1, "worker"), ".___a1"),
        ("train", "TF_CONFIG", "[not json", ""),
    ],
)
def test_other_modes_and_ranks_add_a_suffix(tmp_path, monkeypatch, mode, variable, value, suffix):
    monkeypatch.setenv(variable, value)
    store.write(Report(mode=mode), str(tmp_path))
    assert set(contents(tmp_path)) == {f"report{suffix}.json", f"report{suffix}.html", f"trace{suffix}.json"}


@pytest.mark.parametrize("folder", ["ram://run/mtflms", "a-file/mtflms"])
def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path, monkeypatch, capsys, folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a-file").touch()
    for _ in range(3):
        store.write(Report(), folder)
    assert capsys.readouterr().err.count("[report_not_written]") == 1
    assert list(contents(tmp_path)) == ["a-file"]


@pytest.mark.parametrize("text", ["", "[]", '{"devices": [{}]}', '{"mode": 3}', "[" * 100_000], ids=lambda t: t[:20])
def test_a_damaged_report_is_bad_input(tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ConfigError, match="is not an mtflms report"):
        store.read(tmp_path / "report.json")


def test_a_damaged_trace_costs_only_the_spans(tmp_path):
    store.write(samples.healthy(), str(tmp_path))
    (tmp_path / "trace.json").write_text('{"traceEvents": [3]}')
    assert store.read(tmp_path / "report.json").devices == (dataclasses.replace(samples.card(), spans=()),)


def test_the_trace_has_three_streams_for_each_card(tmp_path):
    store.write(TWO_CARDS, str(tmp_path))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    cards = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    streams = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = {
        (cards[e["pid"]].split()[0], streams[e["tid"]], e["name"], e["ts"], e["dur"]) for e in events if "ts" in e
    }
    assert len(streams) == 6
    for card in ("/device:GPU:0", "/device:GPU:1"):
        assert (card, "compute", "op_3", 3000, 1000) in slices
        assert (card, "copy to host", "out", 10_000, 100_000) in slices
        assert (card, "copy to card", "back", 150_000, 100_000) in slices


def test_rounding_never_makes_neighbours_in_the_trace_overlap(tmp_path):
    starts = list(itertools.accumulate([1e-5 / 6] * 500))
    spans = tuple(Span("op", "compute", start, 1e-5 / 6) for start in starts)
    store.write(Report(devices=(Device("a", spans=spans),)), str(tmp_path))
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in event]
    assert len(events) == 500
    assert all(round((a["ts"] + a["dur"]) * 1e3) <= round(b["ts"] * 1e3) for a, b in itertools.pairwise(events))


def test_the_views_do_not_import_tensorflow():
    code = "import sys, mtflms.report.store, mtflms.report.scalars; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
