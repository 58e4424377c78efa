"""Runs a real `mtflms t5` or `mtflms run` command for a few seeded steps, in a process of its own."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mtflms import softgpu
from mtflms.cli import demo_task
from mtflms.cli.main import main


def t5(model: str, batch: int, inputs: int, targets: int, steps: int) -> list[str]:
    """One of T5's own models, from scratch, on the demo's TSV file, with a vocabulary as large as T5's."""
    bindings = {
        "TsvTask.train": "train.tsv",
        "SentencePiece.model_file": "spiece.model",
        "SentencePiece.extra_ids": 32_000,
        "utils.run.batch_size": batch,
        "utils.run.sequence_length": {"inputs": inputs, "targets": targets},
        "utils.run.train_steps": steps,
    }
    files = (f"models/{model}.gin", "mesh/one_card.gin", "tsv.gin", "finetune.gin")
    flags = [f"--gin_file={name}" for name in files] + [f"--gin_param={k}={v!r}" for k, v in bindings.items()]
    return ["t5", *flags, "--model_dir=out"]


def bert(batch: int, length: int, steps: int) -> list[str]:
    return [
        *(
            "run",
            "-m",
            "bert.run_classifier",
            "--task_name=cola",
            "--data_dir=.",
            "--output_dir=out",
            "--do_train=true",
        ),
        *("--vocab_file=vocab.txt", "--bert_config_file=bert.json", f"--max_seq_length={length}"),
        *(f"--train_batch_size={batch}", f"--num_train_epochs={(steps * batch + 0.5) / 64}"),
    ]


def bert_sizes(layers: int, width: int, heads: int, vocabulary: int, positions: int) -> dict[str, int]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"intermediate_size": 4 * width, "max_position_embeddings": positions, "type_vocab_size": 2}


_BERT_LARGE = bert_sizes(24, 1024, 16, 30522, 512)


def write_inputs(folder: Path, for_bert: bool, sizes: Mapping[str, int] = _BERT_LARGE) -> None:
    if not for_bert:
        demo_task.write(folder)
        return
    words = [f"w{n}" for n in range(100)]
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words]) + "\n")
    rows = (f"s\t{n % 2}\t\t{' '.join(random.Random(n).choices(words, k=100))}\n" for n in range(64))
    (folder / "train.tsv").write_text("".join(rows))
    (folder / "bert.json").write_text(json.dumps(sizes))


def measure(
    command: Sequence[str], card_mib: int, stock: bool = False, sizes: Mapping[str, int] = _BERT_LARGE
) -> dict[str, Any]:
    """Returns the losses, the card's counters and the report."""
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), command[0] == "run", sizes)
        words = [command[0], f"--gin_param=SwapConfig.enabled={not stock}", *command[1:]]
        here = str(Path(__file__).parent.parent)
        code = f"import sys; sys.path.insert(0, {here!r}); from benchmarks.commands import child; child()"
        subprocess.run([sys.executable, "-c", code, str(card_mib), *words], cwd=folder, check=True, stdout=sys.stderr)
        result = json.loads(Path(folder, "result.json").read_text())
        return result | {"report": json.loads(Path(folder, "out", "mtflms", "report.json").read_text())}


def child() -> None:
    softgpu.install([int(sys.argv[1])])
    import tensorflow.compat.v1 as tf

    from mtflms.graph.capture.fetches import Fetches
    from mtflms.runtime.process import PROCESS
    from mtflms.verify import repeatable

    losses: list[float] = []
    stock_init = tf.estimator.RunConfig.__init__

    def seeded(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self._tf_random_seed = 1
        random.seed(1)

    class Losses(tf.train.SessionRunHook):
        def __init__(self, spec: Any, batch_size: int | None) -> None:
            self.spec = spec

        def begin(self) -> None:
            repeatable.fix_order_of_input(tf.get_default_graph())
            if "--gin_param=SwapConfig.enabled=False" in sys.argv:
                repeatable.count_step_last(Fetches.of([self.spec.train_op, self.spec.loss]))

        def before_run(self, run_context: Any) -> Any:
            return tf.train.SessionRunArgs(self.spec.loss)

        def after_run(self, run_context: Any, run_values: Any) -> None:
            losses.append(float(run_values.results))

    tf.estimator.RunConfig.__init__ = seeded
    PROCESS.training_hooks.append(Losses)
    try:
        status = main(sys.argv[2:])
    finally:
        counters = softgpu.stats()
        Path("result.json").write_text(json.dumps({"losses": losses, **(counters._asdict() if counters else {})}))
    sys.exit(status)
