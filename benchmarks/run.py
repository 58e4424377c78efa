"""`make bench`: measures each table in a process of its own, prints it, and writes it into the docs.

A table is a function that returns rows, named in the `TABLES` of its module. It goes between `<!-- its name -->` and
`<!-- end -->` in the page that has those marks.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from mtflms import softgpu
from mtflms.files import write_atomically

CARD_MIB = 8192
_HERE = Path(__file__).parent


def _tables() -> dict[str, str]:
    """The module of each table. The modules are read, since importing one would start TensorFlow."""
    return {
        name: path.stem
        for path in sorted(_HERE.glob("*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "TABLES"
        for name in ast.literal_eval(node.value)
    }


def publish(name: str, rows: list[list[str]]) -> None:
    header, *body = rows
    table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))
    print(f"\n{name}\n\n{table}", flush=True)
    between_marks = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (_HERE.parent / "docs").glob("*.md"):
        if between_marks.search(text := page.read_text()):
            write_atomically(page, between_marks.sub(lambda match: match[1] + table + match[2], text))


def _measure(name: str) -> None:
    softgpu.install([CARD_MIB] * softgpu.MAX_CARDS)
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    tf.config.set_visible_devices([], "GPU")  # Each card is opened, at the size that it is to have, by a session.
    publish(name, getattr(importlib.import_module(f"benchmarks.{_tables()[name]}"), name)())
    print("Sizes are in MiB. Times are emulated, or predicted where it says so.")


def main() -> int:
    tables = _tables()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.tables) - set(tables):
        parser.error(f"there is no table {min(unknown)!r}; choose from {', '.join(tables)}")
    if flags.child:
        _measure(flags.tables[0])
        return 0
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "NO_GCE_CHECK": "true", **os.environ, "PYTHONHASHSEED": "0"}
    failed = 0
    for name in flags.tables or tables:
        started = time.monotonic()
        command = [sys.executable, "-m", "benchmarks.run", "--child", name]
        done = subprocess.run(
            command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace", check=False
        )
        if done.returncode:
            print(f"{name} failed:\n{done.stderr[-4000:]}", file=sys.stderr)
            failed = 1
        print(f"{name} took {(time.monotonic() - started) / 60:.1f} minutes.", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
