"""Each function measures one table of docs/benchmarks.md, in a process with software cards, and returns its rows."""

from __future__ import annotations

import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

import mtflms
from benchmarks import commands, endurance, plot, workloads
from benchmarks.paired import Slowdown
from benchmarks.trial import COMPARED_STEPS, LARGE_MIB, LINKS, Trial, cards_of, race
from benchmarks.workloads import MINI, NAMED, Workload
from mtflms import softgpu
from mtflms.planner import fit
from mtflms.report import phrases
from mtflms.units import MIB

TABLES = ("frontier", "fits", "shapes", "state", "whole", "large", "flat", "kills", "growth")
Rows = list[list[str]]
_PEER_ROUNDS = 7
RUN = [
    "card",
    "link",
    "slowdown (90% interval)",
    "predicted",
    "lower bound",
    "time: predicted / measured",
    "peak",
    "predicted peak",
]
RUN += ["to host", "recomputed", "same results"]


def mib(size_bytes: float) -> str:
    return f"{size_bytes / MIB:,.0f}"


def yes(is_so: bool) -> str:
    return "yes" if is_so else "**no**"


def _stock(workload: Workload) -> Trial:
    return Trial(workload, cards_of(LARGE_MIB, workload.cards))


def _ours(stock: Trial, card_mib: int, link: str) -> tuple[Trial, Slowdown | None]:
    speed = stock.link(link) if link in LINKS else 0
    trial = Trial(stock.workload, cards_of(card_mib, stock.workload.cards), speed, mtflms.SwapConfig())
    return trial, race(trial, stock)


def row_of(stock: Trial, trial: Trial, link: str, slowdown: Slowdown | None) -> list[str]:
    """The predictions are those made before the first step."""
    row = [" x ".join([str(len(trial.cards.indices))] * (len(trial.cards.indices) > 1) + [str(trial.cards.mib)]), link]
    if slowdown is None:
        return [*row, "**fails**", *[""] * (len(RUN) - 3)]
    device, timing = trial.report.devices[0], phrases.whole_step(trial.report.devices)
    ratios = (
        timing.predicted_seconds / timing.stock_seconds,
        timing.lower_bound_seconds / timing.stock_seconds,
        timing.predicted_seconds / trial.step_seconds,
    )
    sizes = (trial.peak_bytes, device.predicted_peak_bytes, device.to_host_bytes, device.recomputed_bytes)
    row += [str(slowdown), *(f"{ratio:.2f}" for ratio in ratios), *map(mib, sizes), yes(trial.same_results(stock))]
    print(f"  {', '.join(row)}", flush=True)
    return row


def frontier() -> Rows:
    """t5-mini over the cards and the links, beside the two ways that stock has."""
    rows, points = [], {}
    with _stock(MINI) as stock:
        stock.step(COMPARED_STEPS)
        for card_mib in (600, 250, 160, 110):
            cards = cards_of(card_mib)
            peers = {
                "recompute_grads": race(Trial(MINI.but(recompute_grads=True), cards), stock, _PEER_ROUNDS),
                "Grappler's swapping": race(
                    Trial(MINI, cards, stock.link("fast"), grappler_swaps=True), stock, _PEER_ROUNDS
                ),
            }
            for link in LINKS:
                trial, own = _ours(stock, card_mib, link)
                found = {"mtflms": own, **peers}
                points[card_mib, link] = {name: slowdown and slowdown.median for name, slowdown in found.items()}
                rows.append(
                    [*row_of(stock, trial, link, own), *(f"{x.median:.2f}" if x else "fails" for x in peers.values())]
                )
    plot.write(points, stock.peak_bytes / MIB, Path(__file__).parent.parent / "docs" / "images" / "slowdown.svg")
    return [[*RUN, "`recompute_grads`", "Grappler's swapping"], *rows]


def _races(cases: dict[str, list[tuple[int | None, str]]]) -> Rows:
    """With no card given, it holds the resident variables and a third of the rest of stock's peak."""
    rows = [["workload", "stock peak", *RUN]]
    for name, runs in cases.items():
        with _stock(NAMED[name]) as stock:
            stock.step(COMPARED_STEPS)
            for card_mib, link in runs:
                third = (stock.resident_bytes + (stock.peak_bytes - stock.resident_bytes) // 3) // MIB
                trial, slowdown = _ours(stock, card_mib or third, link)
                rows.append([f"`{name}`", mib(stock.peak_bytes), *row_of(stock, trial, link, slowdown)])
    return rows


def fits() -> Rows:
    cards = {"t5-mini-loop": 180, "t5-mini-2gpu": 120, "t5-mini-bfloat16": 50}
    return _races({name: [(card_mib, "fast")] for name, card_mib in cards.items()})


def shapes() -> Rows:
    return _races({name: [(None, "PCIe")] for name in ("gated-deep", "decoder-only", "long-narrow")})


def state() -> Rows:
    return _races({"t5-wide-adam": [(700, "fast"), (200, "fast")]})


def _through_a_bare_hook(card_mib: int) -> list[str]:
    with _stock(MINI) as stock:
        stock.step(COMPARED_STEPS)
    cards, losses = cards_of(card_mib), []

    class Losses(tf.train.SessionRunHook):
        def before_run(self, run_context: Any) -> Any:
            return tf.train.SessionRunArgs(tf.get_collection(tf.GraphKeys.LOSSES)[0])

        def after_run(self, run_context: Any, run_values: Any) -> None:
            losses.append(run_values.results)

    with tempfile.TemporaryDirectory() as folder:
        config = tf.estimator.RunConfig(folder, session_config=cards.config())
        estimator = tf.estimator.Estimator(workloads.model_fn(MINI, folder), config=config)
        hooks = [mtflms.SwapHook(mtflms.SwapConfig(budget=card_mib * MIB)), Losses()]
        estimator.train(workloads.input_fn(MINI), hooks, steps=COMPARED_STEPS)
    counters = softgpu.stats(cards.indices[0])
    sizes = (mib(stock.peak_bytes), str(card_mib), mib(counters.peak_bytes), "0")
    same = np.allclose(losses, stock.losses, rtol=1e-4)
    return ["`t5-mini`, bare `SwapHook`", *sizes, str(counters.memory_wait_ns), yes(same)]


def _through_a_command(name: str, command: list[str], card_mib: int) -> list[str]:
    stock, ours = commands.measure(command, 12_000, stock=True), commands.measure(command, card_mib)
    state_bytes = ours["report"]["devices"][0]["host_state_bytes"]
    sizes = (mib(stock["peak_bytes"]), f"{card_mib:,}", mib(ours["peak_bytes"]), mib(state_bytes))
    same = bool(ours["losses"]) and np.allclose(ours["losses"], stock["losses"], rtol=1e-4)
    row = [name, *sizes, str(ours["memory_wait_ns"]), yes(same)]
    print(f"  {', '.join(row)}", flush=True)
    return row


_WHOLE = ["run", "stock peak", "card", "peak", "state on the host", "`memory_wait_ns`", "same results"]


def whole() -> Rows:
    small = _through_a_command(
        "T5-small, `mtflms t5`, 4 x (512, 128)", commands.t5("t5.1.0.small", 4, 512, 128, 5), 900
    )
    return [_WHOLE, _through_a_bare_hook(160), small]


def large() -> Rows:
    return [
        _WHOLE,
        _through_a_command("BERT-large, Adam, `mtflms run`, 2 x 128", commands.bert(2, 128, 3), 1536),
        _through_a_command("T5-large, `mtflms t5`, 1 x (128, 32)", commands.t5("t5.1.0.large", 1, 128, 32, 3), 1280),
    ]


def flat() -> Rows:
    cards = cards_of(endurance.CARD_MIB)
    return endurance.long_run(cards.config(), cards.indices[0])


def kills() -> Rows:
    return endurance.kills()


def _planning_row(name: str, workload: Workload, card_mib: int) -> list[str]:
    graph, fetches = Trial(workload, cards_of(card_mib)).build()
    ops, start = len(graph.get_operations()), time.perf_counter()
    with mock.patch.object(fit, "fit", wraps=fit.fit) as planner:
        mtflms.rewrite(fetches[:2], mtflms.SwapConfig(), session_config=cards_of(card_mib).config())
    seconds = time.perf_counter() - start
    tracemalloc.start()
    fit.fit(*planner.call_args.args)
    memory_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    row = [name, f"{ops:,}", f"{card_mib:,}", f"{seconds:.1f}", f"{1000 * seconds / ops:.2f}"]
    print(f"  {', '.join(row)}", flush=True)
    return [*row, f"{1000 * memory_bytes / MIB / ops:.1f}"]


def growth() -> Rows:
    """Planning and rewriting against the size of the graph."""
    large = MINI.but(layers=24, d_model=1024, d_ff=4096, heads=16, vocabulary=32128, batch=1, inputs=128, targets=32)
    return [
        ["model", "ops", "card", "planning and rewriting, s", "for each 1,000 ops, s", "the planner's memory for them"],
        _planning_row("`t5-mini`", MINI, 160),
        _planning_row("T5-large", large, 1280),
        _planning_row("`t5-mini`, ten times as deep", MINI.but(layers=40), 412),
    ]
