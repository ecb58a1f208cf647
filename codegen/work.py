"""How much a kernel does, and how long a function has spent without one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symfx.graph import Variable
from symfx.ir.index import Affine, Bounded, Fold, Load, LoopIndex, Matmul, extent, trip_count
from symfx.ir.scalar import Argument, Bitcast, Const, walk

from .kernel import Kernel, Store
from .memory import nbytes

NOT_COUNTED = (Const, Argument, Affine, LoopIndex, Bounded, Bitcast, Load, Fold, Matmul)
"""The kinds of expression that do not count as an operation."""


class Work(NamedTuple):
    """An estimate of what a kernel does in one call of its function."""

    label: str
    shape: str
    """The kernel's loops, in words."""
    bytes: int
    """The bytes that it reads, plus those that it writes."""
    operations: int
    """A product's multiply-adds; otherwise, the scalar operations of the innermost loop."""
    kind: str | None
    """What a product's operands are: "int8", wider "codes", or their float; else None."""


class KernelRecord(NamedTuple):
    """What one kernel would do in a call. The counts of a loop's kernel cover all its steps."""

    label: str
    """The names of its ops."""
    bytes: int
    """The bytes that it reads, plus those that it writes."""
    operations: int
    """A product's multiply-adds; otherwise, the scalar operations of the innermost loop."""
    instruction: str | None
    """The type as which a product multiplies its operands, such as "bfloat16"; otherwise None."""
    blocks: int | None
    """The blocks of threads that it has on CUDA. It is None on the CPU, and if a library decides."""


def record_of(kernel: Kernel, blocks: int | None = None) -> KernelRecord:
    """Describe a kernel to its user."""
    work = work_of(kernel)
    return KernelRecord(work.label, work.bytes, work.operations, kernel.instruction, blocks)


def work_of(kernel: Kernel) -> Work:
    """Estimate the memory traffic and the arithmetic of a kernel."""
    moved = bytes_moved(kernel)
    terms = trip_count(kernel.inner_loops)

    shape = "x".join(str(int(extent(axis))) for axis in kernel.axes) or "1"
    if terms > 1:
        shape += f" of {int(terms)}"
    if kernel.repeats > 1:
        shape += f", {kernel.repeats} times"

    kind = None
    if isinstance(kernel.main_reduction, Matmul):
        name = kernel.main_reduction.instruction
        kind = name if name in ("float32", "float64", "bfloat16", "int8") else "codes"
    operations = int(operations_of(kernel) * kernel.repeats)
    return Work(kernel.label, shape, int(moved * kernel.repeats), operations, kind)


def operations_of(kernel: Kernel) -> int:
    """A product's multiply-adds in one run; otherwise, the scalar operations of the innermost loop."""
    return kernel.size * trip_count(kernel.inner_loops) * _operations_per_term(kernel)


def bytes_moved(kernel: Kernel) -> int:
    """The bytes that one run reads, plus those that it writes."""
    return _bytes_touched(kernel.loads) + _bytes_touched(kernel.stores)


def _bytes_touched(accesses: Sequence[Load | Store]) -> int:
    """Count the bytes that loads or stores reach. In a loop's step, that may be part of a buffer."""
    counts: Counter[Variable] = Counter()
    for access in accesses:
        loops = [loop for loop in access.address.free if isinstance(loop, LoopIndex)]
        counts[access.buffer] += trip_count(loops)
    return sum(min(nbytes(x), n * np.dtype(x.dtype).itemsize) for x, n in counts.items())


def _operations_per_term(kernel: Kernel) -> int:
    """Count the operations in one iteration of the innermost loop, which is at least one."""
    if kernel.is_matmul:
        return 1
    innermost = set(kernel.inner_loops or kernel.axes[-1:])
    count = len(kernel.side_reductions) if kernel.main_reduction is None else 1
    for value in walk(kernel.values):
        if value.free & innermost and not isinstance(value, NOT_COUNTED):
            count += 1
    return max(1, count)


class Stopwatch:
    """How long a lazy function has run without being compiled.

    Its plans share their kernels, so they share one stopwatch too.
    """

    seconds = 0.0
