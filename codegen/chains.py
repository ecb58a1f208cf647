"""Which kernels may run part by part, one after the other, as those of a softmax do along its rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from symfx.graph import Variable
from symfx.ir.index import Index, Load, extent, ravel
from symfx.util.traced import always, is_multiple

from .inlining import footprint
from .kernel import Kernel, Store


def passed_along(kernels: Sequence[Kernel]) -> set[Variable] | None:
    """The buffers that one of some kernels stores and another uses.

    It is None if one needs a side reduction of another, which is complete only after all parts.
    """
    users: Counter[Variable] = Counter()
    for kernel in kernels:
        users.update({access.buffer for access in _accesses(kernel)})
    totals = {reduction.buffer for kernel in kernels for reduction in kernel.side_reductions}
    if totals.intersection([*users, *(kernel.gate for kernel in kernels)]):
        return None
    return {x.buffer for kernel in kernels for x in kernel.stores if users[x.buffer] > 1}


def _accesses(kernel: Kernel) -> list[Load | Store]:
    return [*kernel.stores, *kernel.loads]


def is_local(kernel: Kernel, passed: set[Variable], parts: int, by_columns: bool = False) -> bool:
    """Whether each iteration touches only its own part of the buffers that pass along a chain.

    A part is a run of iterations, or of elements; or `by_columns`, every `parts`-th one.
    """

    def part_of(index: Index, size: int) -> Index | None:
        if not always(is_multiple, size, parts):
            return None
        return index % parts if by_columns else index // (size // parts)

    position = [Index(0, {axis: 1}) for axis in kernel.axes]
    own = part_of(ravel(position, [extent(axis) for axis in kernel.axes]), kernel.size)
    if own is None:
        return False
    for access in _accesses(kernel):
        if access.buffer in passed:
            part = part_of(Index.of(access.address), math.prod(footprint(access.buffer)))
            if part is None or not part.same(own):
                return False
    return True
