"""Examines this machine: runs the probes, and puts their answers into one diagnosis."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass

from mtflms.doctor import checks, host, installed
from mtflms.doctor.child import Outcome, run_probe
from mtflms.doctor.codes import ENDINGS, NO_GPU
from mtflms.doctor.diagnosis import Diagnosis
from mtflms.doctor.hardware import Card, Driver
from mtflms.doctor.installed import PIP, Build
from mtflms.doctor.libraries import Library
from mtflms.doctor.logs import diagnose_text
from mtflms.doctor.logtext import shortened
from mtflms.findings import Finding
from mtflms.units import format_size

DEFAULT_LIMIT_SECONDS = 60.0
_DRIVER_LIMIT_SECONDS = 20.0
_LOG_HINT = "TF_CPP_MIN_LOG_LEVEL=0 YOUR_COMMAND 2>&1 | tee run.log; mtflms doctor run.log"
# Listing physical devices opens none of them, so a run on the same card is not disturbed.
_TENSORFLOW_PROBE = """
import tensorflow as tf
tell(imported=True)
tell(gpus=[device.name for device in tf.config.list_physical_devices("GPU")])
"""


@dataclass(frozen=True)
class _System:
    build: Build
    driver: Driver
    libraries: tuple[Library, ...]


def examine(limit_seconds: float = DEFAULT_LIMIT_SECONDS, software_cards: str = "") -> Diagnosis:
    """`software_cards` is Python code that gives the TensorFlow probe its cards. The real ones then go unjudged."""
    system, memory = _look(limit_seconds), host.memory()
    build = system.build
    probe = run_probe(f"{software_cards}\n{_TENSORFLOW_PROBE}", limit_seconds) if build.folder else None
    gpus = probe.facts.get("gpus") if probe else None
    findings = list(installed.build_findings(build) if software_cards else _obstacles(system))
    if gpus:
        # TensorFlow has the last word on what it can load. It lists a card that is busy or that its driver cannot run.
        findings = [
            finding if finding.code in ("gpu_busy", "driver_mismatch") else _as_warning(finding)
            for finding in findings
            if finding.code not in ("no_driver", "gpu_hidden", "missing_cuda_libraries")
        ]
    elif probe and gpus is None:
        findings.insert(0, _broken(build, probe))
    elif probe and not any(finding.is_root_cause for finding in findings):
        findings += diagnose_text(probe.output).root_causes or [_unexplained()]
    findings += [*installed.version_findings(build), *checks.memory_findings(memory)]
    return Diagnosis.of(findings, bool(gpus), _table(system, probe, memory, bool(software_cards)))


def explain_no_gpu() -> Finding:
    """Says why TensorFlow, in this process, lists no GPU, and what cures it. It does not import TensorFlow again."""
    obstacles = [finding for finding in _obstacles(_look(_DRIVER_LIMIT_SECONDS)) if finding.code in NO_GPU]
    cause = next((finding for finding in obstacles if finding.is_root_cause), _unexplained())
    others = (f"Also, {other.code}: {other.message} Fix: {other.fix}" for other in obstacles if other is not cause)
    return dataclasses.replace(cause, severity="fatal", evidence=(*cause.evidence, *others))


def _look(limit_seconds: float) -> _System:
    build = installed.find_build()
    outcome = run_probe(
        "from mtflms.doctor import hardware, libraries\n"
        f"tell(libraries=libraries.find_libraries({build.libraries!r}, {str(build.folder)!r}))\n"
        f"tell(driver=hardware.{'amd' if build.platform == 'rocm' else 'nvidia'}())",
        min(limit_seconds, _DRIVER_LIMIT_SECONDS),
    )
    if "libraries" not in outcome.facts:
        failed = tuple(Library(name, f"Loading the libraries {outcome.ending}") for name in build.libraries)
        return _System(build, Driver(), failed)
    driver = Driver(*outcome.facts.get("driver") or Driver(problem=f"a query {outcome.ending}"))
    driver = driver._replace(cards=[Card(*card) for card in driver.cards])
    return _System(build, driver, tuple(Library(*library) for library in outcome.facts["libraries"]))


def _obstacles(system: _System) -> Iterator[Finding]:
    build, driver = system.build, system.driver
    hidden = list(checks.hidden(build, driver, os.environ))
    yield from installed.build_findings(build)
    yield from hidden
    yield from checks.driver_findings(build, driver, bool(hidden))
    yield from checks.library_findings(build, system.libraries, has_driver=not driver.problem)
    yield from checks.card_findings(build, checks.visible_cards(build, driver, os.environ))


def _as_warning(finding: Finding) -> Finding:
    return dataclasses.replace(finding, severity="warning")


def _unexplained() -> Finding:
    message = "TensorFlow lists no GPU, though the build, the driver and the libraries look right."
    return Finding("no_gpu", "cause", message, f"Let TensorFlow say why: {_LOG_HINT}")


def _broken(build: Build, probe: Outcome) -> Finding:
    step = "Listing the GPUs" if probe.facts.get("imported") else "Importing TensorFlow"
    lines = [shortened(line) for line in probe.output.splitlines() if line.strip()]
    dump = next((at for at, line in enumerate(lines) if line.startswith(("Fatal Python error", "Timeout ("))), None)
    evidence = tuple(lines[-3:] if dump is None else lines[dump : dump + 4])
    in_output = diagnose_text(probe.output).findings
    known = next((found for found in in_output if found.severity == "fatal" and found.code not in ENDINGS), None)
    if known:
        fix = next((clash.fix for clash in installed.version_findings(build) if clash.code == known.code), known.fix)
        return Finding(known.code, "fatal", f"{step} {probe.ending}. {known.message}", fix, evidence)
    if probe.status is None:
        fix = "If the disk is only slow: mtflms doctor --timeout 600. If nvidia-smi hangs too: sudo reboot"
    elif "SIGILL" in probe.ending:
        fix = "TensorFlow's wheels need a CPU with AVX. To check: grep -c avx /proc/cpuinfo"
    else:
        fix = f"{PIP} install --force-reinstall {build.gpu_requirement}"
    return Finding("tensorflow_broken", "fatal", f"{step} from {build.folder} {probe.ending}.", fix, evidence)


def _table(system: _System, probe: Outcome | None, memory: host.Memory, software: bool) -> Iterator[tuple[str, str]]:
    build, driver = system.build, system.driver
    names = ", ".join(f"{name} {version}" for name, version in build.distributions.items()) or str(build.folder)
    kind = {"cuda": f"built for CUDA {build.cuda_version}", "rocm": "built for ROCm", "cpu": "built for the CPU only"}
    yield "TensorFlow", f"{names}, {kind.get(build.platform, 'an unknown build')}" if build.folder else "not installed"
    if probe:
        gpus = probe.facts.get("gpus")
        listed = f"{len(gpus)}{' (software)' * software}" if gpus else "none"
        yield "GPUs it lists", f"unknown: the probe {probe.ending}" if gpus is None else listed
    yield "Driver", (driver.version or "none") + (f", for CUDA up to {driver.cuda_version}" * bool(driver.cuda_version))
    for index, card in enumerate(driver.cards):
        yield f"Card {index}", _describe(card, driver)
    for name in checks.visibility_variables(build):
        yield name, repr(os.environ[name]) if name in os.environ else "not set"
    for library in system.libraries:
        failure = f"needs {library.name}, which is not found" if library.needed_by else "not found"
        yield library.needed_by or library.name, failure if library.error else "found"
    limit = f"cgroup limit {format_size(memory.limit_bytes)}" if memory.limit_bytes else "no cgroup limit"
    yield "RAM", f"{format_size(memory.available_bytes)} free of {format_size(memory.total_bytes)}, {limit}"


def _describe(card: Card, driver: Driver) -> str:
    link = f"PCIe {card.pcie_generation or '?'} x{card.pcie_lanes}"
    if card.pcie_lanes < card.pcie_max_lanes and not card.is_at_work:
        link += f" while idle (up to x{card.pcie_max_lanes})"
    parts = (
        card.name,
        card.capability and f"capability {card.capability}",
        card.total_bytes and f"{format_size(card.used_bytes)} of {format_size(card.total_bytes)} in use",
        card.pcie_lanes and link,
        card.uuid,
        *(f"CUDA's device {index}" for index, uuid in enumerate(driver.cuda_uuids or ()) if uuid == card.uuid),
        *(f"held by {pid} ({name})" for pid, name, _ in card.holders),
    )
    return ", ".join(str(part) for part in parts if part)
