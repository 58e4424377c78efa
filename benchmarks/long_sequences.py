"""Speed beside stock's on long sequences, and steps whose largest tensor exceeds their card."""

from __future__ import annotations

import json
import subprocess
import sys
import time

import numpy as np

import mtflms
from benchmarks import commands
from benchmarks.tables import RUN, Rows, mib, row_of, yes
from benchmarks.trial import COMPARED_STEPS, LARGE_MIB, Trial, cards_of, race
from benchmarks.workloads import MINI, NAMED, Workload
from mtflms.units import MIB, format_size

TABLES = ("beside_stock", "with_xla", "beyond_the_card", "longest")

_LONG = NAMED["t5-long"]
_BEYOND = ["run", "stock peak", "its largest tensor", "card", "peak", "same results"]


def _raced(
    name: str, workload: Workload, cards_mib: list[int], asks_for_xla: bool = False
) -> list[tuple[list[str], Trial]]:
    """A card of 0 is a third of stock's peak."""
    found = []
    with Trial(workload, cards_of(LARGE_MIB), asks_for_xla=asks_for_xla) as stock:
        stock.step(COMPARED_STEPS)
        for card_mib in cards_mib:
            cards = cards_of(card_mib or stock.peak_bytes // 3 // MIB, user=1)
            trial = Trial(workload, cards, stock.link("PCIe"), mtflms.SwapConfig(), asks_for_xla=asks_for_xla)
            found.append(([name, mib(stock.peak_bytes), *row_of(stock, trial, "PCIe", race(trial, stock))], trial))
    return found


def beside_stock() -> Rows:
    raced = [*_raced("`t5-small`", NAMED["t5-small"], [LARGE_MIB, 0]), *_raced("`t5-long`", _LONG, [64])]
    return [["workload", "stock peak", *RUN], *(row for row, _ in raced)]


def with_xla() -> Rows:
    """XLA draws other masks than TensorFlow's own kernels, so dropout is off."""
    ((row, trial),) = _raced("`t5-mini`", MINI.but(dropout=0.0), [0], asks_for_xla=True)
    return [["workload", "stock peak", *RUN, "elementwise ops compiled"], [*row, f"{trial.compiled_share:.0%}"]]


def _beyond(name: str, workload: Workload, card_mib: int, has_reference: bool = True) -> list[str]:
    with Trial(workload, cards_of(card_mib), swap=mtflms.SwapConfig()) as ours:
        (device,) = ours.step(COMPARED_STEPS).report.devices
    largest = mib(max(row.bytes for row in device.tensors))
    if not has_reference:
        return [
            name,
            f"{mib(device.unswapped_peak_bytes)}, predicted",
            largest,
            str(card_mib),
            mib(ours.peak_bytes),
            "",
        ]
    with Trial(workload, cards_of(LARGE_MIB)) as stock:
        stock.step(COMPARED_STEPS)
    return [name, mib(stock.peak_bytes), largest, str(card_mib), mib(ours.peak_bytes), yes(ours.same_results(stock))]


def _bert(card_mib: int) -> list[str]:
    command, sizes = commands.bert(1, 2048, COMPARED_STEPS), commands.bert_sizes(2, 256, 8, 1024, 2048)
    stock, ours = (commands.measure(command, own, own == LARGE_MIB, sizes) for own in (LARGE_MIB, card_mib))
    largest = max(row["bytes"] for row in ours["report"]["devices"][0]["tensors"])
    same = len(ours["losses"]) == COMPARED_STEPS and np.allclose(ours["losses"], stock["losses"], rtol=1e-4, atol=0)
    sizes_mib = map(mib, (stock["peak_bytes"], largest, card_mib * MIB, ours["peak_bytes"]))
    return ["BERT, 2 layers of 256, 8 heads, 1 x 2,048", *sizes_mib, yes(same and not ours["memory_wait_ns"])]


def beyond_the_card() -> Rows:
    wide = _LONG.but(d_model=64, d_ff=256, d_kv=16, vocabulary=250_000, batch=2, inputs=128, targets=256)
    return [
        _BEYOND,
        _beyond("`t5-long` at 8,192 tokens", _LONG.but(inputs=8192), 200, has_reference=False),
        _beyond("2 + 2 layers of 64, vocabulary 250,000, 2 x (128, 256)", wide, 400),
        _bert(64),
    ]


def longest() -> Rows:
    rows = [["model", "tokens", "card", "stock needs", "peak", "slowdown", "smallest card", "seconds for `plan`"]]
    for model, length, card in (("t5-base", 32768, "16GiB"), ("t5-large", 16384, "12GiB")):
        flags, start = ["--model", model, "--card", card, "--batch=1", f"--length={length},512"], time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "mtflms", "plan", "--json", *flags], capture_output=True, check=True
        )
        answer, seconds = json.loads(done.stdout), time.perf_counter() - start
        (device,) = answer["report"]["devices"]
        sizes = map(format_size, (device["unswapped_peak_bytes"], device["predicted_peak_bytes"]))
        smallest = format_size(answer["smallest_card_bytes"])
        rows.append(
            [f"`{model}`", f"{length:,} + 512", card, *sizes, f"{answer['slowdown']:.2f}", smallest, f"{seconds:.0f}"]
        )
    return rows
