"""Asks the driver about itself and its cards. A broken driver can hang, so this runs in a child process."""

from __future__ import annotations

import ctypes
import os
import re
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml

from mtflms.doctor.host import ROOT, read_counters, read_kernel_file, read_number

_PCIE_GENERATIONS = {"2.5": 1, "5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}
_AT_WORK_PERCENT = 50


class Card(NamedTuple):
    """Zero or empty stands for what the driver does not tell. `capability` is like '8.6' or 'gfx90a'."""

    name: str
    capability: str = ""
    total_bytes: int = 0
    used_bytes: int = 0
    holders: Sequence[tuple[int, str, int]] = ()  # Process id, name and bytes.
    pcie_generation: int = 0
    pcie_lanes: int = 0
    pcie_max_lanes: int = 0
    uuid: str = ""
    load_percent: int = 0

    @property
    def is_at_work(self) -> bool:
        """An idle card may slow and narrow its PCIe link to save power. Only one at work shows what its slot gives."""
        return self.load_percent >= _AT_WORK_PERCENT


class Driver(NamedTuple):
    """The GPU driver and its cards, in the order of nvidia-smi. `problem` says why there is no driver to ask."""

    version: str = ""
    cuda_version: str = ""
    problem: str = ""
    status: int = 0  # cuInit's: 0 means that CUDA starts.
    cards: Sequence[Card] = ()
    cuda_uuids: Sequence[str] | None = None  # What CUDA lets this process use, in its order. None if it does not say.


def nvidia(root: Path = ROOT) -> Driver:
    """Neither NVML nor cuInit makes a context, so this takes none of a card's memory."""
    kernel = re.search(r"\s(\d{3,}\.[\d.]+)\s", read_kernel_file(root / "proc/driver/nvidia/version"))
    version, cards = kernel[1] if kernel else "", []
    try:
        pynvml.nvmlInit()
        version = version or pynvml.nvmlSystemGetDriverVersion()
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
        cards = [_nvidia_card(handle) if handle else Card("a card that does not answer") for handle in handles]
    except pynvml.NVMLError:
        pass  # cuInit tells the same fault, and is what TensorFlow depends on.
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return Driver(version, problem=str(error), cards=cards)
    supported = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(supported))
    cuda_version = f"{supported.value // 1000}.{supported.value % 1000 // 10}" if supported.value else ""
    status = cuda.cuInit(0)
    return Driver(version, cuda_version, status=status, cards=cards, cuda_uuids=None if status else _cuda_uuids(cuda))


def _cuda_uuids(cuda: ctypes.CDLL) -> list[str] | None:
    """Note [Two numberings]: CUDA puts the fastest card first unless CUDA_DEVICE_ORDER says otherwise, and NVML
    promises no order. CUDA_VISIBLE_DEVICES counts in CUDA's. So CUDA is asked, and the lists are joined by UUID.
    """
    # The second version gives a MIG slice its own UUID, so that it is not taken for the whole card.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or getattr(cuda, "cuDeviceGetUuid", None)
    count, device, octets, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16), []
    if get_uuid is None or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    for index in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), index) or get_uuid(octets, device):
            return None
        found.append(f"GPU-{uuid.UUID(bytes=octets.raw)}")
    return found


def _ask(query: Callable[..., Any], *args: object) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _nvidia_card(handle: object) -> Card:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    load = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Card(
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA card",
        capability=".".join(map(str, _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or ())),
        total_bytes=memory.total if memory else 0,
        used_bytes=memory.used if memory else 0,
        holders=[(process.pid, _process_name(process.pid), process.usedGpuMemory or 0) for process in processes],
        pcie_generation=_ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or 0,
        pcie_lanes=_ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or 0,
        pcie_max_lanes=_ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle) or 0,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle) or "",
        load_percent=load.gpu if load else 0,
    )


def _process_name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "not visible from here"


def amd(root: Path = ROOT) -> Driver:
    nodes = sorted((root / "sys/class/kfd/kfd/topology/nodes").glob("*"), key=lambda node: node.name.zfill(4))
    cards = [card for node in nodes if (card := _amd_card(root, node))]
    version = read_kernel_file(root / "sys/module/amdgpu/version") or ("amdgpu" if cards else "")
    if not (root / "dev/kfd").exists():
        return Driver(version, problem="/dev/kfd does not exist", cards=cards)
    if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
        return Driver(version, problem="this user may not open /dev/kfd", cards=cards)
    return Driver(version, problem="" if cards else "the amdgpu driver lists no card", cards=cards)


def _amd_card(root: Path, node: Path) -> Card | None:
    properties = read_counters(node / "properties")
    if not properties.get("simd_count"):
        return None  # A CPU.
    device = root / f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device"
    target = properties.get("gfx_target_version", 0)
    usage = (root / "sys/class/kfd/kfd/proc").glob(f"[0-9]*/vram_{read_number(node / 'gpu_id')}")
    held = {int(path.parent.name): read_number(path) for path in usage}
    return Card(
        name=read_kernel_file(device / "product_name") or "AMD card",
        capability=f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else "",
        total_bytes=read_number(device / "mem_info_vram_total") or 0,
        used_bytes=read_number(device / "mem_info_vram_used") or 0,
        holders=[(pid, _process_name(pid), size) for pid, size in sorted(held.items()) if size],
        pcie_generation=_PCIE_GENERATIONS.get(read_kernel_file(device / "max_link_speed").partition(" ")[0], 0),
        pcie_lanes=read_number(device / "current_link_width") or 0,
        pcie_max_lanes=read_number(device / "max_link_width") or 0,
        uuid=f"GPU-{properties.get('unique_id', 0):016x}",
        load_percent=read_number(device / "gpu_busy_percent") or 0,
    )
