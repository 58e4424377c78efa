"""Plans the host's memory, so that no plan ends in `Killed`.

Whatever crosses the link is pinned: waiting tensors, state on the host, and Mesh TF's masters. The pinned allocator
grows by doubling and never shrinks. A checkpoint is one more copy of the variables, while it is written or read.
Each process has a pool of its own, and the ranks or tasks on one machine share its RAM equally.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tensorflow.compat.v1 as tf

from mtflms.devices import ranks, tasks
from mtflms.devices.cards import Card, Session
from mtflms.doctor import host
from mtflms.errors import DoesNotFitError
from mtflms.findings import gin_flag
from mtflms.graph.step import Step
from mtflms.units import MIB, format_size, size_to_paste

_USABLE_SHARE = 0.85  # The rest is for the session's own graphs and the input pipeline.
_MACHINE = Path("/proc/sys/kernel/random/boot_id")
_FIRST_REGION_BYTES = 2 * MIB
_PINNED_LIMIT = "TF_GPU_HOST_MEM_LIMIT_IN_MB"


@functools.cache
def _free_ram(target: str, config: bytes, task: str) -> tuple[str, int]:
    """Names the machine of a task, or with no `target` this one, and returns the bytes that are free there.

    Read once: later, the pinned pool of an earlier plan would look taken, though the next plan reuses it.
    """
    if not target:
        return "", host.available_ram_bytes()
    with tasks.kernel_files(target, tf.ConfigProto.FromString(config), task) as read:
        return read(_MACHINE), host.memory(read=read).available_bytes


def _automatic_budgets(used_tasks: Sequence[str], session: Session | None) -> dict[str, int]:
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
        cls, step: Step, cards: Sequence[Card], used: Sequence[int], given: int | None, session: Session | None
    ) -> Hosts:
        """`given` is the user's budget for each process."""
        task_of = {card: tasks.task_of(cards[card].name) for card in used}
        used_tasks = sorted(set(task_of.values()))
        budgets = dict.fromkeys(used_tasks, given) if given else _automatic_budgets(used_tasks, session)
        on_host, in_all = Counter[str](), Counter[str]()
        for variable in step.source.get_collection(tf.GraphKeys.GLOBAL_VARIABLES):
            if variable.dtype.base_dtype.is_floating and (node := step.variables.get(variable.name.partition(":")[0])):
                task = tasks.task_of(node.device) or tasks.task_of(cards[0].name)
                size_bytes = (variable.shape.num_elements() or 0) * variable.dtype.base_dtype.size
                in_all[task] += size_bytes
                on_host[task] += size_bytes * ("CPU" in node.device)
        names = {task: f" in {task}" if session and session[0] else "" for task in used_tasks}
        return cls(task_of, {t: HostMemory(budgets[t], not given, on_host[t], in_all[t], names[t]) for t in used_tasks})

    @property
    def budget_bytes(self) -> int:
        """The least that any of the processes has."""
        return min(own.budget_bytes for own in self.memory.values())

    def room_bytes(self, card: int) -> float:
        """The most that one card's plan may keep on its host."""
        task = self.task_of[card]
        return self.memory[task].room_bytes / list(self.task_of.values()).count(task)

    def require(self, planned_bytes: Mapping[int, int]) -> None:
        """Takes what each card's plan keeps on the host. Raises DoesNotFitError."""
        for task, own in self.memory.items():
            own.require(sum(size for card, size in planned_bytes.items() if self.task_of[card] == task))


@dataclass(frozen=True)
class HostMemory:
    """One process's. `variable_bytes` are the variables that the model itself keeps on the host."""

    budget_bytes: int
    is_automatic: bool
    variable_bytes: int
    checkpoint_bytes: int
    where: str = ""

    def needed_bytes(self, planned_bytes: int) -> int:
        """All that the host must have, if a plan keeps `planned_bytes` there."""
        regions = math.ceil(math.log2((self.variable_bytes + planned_bytes) / _FIRST_REGION_BYTES + 1))
        return _FIRST_REGION_BYTES * (2**regions - 1) + self.checkpoint_bytes

    @property
    def room_bytes(self) -> int:
        """The most that a plan may keep on the host."""
        regions = int(math.log2(max(0, self.budget_bytes - self.checkpoint_bytes) / _FIRST_REGION_BYTES + 1))
        pinned_bytes = min(_FIRST_REGION_BYTES * (2**regions - 1), (ranks.setting(_PINNED_LIMIT) or 1 << 17) * MIB)
        return max(0, pinned_bytes - self.variable_bytes)

    def require(self, planned_bytes: int) -> None:
        if planned_bytes <= self.room_bytes:
            return
        needed = self.needed_bytes(planned_bytes)
        own = f" and the model's own {format_size(self.variable_bytes)} of host variables" * bool(self.variable_bytes)
        parts = (
            f"It puts {format_size(planned_bytes)}{own} in a pinned pool that grows by doubling, "
            f"and a checkpoint takes {format_size(self.checkpoint_bytes)}"
        )
        fix = gin_flag("SwapConfig.host_budget", size_to_paste(needed))
        if needed <= self.budget_bytes:
            fix = f"Raise the limit on pinned memory: export {_PINNED_LIMIT}={needed // MIB + 1}"
        elif self.is_automatic:
            fix = f"Free that much RAM, or use a larger card or a smaller microbatch. If it is there after all: {fix}"
        else:
            fix = f"Use a larger card or a smaller microbatch, or allow more: {fix}"
        raise DoesNotFitError(
            f"The plan needs {format_size(needed)} of host memory{self.where}, "
            f"and has {format_size(self.budget_bytes)}. {parts}.",
            fix,
            code="host_does_not_fit",
        )
