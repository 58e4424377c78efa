"""Mesh TF's transformer, in each form that its step can take, on cards that are too small for stock."""

import copy
import dataclasses
import hashlib

import pytest

import mtflms
from tests.graph import runs
from tests.graph.child import Child
from tests.graph.transformers import TINY, built, imported, train

child = Child("16MiB,16MiB,256MiB,256MiB")
LOOP = TINY.but(batch=24, microbatches=3)
# The workload, the version of TensorFlow's behaviour, an op type that shows it, and the link's speed in MB/s.
FORMS = {
    "ref variables": (TINY, 1, "VariableV2", 0),
    "resource variables": (TINY, 2, "VarHandleOp", 0),
    "loop of frames": (LOOP, 1, "Enter", 0),
    "functional loop": (LOOP, 2, "While", 0),
    "model on two cards": (TINY.but(batch=14, mesh="model:2"), 2, "VarHandleOp", 0),
    "batch on two cards, with a loop": (TINY.but(batch=32, microbatches=4, mesh="batch:2"), 1, "Enter", 0),
    "bfloat16": (TINY.but(batch=14, dtype="bfloat16"), 1, "Cast", 0),
    "a link far slower than the plan assumes": (TINY, 1, "VariableV2", 40),
}


@child.cases(FORMS)
def pair(form):
    workload, version, op_type, link_mbps = FORMS[form]
    graph, graph_def, names = built(workload, version)
    assert op_type in {node.op for node in graph_def.node}
    small, large = ("0", "2") if workload.cards == 1 else ("0,1", "2,3")
    swap = mtflms.SwapConfig(offload_state=False)
    if link_mbps:
        swap = dataclasses.replace(swap, link_bandwidth="100GB/s", recompute=False)
    own = imported(graph_def) if link_mbps else graph
    # Grappler regroups sums in stock and may not in a plan, and in bfloat16 that alone moves the loss by 1%.
    regroups = workload.dtype == "float32"
    return {
        "stock": train(imported(graph_def), names, large, regroups=regroups),
        "ours": train(own, names, small, swap, link_mbps, regroups),
    }


class TestEachForm(runs.FitsAndAgrees):
    pass


def _with_other_scopes(name):
    *scopes, last = name.lstrip("^").split("/")
    return "^" * name.startswith("^") + "/".join([*(hashlib.sha1(s.encode()).hexdigest()[:8] for s in scopes), last])


def _plan(graph_def, names):
    graph = imported(graph_def)
    (device,) = mtflms.rewrite([graph.as_graph_element(name) for name in names[:2]], mtflms.SwapConfig("16MiB")).devices
    return [
        device.to_host_bytes + device.recomputed_bytes,
        device.predicted_peak_bytes,
        device.timing.predicted_seconds,
    ]


@child.case
def renamed():
    graph_def, names = copy.deepcopy(built(TINY, 1)[1:])
    before = _plan(graph_def, names)
    for node in graph_def.node:
        node.name, node.input[:] = _with_other_scopes(node.name), [_with_other_scopes(name) for name in node.input]
        if "_class" in node.attr:
            group = node.attr["_class"].list.s
            group[:] = [b"loc:@" + _with_other_scopes(name[5:].decode()).encode() for name in group]
    return before, _plan(graph_def, [_with_other_scopes(name) for name in names])


def test_renaming_every_scope_changes_nothing_in_the_plan(renamed):
    """But for the order of some small ops: Grappler sorts the operands of a product or a sum by name."""
    before, after = renamed
    assert before[0] > 0
    assert after == pytest.approx(before, rel=0.01)
