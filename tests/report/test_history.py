"""The loss and the speed over a run: how they are kept, and drawn."""

import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.report import history, history_charts, html, store
from mtflms.report.model import ProgressPoint, Report
from mtflms.runtime import journal


def steps(first, last, loss=1.0):
    return [
        ProgressPoint(step, 1, loss / step, None if step == first else 1 + step % 3) for step in range(first, last + 1)
    ]


def test_a_long_run_keeps_its_start_its_end_and_its_means_in_few_points():
    every, kept = steps(1, 20_000), ()
    for start in range(0, len(every), 777):
        kept = history.condensed([*kept, *every[start : start + 777]])
    assert history.MAX_POINTS / 3 < len(kept) <= history.MAX_POINTS
    assert (kept[0], kept[-1].step) == (every[0], 20_000)
    assert sum(p.loss * p.batches for p in kept) == pytest.approx(sum(p.loss for p in every))
    seconds = [sum(p.batches / p.batches_per_second for p in points[1:]) for points in (kept, every)]
    assert seconds[0] == pytest.approx(seconds[1])


def test_earlier_speeds_stay_when_the_batch_changes():
    journal.publish(Report(), None)
    journal.add_progress([ProgressPoint(1, 1, 1.0, None), ProgressPoint(2, 1, 1.0, 3.0)], 0, 8)
    journal.add_progress([ProgressPoint(3, 1, 1.0, 1.0)], 2, 32)
    report = journal.latest()
    assert [point.batches_per_second * report.batch_size for point in report.progress[1:]] == [24, 32]


def test_the_curves_outlive_a_new_plan_and_an_evaluation_and_lose_the_steps_taken_back(tmp_path):
    journal.publish(Report(), str(tmp_path))
    journal.add_progress(steps(1, 5), 0, 8)
    journal.publish(Report(action="rewritten"), str(tmp_path))
    journal.publish(Report(mode="eval"), str(tmp_path))
    journal.add_progress(steps(4, 6, loss=2.0), 3, 8)
    saved = store.read(store.report_path(tmp_path))
    assert (saved.action, saved.batch_size) == ("rewritten", 8)
    assert saved.progress == (*steps(1, 3), *steps(4, 6, loss=2.0))
    assert (journal.latest().mode, journal.latest().progress) == ("eval", ())
    journal.publish(Report(), str(tmp_path / "another"))
    assert journal.latest().progress == ()


def test_the_page_draws_each_point_and_says_where_the_loss_was_lost():
    page = html.render(Report(progress=(*steps(1, 3), ProgressPoint(4, 1, math.nan, 2.0)), batch_size=8))
    losses, speeds = (re.findall(r"<title>(step .*?)</title>", part) for part in page.split('class="trend ')[1:])
    assert losses == ["step 1: 1", "step 2: 0.5", "step 3: 0.3333"]
    assert speeds == ["step 2: 24", "step 3: 8", "step 4: 16"]
    assert "not finite by step 4" in page
    assert 'id="progress"' not in html.render(Report())


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.builds(ProgressPoint, st.integers(0, 2**40), st.just(1), st.floats(), st.none() | st.floats(0))))
def test_any_curve_stays_inside_its_chart(points):
    for chart in history_charts.charts(Report(progress=tuple(points))):
        places = [place for x, y, _ in chart.points for place in (x, y)] + [p for p, _ in chart.x_ticks + chart.y_ticks]
        assert all(0 <= place <= 100 for place in places)
        assert 2 <= len(chart.y_ticks) <= 7
