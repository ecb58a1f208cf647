"""Memory planning: laying buffers out in one allocation."""

from __future__ import annotations

import bisect
import math
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from symfx.graph import Constant, Variable

from .inlining import footprint
from .kernel import Kernel

ALIGNMENT = 128


def nbytes(x: Variable) -> int:
    """The size of a tensor's buffer in bytes."""
    return math.prod(footprint(x)) * np.dtype(x.dtype).itemsize


def padded(count: int, multiple: int = ALIGNMENT) -> int:
    """Round up to a multiple."""
    return count + -count % multiple


def constants_of(kernels: Iterable[Kernel]) -> list[Constant]:
    """The constants that kernels load from memory, each once."""
    buffers = dict.fromkeys(x for kernel in kernels for x in kernel.buffers)
    return [x for x in buffers if isinstance(x, Constant)]


class UsesBuffers(Protocol):
    """A kernel, or a launch of several."""

    @property
    def buffers(self) -> list[Variable]: ...


class _Span(NamedTuple):
    start: int
    stop: int


class MemoryLayout:
    """The offsets of buffers in an allocation of `size` bytes. `size_of` gives each one's bytes."""

    def __init__(self, size_of: Callable[[Variable], int] = nbytes) -> None:
        self._size_of = size_of
        self.offsets: dict[Variable, int] = {}
        self.size = 0

    def append(self, buffers: Iterable[Variable], alignment: int = ALIGNMENT) -> range:
        """Give each buffer a place of its own, and return the bytes that they span."""
        start = self.size
        for x in buffers:
            self.offsets[x] = self.size
            self.size += padded(self._size_of(x), alignment)
        span = range(start, self.size)
        self.size = padded(self.size)
        return span

    def share(self, steps: Sequence[Sequence[UsesBuffers]], elsewhere: Container[Variable]) -> None:
        """Place the remaining buffers of kernels that run in steps, apart from those `elsewhere`.

        A buffer lives from the first step that uses it to the last. Two may overlap in memory if
        their lives do not.
        """
        used = [[x for kernel in step for x in kernel.buffers] for step in steps]
        last_use = {x: number for number, buffers in enumerate(used) for x in buffers}
        gaps = [_Span(self.size, sys.maxsize)]  # They are in order, and none touches the next.
        freed_after: list[list[_Span]] = [[] for _ in steps]
        for number, buffers in enumerate(used):
            for x in buffers:
                if x not in self.offsets and x not in elsewhere:
                    span = _take(gaps, padded(self._size_of(x)))
                    self.offsets[x] = span.start
                    self.size = max(self.size, span.stop)
                    freed_after[last_use[x]].append(span)
            for span in freed_after[number]:
                _give_back(gaps, span)


def _take(gaps: list[_Span], size: int) -> _Span:
    """Allocate from the first gap that is large enough."""
    i = next(i for i, gap in enumerate(gaps) if gap.stop - gap.start >= size)
    taken = _Span(gaps[i].start, gaps[i].start + size)
    if taken == gaps[i]:
        del gaps[i]
    else:
        gaps[i] = _Span(taken.stop, gaps[i].stop)
    return taken


def _give_back(gaps: list[_Span], span: _Span) -> None:
    """Make a span a gap again, merged with the gaps that it touches."""
    start, stop = span
    if start == stop:
        return
    i = bisect.bisect(gaps, span)
    if gaps[i].start == stop:
        stop = gaps.pop(i).stop
    if i > 0 and gaps[i - 1].stop == start:
        i -= 1
        start = gaps.pop(i).start
    gaps.insert(i, _Span(start, stop))
