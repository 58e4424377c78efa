"""In a process with a software card: trains programs through each way in, and judges each run against stock's."""

import contextlib
import faulthandler
import gc
import io
import json
import logging
import math
import os
import traceback
from unittest import mock

import numpy as np

import mtflms
from mtflms import softgpu
from mtflms.devices.options import ask_for_exact_chunks_early
from mtflms.runtime import journal
from tests.generated import recipes
from tests.generated.ways import WAYS, Budget

HANG_SECONDS = 180
TOLERANCE = 1e-4
XLA = {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2"}  # TensorFlow has read its flags by then, so stock draws as it did.


def differences(ours, stock):
    """Names what differs: a result, or a variable's change by over TOLERANCE of its largest and its own last bits."""
    found = [f"{name} is missing" for name in stock.last.keys() - ours.last.keys()]
    for name in stock.last.keys() & ours.last.keys():
        own, theirs = (np.float64(run.last[name]) - run.first[name] for run in (ours, stock))
        allowed = TOLERANCE * np.abs(theirs).max() + 4 * np.finfo(np.float32).eps * np.abs(stock.last[name])
        if not np.all(np.abs(own - theirs) <= allowed):
            found.append(
                f"{name} moved by {np.abs(own).max():.6g}, and in stock by {np.abs(theirs).max():.6g}; "
                f"they differ by {np.abs(own - theirs).max():.3g}"
            )
    for name, theirs in stock.results.items():
        own, is_summary = ours.results.get(name, -math.inf), name.startswith("summary")
        # The summary of a gradient that overflowed is NaN in stock too.
        if (ours.has_summaries or not is_summary) and not np.allclose(own, theirs, TOLERANCE, 0, equal_nan=is_summary):
            found.append(f"the {name} is {own:.7g}, and in stock {theirs:.7g}")
    return sorted(found)


def _measured(train, recipe, budget):
    """The peak is that of the whole run, with its first values."""
    gc.collect()  # What the last run left on the card would be taken off this one's budget.
    softgpu.reset()
    left_bytes = (softgpu.stats() and softgpu.stats().bytes_in_use) or 0
    run = train(recipe, budget)
    run.peak_bytes = softgpu.stats().peak_bytes - left_bytes
    return run


def judge(recipe, way, stock):
    earlier, starts_at_half = journal.latest(), way == "rewrite" or recipe.seed % 2 == 1
    budget = Budget(recipe, stock.peak_bytes, starts_at_half)
    try:
        with contextlib.redirect_stderr(io.StringIO()), mock.patch.dict(os.environ, XLA if recipe.asks_for_xla else {}):
            ours = budget.raised_until(lambda: _measured(WAYS[way][0], recipe, budget))
    except mtflms.MtflmsError as error:
        return {"verdict": "refused", "detail": str(error)}
    report, wrong = journal.latest(), differences(ours, stock)
    assert report is not earlier, "mtflms never saw the step"
    device = report.devices[0]
    moved = {"swaps": device.to_host_bytes, "recomputes": device.recomputed_bytes, "state": device.host_state_bytes}
    return {
        "verdict": "wrong" if wrong else "over budget" if ours.peak_bytes > budget.bytes else "same",
        "detail": "\n".join(wrong[:6]) or budget.refusal,
        "bytes": {"stock": stock.peak_bytes, "budget": budget.bytes, "peak": ours.peak_bytes},
        "on half": not budget.refusal if starts_at_half else None,
        "plan": [report.action, *(name for name, size in moved.items() if size), *(own.name for own in device.passes)],
        "findings": sorted({finding.code for finding in report.findings}),
    }


def run_all(runs, path):
    """Appends JSON to `path` for each (seed, way): a line as it starts, and one that overrules that as it ends."""
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    ask_for_exact_chunks_early()  # As `mtflms run` does. Stock's input pipeline would open the card without.
    gc.freeze()

    def attempt(seed, way, action):
        def note(outcome):
            with path.open("a") as file:
                print(json.dumps({"seed": seed, "way": way} | outcome), file=file)

        note({"verdict": "crashed", "detail": "The process died, or hung."})
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            note(action(recipes.draw(seed), way))
        except Exception:
            note({"verdict": "crashed", "detail": traceback.format_exc(limit=-6)[:3000]})
        faulthandler.cancel_dump_traceback_later()

    stock = {}

    def train_stock(recipe, way):
        if (key := (recipe.seed, WAYS[way][1])) not in stock:
            stock[key] = _measured(WAYS[way][1], recipe, None)
        return {"verdict": "waiting"}

    def train_ours(recipe, way):
        return judge(recipe, way, stock[recipe.seed, WAYS[way][1]])

    for seed, way in runs:  # Before mtflms has patched anything.
        attempt(seed, way, train_stock)
    for seed, way in sorted(runs, key=lambda run: list(WAYS).index(run[1])):
        if (seed, WAYS[way][1]) in stock:
            attempt(seed, way, train_ours)
