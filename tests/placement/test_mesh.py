import ast
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.placement import mesh
from mtflms.placement.mesh import Mesh, Model

LAYOUT = {"batch": "batch", "heads": "model", "d_ff": "model"}


def model(batch=8, heads=4, layout=LAYOUT):
    return Model(layout, {"batch": [batch], "heads": [heads]})


@pytest.mark.parametrize(
    ("described", "cards", "shape"),
    [
        (model(), 1, ""),
        (model(), 4, "batch:4"),
        (model(batch=2), 4, "batch:2,model:2"),
        (model(batch=1), 4, "model:4"),
        (model(batch=2, heads=1), 3, "batch:2"),
        (model(batch=1, heads=1), 2, ""),
        (model(layout={"batch": "rows"}), 2, "rows:2"),
        (model(layout={"heads": "columns"}), 2, "columns:2"),
    ],
)
def test_the_chosen_mesh_uses_the_cards_that_it_can_and_prefers_splitting_the_batch(described, cards, shape):
    assert mesh.choose(described, cards).shape_text == shape


@pytest.mark.parametrize(
    ("cards", "devices"),
    [
        (1, ("gpu:0", "gpu:0")),
        (2, ("/GPU:1", "/job:localhost/replica:0/task:0/device:GPU:0")),
        (1, ("/job:worker/task:0/gpu:3", "/job:worker/task:1/gpu:3")),
    ],
)
def test_no_false_alarm(cards, devices):
    assert mesh.check(model(), cards, Mesh((("model", 2),), devices)) is None


def test_the_fix_keeps_the_users_shape_where_it_can():
    finding = mesh.check(model(), 2, Mesh((("model", 2),), ("gpu:1", "gpu:1")))
    assert (finding.code, "'model:2'" in finding.fix) == ("mesh_devices_shared", True)
    assert "gpu:0 is idle" in finding.message


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.builds(model, st.integers(1, 8), st.integers(1, 6)),
    st.integers(1, 4),
    st.dictionaries(st.sampled_from(["batch", "model", "other"]), st.integers(1, 4)),
    st.lists(st.sampled_from(["", "gpu:0", "gpu:1", "GPU:3", "cpu:0", "gpu0"]), max_size=4),
)
def test_every_fix_passes_the_check(described, cards, shape, devices):
    asked = mesh.complete(described, cards, tuple(shape.items()), devices)
    finding = mesh.check(described, cards, asked, any(devices))
    if finding:
        text, devices = (ast.literal_eval(flag.split("=", 2)[2]) for flag in shlex.split(finding.fix))
        axes = (axis.split(":") for axis in text.split(",") if axis)
        asked = Mesh(tuple((name, int(size)) for name, size in axes), tuple(devices))
    assert mesh.check(described, cards, asked) is None
    assert mesh.slices(asked.shape) == len(asked.devices)
    assert all(int(device[-1]) < cards for device in asked.devices)
