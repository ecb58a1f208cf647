"""How much a kernel does, and how long a function has spent without one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symfx.graph import Variable
from symfx.ir.index import Affine, Bounded, Fold, Load, LoopIndex, Matmul, extent
from symfx.ir.scalar import Argument, Bitcast, Const, Scalar, find, walk
from symfx.util.dtypes import FLOATS

from .kernel import Kernel
from .memory import nbytes

FREE = (Const, Argument, Affine, LoopIndex, Bounded, Bitcast, Load, Fold, Matmul)


class Work(NamedTuple):
    label: str
    shape: str
    bytes: int  # read, plus those written
    operations: int  # a product's multiply-adds; otherwise, scalar operations in the innermost loop
    kind: str | None  # of a product's operands: "codes" or their dtype


def _touched(accesses: Sequence[tuple[Variable, Scalar]]) -> int:
    """In bytes. A kernel may read only a part of a buffer, as in one step of a loop."""
    counts: Counter[Variable] = Counter()
    for x, address in accesses:
        counts[x] += math.prod(extent(loop) for loop in address.free if isinstance(loop, LoopIndex))
    return sum(min(nbytes(x), n * np.dtype(x.dtype).itemsize) for x, n in counts.items())


def work_of(kernel: Kernel) -> Work:
    loads = [(load.buffer, load.address) for load in find(Load, kernel.values)]
    moved = _touched(loads) + _touched([store[:2] for store in kernel.stores])
    terms, kind = math.prod(map(extent, kernel.inner_loops)), None
    if isinstance(kernel.main_reduction, Matmul):
        dtype = kernel.main_reduction.lhs.dtype
        operations, kind = 1, dtype if dtype in FLOATS else "codes"
    else:
        inner = {*kernel.inner_loops} or {*kernel.axes[-1:]}
        operations = sum(
            not isinstance(v, FREE) and bool(v.free & inner) for v in walk(kernel.values)
        )
        operations += len(kernel.side_reductions) if kernel.main_reduction is None else 1
    shape = "x".join(str(int(extent(axis))) for axis in kernel.axes) or "1"
    shape += f" of {int(terms)}" * (terms > 1)
    shape += f", {kernel.repeats} times" * (kernel.repeats > 1)
    total = int(kernel.size * terms * max(1, operations)) * kernel.repeats
    return Work(kernel.label, shape, int(moved) * kernel.repeats, total, kind)


class Stopwatch:
    """How long a lazy function has run without being compiled. Its plans share kernels, and this."""

    seconds = 0.0
