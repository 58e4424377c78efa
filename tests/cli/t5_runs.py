"""Runs many `mtflms t5` commands in one child, since importing T5 takes longer than most of them."""

import contextlib
import json
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

from tests import processes
from tests.isolation import forget_other_runs

TINY = [
    "--gin_file=models/t5-tiny.gin",
    "--gin_file=tsv.gin",
    "--gin_file=finetune.gin",
    "--gin_param=TsvTask.train=train.tsv",
    "--gin_param=SentencePiece.model_file=spiece.model",
    "--gin_param=utils.run.sequence_length={'inputs': 16, 'targets': 12}",
    "--gin_param=utils.run.batch_size=4",
    "--gin_param=utils.run.train_steps=3",
]


def params(*bindings):
    return [f"--gin_param={binding}" for binding in bindings]


def run_all(folder, cards, *, in_full=None, until_model=None):
    """Runs each named list of flags in `folder`, with its name as the model_dir unless it gives one.

    Those in `until_model` stop where the model would be built, and tell the mesh. If one fails with flags for a fix,
    it is run again with them pasted on, under "pasted".
    """
    return processes.call(_run_all, in_full or {}, until_model or {}, cards=cards, cwd=folder)


def _run_all(in_full, until_model):
    results = {name: _run([f"--model_dir={name}", *argv]) for name, argv in in_full.items()}
    for name, argv in until_model.items():
        results[name] = _run_until_model([f"--model_dir={name}", *argv])
        fix = results[name]["stderr"].rpartition("fix: ")[2]
        if results[name]["status"] and fix.startswith("--gin_param"):
            results[name]["pasted"] = _run_until_model([f"--model_dir={name}", *argv, *shlex.split(fix)])
    return results


def _run_until_model(argv):
    from mtflms import compat

    compat.install()
    from mesh_tensorflow.transformer import utils

    seen = {}

    def stop(mesh_shape, mesh_devices, batch_size, vocabulary, **others):
        seen["mesh"] = [",".join(f"{d.name}:{d.size}" for d in mesh_shape), mesh_devices]
        seen["batch_size"] = batch_size
        seen["activations"] = utils.get_variable_dtype().activation_dtype.name
        seen["vocabulary"] = utils.inputs_vocabulary(vocabulary).sentencepiece_model_file
        raise SystemExit(0)

    with mock.patch.object(utils, "tpu_estimator_model_fn", stop):
        return _run(argv) | seen


def _run(argv):
    from mtflms.cli.main import main

    with Path("last-stderr.txt").open("w+") as stderr:  # It outlives a crash.
        kept = os.dup(2)
        os.dup2(stderr.fileno(), 2)
        try:
            with mock.patch.object(sys, "argv", ["mtflms", "t5", *argv]):
                status = main(["t5", *argv])
        finally:
            os.dup2(kept, 2)
        stderr.seek(0)
        result = {"status": status, "stderr": stderr.read()}
    model_dir = [word.partition("=")[2] for word in argv if word.startswith("--model_dir=")][-1]
    with contextlib.suppress(OSError):
        result["report"] = json.loads(Path(model_dir, "mtflms", "report.json").read_text())

    import seqio
    from absl import flags, logging

    forget_other_runs()
    flags.FLAGS.unparse_flags()
    logging.set_verbosity(logging.INFO)  # absl does so only for a process's first run.
    if "tsv" in seqio.TaskRegistry.names():
        seqio.TaskRegistry.remove("tsv")
    return result
