"""This process as one rank of a job: what it shares with the ranks on its machine, and what all ranks must do alike."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from mtflms.devices import calibration
from mtflms.devices.cards import Card, Session, visible_count
from mtflms.doctor.host import read_kernel_file
from mtflms.errors import ConfigError
from mtflms.files import cache_dir
from mtflms.findings import Finding
from mtflms.planner.costs import ASSUMED_LINK, ASSUMED_ROOFLINE, Costs, Link

# What Gloo's horovodrun, Open MPI, MPICH and torchrun call the three fields of Place.
_LAUNCHERS = (
    ("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE", "HOROVOD_LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),
)
_DEFAULT_FUSION_BYTES = 128 << 20
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PIN = "config.gpu_options.visible_device_list = str(hvd.local_rank())"


class Place(NamedTuple):
    size: int = 1
    local_size: int = 1
    local_rank: int = 0


def setting(name: str, default: int = 0) -> int:
    """A count from the environment."""
    text = os.environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,12}", text) else default


def place() -> Place:
    """From Horovod once the program has started it, and before that from the launcher's environment."""
    if library := horovod():
        return Place(library.size(), library.local_size(), library.local_rank())
    for size, local_size, local_rank in (map(setting, names) for names in _LAUNCHERS):
        if size or local_size:
            return Place(max(size, local_size), local_size or 1, local_rank)
    return Place()


def horovod() -> ModuleType | None:
    """Horovod's module, if the program has imported it and called `init`."""
    module = sys.modules.get("horovod.tensorflow")
    return module if module and hasattr(module, "is_initialized") and module.is_initialized() else None


def fusion_buffers() -> list[int]:
    """The bytes that Horovod takes for good from TensorFlow's pool on a card: a buffer for each of its NCCL streams."""
    size_bytes = setting("HOROVOD_FUSION_THRESHOLD", _DEFAULT_FUSION_BYTES)
    return [size_bytes] * (setting("HOROVOD_NUM_NCCL_STREAMS") or 1) if size_bytes else []


def on_another_ranks_card(cards: Sequence[Card], used: Sequence[int]) -> list[Finding]:
    own = place()
    if own.local_rank and len(cards) >= own.local_size and list(used) == [0]:
        message = f"Local rank {own.local_rank} sees {len(cards)} cards and uses the first, as local rank 0 would."
        return [Finding("rank_not_pinned", "warning", message, f"Give each rank its own: {_PIN}")]
    return []


def require_pinned(config: tf.ConfigProto) -> None:
    """For options that the program did not give: opening the cards with them could take the other ranks' cards."""
    if place().local_size > 1 and visible_count(config) > 1:
        raise ConfigError(
            "mtflms.rewrite would open every card of this machine, before this rank has been given its own.",
            f"Pass the session's ConfigProto as session_config, after {_PIN}",
            code="rank_not_pinned",
        )


def costs_of(
    cards: Sequence[Card], link_speed: float | None, session: Session | None, room_bytes: int, pinned_bytes: int = 0
) -> list[Costs]:
    """Each card's costs with this rank's share of the link. A `link_speed` that the user gives is that share already.

    With no `session` the cards may not be opened, and their costs are assumed. The probes stay within
    `room_bytes`, and that of the link within `pinned_bytes` too.
    """
    ranks, link = place().local_size, Link(link_speed, link_speed, "configured") if link_speed else ASSUMED_LINK
    costs = [Costs(ASSUMED_ROOFLINE, link)] * len(cards)
    if session:
        with in_turn():
            link = link if link_speed else calibration.link_of(cards, *session, pinned_bytes or room_bytes)
            costs = [Costs(calibration.roofline_of(card, *session, room_bytes), link) for card in cards]
    shared = []
    for card, own in zip(cards, costs, strict=True):
        link = own.link
        ways = 1 if ranks == 1 or link.source == "configured" else min(ranks, cards_on_link(card) or ranks)
        shared.append(dataclasses.replace(own, link=link.slower(ways)))
    return shared


def cards_on_link(card: Card, devices: Path = _PCI_DEVICES) -> int | None:
    """How many NVIDIA cards hang off this card's PCIe root port. None where the machine does not show its ports."""

    def port(device: Path) -> tuple[str, ...]:
        chain = re.findall(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", str(device.resolve()))
        return tuple(chain[:-1][:1])

    def is_card(device: Path) -> bool:
        return read_kernel_file(device / "vendor") == "0x10de" and read_kernel_file(device / "class")[:4] == "0x03"

    bus = re.search(r"pci bus id: ([0-9a-f:.]+)", card.description.lower())
    if not bus or not (own := port(devices / bus[1])):
        return None
    return sum(is_card(device) and port(device) == own for device in devices.iterdir()) or None


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """Ranks reach their probes at about the same time. One that overlapped another's by chance would be divided twice.

    No barrier can make them all overlap instead: a rank that is left alone, or does not evaluate, never comes.
    """
    with contextlib.ExitStack() as stack:
        if place().local_size > 1:
            with contextlib.suppress(OSError):
                cache_dir().mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((cache_dir() / f"probes-{platform.node()}.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield
