import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.errors import ConfigError
from mtflms.units import MAX_BYTES, MIB, format_size, parse_bandwidth, parse_size, size_to_paste

QUICK = settings(derandomize=True, deadline=None, database=None)
SIZES = st.integers(1, MAX_BYTES)


@pytest.mark.parametrize(
    ("value", "size_bytes"),
    [
        ("12GiB", 12 << 30),
        (" 12 gib\r\n", 12 << 30),
        ("12\N{NO-BREAK SPACE}GiB", 12 << 30),
        ("12g", 12 << 30),
        ("12GB", 12 * 10**9),
        ("4.1GB", 4_100_000_000),
        (".5KiB", 512),
        ("1B", 1),
        ("1024TiB", MAX_BYTES),
        ("4096", 4096),
        (4096, 4096),
        (12e9, 12 * 10**9),
    ],
)
def test_sizes_as_people_type_them(value, size_bytes):
    assert parse_size(value, "budget") == size_bytes


@pytest.mark.parametrize(
    "value",
    [
        "",
        "GiB",
        "0",
        "-1GiB",
        "0.8",
        "0.1B",
        "1025TiB",
        "12 gigs",
        "1,5GiB",
        "9" * 5000,
        0,
        0.8,
        math.nan,
        math.inf,
        True,
        None,
        [1],
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_bad_size_names_the_setting_the_value_and_the_cure(value):
    with pytest.raises(ConfigError) as error:
        parse_size(value, "SwapConfig.budget")
    assert f"SwapConfig.budget is {value!r}" in error.value.finding.message
    assert "12GiB" in error.value.finding.fix


@QUICK
@given(st.text() | st.text("0123456789. kmgtib/s", max_size=8) | st.floats() | st.integers())
def test_any_value_is_read_within_the_limits_or_refused(value):
    for parse in (parse_size, parse_bandwidth):
        try:
            amount = parse(value, "setting")
        except ConfigError:
            continue
        assert 1 <= amount <= MAX_BYTES


@QUICK
@given(SIZES)
def test_a_size_to_paste_is_just_enough(size_bytes):
    assert size_bytes <= parse_size(size_to_paste(size_bytes), "budget") < size_bytes + MIB


@QUICK
@given(SIZES)
def test_a_printed_size_reads_back_to_three_figures(size_bytes):
    assert parse_size(format_size(size_bytes), "budget") == pytest.approx(size_bytes, rel=0.0051)


@pytest.mark.parametrize(
    ("size_bytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1.00 KiB"), (12.5 * MIB, "12.5 MiB"), (-160 * MIB, "-160 MiB")],
)
def test_printed_sizes(size_bytes, text):
    assert format_size(size_bytes) == text


@pytest.mark.parametrize("value", ["12GB/s", " 12 gb / S ", "12GB", 12e9, 12 * 10**9])
def test_speeds_as_people_type_them(value):
    assert parse_bandwidth(value, "link") == 12e9


def test_a_measured_speed_need_not_be_whole():
    assert parse_bandwidth(1e10 / 3, "link") == pytest.approx(1e10 / 3)


@pytest.mark.parametrize("value", ["/s", "0GB/s", "12Gbps", "12GB/min", "fast", -1.5, 12.5, math.nan, math.inf])
def test_a_bad_speed_is_refused(value):
    with pytest.raises(ConfigError, match="not a speed"):
        parse_bandwidth(value, "link")
