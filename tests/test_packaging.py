"""What users install: an sdist, and the wheel that is built from it."""

import shutil
import sys
import zipfile

import pytest

from tests import processes
from tests.processes import ROOT


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder that holds what the wheel installs."""
    folder = tmp_path_factory.mktemp("packaging")
    for name in ("mtflms", "gin"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    build = [sys.executable, "-m", "uv", "build", "--python", sys.executable, "--out-dir", "dist", "source"]
    processes.run(build, cwd=folder).expect(0)
    (wheel,) = (folder / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_every_file_of_the_package_and_every_preset_ships_and_nothing_else(installed):
    wanted = files_in(ROOT / "mtflms") | {f"gin/{name}" for name in files_in(ROOT / "gin")}
    assert files_in(installed / "mtflms") == {name for name in wanted if "__pycache__" not in name}
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["mtflms"]


def test_the_installed_package_finds_its_own_presets(installed):
    code = "from mtflms.gin_support import gin_files; print(gin_files.read('models/t5-mini.gin')[0])"
    done = processes.run([sys.executable, "-B", "-c", code], cwd=installed.parent, env={"PYTHONPATH": installed})
    assert done.expect(0).stdout.strip() == str(installed / "mtflms/gin/models/t5-mini.gin")


def test_without_a_compiler_a_software_card_says_what_to_install(tmp_path):
    env = {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path}
    done = processes.run_mtflms("t5", "--model_dir=run", cards="100MiB", cwd=tmp_path, env=env).expect(2)
    assert "apt-get install g++" in done.stderr
    assert "Traceback" not in done.stderr
