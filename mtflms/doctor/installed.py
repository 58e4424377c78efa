"""Which TensorFlow is installed, what it was built for, and which packages clash with it. It imports none of them."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from mtflms.doctor.host import read_kernel_file
from mtflms.findings import Finding

PIP = f"{shlex.quote(sys.executable)} -m pip"
# The newest patch of each release that the tests pass on, oldest first. docs/install.md lists the same.
TESTED_VERSIONS = ("2.15.1", "2.22.0")
_ESTIMATOR_RELEASE = (2, 15)  # Its last, which mtflms.compat fits to every later TensorFlow.

# Each of these writes the same `tensorflow` folder, so the last one installed wins, file by file.
_DISTRIBUTIONS = (
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-gpu",
    "tensorflow-rocm",
    "tensorflow-macos",
    "tensorflow-aarch64",
    "intel-tensorflow",
    "tf-nightly",
    "tf-nightly-cpu",
    "tf-nightly-gpu",
)
_SAME_RELEASE = ("tensorflow-text", "tf-keras")
_CUDA_LIBRARIES = ("cudart", "cublas", "cublasLt", "cufft", "cusolver", "cusparse", "cudnn")
# For a wheel that ships no cuda_config.h: the libraries whose version is not CUDA's major one.
_LIBRARY_VERSIONS = {
    "11": {"cudart": "11.0", "cufft": "10"},
    "12": {"cufft": "11", "cusolver": "11"},
    "13": {"cufft": "12", "cusolver": "12", "cusparse": "12"},
}
_ROCM_LIBRARIES = ("libamdhip64.so", "librocblas.so", "libMIOpen.so", "libhipfft.so", "librocrand.so")


@dataclass(frozen=True)
class Build:
    """`folder` is what `import tensorflow` would load. `platform` is cuda, rocm, cpu, or empty if it does not say."""

    folder: Path | None = None
    distributions: dict[str, str] = field(default_factory=dict)
    platform: str = ""
    cuda_version: str = ""
    capabilities: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()

    @property
    def version(self) -> str:
        return next(iter(self.distributions.values()), "")

    @property
    def release(self) -> tuple[int, ...]:
        return version_numbers(self.version)[:2]

    @property
    def gpu_requirement(self) -> str:
        """What to give pip for a GPU build of the same version, with its libraries."""
        if self.platform == "rocm":
            return shlex.quote(f"tensorflow-rocm=={self.distributions.get('tensorflow-rocm', self.version)}")
        usable = self.release >= (2, 14) and re.fullmatch(r"[\d.]+(post\d+)?", self.version)
        return f'"tensorflow[and-cuda]=={self.version if usable else TESTED_VERSIONS[-1]}"'


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,9}", version))


def find_build() -> Build:
    distributions = {name: version for name in _DISTRIBUTIONS if (version := _installed_version(name))}
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return Build(None, distributions)
    folder = Path(spec.origin).parent
    info = _build_info(folder)
    if info.get("is_rocm_build"):
        return Build(folder, distributions, "rocm", libraries=_ROCM_LIBRARIES)
    if not info.get("is_cuda_build"):
        return Build(folder, distributions, "cpu" if "is_cuda_build" in info else "")
    header = read_kernel_file(folder / "include/external/local_config_cuda/cuda/cuda/cuda_config.h")
    stated = {name.lower(): version for name, version in re.findall(r'#define TF_(\w+)_VERSION "([\d.]+)"', header)}
    cuda_version = str(info.get("cuda_version", stated.get("cuda", "")))
    capabilities = tuple(map(str, info.get("cuda_compute_capabilities", ()))) or _capabilities(header)
    libraries = _cuda_libraries(stated, cuda_version, str(info.get("cudnn_version", "")))
    return Build(folder, distributions, "cuda", cuda_version, capabilities, libraries)


def _installed_version(name: str) -> str:
    try:
        return importlib.metadata.version(name) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""


def _build_info(folder: Path) -> dict[str, Any]:
    """The file imports nothing of TensorFlow's. Python 3.11's `ast` can fail while another thread parses."""
    names: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # The installation may be broken in any way.
        exec(read_kernel_file(folder / "python/platform/build_info.py"), names)
    return dict(names.get("build_info", {}))


def _capabilities(header: str) -> tuple[str, ...]:
    """For a wheel whose build_info does not say. The header lists numbers only; wheels carry PTX for the last."""
    numbers = re.findall(r"\d+", "".join(re.findall(r"#define TF_CUDA_COMPUTE_CAPABILITIES (.*)", header)))
    return (*(f"sm_{number}" for number in numbers[:-1]), *(f"compute_{number}" for number in numbers[-1:]))


def _cuda_libraries(stated: dict[str, str], cuda_version: str, cudnn_version: str) -> tuple[str, ...]:
    major = cuda_version.partition(".")[0]
    versions = _LIBRARY_VERSIONS.get(major, {}) | {"cudnn": cudnn_version.partition(".")[0]} | stated
    return tuple(f"lib{name}.so.{versions.get(name.removesuffix('Lt'), major)}" for name in _CUDA_LIBRARIES)


def build_findings(build: Build) -> Iterator[Finding]:
    """Yields what keeps this installation from using any GPU."""
    listed = " and ".join(f"{name} {version}" for name, version in build.distributions.items())
    install = f"{PIP} install {build.gpu_requirement}"
    reinstall = f"{PIP} uninstall -y {' '.join(build.distributions)} && {install}" if listed else install
    if build.folder is None:
        state = f"pip lists {listed}, but its files are gone" if listed else "TensorFlow is not installed"
        yield Finding("tensorflow_broken", "fatal", f"{state} for {sys.executable}.", reinstall)
    elif len(build.distributions) > 1:
        yield Finding("cpu_only_build", "cause", f"{listed} are installed over each other.", reinstall)
    elif build.platform == "cpu":
        yield Finding("cpu_only_build", "cause", f"{listed or 'This TensorFlow'} has no GPU support.", reinstall)


def version_findings(build: Build) -> Iterator[Finding]:
    """Yields the installed packages that do not go with this TensorFlow, or with mtflms."""
    if not build.release:
        return
    broken = clashes(build)
    yield from broken.values()
    for wanted in _requirements(next(iter(build.distributions))):
        version = _installed_version(wanted.name)
        if wanted.name.replace("_", "-") in broken or not version:
            continue
        if not wanted.specifier.contains(version, prereleases=True):
            yield Finding(
                "version_mismatch",
                "warning",
                f"TensorFlow {build.version} wants {wanted.name}{wanted.specifier}, and {version} is installed.",
                f"{PIP} install {shlex.quote(f'{wanted.name}{wanted.specifier}')}",
            )
    if finding := untested(build):
        yield finding


def clashes(build: Build) -> dict[str, Finding]:
    """The packages that cannot work as they are installed, by name."""
    if not build.release:
        return {}
    if _is_too_old(build):
        message = f"mtflms needs TensorFlow {TESTED_VERSIONS[0]} or later, and {build.version} is installed."
        return {"tensorflow": Finding("version_mismatch", "cause", message, _install(TESTED_VERSIONS[0]))}
    found = {}
    wanted = {"tensorflow-estimator": _ESTIMATOR_RELEASE, "tensorflow-text": build.release, "tf-keras": build.release}
    # Up to the last release with Estimator, Keras 2 is the package keras.
    needed = {"tensorflow-estimator"} | ({"tf-keras"} if build.release > _ESTIMATOR_RELEASE else set())
    for name, release in wanted.items():
        version, pattern = _installed_version(name), ".".join(map(str, release))
        if version_numbers(version)[:2] != release and (version or name in needed):
            found[name] = Finding(
                "version_mismatch",
                "warning" if name == "tf-keras" and name not in needed else "cause",
                f"TensorFlow {build.version} goes with {name} {pattern}, and {version or 'none'} is installed.",
                f'{PIP} install "{name}=={pattern}.*"',
            )
    return found


def untested(build: Build) -> Finding | None:
    """A warning for a release that should work, but that the tests have not run on."""
    tested = [version_numbers(version)[:2] for version in TESTED_VERSIONS]
    if not build.release or build.release in tested or _is_too_old(build):
        return None
    message = f"mtflms is tested on TensorFlow {' and '.join(TESTED_VERSIONS)}, and this is {build.version}."
    return Finding("untested_version", "warning", message, f"If anything fails: {_install(TESTED_VERSIONS[-1])}")


def _is_too_old(build: Build) -> bool:
    return build.release < version_numbers(TESTED_VERSIONS[0])[:2]


def _install(version: str) -> str:
    """The command that moves TensorFlow to `version`, with the packages that must move with it."""
    peers = (name for name in _SAME_RELEASE if name == "tf-keras" or _installed_version(name))
    release = version.rpartition(".")[0]
    return f'{PIP} install "tensorflow=={version}"' + "".join(f' "{name}=={release}.*"' for name in peers)


def _requirements(distribution: str) -> Iterator[Requirement]:
    for text in importlib.metadata.requires(distribution) or ():
        try:
            wanted = Requirement(text)
        except InvalidRequirement:
            continue
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            yield wanted
