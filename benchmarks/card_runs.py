"""The runs of `make bench-card`: which they are, how to write one, and the card that each gets."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from fractions import Fraction

from benchmarks.workloads import NAMED, SELFTESTS

WAYS = ("stock", "recompute_grads", "mtflms", "swap only", "costs")
RECOMPUTE = "recompute"


@dataclass(frozen=True)
class Run:
    """One process. With `how` as `costs` it trains nothing, and times the step's ops and the copies instead."""

    workload: str
    card: int | Fraction | str  # MiB; or a share of the reference's peak; or RECOMPUTE, for recompute_grads's peak.
    how: str

    def __str__(self) -> str:
        return f"{self.workload},{self.card},{self.how}"


def parse(text: str) -> Run:
    if text.count(",") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not WORKLOAD,CARD,HOW; write one like t5-small,1000,mtflms")
    workload, card, how = text.split(",")
    for word, kind, known in ((workload, "workload", [*SELFTESTS, *NAMED]), (how, "way", WAYS)):
        if word not in known:
            raise argparse.ArgumentTypeError(f"there is no {kind} {word!r}; choose from {', '.join(known)}")
    if how == "recompute_grads" and workload in SELFTESTS:
        raise argparse.ArgumentTypeError(f"recompute_grads is Mesh TF's, and {workload} is not; use t5-base")
    return Run(workload, _card(card), how)


def _card(text: str) -> int | Fraction | str:
    if text == RECOMPUTE:
        return text
    try:
        size = Fraction(text) if "/" in text else int(text)
    except (ValueError, ZeroDivisionError):
        size = 0
    if size <= 0:
        raise argparse.ArgumentTypeError(f"the card is {text!r}; give MiB, as 4000, a share, as 1/3, or {RECOMPUTE}")
    return size


def reference_of(index: int, runs: list[Run]) -> int | None:
    """The run that this one is timed against: the first that trains its workload."""
    trains = [at for at, run in enumerate(runs) if run.workload == runs[index].workload and run.how != "costs"]
    return trains[0] if index in trains[1:] else None


def sized_by(index: int, runs: list[Run]) -> int | None:
    """The earlier run whose peak sets this one's card. Raises ValueError if that is needed, and there is none."""
    run = runs[index]
    if isinstance(run.card, int):
        return None
    ways = ("recompute_grads",) if run.card == RECOMPUTE else WAYS[:-1]
    for at, earlier in enumerate(runs[:index]):
        if earlier.workload == run.workload and earlier.how in ways:
            return at
    raise ValueError(f"{run} takes its size from an earlier run; put {run.workload},MIB,{ways[0]} before it")


def _all(text: str) -> list[Run]:
    return [parse(word) for word in text.split()]


# The most telling come first. They are first to get memory, cores and the card.
FOR_A_REAL_CARD = _all("""
    selftest,19000,stock  selftest,1/3,mtflms
    t5-base,22000,stock  t5-base,1/3,mtflms
    t5-base,12000,recompute_grads  t5-base,recompute,mtflms
    selftest,6000,costs  t5-base,6000,costs
    t5-small-bfloat16,18000,stock  t5-small-bfloat16,1/3,mtflms  t5-small-bfloat16,10000,costs
    t5-small,4000,stock  t5-small,4000,stock  t5-small,1/3,mtflms
""")
FOR_A_SOFTWARE_CARD = _all("""
    selftest-small,400,stock  selftest-small,1/3,mtflms
    t5-mini,800,stock  t5-mini,1/3,mtflms
    t5-mini,600,recompute_grads  t5-mini,recompute,mtflms
    selftest-small,200,costs  t5-mini,300,costs
""")
