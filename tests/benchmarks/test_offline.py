"""The parts of the way onto a machine with no network. `make offline-rehearsal` takes all of it."""

import io
import os
import random
import struct
import subprocess
import sys
import tarfile

import pytest

from benchmarks.offline import OfflineError, cuda_libraries, environment, fatbins, pieces
from benchmarks.offline.fatbins import MACHINE_CODE, PTX
from tests import processes


def pieces_of(folder, data, piece_bytes=1000):
    folder.mkdir(exist_ok=True)
    (folder / "archive").write_bytes(data)
    return pieces.split(folder / "archive", folder, piece_bytes)


def joined(inbox):
    pieces.join(inbox, archive := io.BytesIO())
    return archive.getvalue()


class TestPieces:
    DATA = random.Random(0).randbytes(2500)

    def test_they_may_come_in_any_order_twice_and_under_other_names(self, tmp_path):
        paths, inbox = pieces_of(tmp_path, self.DATA), tmp_path / "inbox"
        assert len(paths) == 4 and all(path.stat().st_size <= 1000 for path in paths)
        for at, left in ((2, [1, 2, 4]), (0, [2, 4]), (2, [2, 4]), (3, [2]), (1, [])):
            (tmp_path / "sent").write_bytes(paths[at].read_bytes())
            pieces.receive(tmp_path / "sent", inbox)
            assert pieces.missing(inbox) == left
        assert joined(inbox) == self.DATA

    @pytest.mark.parametrize(("end", "said"), [(-1, "Send it again"), (20, "not a piece"), (0, "not a piece")])
    def test_one_that_was_cut_short_is_refused_and_spoils_nothing(self, tmp_path, end, said):
        paths = pieces_of(tmp_path, self.DATA)
        for path in paths:
            pieces.receive(path, tmp_path / "inbox")
        paths[0].write_bytes(paths[0].read_bytes()[:end])
        with pytest.raises(OfflineError, match=said):
            pieces.receive(paths[0], tmp_path / "inbox")
        assert joined(tmp_path / "inbox") == self.DATA

    def test_two_packs_are_never_mixed(self, tmp_path):
        old, new = pieces_of(tmp_path / "old", self.DATA), pieces_of(tmp_path / "new", self.DATA[::-1])
        for path in (*old, new[1]):
            pieces.receive(path, tmp_path / "inbox")
        with pytest.raises(OfflineError, match="piece 1, 3, 4"):
            joined(tmp_path / "inbox")


def fat_binary(*images):
    """As nvcc lays one out. Each image's code is its kind and architecture, as text."""
    body = b"".join(
        struct.pack("<HHIQ12xI32x", kind, 0x101, 64, 16, architecture) + f"{kind}:{architecture}".encode().ljust(16)
        for kind, architecture in images
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


class TestFatBinaries:
    OLD = ((MACHINE_CODE, 70), (MACHINE_CODE, 80), (MACHINE_CODE, 89))
    BOTH = ((*OLD, (MACHINE_CODE, 90), (PTX, 90)), (*OLD, (PTX, 90)))

    def library(self, *kept):
        """Some host code, a fat binary, bytes that only start like one, and another fat binary."""
        first, second = (
            fat_binary(*own).ljust(len(fat_binary(*whole)), b"\0") for own, whole in zip(kept, self.BOTH, strict=True)
        )
        return b"host code" + first + fat_binary((7, 90)) + second + b"more host code"

    @pytest.mark.parametrize(
        ("architecture", "kept"),
        [
            (90, [(MACHINE_CODE, 90), (PTX, 90)]),
            (86, [(MACHINE_CODE, 80), (MACHINE_CODE, 80)]),
            (120, [(PTX, 90), (PTX, 90)]),
        ],
    )
    def test_only_what_the_card_would_load_stays_and_nothing_else_moves(self, tmp_path, architecture, kept):
        (path := tmp_path / "library.so").write_bytes(self.library(*self.BOTH))
        fatbins.keep_only(architecture, path)
        assert path.read_bytes() == self.library(*([image] for image in kept))

    def test_a_card_that_is_too_old_is_named(self, tmp_path):
        (path := tmp_path / "library.so").write_bytes(self.library(*self.BOTH))
        with pytest.raises(OfflineError, match=r"capability 6\.1.*7\.0 or later"):
            fatbins.keep_only(61, path)


def test_cuda_12s_own_library_goes_before_a_later_one_and_an_older_will_not_do(tmp_path):
    for name in ("a/libcublas.so.13", "b/libcublas.so.12", "a/libcufft.so.12", "a/libcudnn.so.8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = cuda_libraries.find([tmp_path / "a", tmp_path / "b"])
    assert found["libcublas.so.12"] == tmp_path / "b/libcublas.so.12"
    assert found["libcufft.so.11"] == tmp_path / "a/libcufft.so.12"
    assert found["libcudnn.so.9"] is None


def test_the_unpacked_python_has_the_packed_modules_alone_and_opens_cuda_13_as_12(tmp_path, monkeypatch):
    (cuda := tmp_path / "site/nvidia/cu13/lib").mkdir(parents=True)
    for name, code, needs in (
        ("libcublasLt.so.13", "int inner() { return 13; }", []),
        ("libcublas.so.13", "int inner(); int version() { return inner(); }", [f"-L{cuda}", "-l:libcublasLt.so.13"]),
    ):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}", "-o", cuda / name, *needs]
        subprocess.run(command, input=code.encode(), check=True)
    (tmp_path / "packed.py").write_text("import ctypes; print(ctypes.CDLL('libcublas.so.12').version())")
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:xz") as tar:
        tar.add(tmp_path / "packed.py", "packed.py")
    home = tmp_path / "home"
    for path in pieces_of(tmp_path, archive.getvalue(), 400):
        pieces.receive(path, home / "inbox")
    environment.unpack(home)
    environment.unpack(home)

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.syspath_prepend(tmp_path / "site")
    folders = [folder for folder in cuda_libraries.usual_folders() if folder.is_relative_to(tmp_path.resolve())]
    variables = environment.variables(home, cuda_libraries.link(cuda_libraries.find(folders), home / "cuda"))
    command = [home / "venv/bin/python", "-c", "import packed, benchmarks.offline, pytest"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.stdout == "13\n"
    assert "No module named 'pytest'" in done.stderr


def test_the_commands_need_no_package_and_name_the_step_that_was_skipped(tmp_path):
    command = [sys.executable, "-S", "-m", "benchmarks.offline", f"--home={tmp_path}", "run", "--results", tmp_path]
    assert "Run `unpack` first" in processes.run(command).expect(2).stderr
