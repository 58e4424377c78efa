"""Reports to test the views on."""

import dataclasses

from mtflms.findings import Finding
from mtflms.report.model import Device, Placement, Report, Span, TensorRow, Timing, Work
from mtflms.units import MIB

HOSTILE = "</script><b>"
FIX = "--gin_param=\"utils.run.mesh_devices=['gpu:0']\" " + "--gin_param=\"SwapConfig.budget='160MiB'\" " * 4 + "--last"


def card(name="/device:GPU:0", layers=6, points=300):
    """A card whose stock step climbs to 500 MiB, and whose plan levels off at 140 MiB."""
    parts = (("attention/scores", 16, "swapped"), ("attention/softmax", 16, "recomputed"), ("dense/relu", 4, "kept"))
    tensors = [
        TensorRow(
            f"encoder/block_{layer:03}/{part}:0",
            f"encoder/block_{layer:03}",
            "activation",
            "float32",
            (8, 4, 256, size * 32),
            f"batch=8, heads=4/model, length=256, memory={size * 32}",
            size * MIB,
            action,
            f"it is {action} because of its long gap",
            True,
            action == "kept",
        )
        for layer in range(layers)
        for part, size, action in parts
    ]
    tensors.append(TensorRow("embedding", "shared", "variable", "float32", (512, 64), "", MIB, "kept", "", True, True))
    hill = [(i / points, round((500 - 940 * abs(i / points - 0.5)) * MIB) - i % 5 * MIB) for i in range(points + 1)]
    spans = [Span(f"op_{i}", "compute", i / 1000, 0.001, recomputed=i % 7 == 6) for i in range(points)]
    spans += [Span("out", "to_host", 0.01, 0.1), Span("back", "to_device", 0.15, 0.1)]
    return Device(
        name,
        emulated=True,
        budget_bytes=160 * MIB,
        margin_bytes=12 * MIB,
        resident_bytes=30 * MIB,
        unswapped_peak_bytes=500 * MIB,
        predicted_peak_bytes=140 * MIB,
        measured_peak_bytes=147 * MIB,
        to_host_bytes=96 * MIB,
        to_device_bytes=96 * MIB,
        recomputed_bytes=97 * MIB,
        host_peak_bytes=96 * MIB,
        timing=Timing(0.25, 0.3, 0.275, "link", 12e9, 11e9, "measured"),
        unswapped_curve=tuple(hill),
        planned_curve=tuple((x, min(level, 140 * MIB)) for x, level in hill),
        tensors=tuple(tensors),
        spans=tuple(spans),
    )


def healthy(**changes):
    work = (
        Work("/device:GPU:0", "encoder", 900, 8e10, 900 * MIB),
        Work("/device:GPU:0", "gradients", 2000, 1.6e11, 2000 * MIB),
        Work("/device:CPU:0", "input", 40, 1e5, MIB),
    )
    report = Report(
        action="rewritten",
        placement=Placement("ok", 0.995, "step", work),
        findings=(Finding("running_on_cpu_notice", "harmless", "Running train on CPU means: not on a TPU."),),
        devices=(card(),),
        planning_seconds=1.25,
        host_budget_bytes=8192 * MIB,
        versions={"mtflms": "0.1.0", "tensorflow": "2.15.1"},
        command=("mtflms", "t5", "--gin_param=SwapConfig.budget='160MiB'"),
        gin_config="SwapConfig.budget = '160MiB'\n",
    )
    return dataclasses.replace(report, **changes)


def failed():
    finding = Finding("mesh_device_missing", "fatal", "mesh_devices names gpu:1.", FIX, ("visible cards: none",))
    return Report(placement=Placement("no_gpu"), findings=(finding,), command=("mtflms", "t5"))
