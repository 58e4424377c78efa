"""`make fuzz`: trains generated programs with stock and through each way in, and compares every variable's change."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import processes
from tests.caches import new_cache

WAYS = ("rewrite", "hook", "estimator", "session", "function", "keras")
_RUNS_IN_A_PROCESS = 150
_CHILD = """
    import json, pathlib, sys
    from tests.generated import trials
    trials.run_all(json.loads(sys.argv[1]), pathlib.Path(sys.argv[2]))
"""


def outcomes_in(*paths):
    """By (seed, way), for the runs that have ended."""
    rows = [json.loads(line) for path in paths if path.exists() for line in path.read_text().splitlines()]
    latest = {(row["seed"], row["way"]): row for row in rows}
    return {run: row for run, row in latest.items() if row["verdict"] != "waiting"}


def train(runs, path):
    """Returns the outcome of each (seed, way). After a crash or a hang, another process takes the rest."""
    ended = outcomes_in(path)
    while left := [run for run in runs if run not in ended]:
        with tempfile.TemporaryDirectory() as folder:
            # oneDNN rounds differently on the host, where a plan may make a variable's first values.
            env = {"TF_ENABLE_ONEDNN_OPTS": "0"} | new_cache(Path(folder))
            options = {"cards": "512MiB", "cwd": folder, "env": env, "timeout": None}
            child = processes.run_python(_CHILD, json.dumps(left), path.resolve(), **options)
        ended = outcomes_in(path)
        if ended.keys().isdisjoint(left):
            raise RuntimeError(f"No run has ended:\n{child.stderr[-8000:]}")
    return ended


def runs_of(seeds, count):
    """Each program goes through `rewrite`, and the others take turns."""
    first, *others = WAYS
    return [
        (seed, way) for seed in seeds for way in (first, *(others[(seed + n) % len(others)] for n in range(count - 1)))
    ]


def summary(outcomes):
    rows = outcomes.values()
    lines = [f"{len({row['seed'] for row in rows})} programs, {len(rows)} runs"]
    for name, values in {
        **{way: [row["verdict"] for row in rows if row["way"] == way] for way in WAYS},
        "on half": [f"{'yes' if row['on half'] else 'no'}" for row in rows if row.get("on half") is not None],
        "plans": [word for row in rows for word in row.get("plan", ())],
        "findings": [code for row in rows for code in row.get("findings", ())],
    }.items():
        lines.append(f"{name:10} " + ", ".join(f"{count} {value}" for value, count in Counter(values).most_common()))
    return "\n".join(lines)


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end) if end else int(first) + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="?", type=_seeds, default=range(2000), help="SEED, or FIRST:END")
    parser.add_argument("--ways", type=int, choices=range(1, len(WAYS) + 1), default=len(WAYS), help="for each program")
    parser.add_argument("--jobs", type=int, default=2, help="processes at once")
    parser.add_argument("--results", type=Path, help="a folder. The runs that it holds already are not repeated")
    flags = parser.parse_args()
    folder = flags.results or Path(tempfile.mkdtemp(prefix="mtflms-fuzz-"))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Each outcome goes to {folder} as it comes.", flush=True)
    runs, outcomes = runs_of(flags.seeds, flags.ways), outcomes_in(*folder.glob("*.jsonl"))
    left = [run for run in runs if run not in outcomes]
    size = min(_RUNS_IN_A_PROCESS, -(-len(left) // flags.jobs)) or 1

    def train_some(start):
        some = left[start : start + size]
        return train(some, folder / "{}-{}.jsonl".format(*some[0]))

    with ThreadPoolExecutor(flags.jobs) as pool:
        for ended in pool.map(train_some, range(0, len(left), size)):
            outcomes |= ended
            print(f"{len(outcomes)} runs have ended", flush=True)
    outcomes = {run: outcomes[run] for run in runs}
    failed = [row for row in outcomes.values() if row["verdict"] != "same"]
    for row in failed:
        print(f"\nseed {row['seed']}, through {row['way']}: {row['verdict']} {row.get('bytes', '')}\n{row['detail']}")
    print(summary(outcomes))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
