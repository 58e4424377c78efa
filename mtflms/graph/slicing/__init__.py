"""Computes runs of ops on large tensors a slice at a time, in loops, so that those tensors never exist whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from mtflms.graph.draft import Draft, NoKernelError, Shaped
from mtflms.graph.slicing import regions
from mtflms.graph.slicing.distribution import distribute
from mtflms.graph.slicing.loop import write_loop
from mtflms.graph.slicing.transients import transients


def in_slices(shaped: Shaped, drafted: Callable[[Shaped], Draft], elements: int) -> Shaped:
    """Slices have about so many `elements`. A tensor of up to twice that stays whole."""
    draft = drafted(shaped)
    distribute(draft, transients(draft, 2 * elements))
    draft = drafted(draft.finish())
    for region in list(regions.find(draft, transients(draft, 2 * elements), elements)):
        with contextlib.suppress(NoKernelError):
            write_loop(draft, region)
    return draft.finish() if draft.has_changed else shaped
