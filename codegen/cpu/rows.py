"""Several reductions over one row, and what lies between them, as one kernel.

A softmax or a layer norm then goes through memory once. What only it reads stays in the workspace.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from symfx.graph import Variable
from symfx.ir.index import RECURRENCE, Fold, Load, extent, trip_count
from symfx.ir.scalar import Scalar, find
from symfx.util.traced import always, always_equal, is_multiple

from ..chains import is_local, passed_along
from ..emitter import ZERO, KernelSource
from ..inlining import size
from ..kernel import Kernel, reads_across
from ..syntax import Expr
from .emitter import START, STOP, CpuEmitter

LONGEST = 8
"""The most kernels in a chain."""


def chains_of(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Cut kernels that run in this order into chains. Most are one kernel long."""
    chains: list[list[Kernel]] = []
    for kernel in kernels:
        if chains and _continues(chains[-1], kernel):
            chains[-1].append(kernel)
        else:
            chains.append([kernel])
    return chains


def _reduces_rows(kernel: Kernel) -> bool:
    fold = kernel.main_reduction
    return isinstance(fold, Fold) and fold.kind != RECURRENCE and not reads_across(kernel)


def _continues(chain: list[Kernel], kernel: Kernel) -> bool:
    """Whether a kernel reads what a chain makes of each row, and nothing of other rows."""
    first = chain[0]
    if len(chain) == LONGEST or not first.axes or not _reduces_rows(first):
        return False
    if kernel.serial or kernel.call or kernel.gate is not first.gate:
        return False
    rows = first.size
    if kernel.main_reduction is None:
        fits = _split(kernel, rows) is not None and not find(Fold, kernel.values)
    else:
        fits = _reduces_rows(kernel) and always_equal(kernel.size, rows)
    stored = {store.buffer for earlier in chain for store in earlier.stores}
    if not fits or stored.isdisjoint(load.buffer for load in find(Load, kernel.values)):
        return False
    passed = passed_along([*chain, kernel])
    return passed is not None and all(is_local(each, passed, rows) for each in (*chain, kernel))


def _split(kernel: Kernel, rows: int) -> tuple[list[Scalar], int] | None:
    """The leading axes that count rows, and into how many more rows the next axis divides."""
    for count in range(len(kernel.axes), -1, -1):
        leading = kernel.axes[:count]
        if always(is_multiple, rows, trip_count(leading)):
            more = rows // trip_count(leading)
            if always_equal(more, 1):
                return leading, 1
            is_last = count == len(kernel.axes) - 1
            if is_last and always(is_multiple, extent(kernel.axes[-1]), more):
                return leading, more
    return None


def emit_chain(chain: Sequence[Kernel], private: Container[Variable]) -> KernelSource:
    """Write a chain, with a unit for each row. Nothing else uses the `private` buffers."""
    code = CpuEmitter(*chain)
    rows = chain[0].size
    with code.loop("row", STOP, START) as row:
        for x in dict.fromkeys(store.buffer for kernel in chain for store in kernel.stores):
            if x in private:
                code.keep_in_workspace(x, size(x) // rows, row)
        for kernel in chain:
            code.kernel = kernel
            with code.nested(None):
                _emit_row(code, rows, row)
    source = code.finish(rows)
    labels = (str(node.op) for kernel in chain for node in kernel.nodes)
    source.label = ", ".join(dict.fromkeys(labels))
    return source


def _emit_row(code: CpuEmitter, rows: int, row: Expr) -> None:
    """Write what the current kernel does in one row."""
    kernel = code.kernel
    split = _split(kernel, rows)
    assert split is not None
    leading, more = split
    code.bind_flat(leading, row // code.number(more))
    if len(leading) == len(kernel.axes):
        if isinstance(fold := kernel.main_reduction, Fold):
            code.bind(fold, code.fold(fold))
        code.emit_epilogue()
        return
    *middle, last = kernel.axes[len(leading) :]
    length = code.number(extent(last) // more)
    first = ZERO if always_equal(more, 1) else row % code.number(more) * length
    with code.loops(middle), code.along("j", (ZERO, length), last, kernel.values) as j:
        code.bind(last, first + j)
        code.emit_epilogue()
