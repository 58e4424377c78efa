"""What a Device says of a plan is what the plan does."""

import pytest

from mtflms.report import describe
from mtflms.report.model import Device
from tests.planner.programs import ROOFLINE
from tests.planner.test_fit import case

LOOPS = [seed for seed in range(60) if seed % 4 == 2]


def described(seed):
    program, budgets, fitted = case(seed)
    device = describe.describe_stock(Device("GPU:0", "", False, budgets[0].card_bytes), program, 0, ROOFLINE, {})
    return describe.describe_plan(device, fitted.plan, 0), fitted


def repeated_bytes(program, edits):
    own = [program.ops[new.of] for new in edits.new_ops if new.kind == "repeat" and new.card == 0]
    made = (program.tensors[tensor] for op in own for tensor in op.outputs if program.buffer_of[tensor] == tensor)
    loops = [(program.ops[index].loop, body) for index, body in edits.bodies.items()]
    return sum(tensor.bytes for tensor in made) + sum(
        loop.trips * repeated_bytes(loop.body, body) for loop, body in loops
    )


def test_each_repeat_counts_as_recomputed():
    pairs = [described(seed) for seed in range(60)]
    said = [device.recomputed_bytes for device, _ in pairs]
    assert any(said)
    assert said == pytest.approx([repeated_bytes(own.plan.program, own.plan.edits()) for _, own in pairs], rel=0.02)


@pytest.mark.parametrize("flag", ["at_unswapped_peak", "at_planned_peak"])
def test_a_loops_results_do_not_count_beside_its_body(flag):
    peaks_inside = 0
    for device, fitted in map(described, LOOPS):
        program, present = fitted.plan.program, {row.name for row in device.tensors if getattr(row, flag)}
        (op,) = (op for op in program.ops if op.loop)
        inside = {tensor.name for tensor in op.loop.body.tensors} - {tensor.name for tensor in program.tensors}
        if present & inside:
            peaks_inside += 1
            assert present.isdisjoint({program.tensors[tensor].name for tensor in op.outputs} - inside)
    assert peaks_inside
