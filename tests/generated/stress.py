"""`make stress`: short runs on the smallest card that is offered, with every core busy. None may run out of memory.

Each run has a session of its own and a link of random speed, and the allocator may not wait for a free.
Models that stack up entries get larger cards, since on the smallest their stacks are on the host.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import processes
from tests.caches import new_cache

# The benchmark's shapes, with fewer layers and examples. A layer more only repeats the requests of the others.
SHAPES = {
    "t5-mini": {"layers": 1, "batch": 2},
    "t5-mini-loop": {"layers": 1, "batch": 4, "microbatches": 2},
    "t5-mini-2gpu": {"layers": 1, "batch": 2},
    "t5-mini on batch:2": {"layers": 1, "batch": 4, "mesh": "batch:2"},
    "t5-wide-adam": {"layers": 1, "d_model": 384, "d_ff": 1024, "vocabulary": 1024},
    "gated-deep": {"layers": 1, "batch": 2},
    "decoder-only": {"layers": 1, "batch": 1},
    "long-narrow": {"layers": 1, "batch": 1},
}
_SHAPES_SHARE, _STACKING_SHARE = 0.27, 0.2
_STACKING_ROOMS = (1.1, 1.25, 1.45, 1.7, 2.2)
_PROGRAMS_IN_A_PROCESS = 15  # Each may need a card of another size.
_CHILD = """
    import json, pathlib, sys
    from tests.generated import stress
    stress.run_all(json.loads(sys.argv[1]), float(sys.argv[2]), pathlib.Path(sys.argv[3]))
"""


def _link_mbps(name):
    return 10 ** random.Random(name).uniform(2.5, 4.5)


def _smallest_mib(plan):
    """`plan` takes a budget. What is refused 1 MiB is told the least that it can have."""
    import mtflms

    try:
        plan("1MiB")
    except mtflms.DoesNotFitError as error:
        return float(re.search(r"budget='([\d.]+)MiB'", str(error))[1])
    return 1


def _shape_runs(name, count, room):
    import tensorflow.compat.v1 as tf

    import mtflms
    from benchmarks import trial, workloads
    from mtflms import softgpu

    workload = workloads.NAMED[name.split()[0]].but(**SHAPES[name])
    graph, (train_op, loss, *starts) = trial.Trial(workload, None).build()
    mib = room * _smallest_mib(lambda budget: mtflms.rewrite([train_op, loss], mtflms.SwapConfig(budget)))
    config = trial.cards_of(mib, workload.cards).config()

    def run(number):
        mtflms.rewrite([train_op, loss], session_config=config)
        with tf.Session(graph=graph, config=config) as session:
            for op in starts:
                session.run(op)
            softgpu.set_link_speed(_link_mbps(f"{name} {number}"))
            for _ in range(3):
                session.run([train_op, loss])

    return [(f"{name} {number}", mib, lambda number=number: run(number)) for number in range(count)]


def _program_run(seed, room):
    import tensorflow.compat.v1 as tf

    import mtflms
    from benchmarks import trial
    from mtflms import softgpu
    from tests.generated import recipes, ways

    recipe = dataclasses.replace(recipes.draw(seed), interrupts=False)  # The card is the smallest for the step.

    def planned(budget, config):
        program, swap = ways.SessionProgram(recipe), ways.Budget(recipe, 0, False)
        swap.bytes = budget
        mtflms.rewrite([program.train_op, program.loss], swap.swap(program.points.name), session_config=config)
        return program

    def run():
        config = trial.cards_of(mib).config()
        with tf.Graph().as_default():
            program = planned("auto", config)
            softgpu.set_link_speed(_link_mbps(seed))
            with tf.Session(config=config) as session:
                session.run(tf.global_variables_initializer())
                program.train(session)

    with tf.Graph().as_default():
        mib = room * _smallest_mib(lambda budget: planned(budget, trial.cards_of(512).config()))
    return [(f"program {seed}", mib, run)]


def _stacking_runs(seed, rooms):
    import tensorflow.compat.v1 as tf

    import mtflms
    from benchmarks import trial
    from tests.generated import stacking
    from tests.graph import models

    def run(mib):
        config = trial.cards_of(mib).config()
        with models.behaviour(1 + seed % 2), tf.Graph().as_default():
            fetches = stacking.build(seed)
            # So slow a link keeps all the stacks on the card that the planner dares to.
            mtflms.rewrite(fetches, mtflms.SwapConfig(link_bandwidth="1GB/s"), session_config=config)
            with tf.Session(config=config) as session:
                session.run(tf.global_variables_initializer())
                for _ in range(2):
                    session.run(fetches)

    with models.behaviour(1 + seed % 2), tf.Graph().as_default():
        fetches, config = stacking.build(seed), trial.cards_of(512).config()
        least = _smallest_mib(lambda budget: mtflms.rewrite(fetches, mtflms.SwapConfig(budget), session_config=config))
    return [
        (f"stacking {seed}", mib, lambda mib=mib: run(mib)) for mib in (round(4 * own * least) / 4 for own in rooms)
    ]


def _runs(item, room):
    if isinstance(item, int):
        return _program_run(item, room)
    return _stacking_runs(*item) if isinstance(item[0], int) else _shape_runs(*item, room)


def run_all(items, room, path):
    """Each item is a program's seed, a shape's name with its number of runs, or a stacking model's seed with rooms."""
    import gc

    import tensorflow.compat.v1 as tf

    from mtflms import softgpu

    tf.config.set_visible_devices([], "GPU")  # Each card is opened, at the size that it is to have, by a session.
    for item in items:
        softgpu.set_link_speed(0)
        with contextlib.redirect_stderr(io.StringIO()):
            for name, mib, run in _runs(item, room):
                gc.collect()
                try:
                    verdict, detail = run() or "trained", ""
                except Exception as error:
                    verdict, detail = type(error).__name__, str(error)[:300]
                with path.open("a") as file:
                    print(json.dumps({"run": name, "card": mib, "verdict": verdict, "detail": detail}), file=file)


def train(items, path, room=1):
    with tempfile.TemporaryDirectory() as folder:
        options = {"cards": ",".join(["8GiB"] * 16), "cwd": folder, "env": new_cache(Path(folder)), "timeout": None}
        child = processes.run_python(_CHILD, json.dumps(items), room, path.resolve(), **options)
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return rows + [{"run": str(items), "verdict": "crashed", "detail": child.stderr[-1500:]}] * bool(child.status)


@contextlib.contextmanager
def busy_cores(count):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first generated program")
    parser.add_argument("--room", type=float, default=1, help="the card, in times the smallest")
    parser.add_argument("--busy", type=int, default=os.cpu_count(), help="processes that only spin")
    flags, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="mtflms-stress-"))
    print(f"Each outcome goes to {folder} as it comes.", flush=True)
    each = int(_SHAPES_SHARE * flags.runs / len(SHAPES))
    stacking = [
        [flags.first + n, _STACKING_ROOMS] for n in range(int(_STACKING_SHARE * flags.runs / len(_STACKING_ROOMS)))
    ]
    programs = flags.runs - each * len(SHAPES) - len(stacking) * len(_STACKING_ROOMS)
    seeds, shapes = range(flags.first, flags.first + programs), [[name, each] for name in SHAPES]
    jobs = [shapes[::2], shapes[1::2]] * bool(each) + [stacking[at : at + 3] for at in range(0, len(stacking), 3)]
    jobs += [list(seeds[at : at + _PROGRAMS_IN_A_PROCESS]) for at in range(0, len(seeds), _PROGRAMS_IN_A_PROCESS)]
    with busy_cores(flags.busy), ThreadPoolExecutor(2) as pool:
        ended = pool.map(lambda job: train(job[1], folder / f"{job[0]}.jsonl", flags.room), enumerate(jobs))
        rows = [row for own in ended for row in own]
    for row in (row for row in rows if row["verdict"] != "trained"):
        print(f"\n{row['run']}, on {row.get('card')} MiB: {row['verdict']}\n{row['detail']}")
    print(dict(Counter(row["verdict"] for row in rows)))
    return int(any(row["verdict"] != "trained" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
