"""How well `mtflms plan` and `mtflms tune` predict, what they cost, and what they say of the named models."""

from __future__ import annotations

import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import commands, forked
from benchmarks.forked import mesh, mtflms
from mtflms.cli import demo_task
from mtflms.tune import models
from mtflms.tune.command import Setting
from mtflms.units import MIB, format_size

TABLES = ("plan_fits", "tune_picks", "plan_models", "tune_batches", "plan_costs")

MODELS = [f"t5-{size}" for size in ("small", "base", "large", "3b", "11b")]
MODELS += [f"t5-v1.1-{size}" for size in ("small", "base", "large", "xl", "xxl")] + ["bert-base", "bert-large"]

Rows = list[list[str]]
_ROOT = Path(__file__).resolve().parent.parent
_ESTIMATOR = str(_ROOT / "tests" / "cli" / "programs" / "plain_estimator.py")


def _in_a_new_process(rows: Callable[[], Iterator[list[str]]]) -> Callable[[], Rows]:
    """These tables fork, which a process that has looked for its cards must not."""

    @functools.wraps(rows)
    def table() -> Rows:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"PYTHONPATH": str(_ROOT)}
            subprocess.run(
                [sys.executable, "-m", __spec__.name, rows.__name__], cwd=folder, env=environment, check=True
            )
            return json.loads(Path(folder, "rows.json").read_text())

    return table


def _yes(holds: Any) -> str:
    return "yes" if holds else "no"


def _small_bert() -> list[str]:
    command = models.command_for("bert-base", (), Path("bert").absolute(), demo_task.write)
    config = json.loads(Path("bert/bert_config.json").read_text())
    sizes = {"num_hidden_layers": 3, "hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    Path("bert/bert_config.json").write_text(json.dumps(config | sizes))
    return ["run", *command.args, "--max_seq_length=256", "--num_train_epochs=12"]


def _configurations() -> dict[str, tuple[int, list[str]]]:
    """The number of cards, and the command."""
    demo_task.write(Path.cwd())
    t5 = [word for word in commands.t5("t5-tiny", 4, 128, 32, 3) if not word.startswith("--model_dir")]
    return {
        "T5, 2 + 2 layers": (1, mesh(num_layers=2)),
        "T5, 4 microbatches": (1, mesh(run__batch_size=32)),
        "T5, long and gated": (
            1,
            mesh(run__sequence_length=768, run__batch_size=2, DenseReluDense__activation=["gelu", "linear"]),
        ),
        "T5, wide, so that state moves": (1, mesh(d_model=768, d_ff=3072, run__batch_size=1)),
        "decoder only": (1, mesh(num_layers=3, run__model_type="lm", run__sequence_length={"targets": 256})),
        "T5 on `model:2`": (2, mesh(run__mesh_shape="model:2")),
        "T5 on `batch:2`, 2 microbatches": (2, mesh(run__mesh_shape="batch:2", run__batch_size=32)),
        "`mtflms t5` on a TSV file": (1, t5),
        "BERT's classifier, 3 layers": (1, _small_bert()),
        "a dense Estimator": (1, ["run", _ESTIMATOR, "dense"]),
    }


@_in_a_new_process
def plan_fits() -> Iterator[list[str]]:
    """Each trains three steps through its real command, on the smallest card that `plan` names and on one 10% less."""
    forked.start(with_t5=False)
    yield ["configuration", "stock needs", "`plan`'s smallest card", "trains there", "its peak there", "on 10% less"]
    for name, (cards, command) in _configurations().items():
        answer = mtflms("plan", "--json", *command, cards_mib=[8192] * cards).json
        smallest = answer["smallest_card_bytes"] / MIB
        (there, peak_bytes), (less, _) = (_trains(command, [mib] * cards) for mib in (smallest, 0.9 * smallest))
        yield [
            name,
            f"{answer['stock_bytes'] / MIB:,.0f}",
            f"{smallest:g}",
            there,
            f"{peak_bytes / MIB / smallest:.0%}",
            less,
        ]


def _trains(command: list[str], cards_mib: list[float]) -> tuple[str, int]:
    """Also returns the measured peak."""
    with tempfile.TemporaryDirectory() as folder:
        flag = "--output_dir" if "bert.run_classifier" in command else "--model_dir"
        done = mtflms(*command, f"{flag}={folder}", cards_mib=cards_mib)
        if done.status:
            print(done.stderr[-1500:] * (done.status != 4), end="")
            return "refused" if done.status == 4 else "fails", 0
        report = json.loads(Path(folder, "mtflms", "report.json").read_text())
    is_proven = report["placement"]["basis"] == "step" and report["placement"]["verdict"] == "ok"
    return _yes(is_proven and not done.waited), max(own["measured_peak_bytes"] for own in report["devices"])


@_in_a_new_process
def tune_picks() -> Iterator[list[str]]:
    """`tune` picks from its predictions alone. Then every mesh and microbatch that it could have picked trains."""
    forked.start(with_t5=False)
    configurations = {
        "T5, batch 8, on 70 MiB": ([70], 300, 8, mesh()),
        "wide T5, batch 4, on 60 MiB": ([60], 500, 4, mesh(d_model=512, d_ff=2048, run__sequence_length=64)),
        "T5, batch 8, on 2 x 50 MiB": ([50, 50], 100, 8, mesh()),
    }
    yield ["configuration", "link, MB/s", "settings", "pick", "best", "pick / best", "worst / best"]
    for name, (cards_mib, link, batch, command) in configurations.items():
        on_cards = {"cards_mib": cards_mib, "link_mbps": link}
        pick = mtflms("tune", "--json", f"--batch={batch}", *command, **on_cards).json["best"]["setting"]
        runs = {}
        for shape in [{}] if len(cards_mib) == 1 else [{"batch": 2}, {"model": 2}, {}]:
            whole = batch // shape.get("batch", 1)
            for size in (size for size in range(1, whole + 1) if whole % size == 0):
                layout = tuple(pick["layout"].items())
                setting = Setting(batch, tuple(pick["lengths"].items()), size, tuple(shape.items()), layout)
                flags = [f"--gin_param={binding}={value!r}" for binding, value in setting.bindings().items()]
                runs[_label(shape, size)] = functools.partial(_step_seconds, [*command, *flags], on_cards)
        seconds, chosen = {label: run() for label, run in runs.items()}, _label(pick["mesh"], pick["microbatch"])
        close = [label for label in runs if label == chosen or seconds[label] < 1.5 * min(seconds.values())]
        for label in close * 2:
            seconds[label] = min(seconds[label], runs[label]())
        print(seconds)
        best = min(seconds, key=seconds.__getitem__)
        ratios = (time / seconds[best] for time in (seconds[chosen], max(filter(lambda s: s < 1e9, seconds.values()))))
        yield [name, str(link), str(len(seconds)), chosen, best, *(f"{ratio:.2f}" for ratio in ratios)]


def _label(shape: dict[str, int], microbatch: int) -> str:
    return ", ".join([*(f"`{axis}:{size}`" for axis, size in shape.items()), f"{microbatch} at once"])


def _step_seconds(command: list[str], on_cards: dict[str, Any]) -> float:
    """The fastest of five steps, after two."""

    def time_steps() -> None:
        import time

        import tensorflow.compat.v1 as tf

        from mtflms.runtime.process import PROCESS

        class Hook(tf.train.SessionRunHook):
            def before_run(self, run_context: Any) -> None:
                self.started = time.perf_counter()

            def after_run(self, run_context: Any, run_values: Any) -> None:
                print(time.perf_counter() - self.started)

        PROCESS.training_hooks.append(lambda spec, batch_size: Hook())

    with tempfile.TemporaryDirectory() as folder:
        done = mtflms(*command, "--gin_param=run.train_steps=7", f"--model_dir={folder}", before=time_steps, **on_cards)
    assert done.status in (0, 4), done.stderr[-4000:]
    return float("inf") if done.status else min(map(float, done.stdout.split()[2:]))


@_in_a_new_process
def plan_models() -> Iterator[list[str]]:
    """A Flan model's preset only includes that of v1.1, so the two share a row."""
    forked.start()
    yield ["model", "card", "stock needs", "smallest card", "host memory", "slowdown", "lower bound", "RAM to plan"]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:  # The table holds no measured time.
        yield from pool.map(_planned_model, MODELS)


def _planned_model(name: str) -> list[str]:
    card = "24GiB" if name.endswith(("11b", "xxl")) else "4GiB"
    done = mtflms("plan", "--json", f"--model={name}", f"--card={card}", "--batch=4", "--length=512", watches_ram=True)
    answer, title = done.json, f"`{name}`" + f", `{name.replace('t5-v1.1', 'flan-t5')}`" * ("v1.1" in name)
    planned = ["does not fit", "", ""]
    if answer["fits"]:
        planned = [format_size(answer["host_bytes"]), f"{answer['slowdown']:.2f}", f"{answer['lower_bound']:.2f}"]
    sizes = (format_size(answer[key]) for key in ("stock_bytes", "smallest_card_bytes"))
    return [title, card, *sizes, *planned, format_size(done.ram_bytes)]


@_in_a_new_process
def tune_batches() -> Iterator[list[str]]:
    forked.start(with_t5=False)
    yield ["model", "stock's largest batch", "with mtflms", "time for each example, over stock's", "host memory"]
    for name in ("bert-large",):
        flags = (f"--model={name}", "--card=v100-16g", "--host=64GiB", "--length=512")
        result = mtflms("tune", "--json", "--goal=batch", *flags).json
        batches = [result[side]["setting"]["batch"] for side in ("stock", "best")]
        ratio = result["best"]["step_seconds"] / batches[1] / (result["stock"]["step_seconds"] / batches[0])
        yield [f"`{name}`", *map(str, batches), f"{ratio:.2f}", format_size(result["best"]["host_bytes"])]


@_in_a_new_process
def plan_costs() -> Iterator[list[str]]:
    """CPU time after the imports, for T5-base at a batch of 128. The build is `mtflms t5`, ended when its graph is."""

    def stop_when_built() -> None:
        from mtflms.runtime.process import PROCESS

        PROCESS.training_hooks.append(lambda spec, batch_size: sys.exit(0))

    forked.start()
    demo_task.write(Path.cwd())
    command = commands.t5("t5-base", 128, 512, 128, 3)
    runs = {
        "building the graph": functools.partial(mtflms, *command, cards_mib=[1024], before=stop_when_built),
        "`plan`, on a card that is large enough": functools.partial(mtflms, "plan", "--card=v100-16g", *command),
        "`plan`, on 4GiB": functools.partial(mtflms, "plan", "--card=4GiB", *command),
        "`tune`, on `v100-16g`": functools.partial(mtflms, "tune", "--card=v100-16g", *command),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for name in [*runs] * 3:
        done = runs[name]()
        assert done.status == 0, done.stderr[-4000:]
        seconds[name].append(done.cpu_seconds)
    yield ["work", "CPU seconds: least", "most", "in builds"]
    for name, own in seconds.items():
        yield [name, f"{min(own):.0f}", f"{max(own):.0f}", f"{min(own) / min(seconds['building the graph']):.2f}"]


if __name__ == "__main__":
    table = []
    for row in globals()[sys.argv[1]].__wrapped__():
        print(row, flush=True)
        table.append(row)
    Path("rows.json").write_text(json.dumps(table))
