"""Takes `make bench-card` to a GPU machine with no network. `pack` runs here, and the other commands there."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from benchmarks.offline import OfflineError, cuda_libraries, environment, pack, pieces, stage

_MIB = 1 << 20


def _pack(flags: argparse.Namespace) -> None:
    for path in pack.pack(flags.folder, round(10 * flags.capability), flags.piece_mib * _MIB, flags.level):
        print(f"{path}  {path.stat().st_size / _MIB:.1f} MiB")


def _receive(flags: argparse.Namespace) -> None:
    environment.require_this_python()  # Now, before the other pieces are sent.
    for piece in flags.pieces:
        label = pieces.receive(piece, flags.home / "inbox")
        numbers = ", ".join(map(str, pieces.missing(flags.home / "inbox")))
        print(f"Piece {label.number} of {label.of} is whole.", f"To come: {numbers}." if numbers else "All are here.")


def _unpack(flags: argparse.Namespace) -> None:
    environment.require_this_python()
    with stage("unpack"):
        environment.unpack(flags.home)


def _python(flags: argparse.Namespace) -> None:
    """Becomes the environment's Python, so that its exit status and its signals are this command's."""
    architecture = environment.packed_architecture(flags.home)
    found = cuda_libraries.find([*(folder.resolve() for folder in flags.cuda), *cuda_libraries.usual_folders()])
    if flags.command == "check":
        for name, path in found.items():
            print(f"{name:18} {path or 'not found'}", flush=True)
    if flags.command != "python" and not any(word.startswith("--softgpu") for word in flags.words):
        environment.require_card_of(architecture)
        if lacking := [name for name, path in found.items() if not path]:
            raise OfflineError(
                f"TensorFlow uses no GPU without {', '.join(lacking)}, from CUDA 12 or 13. Run this with the Python "
                "that has NVIDIA's wheels, such as PyTorch's, or put --cuda FOLDER before the command."
            )
    python = flags.home / "venv" / "bin" / "python"
    variables = environment.variables(flags.home, cuda_libraries.link(found, flags.home / "cuda"))
    os.execve(python, [python, *flags.start, *flags.words], variables)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python3 -m benchmarks.offline", description=__doc__, allow_abbrev=False)
    home = Path.home() / ".cache" / "mtflms-offline"
    parser.add_argument("--home", type=Path, default=home, help=f"for the pieces and the environment; default {home}")
    parser.add_argument("--cuda", type=Path, action="append", default=[], help="another folder with CUDA libraries")
    commands = parser.add_subparsers(dest="command", required=True)

    packing = commands.add_parser("pack", help="downloads, shrinks and splits what the benchmark needs")
    packing.add_argument("--folder", type=Path, default=Path("offline-pack"), help="default offline-pack")
    packing.add_argument("--capability", type=float, default=9.0, help="the card's compute capability; default 9.0")
    packing.add_argument("--piece-mib", type=int, default=60, help="the largest piece; default 60")
    packing.add_argument("--level", type=int, choices=range(10), default=6, help="xz's; default 6")
    packing.set_defaults(work=_pack)

    receiving = commands.add_parser("receive", help="checks and keeps pieces, in any order")
    receiving.add_argument("pieces", type=Path, nargs="+", metavar="PIECE")
    receiving.set_defaults(work=_receive)
    commands.add_parser("unpack", help="makes the environment, once all pieces are here").set_defaults(work=_unpack)

    for name, start, purpose in (
        (
            "check",
            ["-m", "benchmarks.card", "--check"],
            "lists the CUDA libraries, and tries a few kernels on the card",
        ),
        ("run", ["-m", "benchmarks.card"], "runs the benchmark, with the arguments that follow"),
        ("python", [], "runs the environment's Python, as in `python -m mtflms selftest`"),
    ):
        passing = commands.add_parser(name, help=purpose, add_help=False, prefix_chars="\0")  # No word is its own.
        passing.add_argument("words", nargs=argparse.REMAINDER)
        passing.set_defaults(work=_python, start=start)
    return parser


def main() -> int:
    parser = _parser()
    flags = parser.parse_args()
    if flags.command == "pack" and flags.piece_mib < 1:
        parser.error(f"--piece-mib is {flags.piece_mib}; give 1 or more")
    if flags.command == "pack" and not 6 <= flags.capability < 20:
        parser.error(f"--capability is {flags.capability}; give what `nvidia-smi --query-gpu=compute_cap` says, as 9.0")
    flags.home = flags.home.resolve()
    try:
        flags.work(flags)
    except (OfflineError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
