"""The report of a real plan follows the schema, and its rows account for its peaks."""

import json

import jsonschema
import pytest

from tests.processes import run_python
from tests.report.test_document import SCHEMA

_PROGRAM = """
    import sys
    import tensorflow.compat.v1 as tf
    import mtflms

    tf.disable_v2_behavior()
    x = tf.random.normal([8192, 128])
    for layer in range(24):
        x = tf.tanh(tf.matmul(x, tf.get_variable(f"layer_{layer}/kernel", [128, 128])))
    loss = tf.reduce_mean(x * x)
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    mtflms.rewrite([step, loss], mtflms.SwapConfig(budget="64MiB", recompute=False), report_dir=sys.argv[1])
"""


def test_the_rows_at_each_peak_add_up_to_it(tmp_path):
    run_python(_PROGRAM, tmp_path, cards="64MiB").expect(0)
    report = json.loads((tmp_path / "report.json").read_text())
    jsonschema.validate(report, SCHEMA)
    (card,) = report["devices"]
    assert card["to_host_bytes"] > 0
    for flag, peak in (("at_unswapped_peak", "unswapped_peak_bytes"), ("at_planned_peak", "predicted_peak_bytes")):
        assert sum(row["bytes"] for row in card["tensors"] if row[flag]) == pytest.approx(card[peak], rel=0.05)
