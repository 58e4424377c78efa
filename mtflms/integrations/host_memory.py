"""Plans the host's memory, so that no plan ends in `Killed`.

Whatever crosses the link is pinned: waiting tensors, state on the host, and Mesh TF's masters. The pinned allocator
grows by doubling and never shrinks. A checkpoint is one more copy of the variables, while it is written or read.
"""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from mtflms.config import SwapConfig
from mtflms.core.program import HOST
from mtflms.doctor.host import available_ram_bytes
from mtflms.errors import DoesNotFitError
from mtflms.findings import gin_flag
from mtflms.graph.placer import Placer
from mtflms.units import MIB, format_size, size_to_paste

_USABLE_SHARE = 0.85  # The rest is for the session's own graphs and the input pipeline.
_LOCAL_RANKS = ("HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_WORLD_SIZE")
_FIRST_REGION_BYTES = 2 * MIB
_PINNED_LIMIT = "TF_GPU_HOST_MEM_LIMIT_IN_MB"


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() and int(text) else None


@functools.cache
def _automatic_budget_bytes() -> int:
    """Read once: later, the pinned pool of an earlier plan would look taken, though the next plan reuses it."""
    return int(_USABLE_SHARE * available_ram_bytes() / next(filter(None, map(_setting, _LOCAL_RANKS)), 1))


@dataclass(frozen=True)
class HostMemory:
    """`variable_bytes` are the variables that the model itself keeps on the host."""

    budget_bytes: int
    is_automatic: bool
    variable_bytes: int
    checkpoint_bytes: int

    @classmethod
    def of(cls, graph: Any, placer: Placer, swap: SwapConfig) -> HostMemory:
        budget_bytes = swap._host_budget_bytes() or _automatic_budget_bytes()
        sizes = [
            (placer.card.get(variable.op), (variable.shape.num_elements() or 0) * variable.dtype.base_dtype.size)
            for variable in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            if variable.dtype.base_dtype.is_floating
        ]
        on_host = sum(size for card, size in sizes if card == HOST)
        return cls(budget_bytes, swap._host_budget_bytes() is None, on_host, sum(size for _, size in sizes))

    def needed_bytes(self, planned_bytes: int) -> int:
        """All that the host must have, if a plan keeps `planned_bytes` there."""
        regions = math.ceil(math.log2((self.variable_bytes + planned_bytes) / _FIRST_REGION_BYTES + 1))
        return _FIRST_REGION_BYTES * (2**regions - 1) + self.checkpoint_bytes

    @property
    def room_bytes(self) -> int:
        """The most that a plan may keep on the host."""
        regions = int(math.log2(max(0, self.budget_bytes - self.checkpoint_bytes) / _FIRST_REGION_BYTES + 1))
        pinned_bytes = min(_FIRST_REGION_BYTES * (2**regions - 1), (_setting(_PINNED_LIMIT) or 1 << 17) * MIB)
        return max(0, pinned_bytes - self.variable_bytes)

    def require(self, planned_bytes: int) -> None:
        if planned_bytes <= self.room_bytes:
            return
        needed = self.needed_bytes(planned_bytes)
        parts = (
            f"{format_size(planned_bytes)} that waits there and {format_size(self.variable_bytes)} of variables, "
            f"both in a pinned pool that grows by doubling, and {format_size(self.checkpoint_bytes)} for a checkpoint"
        )
        fix = gin_flag("SwapConfig.host_budget", size_to_paste(needed))
        if needed <= self.budget_bytes:
            fix = f"Raise the limit on pinned memory: export {_PINNED_LIMIT}={needed // MIB + 1}"
        elif self.is_automatic:
            fix = f"Free that much RAM, or use a larger card or a smaller microbatch. If it is there after all: {fix}"
        raise DoesNotFitError(
            f"The plan needs {format_size(needed)} of host memory, and has {format_size(self.budget_bytes)}: {parts}.",
            fix,
            code="host_does_not_fit",
        )
