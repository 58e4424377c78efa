"""Counts a process's host memory, so that no plan ends in `Killed`.

Whatever crosses the link is pinned: waiting tensors, and state on the host. Beside that pool are the variables that
the model itself keeps on the host, a piece of a checkpoint while it is written or read, and the process itself.
Each process has a pool of its own, and the ranks or tasks on one machine share its RAM equally.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import gc
import platform
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import tensorflow.compat.v1 as tf

from mtflms.devices import pinned_pool, ranks, tasks
from mtflms.devices.cards import Card, Session
from mtflms.doctor import host
from mtflms.errors import DoesNotFitError
from mtflms.findings import gin_flag
from mtflms.graph.passes import checkpoints
from mtflms.graph.step import Step
from mtflms.graph.variables import bytes_of
from mtflms.planner import pinned
from mtflms.planner.arena import FIRST_REGION_BYTES
from mtflms.planner.pinned import Growth, PinnedPool, Stay
from mtflms.units import MIB, format_size, size_to_paste

_USABLE_SHARE = 0.95  # The rest is for the input pipeline's buffers.
_PACKED_SHARE = 0.85  # How much of a pool its tensors can be expected to fill.
# What a process gains after its step has been read: its plan, its session's graph and executors, and the meta graphs.
_SESSION_BYTES, _NODE_BYTES = 200 * MIB, 9 << 10
_MANY_NODES = 20_000
_CODE_BYTES = 350 * MIB
_MACHINE = Path("/proc/sys/kernel/random/boot_id")


class Use(NamedTuple):
    """What one card's plan puts on the host.

    Attributes:
        state: The size of each variable, sum and stack that lives there.
        work_bytes: For the host's own arithmetic.
        card_bytes: The most that is in use on the card.
    """

    state: Sequence[int] = ()
    stays: Sequence[Stay] = ()
    work_bytes: int = 0
    card_bytes: int = 0


class Need(NamedTuple):
    """`bytes` are all that counts towards the budget. What earlier plans have left of the pool is not among them."""

    growth: Growth
    bytes: int


def give_back(step: Step) -> None:
    """Reading and installing a large graph leave much garbage, which the C library would keep for the process."""
    if step.source.version > _MANY_NODES and platform.libc_ver()[0] == "glibc":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


def _resident_bytes() -> int:
    """A process that only plans has run few of TensorFlow's kernels, and a fork has not even read their code."""
    memory = psutil.Process().memory_info()
    return memory.rss + max(0, _CODE_BYTES - memory.shared)


@functools.cache
def _free_ram(target: str, config: bytes, task: str) -> tuple[str, int]:
    """Names the machine of a task, or with no `target` this one, and returns the bytes that are free there.

    They include the pinned pool, which each plan reuses. They are read once, before any plan has taken more.
    """
    if not target:
        return "", host.available_ram_bytes() + pinned_pool.as_it_is(None).bytes
    with tasks.kernel_files(target, tf.ConfigProto.FromString(config), task) as read:
        return read(_MACHINE), host.memory(read=read).available_bytes


def _shares_of_ram(used_tasks: Sequence[str], session: Session | None) -> dict[str, int]:
    target, config = (session[0], session[1].SerializeToString()) if session and session[0] else ("", b"")
    free = {task: _free_ram(target, config, task) for task in used_tasks}
    sharing = Counter(machine for machine, _ in free.values())
    return {
        task: int(_USABLE_SHARE * free_bytes / max(sharing[machine], ranks.place().local_size))
        for task, (machine, free_bytes) in free.items()
    }


@dataclass(frozen=True)
class Hosts:
    """The host memory behind each card of a step: this process's, or in a cluster that of the card's own task."""

    task_of: Mapping[int, str]
    memory: Mapping[str, HostMemory]

    @classmethod
    def of(
        cls,
        step: Step,
        cards: Sequence[Card],
        used: Sequence[int],
        given: int | None,
        session: Session | None,
        masters: Collection[str] = (),
    ) -> Hosts:
        """`given` is the user's budget for each process. `masters` get no memory beside a plan."""
        task_of = {card: tasks.task_of(cards[card].name) for card in used}
        used_tasks, is_remote = sorted(set(task_of.values())), bool(session and session[0])
        free = {} if given else _shares_of_ram(used_tasks, session)
        to_come = _SESSION_BYTES + _NODE_BYTES * step.source.version
        memory = {}
        for task in used_tasks:
            own = [
                n for n in step.variables.values() if (tasks.task_of(n.device) or tasks.task_of(cards[0].name)) == task
            ]
            hosted = [node for node in own if node.is_on_host and node.name not in masters]
            memory[task] = HostMemory(
                given or max(0, free[task] - to_come),
                not given,
                PinnedPool() if is_remote else pinned_pool.as_it_is(session.config if session else None),
                _resident_bytes() + to_come,
                tuple(bytes_of(node) for node in hosted if node.op != "VarHandleOp"),
                sum(bytes_of(node) for node in hosted if node.op == "VarHandleOp"),
                tuple(bytes_of(node) for node in own if node.name not in masters),
                sum(bytes_of(node) for node in own if node.name in masters),
                any(cards[card].is_emulated for card in used),
                f" in {task}" if is_remote else "",
            )
        return cls(task_of, memory)

    @property
    def budget_bytes(self) -> int:
        """The least that any of the processes has."""
        return min(own.budget_bytes for own in self.memory.values())

    def room_bytes(self, card: int) -> float:
        """The most that one card's plan may keep on its host."""
        task = self.task_of[card]
        return self.memory[task].room_bytes / list(self.task_of.values()).count(task)

    def require(self, uses: Mapping[int, Use]) -> list[Need]:
        """Returns each process's. Raises DoesNotFitError."""
        return [
            own.require([use for card, use in uses.items() if self.task_of[card] == task])
            for task, own in self.memory.items()
        ]


@dataclass(frozen=True)
class HostMemory:
    """One process's.

    Attributes:
        budget_bytes: For its Need. If it `is_automatic`, it is what RAM and the cgroup leave, beside the process.
        process_bytes: What it takes with no tensors at all.
        pinned: The sizes of the model's own ref variables on the host. `pageable_bytes` are its others there.
        variables: The sizes of all but Mesh TF's masters.
        has_software_cards: Their memory is the host's too.
    """

    budget_bytes: int
    is_automatic: bool
    pool: PinnedPool
    process_bytes: int
    pinned: tuple[int, ...]
    pageable_bytes: int
    variables: tuple[int, ...]
    master_bytes: int
    has_software_cards: bool
    where: str = ""

    def on_a_machine_with(self, ram_bytes: int) -> HostMemory:
        return dataclasses.replace(self, budget_bytes=max(0, ram_bytes - self.process_bytes), is_automatic=True)

    def as_in_stock(self) -> HostMemory:
        """With no plan the masters are real, and a checkpoint is one more copy of the variables."""
        return dataclasses.replace(self, pageable_bytes=self.pageable_bytes + self.master_bytes + sum(self.variables))

    @property
    def _passing_bytes(self) -> int:
        """While a variable is made or restored, or a piece of a checkpoint is put together from slices."""
        largest = max(self.variables, default=0)
        return max(largest, min(self.master_bytes, checkpoints.piece_bytes(self.master_bytes))) // MIB * MIB

    @property
    def room_bytes(self) -> int:
        """About the most that a plan may keep on the host."""
        pool_bytes = min(self.budget_bytes - self.pageable_bytes - self._passing_bytes, self.pool.limit_bytes)
        return max(0, int(_PACKED_SHARE * (pool_bytes - pool_bytes % FIRST_REGION_BYTES)) - sum(self.pinned))

    def need(self, uses: Sequence[Use]) -> Need:
        kept = [*self.pinned, *(size for use in uses for size in use.state)]
        on_card = sorted((Counter(self.variables) - Counter(kept)).elements(), reverse=True)
        most, saved = checkpoints.piece_bytes(sum(self.variables)), list[Stay]()
        while on_card and (not saved or on_card[0] <= most):  # The card's share of a piece of a checkpoint.
            most -= on_card[0]
            saved.append(Stay(-0.5, -0.25, on_card.pop(0)))
        stays = [*(Stay(-1, 2, size) for size in kept), *saved, *(own for use in uses for own in use.stays)]
        other_bytes = self.pageable_bytes + max(self._passing_bytes, sum(use.work_bytes for use in uses))
        if self.has_software_cards and self.is_automatic:
            other_bytes += sum(use.card_bytes for use in uses)
        stays = [own for own in stays if own.bytes]
        growth = counted = pinned.growth(self.pool, stays)
        if growth.pool == self.pool and not self.is_automatic:
            counted = min(growth, pinned.growth(PinnedPool(), stays), key=lambda own: own.pool.bytes)
        return Need(growth, counted.pool.bytes + other_bytes)

    def resident_bytes(self, uses: Sequence[Use]) -> int:
        """The whole process at its peak."""
        is_counted = self.is_automatic or not self.has_software_cards
        return self.process_bytes + self.need(uses).bytes + (0 if is_counted else sum(use.card_bytes for use in uses))

    def require(self, uses: Sequence[Use]) -> Need:
        need = self.need(uses)
        pool = need.growth.pool
        if need.bytes <= self.budget_bytes and pool.bytes <= pool.limit_bytes:
            return need
        unlimited = dataclasses.replace(self, pool=self.pool._replace(limit_bytes=1 << 60)).need(uses)
        needed_bytes, had_bytes = max(need.bytes, unlimited.bytes), self.budget_bytes
        fix = gin_flag("SwapConfig.host_budget", size_to_paste(needed_bytes))
        if need.bytes <= self.budget_bytes:
            needed_bytes, had_bytes = unlimited.growth.pool.bytes, pool.limit_bytes
            fix = f"Raise the limit on pinned memory to {needed_bytes // MIB + 1} MiB. {pinned_pool.HOW_IT_IS_SET}"
        elif self.is_automatic:
            fix = f"Free that much RAM, or use a larger card or a smaller microbatch. If it is there after all: {fix}"
        else:
            fix = f"Use a larger card or a smaller microbatch, or allow more: {fix}"
        raise DoesNotFitError(
            f"The plan needs {format_size(needed_bytes)} of host memory{self.where}, and has {format_size(had_bytes)}. "
            f"Of that, {format_size(min(needed_bytes, unlimited.growth.pool.bytes))} are pinned. "
            f"The process itself takes {format_size(self.process_bytes)} more.",
            fix,
            code="host_does_not_fit",
        )
