"""This process as one rank of a job: what it shares with the ranks on its machine, and what all ranks must do alike."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mtflms.config import SwapConfig
from mtflms.devices import tasks
from mtflms.devices.cards import Card, visible_count
from mtflms.doctor.host import read_kernel_file
from mtflms.errors import ConfigError
from mtflms.files import cache_dir
from mtflms.findings import Finding
from mtflms.graph import collectives, gather, strategies
from mtflms.graph.placer import Placer
from mtflms.graph.step import Step
from mtflms.planner.costs import Costs, Link

# What Gloo's horovodrun, Open MPI, MPICH and torchrun call the three fields of Place.
_LAUNCHERS = (
    ("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE", "HOROVOD_LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),
)
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PIN = "config.gpu_options.visible_device_list = str(hvd.local_rank())"


class Place(NamedTuple):
    size: int = 1
    local_size: int = 1
    local_rank: int = 0


def setting(name: str) -> int:
    """A count from the environment, or 0."""
    text = os.environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,12}", text) else 0


def place() -> Place:
    """From Horovod once the program has started it, and before that from the launcher's environment."""
    if library := collectives.horovod():
        return Place(library.size(), library.local_size(), library.local_rank())
    for size, local_size, local_rank in (map(setting, names) for names in _LAUNCHERS):
        if size or local_size:
            return Place(max(size, local_size), local_size or 1, local_rank)
    return Place()


def join(step: Step, placer: Placer, cards: Sequence[Card], used: Sequence[int]) -> list[Finding]:
    """Does what must not depend on this rank's plan, so call it also for a step that may be left alone."""
    strategies.refuse(graph=step.graph)
    collectives.broadcast_on_host(step.graph, step.ops, placer)
    own = place()
    if own.local_rank and len(cards) >= own.local_size and list(used) == [0]:
        message = f"Local rank {own.local_rank} sees {len(cards)} cards and uses the first, as local rank 0 would."
        return [Finding("rank_not_pinned", "warning", message, f"Give each rank its own: {_PIN}")]
    return []


def require_pinned(config: Any) -> None:
    """For options that the program did not give: opening the cards with them could take the other ranks' cards."""
    if place().local_size > 1 and visible_count(config) > 1:
        raise ConfigError(
            "mtflms.rewrite would open every card of this machine, before this rank has been given its own.",
            f"Pass the session's ConfigProto as session_config, after {_PIN}",
            code="rank_not_pinned",
        )


def require_local(step: Step) -> None:
    """For a way in that plans before there is a session, and so cannot know a cluster's address."""
    for task in sorted(map(tasks.task_of, {op.device for op in step.ops})):
        if task and not task.startswith("/job:localhost/"):
            raise ConfigError(
                f"The step has ops in {task}, and mtflms.rewrite knows only this process's cards.",
                "Pass hooks=[mtflms.SwapHook(swap, fetches)] to MonitoredTrainingSession(master=...) instead.",
            )


def costs_of(cards: Sequence[Card], swap: SwapConfig, session: tuple[str, Any] | None, room_bytes: int) -> list[Costs]:
    """Each card's costs with this rank's share of the link. A bandwidth that the user gives is that share already."""
    ranks = place().local_size
    with _in_turn() if ranks > 1 and session else contextlib.nullcontext():
        costs = gather.costs_of(cards, swap, session, room_bytes)
    shared = []
    for card, own in zip(cards, costs, strict=True):
        link = own.link
        ways = 1 if ranks == 1 or link.source == "configured" else min(ranks, cards_on_link(card) or ranks)
        link = Link(link.to_host_bytes_per_second / ways, link.to_card_bytes_per_second / ways, link.source)
        shared.append(dataclasses.replace(own, link=link))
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
def _in_turn() -> Iterator[None]:
    """Ranks reach their probes at about the same time. One that overlapped another's by chance would be divided twice.

    No barrier can make them all overlap instead: a rank that is left alone, or does not evaluate, never comes.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            cache_dir().mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((cache_dir() / f"probes-{platform.node()}.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
