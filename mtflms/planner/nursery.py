"""Keeps small buffers from splitting the free memory that large ones need.

Note [Nursery]: the allocator gives each request the smallest hole that holds it, so one long-lived scalar can cut the
only large hole in two. Small buffers are too many to follow one by one. So a step begins by taking a row of small
blocks and freeing every other one. The holes that are left, its slots, are the best fit for every small buffer, and too
small for any other.

Among the large buffers no hole is smaller than a slot, since the allocator splits off nothing that small.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from mtflms.planner.program import ALIGNMENT

UNSPLIT_SHARE = 1e-4  # Of a card that mtflms opens: what is left of a hole must be this large to become one itself.

_MOST_BYTES = 64 << 10  # Below this, a copy's fixed cost outweighs the room that it makes.
_CRUMBS_BYTES = 8 << 10
_SPARE_SLOTS, _SLOT_FILL = 4, 0.7  # For kernels' small temporaries and for summaries; and sizes that pack badly.


class Nursery(NamedTuple):
    """There is a block of the same size on either side of each slot."""

    slots: int = 0
    slot_bytes: int = 0

    @classmethod
    def holding(cls, small_bytes: int, largest_bytes: int, card_bytes: int, limit_bytes: int) -> Nursery:
        """A slot may join with a crumb of a hole beside it, so it is kept well below the limit for small buffers."""
        is_lowered = limit_bytes < small_limit(card_bytes)
        usual_bytes = _floored(limit_bytes // 2) if is_lowered else small_limit(card_bytes // 2)
        slot_bytes = max(largest_bytes, min(usual_bytes, _MOST_BYTES - _CRUMBS_BYTES))
        return cls(math.ceil(small_bytes / slot_bytes / _SLOT_FILL) + _SPARE_SLOTS, slot_bytes)

    @property
    def bytes(self) -> int:
        return (2 * self.slots + 1) * self.slot_bytes


def small_limit(card_bytes: int) -> int:
    """Up to this size a buffer counts as small."""
    return _floored(min(int(UNSPLIT_SHARE * card_bytes), _MOST_BYTES - 1))


def _floored(size_bytes: int) -> int:
    return max(1, size_bytes // ALIGNMENT) * ALIGNMENT
