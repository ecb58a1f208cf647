"""What the CPU's templates share. A kernel's function does the units in `range(start, stop)`.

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
    """Writes one kernel as a Numba function of raw pointers."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._workspace_bytes = 0

    def workspace(self, name: str, dtype: str, count: int) -> None:
        """Declare an array that each thread has its own copy of."""
        self.argument(name, self._workspace_bytes, dtype)
        self._workspace_bytes += padded(count * np.dtype(dtype).itemsize)

    @contextmanager
    def innermost_loop(
        self, name: str, count: str, axis: Scalar, first: str, values: Sequence[Scalar], block: int
    ) -> Iterator[None]:
        """Open a loop of `name` over `range(count)`, in which `axis` is `first + name`.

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
        if _has_whole_runs(extent(axis), run, block):
            self.line("offset = 0")
            steps = length
        else:
            self.line(f"offset = remainder({first}, {length})")
            steps = f"larger(-low, 0), smaller({length}, {count} - low)"
        with self.block(f"for run in range(quotient(offset + {count} + {length} - 1, {length})):"):
            self.line(f"low = run * {length} - offset")
            for quotient in quotients:
                self.bind(quotient, f"quotient({first} + low, {self.number(quotient.divisor)})")
            with self.block(f"for step in range({steps}):"):
                self.line(f"{name} = low + step")
                self.bind(axis, f"{first} + {name}")
                yield

    def finish(self, units: int) -> KernelSource:
        """Add the thread's parts of the side reductions to their buffers, and return the source."""
        for reduction, total in self.side_totals:
            atomic = "atomic_add" if reduction.is_count else "atomic_max"
            self.line(f"{atomic}({self.buffer(reduction.buffer, reduction.total_dtype)}, {total})")
        self.scopes[0].lines.insert(0, "begin()")
        return self.source(units, self._workspace_bytes)


def _has_whole_runs(length: int, run: int, block: int) -> bool:
    """Whether cutting an axis into blocks cuts no run, in this call and in any later one."""
    if any(which_dynamic([length, run])):
        return False
    return length % run == 0 and (block % run == 0 or block >= length)


def pieces(total: int, most: int, others: int, threads: int, multiple: int) -> tuple[int, int]:
    """Cut `total` into pieces of at most about `most`, and return their count and their length.

    Each piece makes `others` units of work, which are to divide evenly among the threads. The
    length is a multiple of `multiple`.
    """
    step = threads // math.gcd(threads, others)
    count = padded(ceil_div(total, most), step)
    length = padded(ceil_div(total, count), multiple)
    return ceil_div(total, length), length
