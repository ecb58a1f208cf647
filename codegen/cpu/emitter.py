"""What the CPU's templates share. A routine does the units in `range(start, stop)`.

Threads share out results, never the terms of one, so no result depends on their number.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from symfx.ir.extent import ceil_div, which_dynamic
from symfx.ir.index import extent
from symfx.ir.scalar import Scalar

from ..emitter import Emitter, KernelSource
from ..kernel import Kernel, runs_of
from ..memory import padded


class CpuEmitter(Emitter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.scratch = 0

    def workspace(self, name: str, dtype: str, count: int) -> None:
        """Declare an array that each thread has its own copy of."""
        self.argument(name, self.scratch, dtype)
        self.scratch += padded(count * np.dtype(dtype).itemsize)

    @contextmanager
    def span(
        self, name: str, count: str, axis: Scalar, first: str, values: Sequence[Scalar], block: int
    ) -> Iterator[None]:
        """An innermost loop of `name` over `range(count)`, in which `axis` is `first + name`.

        If `values` divide the axis, it goes in runs that have one quotient each, so that they load
        adjacent elements. `first` is a multiple of `block`.
        """
        run, quotients = runs_of(axis, values)
        if not quotients:
            with self.block(f"for {name} in range({count}):"):
                self.bind(axis, f"{first} + {name}")
                yield
            return
        length = self.number(run)
        whole = extent(axis) % run == 0 and (block % run == 0 or block >= extent(axis))
        whole &= not any(which_dynamic([extent(axis), run]))
        self.line("offset = 0" if whole else f"offset = remainder({first}, {length})")
        with self.block(f"for run in range(quotient(offset + {count} + {length} - 1, {length})):"):
            self.line(f"low = run * {length} - offset")
            for quotient in quotients:
                self.bind(quotient, f"quotient({first} + low, {self.number(quotient.divisor)})")
            cut = f"larger(-low, 0), smaller({length}, {count} - low)"
            with self.block(f"for step in range({length if whole else cut}):"):
                self.line(f"{name} = low + step")
                self.bind(axis, f"{first} + {name}")
                yield

    def finish(self, units: int) -> KernelSource:
        for total, side_reduction in zip(self.totals, self.kernel.side_reductions, strict=True):
            target = self.buffer(
                side_reduction.buffer, "int64" if side_reduction.counts else "int32"
            )
            self.line(f"atomic_{'add' if side_reduction.counts else 'max'}({target}, {total})")
        self.blocks[0].lines.insert(0, "begin()")
        return self.routine(units, self.scratch)


def pieces(total: int, most: int, others: int, threads: int, multiple: int) -> tuple[int, int]:
    """Cut `total` into (count, length): at most about `most` each, and even work for the threads."""
    step = threads // math.gcd(threads, others)
    length = padded(ceil_div(total, padded(ceil_div(total, most), step)), multiple)
    return ceil_div(total, length), length
