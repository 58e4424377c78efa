from pathlib import Path

import pytest

from mtflms.frontends.t5 import copies, tsv
from tests import processes

ROWS = 2000
LINES = [f"example {number}\t{'early' if number < ROWS // 2 else 'late'}" for number in range(ROWS)]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "PART_BYTES", 64_000)
    (tmp_path / "sorted.csv").write_text("\n".join(LINES).replace("\t", ","))
    return tsv.read(tmp_path / "sorted.csv")


def test_a_copy_that_must_keep_its_order_is_one_file(table, tmp_path):
    (part,) = copies.write(table, tmp_path / "data/test.tsv", may_reorder=False).parts
    assert part.read_text().splitlines() == LINES


def test_each_part_of_a_sorted_table_is_a_fair_sample_that_fits_the_buffer(table, tmp_path):
    copy = copies.write(table, tmp_path / "data/train.tsv", may_reorder=True)
    parts = [part.read_text().splitlines() for part in copy.parts]
    assert sorted(line for part in parts for line in part) == sorted(LINES)
    assert max(map(len, parts)) == copy.buffer_rows < ROWS / 5
    assert all(0.35 < sum(line.endswith("late") for line in part) / len(part) < 0.65 for part in parts)


def test_the_parts_of_an_earlier_table_are_removed(table, tmp_path):
    copies.write(table, tmp_path / "data/train.tsv", may_reorder=True)
    (tmp_path / "small.tsv").write_text("a\tb\n")
    copies.write(tsv.read(tmp_path / "small.tsv"), tmp_path / "data/train.tsv", may_reorder=True)
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["train.tsv"]


def _streamed(parts, buffer_rows):
    from mtflms import compat

    compat.install()
    from mtflms.frontends.t5 import task

    lines = task.lines_of(copies.Copy(tuple(map(Path, parts)), buffer_rows), is_shuffled=True, seed=1)
    return [line.decode() for line in lines.repeat(2).as_numpy_iterator()]


def test_training_sees_each_row_of_a_sorted_table_once_an_epoch_and_well_mixed(table, tmp_path):
    copy = copies.write(table, tmp_path / "data/train.tsv", may_reorder=True)
    lines = processes.call(_streamed, copy.parts, copy.buffer_rows)
    assert sorted(lines[:ROWS]) == sorted(lines[ROWS:]) == sorted(LINES)
    assert lines[:ROWS] != lines[ROWS:]
    assert all(25 < sum(line.endswith("late") for line in lines[at : at + 100]) < 75 for at in range(0, ROWS, 100))
