"""A model of TensorFlow's best-fit allocator, which serves both a card and the host's pinned memory."""

from __future__ import annotations

import bisect

STOCK_UNSPLIT_BYTES = 128 << 20
FIRST_REGION_BYTES = 2 << 20  # Of an allocator that grows.

Block = tuple[int, int]


class Arena:
    """A request gets the whole of its hole if the rest is less than the request itself, and than `unsplit_bytes`.

    Attributes:
        leeway_bytes: If the last region were larger by less than this, each request so far would be where it is.
    """

    def __init__(self, unsplit_bytes: int = STOCK_UNSPLIT_BYTES) -> None:
        self._unsplit_bytes = unsplit_bytes
        self._holes: list[tuple[int, int]] = []  # By size and then by address, the order in which they are tried.
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._end = 0
        self.leeway_bytes = 1 << 60

    def extend(self, size_bytes: int) -> Arena:
        """Adds a region. No block spans two."""
        self._add(self._end, self._end + size_bytes)
        self._end += size_bytes + 1
        return self

    def take(self, size_bytes: int) -> Block | None:
        at = bisect.bisect_left(self._holes, (size_bytes, 0))
        if at == len(self._holes):
            return None
        hole_bytes, start = self._holes.pop(at)
        self._note_leeway(size_bytes, hole_bytes, start, at)
        del self._size_at[start], self._start_of[start + hole_bytes]
        if hole_bytes - size_bytes < min(size_bytes, self._unsplit_bytes):
            size_bytes = hole_bytes
        if hole_bytes > size_bytes:
            self._add(start + size_bytes, start + hole_bytes)
        return start, start + size_bytes

    def _note_leeway(self, size_bytes: int, hole_bytes: int, start: int, at: int) -> None:
        end = self._end - 1
        if start + hole_bytes == end:  # The last hole would no longer be the best fit, or would be split.
            if at < len(self._holes):
                self.leeway_bytes = min(self.leeway_bytes, self._holes[at][0] - hole_bytes)
            if (unsplit := min(size_bytes, self._unsplit_bytes) - (hole_bytes - size_bytes)) > 0:
                self.leeway_bytes = min(self.leeway_bytes, unsplit)
        elif (last_bytes := end - self._start_of.get(end, end)) < size_bytes < hole_bytes:  # It would be large enough.
            self.leeway_bytes = min(self.leeway_bytes, size_bytes - last_bytes)

    def holes(self) -> list[int]:
        return [size for size, _ in self._holes]

    def give(self, block: Block | None) -> None:
        if block is None:
            return
        start, end = block
        if start in self._start_of:
            start = self._remove(self._start_of[start])[0]
        if end in self._size_at:
            end = self._remove(end)[1]
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._holes, (end - start, start))
        self._size_at[start], self._start_of[end] = end - start, start

    def _remove(self, start: int) -> Block:
        size_bytes = self._size_at.pop(start)
        del self._start_of[start + size_bytes], self._holes[bisect.bisect_left(self._holes, (size_bytes, start))]
        return start, start + size_bytes
