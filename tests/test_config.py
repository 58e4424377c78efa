import dataclasses

import gin
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms import ConfigError, PlacementConfig, SwapConfig
from mtflms.units import MIB

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.text("019.% ([", max_size=5)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=2), max_leaves=4
)


@pytest.fixture(autouse=True)
def no_bindings():
    gin.clear_config()
    yield
    gin.clear_config()


@pytest.mark.parametrize(
    ("budget", "mib"),
    [("auto", 200), (" AUTO ", 200), ("100%", 200), (" 12.5 % ", 25), (".5%", 1), ("50MiB", 50), (MIB, 1)],
)
def test_the_budget_on_a_card(budget, mib):
    assert SwapConfig(budget=budget)._budget_bytes("gpu:0", 200 * MIB) == mib * MIB


def test_a_budget_above_the_card_names_both_and_a_flag():
    with pytest.raises(ConfigError, match=r"(?s)budget_above_card.*'1GiB'.*200 MiB of gpu:0.*SwapConfig\.budget="):
        SwapConfig(budget="1GiB")._budget_bytes("gpu:0", 200 * MIB)


def test_the_host_and_the_link_are_found_out_unless_given():
    auto, own = SwapConfig(), SwapConfig(host_budget="2MiB", link_bandwidth="3GB/s")
    assert (auto._host_budget_bytes(), auto._link_bytes_per_second()) == (None, None)
    assert (own._host_budget_bytes(), own._link_bytes_per_second()) == (2 * MIB, 3e9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("budget", "0%"),
        ("budget", "101%"),
        ("budget", 0.8),
        ("budget", None),
        ("host_budget", "lots"),
        ("link_bandwidth", 0),
        ("recompute", "False"),
        ("offload_state", 1),
        ("enabled", None),
        ("exclude", ["("]),
        ("exclude", [3]),
        ("exclude", ["a{99999999999999999999}"]),
        ("shapes", {"ids": [8, None]}),
        ("shapes", {"ids": [0]}),
        ("shapes", [8, 512]),
    ],
)
def test_a_bad_setting_is_named_with_a_cure(name, value):
    with pytest.raises(ConfigError, match=f"SwapConfig.{name} ") as error:
        SwapConfig(**{name: value})
    assert error.value.finding.fix
    assert error.value.exit_status == 2


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.sampled_from([field.name for field in dataclasses.fields(SwapConfig)]), VALUES)
def test_any_value_gives_a_usable_config_or_a_refusal(name, value):
    try:
        config = SwapConfig(**{name: value})
    except ConfigError as error:
        assert f"SwapConfig.{name}" in str(error)
    else:
        assert dataclasses.replace(config) in {config}


def test_a_config_is_a_frozen_copy_of_what_it_was_given():
    exclude, shapes = ["decoder/"], {"ids": [8, 512]}
    config = SwapConfig(exclude=exclude, shapes=shapes)
    exclude.clear()
    shapes["ids"].clear()
    assert config == SwapConfig(exclude="decoder/", shapes={"ids": (8, 512)})
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.budget = "1GiB"


def test_gin_fills_in_only_what_the_caller_leaves_out():
    gin.parse_config(
        ["SwapConfig.budget='1GiB'", "mtflms.SwapConfig.recompute=False", "PlacementConfig.on_fallback='warn'"]
    )
    assert (SwapConfig().budget, SwapConfig(budget="2GiB").budget, SwapConfig().recompute) == ("1GiB", "2GiB", False)
    assert PlacementConfig().on_fallback == "warn"


def test_on_fallback_takes_any_letter_case_and_nothing_else():
    assert PlacementConfig().on_fallback == "error"
    assert PlacementConfig(" Ignore ").on_fallback == "ignore"
    with pytest.raises(ConfigError, match="'error', 'warn' or 'ignore'"):
        PlacementConfig("raise")
