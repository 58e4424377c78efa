import dataclasses
import json
import math
import typing
from importlib import resources

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.findings import Finding
from mtflms.report import curves, document, model
from tests.report import samples

SCHEMA = json.loads(resources.files("mtflms.report").joinpath("schema.json").read_text())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "code", "x"]), inner),
    max_leaves=6,
)


def as_json(report):
    return json.loads(document.dumps(document.to_plain(report)), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "kind",
    [
        model.Report,
        model.Placement,
        model.Work,
        model.Device,
        model.Timing,
        model.Saving,
        model.TensorRow,
        model.ProgressPoint,
        Finding,
    ],
)
def test_the_schema_has_each_field_and_each_choice(kind):
    schema = SCHEMA if kind is model.Report else SCHEMA["$defs"][kind.__name__]
    hints = {name: hint for name, hint in typing.get_type_hints(kind).items() if name != "spans"}
    optional = {"recompute_seconds", "timed_share", "measured_seconds", "saved_seconds"}
    optional = optional if kind is model.Timing else {"passes"} if kind is model.Device else set()
    optional |= {"progress", "batch_size"} if kind is model.Report else set()
    assert set(schema["properties"]) == set(schema["required"]) | optional == set(hints)
    for name, hint in hints.items():
        if typing.get_origin(hint) is typing.Literal:
            assert schema["properties"][name]["enum"] == list(typing.get_args(hint))


@pytest.mark.parametrize("report", [samples.healthy(), samples.failed(), model.Report(devices=(model.Device("a"),))])
def test_reports_follow_the_schema(report):
    jsonschema.validate(as_json(report), SCHEMA)


def test_the_schema_rejects_a_wrong_value():
    plain = as_json(samples.healthy())
    plain["devices"][0]["measured_peak_bytes"] = "147 MiB"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(plain, SCHEMA)


def test_numpy_numbers_and_an_unlimited_link_are_plain_json():
    timing = model.Timing(np.float32(0.5), np.float64(1), 1, "compute", math.inf, math.inf, "assumed")
    report = model.Report(
        devices=(model.Device("a", emulated=np.bool_(True), budget_bytes=np.int64(7), timing=timing),)
    )
    jsonschema.validate(as_json(report), SCHEMA)
    assert document.from_plain(as_json(report)) == report


def test_unknown_keys_are_ignored():
    plain = as_json(samples.failed()) | {"later": 1}
    plain["findings"][0]["later"] = {"a": []}
    assert document.from_plain(plain) == samples.failed()


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([field.name for field in dataclasses.fields(model.Report)]), JSON)
def test_any_json_is_refused_or_read_as_a_report_that_reads_back(key, value):
    try:
        report = document.from_plain({key: value})
    except ValueError:
        return
    assert as_json(document.from_plain(as_json(report))) == as_json(report)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=200), st.integers(4, 40))
def test_thinning_keeps_the_peak_the_ends_and_the_order(levels, limit):
    curve = tuple((index / len(levels), level) for index, level in enumerate(levels))
    thinned = curves.thin(curve, limit)
    assert len(thinned) <= limit
    assert max(level for _, level in thinned) == max(levels)
    assert (thinned[0], thinned[-1]) == (curve[0], curve[-1])
    assert list(thinned) == [point for point in curve if point in thinned]
    assert curves.thin(thinned, limit) == thinned
