import pytest

from mtflms.report import breakdown
from mtflms.report.model import Device, Report, Span
from mtflms.report.scalars import scalars
from mtflms.units import MIB
from tests.report import samples


def test_the_kinds_add_up_to_each_peak():
    fill = breakdown.by_kind(samples.card(layers=2))
    assert (fill.unswapped["activation"], fill.planned["activation"]) == (72 * MIB, 8 * MIB)
    assert (sum(fill.unswapped.values()), sum(fill.planned.values())) == (500 * MIB, 140 * MIB)


def test_layers_come_largest_first():
    layers = [(fill.label, fill.most_bytes / MIB) for fill in breakdown.by_layer(samples.card(layers=2))]
    assert layers == [("encoder/block_000", 36), ("encoder/block_001", 36), ("shared", 1)]


def test_a_lane_shows_when_its_stream_is_busy():
    spans = [Span("a", "compute", 0, 3), Span("b", "compute", 3, 1, recomputed=True), Span("c", "to_host", 0, 2)]
    lanes = {lane.key: lane for lane in breakdown.lanes(spans)}
    shares = {key: lane.busy_share for key, lane in lanes.items()}
    assert shares == {"compute": 0.75, "recomputed": 0.25, "to_host": 0.5, "to_device": 0}
    assert (lanes["to_host"].levels[0], lanes["to_host"].levels[-1]) == (1, 0)


def test_scalars_have_a_tag_for_each_card():
    tags = scalars(samples.healthy(devices=(samples.card(), samples.card("gpu:1"))))
    assert tags["mtflms/gpu_0/measured_peak_mib"] == tags["mtflms/gpu_1/measured_peak_mib"] == 147
    assert tags["mtflms/gpu_0/predicted_slowdown"] == pytest.approx(1.2)
    assert tags["mtflms/gpu_flop_share"] == 0.995


def test_scalars_leave_out_what_is_unknown():
    tags = scalars(Report(devices=(Device("gpu:0", budget_bytes=MIB),)))
    assert tags["mtflms/gpu_0/budget_mib"] == 1
    assert not {"mtflms/gpu_0/measured_peak_mib", "mtflms/gpu_flop_share"} & set(tags)
