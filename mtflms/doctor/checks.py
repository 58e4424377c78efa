"""Judges what the probes saw of the driver, the cards, the libraries and the host. Plain data in, findings out."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from mtflms.doctor.codes import FIXES
from mtflms.doctor.hardware import Card, Driver
from mtflms.doctor.host import Memory
from mtflms.doctor.installed import PIP, Build, version_numbers
from mtflms.doctor.libraries import Library
from mtflms.doctor.missing_library import cure
from mtflms.findings import Finding, Severity
from mtflms.units import MIB, format_size

_NO_DEVICE, _STUB, _MISMATCHES = 100, 34, (803, 804)  # cuInit's statuses.
_CUDA_VISIBLE = "CUDA_VISIBLE_DEVICES"
_BUSY_SHARE = 0.5
_LOW_RAM_BYTES = 2048 * MIB


def visibility_variables(build: Build) -> tuple[str, ...]:
    rocm = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if build.platform == "rocm" else ()
    return (*rocm, _CUDA_VISIBLE)


def _chosen(value: str, cards: Sequence[Card]) -> list[Card]:
    """CUDA reads the list up to its first entry that names no card."""
    chosen = []
    for entry in map(str.strip, value.split(",")):
        if re.fullmatch(r"[0-9]{1,9}", entry):
            named = list(cards[int(entry) : int(entry) + 1])
        elif entry.startswith("MIG-"):
            named = [Card(entry)]  # A slice, of which the driver's list of cards says nothing.
        else:
            named = [card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        if len(named) != 1:
            break
        chosen += named
    return chosen


def visible_cards(build: Build, driver: Driver, environment: Mapping[str, str]) -> list[Card]:
    """Returns the cards that a run would get. One that cannot be told from the others is a Card with only a name."""
    if driver.cuda_uuids is not None:
        by_uuid = {card.uuid: card for card in driver.cards}
        return [by_uuid.get(uuid, Card(uuid)) for uuid in driver.cuda_uuids]
    cards = list(driver.cards)
    if build.platform != "rocm" and len(cards) > 1 and re.search(r"(^|,)\s*\d", environment.get(_CUDA_VISIBLE, "")):
        cards = [Card(card.uuid, uuid=card.uuid) for card in cards]  # See Note [Two numberings].
    for name in visibility_variables(build):
        if name in environment:
            cards = _chosen(environment[name], cards)
            if name == "HIP_VISIBLE_DEVICES":
                break  # It stands in for CUDA_VISIBLE_DEVICES.
    return cards


def hidden(build: Build, driver: Driver, environment: Mapping[str, str]) -> Iterator[Finding]:
    settings = {name: environment[name] for name in visibility_variables(build) if name in environment}
    if driver.cards or driver.cuda_uuids:
        is_hidden = not visible_cards(build, driver, environment) or driver.status == _NO_DEVICE
    else:
        is_hidden = any(not re.match(r"\s*(\d|GPU-|MIG-)", value) for value in settings.values())
        is_hidden |= bool(driver.version) and driver.status == _NO_DEVICE
    if settings and is_hidden:
        shown = " and ".join(f"{name}={value!r}" for name, value in settings.items())
        known = f" The machine has {len(driver.cards)}, numbered from 0." if driver.cards else ""
        yield Finding("gpu_hidden", "cause", f"{shown} names no card.{known}", f"unset {' '.join(settings)}")


def driver_findings(build: Build, driver: Driver, is_hidden: bool) -> Iterator[Finding]:
    if driver.problem and build.platform == "rocm":
        fix = (
            'sudo usermod -aG render,video "$USER", then log in again.'
            if "may not" in driver.problem
            else "sudo amdgpu-install --usecase=rocm. In a container: docker run --device /dev/kfd --device /dev/dri"
        )
        yield Finding("no_driver", "cause", f"ROCm has no driver to use: {driver.problem}.", fix)
    elif driver.problem:
        state = f"Kernel driver {driver.version} runs, but CUDA" if driver.version else "The NVIDIA driver"
        yield Finding("no_driver", "cause", f"{state} cannot be reached: {driver.problem}.", FIXES["no_driver"])
    elif driver.status == _STUB:
        fix = "Take the folder named stubs out of LD_LIBRARY_PATH."
        yield Finding("no_driver", "cause", "The libcuda that the loader finds is the toolkit's stub.", fix)
    elif driver.status in _MISMATCHES:
        message = f"libcuda is of another version than the kernel driver {driver.version} (CUDA error {driver.status})."
        fix = "sudo reboot. In a container, take /usr/local/cuda/compat out of LD_LIBRARY_PATH."
        yield Finding("driver_mismatch", "cause", message, fix)
    elif driver.status and not (driver.status == _NO_DEVICE and is_hidden and driver.version):
        fix = "sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm" if driver.cards else FIXES["no_driver"]
        yield Finding("no_driver", "cause", f"libcuda loads, but cuInit fails with CUDA error {driver.status}.", fix)
    # Since CUDA 11 a driver runs every runtime of its own major version.
    elif driver.cuda_version and version_numbers(driver.cuda_version)[:1] < version_numbers(build.cuda_version)[:1]:
        message = (
            f"Driver {driver.version} runs CUDA up to {driver.cuda_version}; TensorFlow needs {build.cuda_version}."
        )
        yield Finding("driver_mismatch", "cause", message, "On Ubuntu: sudo ubuntu-drivers install && sudo reboot")


def library_findings(build: Build, libraries: Sequence[Library], has_driver: bool) -> Iterator[Finding]:
    missing = [library for library in libraries if library.error]
    if not missing:
        return
    names = list(dict.fromkeys(library.name for library in missing))
    message = f"TensorFlow wants {', '.join(names)}, which the loader does not find."
    message += "".join(f" {lib.needed_by} is there, but needs {lib.name}." for lib in missing if lib.needed_by)
    siblings = [path for library in missing for path in library.siblings[:2]]
    if siblings:
        message += f" Other versions are there, which it cannot use: {', '.join(siblings)}."
    if all(library.elsewhere for library in missing):
        folders = ":".join(dict.fromkeys(library.elsewhere for library in missing))
        message += f" They are in {folders}, which is not on its path."
        fix = f'export LD_LIBRARY_PATH={shlex.quote(folders)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
    elif build.platform == "cuda" and build.release >= (2, 14) and set(names) & set(build.libraries):
        fix = f"{PIP} install {build.gpu_requirement}"
    else:
        fix = cure(names)
    # On a machine with no driver and no trace of CUDA, the driver is the place to start.
    severity: Severity = "cause" if has_driver or siblings else "warning"
    odd_errors = (library.error for library in missing if not library.error.startswith(f"{library.name}: cannot open"))
    yield Finding("missing_cuda_libraries", severity, message, fix, tuple(odd_errors))


def _kernels_for(card: Card, build: Build) -> str:
    """Returns 'binary', 'ptx' if the driver has to compile them, or 'none'."""
    built = [(name, divmod(version_numbers(name)[0], 10)) for name in build.capabilities if re.search(r"_\d", name)]
    has = version_numbers(card.capability)
    if not built or len(has) != 2 or any(wants[0] == has[0] and wants <= has for _, wants in built):
        return "binary"
    return "ptx" if any(name.startswith("compute") and wants <= has for name, wants in built) else "none"


def card_findings(build: Build, cards: Sequence[Card]) -> Iterator[Finding]:
    """A fault of one card is a root cause only if the run has no other card to turn to."""
    usable = [card for card in cards if _kernels_for(card, build) != "none"]
    busy = [card for card in usable if card.used_bytes > _BUSY_SHARE * card.total_bytes]
    for card in cards:
        kernels = _kernels_for(card, build)
        if kernels != "binary":
            outcome = (
                "The driver compiles them on first use, which is slow." if kernels == "ptx" else "It cannot run them."
            )
            yield Finding(
                "unsupported_gpu",
                "warning" if usable else "cause",
                f"{card.name} has compute capability {card.capability}, and this TensorFlow has kernels for "
                f"{', '.join(build.capabilities)}. {outcome}",
                "export CUDA_CACHE_MAXSIZE=4294967296  # keeps what is compiled"
                if kernels == "ptx"
                else f"Use another card, or build TensorFlow with TF_CUDA_COMPUTE_CAPABILITIES={card.capability}",
            )
        if card in busy:
            free = next((other.uuid for other in usable if other.total_bytes and other not in busy), "")
            pids = ",".join(str(pid) for pid, _, _ in card.holders)
            stop = f"Stop what holds it, or wait. To see it: {f'ps -fp {pids}' if pids else 'nvidia-smi'}"
            yield Finding(
                "gpu_busy",
                "cause" if len(busy) == len(usable) else "warning",
                f"{card.name} has only {format_size(card.total_bytes - card.used_bytes)} of "
                f"{format_size(card.total_bytes)} free.",
                f"export {visibility_variables(build)[0]}={free}" if free else stop,
                tuple(f"process {pid} ({name}) holds {format_size(size)}" for pid, name, size in card.holders),
            )
        if card.is_at_work and 0 < card.pcie_lanes < card.pcie_max_lanes:
            message = (
                f"{card.name} has {card.pcie_lanes} of its {card.pcie_max_lanes} PCIe lanes, which slows swapping."
            )
            yield Finding("slow_link", "warning", message, "Move the card to a slot with all its lanes.")


def memory_findings(memory: Memory) -> Iterator[Finding]:
    if memory.available_bytes < _LOW_RAM_BYTES:
        message = f"Only {format_size(memory.available_bytes)} of RAM is free, and swapped tensors are kept there."
        fix = "Raise the job's or the container's memory limit." if memory.limit_bytes else "Stop other programs."
        yield Finding("low_host_memory", "warning", message, fix)
