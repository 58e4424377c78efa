"""`make bench`: measures each table in a process of its own, prints it, and writes it into docs/benchmarks.md."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from mtflms import softgpu
from mtflms.files import write_atomically

TABLES = ("frontier", "fits", "shapes", "state", "whole", "large", "flat", "kills", "growth")
CARD_MIB = 8192
_PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def _measure(name: str) -> None:
    softgpu.install([CARD_MIB] * softgpu.MAX_CARDS)
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    tf.config.set_visible_devices([], "GPU")  # Each card is opened, at the size that it is to have, by a session.
    from benchmarks import tables

    header, *rows = getattr(tables, name)()
    table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    print(f"\n{name} (sizes in MiB; times emulated, or predicted where it says so)\n\n{table}", flush=True)
    between_marks = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    write_atomically(_PAGE, between_marks.sub(lambda match: match[1] + table + match[2], _PAGE.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}; choose from {', '.join(TABLES)}")
    if flags.child:
        _measure(flags.tables[0])
        return 0
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "NO_GCE_CHECK": "true", **os.environ, "PYTHONHASHSEED": "0"}
    failed = 0
    for name in flags.tables or TABLES:
        command = [sys.executable, "-m", "benchmarks.run", "--child", name]
        done = subprocess.run(
            command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace", check=False
        )
        if done.returncode:
            print(f"{name} failed:\n{done.stderr[-4000:]}", file=sys.stderr)
            failed = 1
    return failed


if __name__ == "__main__":
    sys.exit(main())
