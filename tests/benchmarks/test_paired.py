import numpy as np
import pytest

from benchmarks.paired import slowdown


def test_four_rounds_are_too_few_for_an_interval():
    assert slowdown([(2, 1)] * 4) is None


@pytest.mark.parametrize(("count", "expected"), [(5, (3, 1, 5)), (8, (4.5, 2, 7)), (20, (10.5, 6, 15))])
def test_the_interval_is_that_of_the_sign_tests_table(count, expected):
    assert slowdown([(ratio, 1) for ratio in range(count, 0, -1)]) == expected


def test_a_machine_that_drifts_and_a_stray_step_change_nothing():
    rounds = [(1.1 * speed, speed) for speed in range(1, 20)] + [(500, 1)]
    assert slowdown(rounds) == pytest.approx((1.1, 1.1, 1.1))


def test_the_interval_holds_the_true_slowdown_nine_times_in_ten():
    noise = np.random.default_rng(0).lognormal(0, 0.2, (2000, 30, 2))
    share = np.mean([found.low <= 1.2 <= found.high for found in map(slowdown, noise * (1.2, 1))])
    assert 0.88 <= share <= 0.93
