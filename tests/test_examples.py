"""Each example trains on software cards that its step would not fit."""

import json
import runpy
import sys
import traceback
from pathlib import Path

import pytest

from tests import processes

FOLDER = processes.ROOT / "examples"
CARD_BYTES = 40 << 20
# The Hugging Face example needs Transformers 4, and the `t5` extra brings a later one.
EXAMPLES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem not in ("toy_model", "hugging_face"))
# The rest switch v2 behaviour off or patch Estimator for the whole process, so they get one each.
SHARE_A_PROCESS = ["wrap_estimator", "wrap_model_fn", "swap_hook", "rewrite"]


def _run(names):
    from mtflms import softgpu

    sys.path.insert(0, str(FOLDER))
    results = {}
    for name in names:
        softgpu.reset()
        sys.argv = [name, name]
        try:
            runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        except Exception:
            results[name] = {"error": traceback.format_exc()}
            continue
        report = json.loads(Path(name, "mtflms", "report.json").read_text())
        results[name] = {"report": report, "cards": [softgpu.stats(n)._asdict() for n in range(len(report["devices"]))]}
    return results


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_trains_on_a_card_that_is_too_small(name, results, tmp_path):
    count = 2 if name == "mesh_two_cards" else 1
    if name not in results:
        names = SHARE_A_PROCESS if name in SHARE_A_PROCESS else [name]
        results |= processes.call(_run, names, cards=",".join([str(CARD_BYTES)] * count), cwd=tmp_path)
    assert "error" not in results[name], results[name]["error"]
    report = results[name]["report"]
    assert (report["placement"]["verdict"], len(report["devices"])) == ("ok", count)
    assert [finding for finding in report["findings"] if finding["severity"] != "harmless"] == []
    for device, card in zip(report["devices"], results[name]["cards"], strict=True):
        assert device["unswapped_peak_bytes"] > CARD_BYTES >= card["peak_bytes"]
        assert card["compute_ns"] > 0
        assert card["memory_wait_ns"] == 0
