"""Laying buffers out in one allocation."""

from __future__ import annotations

import bisect
import math
import sys
from collections.abc import Container, Iterable, Sequence

import numpy as np

from symfx.graph import Constant, Variable

from .inlining import footprint
from .kernel import Kernel

ALIGNMENT = 128


def nbytes(x: Variable) -> int:
    return int(math.prod(footprint(x))) * np.dtype(x.dtype).itemsize


def padded(count: int, multiple: int = ALIGNMENT) -> int:
    return count + -count % multiple


class MemoryLayout:
    """Offsets in an allocation of `size` bytes."""

    def __init__(self) -> None:
        self.offsets: dict[Variable, int] = {}
        self.size = 0

    def append(self, buffers: Iterable[Variable], alignment: int = ALIGNMENT) -> range:
        """Give each buffer a place of its own, and return the bytes that they span."""
        start = self.size
        for x in buffers:
            self.offsets[x] = self.size
            self.size += padded(nbytes(x), alignment)
        span, self.size = range(start, self.size), padded(self.size)
        return span

    def share(self, steps: Sequence[Sequence[Kernel]], elsewhere: Container[Variable]) -> None:
        """Place the remaining buffers. Those that no step needs at once may overlap."""
        used = [[x for kernel in step for x in kernel.buffers] for step in steps]
        last = {x: number for number, buffers in enumerate(used) for x in buffers}
        gaps = [(self.size, sys.maxsize)]  # in order, and none touches the next
        dying: list[list[tuple[int, int]]] = [[] for _ in steps]
        for buffers, dead in zip(used, dying, strict=True):
            for x in buffers:
                if x not in self.offsets and x not in elsewhere:
                    start, stop = span = _take(gaps, padded(nbytes(x)))
                    self.offsets[x], self.size = start, max(self.size, stop)
                    dying[last[x]].append(span)
            for span in dead:
                _give_back(gaps, *span)


def _take(gaps: list[tuple[int, int]], size: int) -> tuple[int, int]:
    """From the first gap that is large enough."""
    i, (low, high) = next((i, gap) for i, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
    gaps[i : i + 1] = [(low + size, high)] * (low + size < high)
    return low, low + size


def _give_back(gaps: list[tuple[int, int]], low: int, high: int) -> None:
    if low < high:
        first = stop = bisect.bisect(gaps, (low, low))
        if first and gaps[first - 1][1] == low:
            first, low = first - 1, gaps[first - 1][0]
        if gaps[stop][0] == high:
            stop, high = stop + 1, gaps[stop][1]
        gaps[first:stop] = [(low, high)]


def constants_of(kernels: Iterable[Kernel]) -> list[Constant]:
    return list({x: None for kernel in kernels for x in kernel.buffers if isinstance(x, Constant)})
