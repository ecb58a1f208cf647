"""Laying buffers out in one allocation."""

from __future__ import annotations

import math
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


class Layout:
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
        base, live = self.size, list[tuple[int, int, Variable]]()
        for number, buffers in enumerate(used):
            live = [entry for entry in live if last[entry[2]] >= number]
            for x in buffers:
                if x not in self.offsets and x not in elsewhere:
                    start = base
                    for low, high, _ in live:  # the first gap that is large enough
                        if low - start >= nbytes(x):
                            break
                        start = max(start, high)
                    self.offsets[x] = start
                    live.append((start, start + padded(nbytes(x)), x))
                    live.sort(key=lambda entry: entry[0])
                    self.size = max(self.size, start + padded(nbytes(x)))


def constants_of(kernels: Iterable[Kernel]) -> list[Constant]:
    return list({x: None for kernel in kernels for x in kernel.buffers if isinstance(x, Constant)})
