"""Each probe meets a fault that the test sets up: files on the loader's path, or on Python's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mtflms.doctor import checks, explain_no_gpu, hardware, installed, machine, view
from mtflms.doctor.hardware import Card, Driver
from mtflms.doctor.host import Memory
from tests.doctor.test_host import GIB, kernel
from tests.processes import run_mtflms

BUILD = installed.find_build()
WANTED = BUILD.libraries


@pytest.fixture(scope="module")
def shared_object(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(["gcc", "-shared", "-fPIC", Path(__file__).with_name("driver.c"), "-o", path], check=True)
    return path


@pytest.fixture
def libraries(shared_object, tmp_path, monkeypatch):
    """A folder on the loader's path, with a driver and each library that the installed TensorFlow wants."""
    folder = tmp_path / "cuda" / "lib64"
    folder.mkdir(parents=True)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1", *WANTED):
        shutil.copy(shared_object, folder / name)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return folder


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Writes files into a folder at the front of Python's path."""
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    return lambda files: kernel(tmp_path / "site", files)


def distribution(name, version):
    return {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}"}


def broken_tensorflow(code, **build_info):
    build_info = {"is_cuda_build": True, "cuda_version": "12.2", "cudnn_version": "8"} | build_info
    return {"tensorflow/__init__.py": code, "tensorflow/python/platform/build_info.py": f"build_info = {build_info}"}


def test_the_wheel_says_which_cuda_and_which_cards_it_was_built_for():
    assert BUILD.cuda_version.startswith("12.")
    assert "sm_70" in BUILD.capabilities
    assert BUILD.capabilities[-1].startswith("compute_")


def test_with_nothing_wrong_no_cause_is_made_up(libraries):
    assert explain_no_gpu().code == "no_gpu"


def test_a_library_of_the_wrong_version_is_named(libraries):
    (cudnn,) = (name for name in WANTED if "cudnn" in name)
    (libraries / cudnn).rename(libraries / "libcudnn.so.7")
    finding = explain_no_gpu()
    assert (finding.code, finding.severity) == ("missing_cuda_libraries", "fatal")
    assert f"wants {cudnn}," in finding.message
    assert str(libraries / "libcudnn.so.7") in finding.message
    assert finding.fix.endswith(f'install "tensorflow[and-cuda]=={BUILD.version}"')


def test_libraries_off_the_path_get_a_command_that_finds_them(libraries, tmp_path, monkeypatch):
    home = tmp_path / "my $cuda"
    (home / "lib").mkdir(parents=True)
    (libraries / "libcufft.so.11").rename(home / "lib/libcufft.so.11")
    monkeypatch.setenv("CUDA_HOME", str(home))
    script = f'{explain_no_gpu().fix}; printf %s "$LD_LIBRARY_PATH"'
    monkeypatch.setenv("LD_LIBRARY_PATH", subprocess.check_output(["sh", "-c", script], text=True))
    assert explain_no_gpu().code == "no_gpu"


def test_a_library_that_is_there_is_not_blamed_for_one_that_it_needs(libraries):
    (cudnn,) = (name for name in WANTED if "cudnn" in name)
    shutil.copy(libraries / cudnn, libraries / "libhelper.so")
    link = ["gcc", "-shared", "-Wl,--no-as-needed", f"-L{libraries}", "-lhelper", "-o", libraries / cudnn]
    subprocess.run(link, check=True)
    (libraries / "libhelper.so").unlink()
    finding = explain_no_gpu()
    assert f"{cudnn} is there, but needs libhelper.so" in finding.message
    assert "the package that has libhelper.so" in finding.fix


def test_a_damaged_library_is_quoted(libraries):
    (libraries / "libcublas.so.12").write_text("not a library")
    assert "libcublas.so.12: file too short" in explain_no_gpu().evidence[0]


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_STATUS": "100"}, "gpu_hidden"),
        ({"CUDA_STATUS": "34"}, "no_driver"),
        ({"CUDA_STATUS": "999"}, "no_driver"),
        ({"CUDA_STATUS": "803"}, "driver_mismatch"),
        ({"CUDA_UP_TO": "11080"}, "driver_mismatch"),
        ({"CUDA_UP_TO": "12000"}, "no_gpu"),
        ({"CARD_CAPABILITY": "35"}, "unsupported_gpu"),
    ],
)
def test_a_fault_of_the_driver_or_card_gets_its_code(libraries, monkeypatch, settings, code):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    finding = explain_no_gpu()
    assert (finding.code, finding.evidence) == (code, ())


def test_a_driver_that_does_not_load_or_answer_is_no_driver(libraries, monkeypatch):
    monkeypatch.setenv("CUDA_SLEEP", "600")
    monkeypatch.setattr(machine, "_DRIVER_LIMIT_SECONDS", 3)
    assert "gave no answer" in explain_no_gpu().message
    monkeypatch.setattr(machine, "_DRIVER_LIMIT_SECONDS", 60)
    (libraries / "libcuda.so.1").write_text("")
    assert explain_no_gpu().code == "no_driver"


def test_a_busy_card_on_a_narrow_link_names_its_holder(libraries, site, monkeypatch):
    site(broken_tensorflow("raise SystemExit(1)"))
    for name, value in {"CARD_USED_GIB": 15, "CARD_HOLDER": os.getpid(), "CARD_LANES": 4, "CARD_LOAD": 97}.items():
        monkeypatch.setenv(name, str(value))
    diagnosis = machine.examine()
    found = {finding.code: finding for finding in diagnosis.findings}
    assert found["gpu_busy"].evidence == (f"process {os.getpid()} ({psutil.Process().name()}) holds 15.0 GiB",)
    assert (found["gpu_busy"].severity, found["slow_link"].severity) == ("cause", "warning")
    assert "Test card, capability 8.6, 15.0 GiB of 16.0 GiB in use, PCIe 4 x4" in view.render(diagnosis)


def test_a_link_that_is_narrow_while_idle_is_no_fault(libraries, site, monkeypatch):
    site(broken_tensorflow("raise SystemExit(1)"))
    monkeypatch.setenv("CARD_LANES", "4")
    diagnosis = machine.examine()
    assert "slow_link" not in {finding.code for finding in diagnosis.findings}
    assert "PCIe 4 x4 while idle (up to x16)" in dict(diagnosis.table)["Card 0"]


@pytest.mark.parametrize(
    ("visible", "mig", "row", "is_busy"), [("0", 0, "Card 1", False), ("1", 0, "Card 0", True), ("1", 7, None, False)]
)
def test_the_card_that_cuda_gives_is_the_one_judged(libraries, site, monkeypatch, visible, mig, row, is_busy):
    site(broken_tensorflow("raise SystemExit(1)"))
    for name, value in {"CARDS": 2, "CARD_USED_GIB": 15, "CUDA_VISIBLE_DEVICES": visible, "MIG": mig}.items():
        monkeypatch.setenv(name, str(value))
    diagnosis = machine.examine()
    assert {finding.code for finding in diagnosis.root_causes} == {"tensorflow_broken", *["gpu_busy"] * is_busy}
    assert next((subject for subject, state in diagnosis.table if "CUDA's device 0" in state), None) == row


@pytest.mark.parametrize(
    ("code", "expected", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", "tensorflow_broken", "crashed with SIGSEGV"),
        ("raise ImportError('half \\x1b[2Jinstalled')", "tensorflow_broken", "ImportError: half installed"),
        ("raise TypeError('Descriptors cannot be created directly.')", "version_mismatch", "another version"),
    ],
)
def test_an_import_that_crashes_gets_an_answer(site, code, expected, words):
    site(broken_tensorflow(code))
    diagnosis = machine.examine()
    assert (diagnosis.verdict, diagnosis.findings[0].code) == ("problem", expected)
    assert words in view.render(diagnosis)


def test_an_import_that_hangs_gets_an_answer_and_is_ended(site, tmp_path):
    pid_file = tmp_path / "pid"
    site(broken_tensorflow(f"import os, time; print(os.getpid(), file=open({str(pid_file)!r}, 'w')); time.sleep(600)"))
    finding = machine.examine(limit_seconds=2).findings[0]
    assert finding.code == "tensorflow_broken"
    assert "gave no answer in 2 s" in finding.message
    assert "tensorflow/__init__.py" in " ".join(finding.evidence)
    assert not psutil.pid_exists(int(pid_file.read_text()))


def test_two_distributions_are_named_with_the_cure(site):
    site(distribution("tensorflow-cpu", "2.15.0"))
    finding = explain_no_gpu()
    assert finding.code == "cpu_only_build"
    assert "uninstall -y tensorflow tensorflow-cpu &&" in finding.fix


def test_a_cpu_build_is_named(site):
    site(broken_tensorflow("", is_cuda_build=False))
    assert explain_no_gpu().code == "cpu_only_build"


def test_packages_of_another_release_are_named(site):
    site(distribution("tensorflow-text", "2.13.0") | distribution("protobuf", "3.1.0"))
    text, protobuf = installed.version_findings(installed.find_build())
    assert text.fix.endswith(f'"tensorflow-text=={BUILD.version.rpartition(".")[0]}.*"')
    assert "3.1.0 is installed" in protobuf.message


def test_a_hidden_card_with_the_real_tensorflow():
    answer = json.loads(run_mtflms("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""}).expect(1).stdout)
    assert (answer["verdict"], answer["machine"]["GPUs it lists"]) == ("problem", "none")
    assert (answer["findings"][0]["code"], answer["findings"][0]["fix"]) == ("gpu_hidden", "unset CUDA_VISIBLE_DEVICES")


def test_software_cards_are_seen():
    answer = json.loads(run_mtflms("doctor", "--json", cards="64MiB,64MiB").expect(0).stdout)
    assert (answer["verdict"], answer["machine"]["GPUs it lists"]) == ("healthy", "2 (software)")


@pytest.mark.parametrize(
    ("value", "names"),
    [("1,0", "ba"), ("0,5,1", "a"), (" 1", "b"), ("GPU-b", "b"), ("GPU-", ""), ("-1", ""), ("", ""), ("all", "")],
)
def test_visible_devices_are_read_as_cuda_reads_them(value, names):
    driver = Driver(cards=[Card("a", uuid="GPU-a1"), Card("b", uuid="GPU-b2")])
    cards = checks.visible_cards(installed.Build(), driver, {"CUDA_VISIBLE_DEVICES": value})
    assert "".join(card.uuid[4] for card in cards) == names


def test_an_index_is_not_taken_for_nvmls_when_cuda_does_not_start():
    build = installed.Build(capabilities=("sm_70",))
    driver = Driver(status=999, cards=[Card("old", "3.5", uuid="GPU-a1"), Card("new", "7.0", uuid="GPU-b2")])

    def codes(value):
        cards = checks.visible_cards(build, driver, {"CUDA_VISIBLE_DEVICES": value})
        return [finding.code for finding in checks.card_findings(build, cards)]

    assert (codes("0"), codes("GPU-a1")) == ([], ["unsupported_gpu"])


def test_a_faulty_card_beside_a_good_one_is_only_a_warning():
    build = installed.Build(capabilities=("sm_70", "compute_80"))
    cards = [Card("old", "6.1"), Card("busy", "7.5", 10, 9), Card("new", "9.0", 10, 0, uuid="GPU-c")]
    old, busy, new = checks.card_findings(build, cards)
    assert {old.severity, busy.severity, new.severity} == {"warning"}
    assert busy.fix == "export CUDA_VISIBLE_DEVICES=GPU-c"
    assert "cannot run" in old.message
    assert "compiles them" in new.message


def test_little_ram_is_a_warning():
    assert not list(checks.memory_findings(Memory(64 * GIB, 8 * GIB)))
    (finding,) = checks.memory_findings(Memory(64 * GIB, GIB // 2, GIB))
    assert "limit" in finding.fix


def test_a_rocm_build_is_judged_by_rocm(site, tmp_path):
    site(broken_tensorflow("", is_cuda_build=False, is_rocm_build=True))
    build = installed.find_build()
    assert "libMIOpen.so" in build.libraries
    nodes, device = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm/renderD128/device"
    files = {
        f"{nodes}/0/properties": "simd_count 0",
        f"{nodes}/1/properties": "simd_count 416\ngfx_target_version 90010\ndrm_render_minor 128",
        f"{nodes}/1/gpu_id": 77,
        f"sys/class/kfd/kfd/proc/{os.getpid()}/vram_77": GIB,
        f"{device}/mem_info_vram_total": 64 * GIB,
        f"{device}/max_link_speed": "16.0 GT/s PCIe",
    }
    (finding,) = checks.driver_findings(build, hardware.amd(kernel(tmp_path, files)), is_hidden=False)
    assert "/dev/kfd does not exist" in finding.message
    driver = hardware.amd(kernel(tmp_path, {"dev/kfd": ""}))
    (card,) = driver.cards
    assert (driver.problem, card.capability, card.total_bytes, card.pcie_generation) == ("", "gfx90a", 64 * GIB, 4)
    assert card.holders[0][0] == os.getpid()
    assert [hidden.fix for hidden in checks.hidden(build, driver, {"HIP_VISIBLE_DEVICES": "1"})] == [
        "unset HIP_VISIBLE_DEVICES"
    ]
