import re

import pytest

from tests.processes import run_mtflms, run_python


def verdicts(block):
    return {line.split()[0]: line.split()[1] for line in block.splitlines()[4:-1]}


def test_a_sound_card_passes_and_its_times_are_called_emulated():
    block = run_mtflms("selftest", cards="64MiB").expect(0).stdout
    assert block.startswith("```text\nmtflms selftest: passed\n")
    found = verdicts(block)
    assert [found[name] for name in ("room", "link", "peak", "results")] == ["ok"] * 4
    hidden = int(re.search(r"(\d+)% of a copy's time", block)[1])
    assert hidden <= 100
    assert found["overlap"] == ("ok" if hidden > 50 else "note") or hidden == 50
    figures = re.search(r"([\d.]+): (\d+) ms a step against (\d+) ms.*; ([\d.]+) and", block).groups()
    slowdown, ours, stock, predicted = map(float, figures)
    assert (ours - 0.5) / (stock + 0.5) - 0.005 <= slowdown <= (ours + 0.5) / (stock - 0.5) + 0.005
    is_near = slowdown <= 1.3 * predicted
    assert found["slowdown"] == ("ok" if is_near else "note") or slowdown == pytest.approx(1.3 * predicted, abs=0.012)
    assert block.count("(emulated)") == 3


def test_a_card_that_is_smaller_than_it_claims_fails():
    code = """
        import sys
        import tensorflow as tf
        from mtflms.cli.main import main
        from mtflms.devices.options import ask_for_exact_chunks_early

        tf.config.list_physical_devices()
        ask_for_exact_chunks_early()
        with tf.device("GPU:0"):
            stranger = tf.zeros([6 << 20])
        sys.exit(main(["selftest", "--card=64MiB"]))
    """
    block = run_python(code, cards="64MiB").expect(1).stdout
    assert verdicts(block)["room"] == "FAILED"
    assert "it should have 64.0 MiB, and held only 39." in block


def test_with_no_card_it_says_so():
    assert "[no_gpu]" in run_mtflms("selftest").expect(3).stderr
