"""Mesh TF's transformer, in each form that its step can take, on cards that are too small for stock."""

import dataclasses
import hashlib

import pytest
import tensorflow.compat.v1 as tf

import mtflms
from benchmarks import trial
from benchmarks.workloads import Workload
from mtflms.integrations import journal
from tests.graph import models, runs
from tests.graph.child import Child

child = Child("16MiB,16MiB,256MiB,256MiB")
TINY = Workload(layers=1, d_model=32, d_ff=256, d_kv=8, vocabulary=256, batch=8, inputs=96, targets=96)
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


def _graph_def(workload, version):
    mtflms.compat.install()
    trial._built.cache_clear()
    with models.behaviour(version):
        return trial._built(workload)


def _train(workload, cards, *settings):
    with trial.Trial(workload, cards, *settings) as run:
        return {"results": run.step(runs.STEPS).losses, "cards": runs.counters(",".join(map(str, cards)))}


@child.cases(FORMS)
def pair(form):
    workload, version, op_type, link_mbps = FORMS[form]
    assert op_type in {node.op for node in _graph_def(workload, version)[0].node}
    swap = mtflms.SwapConfig(offload_state=False)
    if link_mbps:
        swap = dataclasses.replace(swap, link_bandwidth="100GB/s", recompute=False)
    stock = _train(workload, [2, 3][: workload.cards])
    ours = _train(workload, [0, 1][: workload.cards], link_mbps, swap)
    return {"stock": stock, "ours": ours | {"report": runs.summary(journal.latest())}}


class TestEachForm(runs.FitsAndAgrees):
    pass


def _with_other_scopes(name):
    *scopes, last = name.lstrip("^").split("/")
    return "^" * name.startswith("^") + "/".join([*(hashlib.sha1(s.encode()).hexdigest()[:8] for s in scopes), last])


def _plan(graph_def, names):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    (device,) = mtflms.rewrite([graph.as_graph_element(name) for name in names[:2]], mtflms.SwapConfig("16MiB")).devices
    return [[span.stream, span.start_seconds, span.recomputed] for span in device.spans], device.planned_curve


@child.case
def renamed():
    graph_def, names = _graph_def(TINY, 1)
    before = _plan(graph_def, names)
    for node in graph_def.node:
        node.name, node.input[:] = _with_other_scopes(node.name), [_with_other_scopes(name) for name in node.input]
        if "_class" in node.attr:
            group = node.attr["_class"].list.s
            group[:] = [b"loc:@" + _with_other_scopes(name[5:].decode()).encode() for name in group]
    return before, _plan(graph_def, [_with_other_scopes(name) for name in names])


def test_renaming_every_scope_changes_nothing_in_the_plan(renamed):
    before, after = renamed
    if not any(stream != "compute" or recomputed for stream, _, recomputed in before[0]):
        pytest.fail("The plan does nothing, so it shows nothing.")
    assert after == before
