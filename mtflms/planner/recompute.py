"""Chooses what to drop and compute again, given a price for each byte that is kept.

The step is split where the most activations wait. Each buffer that is needed after the split is either kept, at its
price, or made again, for its op's time and its op's inputs. The cheapest such choice is a minimum cut. It needs no
repeated blocks and no names.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from mtflms.planner.timeline import Step, Timeline

_SOURCE, _SINK = 0, 1
_INFINITE = 2**30 - 1
_RESOLUTION = 2**29  # scipy's flows are 32-bit integers.


class Cuts:
    """The keep-or-recompute problem of one Timeline, split after the step `split`."""

    def __init__(self, timeline: Timeline, split: int, allowed: bool = True) -> None:
        self.timeline, self.split = timeline, split
        steps, size = timeline.steps, timeline.size
        clock = timeline.clock[1:]
        self.maker = {buffer: index for index, step in enumerate(steps[: split + 1]) for buffer in step.makes}
        needed_at: dict[int, int] = {}
        for index in range(len(steps) - 1, split, -1):
            needed_at.update((buffer, index) for buffer in steps[index].reads if buffer in self.maker)
        held = {buffer for step in steps[split + 1 :] for buffer in step.holds} & self.maker.keys()
        written = {variable for step in steps[: split + 1] for variable in step.writes}

        self._step_node: dict[int, int] = {}
        self._buffer_node: dict[int, int] = {}
        fixed_edges: list[tuple[int, int]] = []
        timed_edges: list[tuple[int, float]] = []
        priced_edges: list[tuple[int, int, int, float]] = []
        wanted = dict.fromkeys(held, len(steps) - 1) | needed_at
        for index in range(split, 0, -1):
            step = steps[index]
            outputs = [buffer for buffer in step.makes if buffer in wanted]
            if not outputs:
                continue
            node = self._step_node[index] = self._new_node()
            for buffer in outputs:
                waits = (clock[wanted[buffer]] - clock[index]) / (clock[-1] or 1)
                priced_edges.append((node, self._node_of(buffer), size[buffer], waits))
            if not (allowed and step.repeatable and held.isdisjoint(step.makes) and written.isdisjoint(step.variables)):
                fixed_edges.append((_SOURCE, node))
                continue
            timed_edges.append((node, step.seconds))
            again_at = min(wanted[buffer] for buffer in outputs)
            for buffer in step.reads:
                if buffer in self.maker:
                    wanted[buffer] = needed_at.get(buffer) or min(wanted.get(buffer, again_at), again_at)
                    fixed_edges.append((self._node_of(buffer), node))
        fixed_edges += [(self._node_of(buffer), _SINK) for buffer in sorted(held.union(needed_at))]

        self._fixed = np.array(fixed_edges, dtype=np.int32).reshape(-1, 2)
        self._timed = np.array(timed_edges).reshape(-1, 2)
        self._priced = np.array(priced_edges).reshape(-1, 4)

    def _new_node(self) -> int:
        return 2 + len(self._step_node) + len(self._buffer_node)

    def _node_of(self, buffer: int) -> int:
        if buffer not in self._buffer_node:
            self._buffer_node[buffer] = self._new_node()
        return self._buffer_node[buffer]

    def price_range(self) -> tuple[float, float] | None:
        """Prices, in seconds a byte, between which the choice changes; None if there is no choice."""
        steps, size = self.timeline.steps, self.timeline.size
        ratios = [
            steps[index].seconds / sum(size[buffer] for buffer in steps[index].makes)
            for index in self._step_node
            if steps[index].repeatable
            and steps[index].seconds
            and self.timeline.movable.intersection(steps[index].makes)
        ]
        return (min(ratios), 4 * max(ratios)) if ratios and self._timed.size else None

    def solve(self, seconds_per_byte: float, patience: float = 0.0) -> tuple[frozenset[int], float]:
        """Returns the steps to repeat, and no more than the cost of that choice in seconds.

        With `patience`, a byte that waits for less of the step costs less. Identical layers then do not all change
        their minds at one price.
        """
        if not self._priced.size:
            return frozenset(), 0.0
        prices = seconds_per_byte * self._priced[:, 2] * self._priced[:, 3] ** patience
        scale = _RESOLUTION / max(prices.sum(), 1e-30)
        tails = np.concatenate([self._fixed[:, 0], np.full(len(self._timed), _SOURCE), self._priced[:, 0]])
        heads = np.concatenate([self._fixed[:, 1], self._timed[:, 0], self._priced[:, 1]])
        room = np.concatenate([np.full(len(self._fixed), _INFINITE), self._timed[:, 1] * scale, prices * scale])
        nodes = self._new_node()
        graph = sparse.csr_matrix(
            (np.minimum(room, _INFINITE).astype(np.int32), (tails.astype(np.int32), heads.astype(np.int32))),
            shape=(nodes, nodes),
        )
        flow = csgraph.maximum_flow(graph, _SOURCE, _SINK)
        residual = (graph - flow.flow).T.tocsr()
        residual.eliminate_zeros()
        sink_side = set(csgraph.breadth_first_order(residual, _SINK, return_predecessors=False).tolist())
        return frozenset(step for step, node in self._step_node.items() if node in sink_side), flow.flow_value / scale

    def repeat(self, repeated: frozenset[int]) -> Timeline:
        """Returns the Timeline with each of those steps run again, just before its output is needed."""
        steps = self.timeline.steps
        dropped = {buffer: index for index in repeated for buffer in steps[index].makes}
        readers = defaultdict(list)
        for index in sorted(repeated):
            for variable in steps[index].variables:
                readers[variable].append(index)
        result: list[Step] = list(steps[: self.split + 1])
        pending = set(repeated)
        for step in steps[self.split + 1 :]:
            stack = [dropped[buffer] for buffer in step.reads if buffer in dropped]
            for variable in step.writes:  # See Note [Updates in place].
                stack += readers[variable]
            while stack:
                index = stack[-1]
                missing = (
                    [dropped[b] for b in steps[index].reads if dropped.get(b) in pending] if index in pending else []
                )
                if missing:
                    stack += sorted(missing)
                elif stack.pop() in pending:
                    pending.remove(index)
                    result.append(steps[index].repeated())
            result.append(step)
        return dataclasses.replace(self.timeline, steps=result)
