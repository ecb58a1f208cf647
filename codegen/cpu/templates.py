"""The CPU's templates: the loops around a kernel's scalar code."""

from __future__ import annotations

from symfx.ir.extent import ceil_div, is_dynamic
from symfx.ir.index import RECURRENCE, Fold, Load, Matmul, extent, neutral, trip_count
from symfx.ir.scalar import Scalar, find
from symfx.util.dtypes import in_memory

from ..emitter import ZERO, KernelSource, Span, from_memory
from ..kernel import Kernel, reads_across, stride
from ..syntax import Assign, Expr, Name, Parameter, VectorFor, Verbatim, parts_of, smaller
from .emitter import START, STOP, CpuEmitter, pieces
from .matmul import CpuMatmul
from .recurrences import emit_tiles
from .vectors import rows_in_a_vector

LINE = 2048
"""How many results of a reduction are held at a time."""
GRAIN = 32
"""Threads divide a last axis at multiples of this, which fill the widest vectors."""
ROWS_AT_ONCE = 16
"""How many terms a reduction over rows takes, while some totals are in registers."""

# A transposing kernel goes in strips if it has `LARGE` iterations, and its loads are `FAR` elements
# apart. A strip has `STRIP` elements.
LARGE = 2**16
FAR = 64
STRIP = 16


def emit_kernel(kernel: Kernel, threads: int) -> KernelSource:
    """Write a kernel by the template that suits it, with units of work for so many threads."""
    if kernel.call:
        parameters = [Parameter(f"x{i}", "uint8", x) for i, x in enumerate(kernel.call.buffers)]
        body = Verbatim("pass  # the executable calls the user's kernel")
        return KernelSource(parameters, [body], units=1, scratch=0, label=kernel.label)
    code = CpuEmitter(kernel)
    main = kernel.main_reduction
    if isinstance(main, Matmul):
        return CpuMatmul(code, threads).emit()
    if main is not None and _shares_loads_between_rows(kernel, main):
        return emit_tiles(code, main, threads)
    if (fold := _fold_for_lines(code)) is not None:
        return _lines(code, fold, threads)
    if (along := _transposed_axis(kernel)) is not None:
        return _strips(code, along)
    return _one_loop(code) if len(kernel.axes) == 1 else _plain_loops(code)


def _shares_loads_between_rows(kernel: Kernel, fold: Fold) -> bool:
    """Whether a kernel is a recurrence in which, as in a product, all rows read the same elements."""
    if fold.kind != RECURRENCE or len(kernel.axes) < 2:
        return False
    *_, row, column = kernel.axes
    return any(column in x.free and row not in x.free for x in find(Load, [fold.term]))


def _fold_for_lines(code: CpuEmitter) -> Fold | None:
    """The reduction that needs loops of its own: the main one, or a short one that fills vectors."""
    kernel = code.kernel
    if not kernel.axes or kernel.serial:
        return None
    if isinstance(kernel.main_reduction, Fold):
        return kernel.main_reduction
    for fold in find(Fold, kernel.values):
        is_outermost = fold.free.issubset(kernel.axes)
        if is_outermost and kernel.axes[-1] in fold.free and code.folds_in_vectors(fold):
            return fold
    return None


def _one_loop(code: CpuEmitter) -> KernelSource:
    """Go along a kernel's only axis. A unit is `GRAIN` iterations."""
    kernel = code.kernel
    (axis,) = kernel.axes
    n = extent(axis)
    span = START * GRAIN, smaller(STOP * GRAIN, code.argument("size", n))
    multiple = GRAIN if not is_dynamic(n) and n % GRAIN == 0 else 1
    with code.loops(kernel.serial), code.along("i", span, axis, kernel.values, multiple) as i:
        code.bind(axis, i)
        code.emit_epilogue()
    return code.finish(ceil_div(n, GRAIN))


def _plain_loops(code: CpuEmitter) -> KernelSource:
    """Write the kernel's loops as they are. A unit is one iteration of its first axis."""
    kernel = code.kernel
    if not kernel.axes:
        with code.loops(kernel.serial):
            if isinstance(fold := kernel.main_reduction, Fold):
                code.bind(fold, code.fold(fold))
            code.emit_epilogue()
        return code.finish(1)

    *outer, row, column = kernel.axes
    spans: dict[Scalar, Span] = {kernel.axes[0]: (START, STOP)}
    if (rows := rows_in_a_vector(kernel)) is not None:
        i, j = Name("i", "int64"), Name("j", "int64")
        span = spans.get(row) or (ZERO, code.number(extent(row)))
        loop = VectorFor(i, *span, rows, has_rest=True, inner=(j, extent(column)))
        with code.loops([*kernel.serial, *outer], spans), code.vectors(loop):
            code.bind(row, i)
            code.bind(column, j)
            code.emit_epilogue()
    else:
        with (
            code.loops([*kernel.serial, *outer, row], spans),
            code.along("j", (ZERO, code.number(extent(column))), column, kernel.values) as j,
        ):
            code.bind(column, j)
            code.emit_epilogue()
    return code.finish(extent(kernel.axes[0]))


def _transposed_axis(kernel: Kernel) -> Scalar | None:
    """The axis along which a large kernel's loads are adjacent, if they are far apart along its last."""
    if kernel.serial or len(kernel.axes) < 2:
        return None
    *outer, last = kernel.axes
    if is_dynamic(kernel.size) or kernel.size < LARGE or extent(last) % STRIP:
        return None
    far = [load.address for load in kernel.loads if stride(load.address, last) >= FAR]
    for axis in outer:
        if far and all(stride(address, axis) == 1 for address in far):
            return axis
    return None


def _strips(code: CpuEmitter, along: Scalar) -> KernelSource:
    """Go through the last axis in strips, so that each cache line is used up while it is at hand."""
    *outer, last = code.kernel.axes
    spans: dict[Scalar, Span] = {outer[0]: (START, STOP)}
    with (
        code.loops([axis for axis in outer if axis is not along], spans),
        code.loop("strip", extent(last) // STRIP) as strip,
        code.loops([along], spans),
        code.along("j", (ZERO, code.number(STRIP)), last, code.kernel.values) as j,
    ):
        code.bind(last, strip * STRIP + j)
        code.emit_epilogue()
    return code.finish(extent(outer[0]))


def _lines(code: CpuEmitter, fold: Fold, threads: int) -> KernelSource:
    """Reduce a line of results into the workspace, and then run the epilogue along it, in vectors.

    A unit is such a line.
    """
    kernel = code.kernel
    *outer, last = kernel.axes
    count = trip_count(outer)
    goes_across = fold is kernel.main_reduction and reads_across(kernel)
    grain = GRAIN if goes_across else 1
    across, length = pieces(extent(last), LINE, count, threads, grain)
    totals = code.workspace("totals", in_memory(fold.dtype), length)
    lines, most = code.argument("across", across), code.argument("length", length)

    with code.loop("unit", STOP, START) as unit:
        code.bind_flat(outer, unit // lines)
        first = code.let("first", unit % lines * most)
        width = code.let("width", smaller(most, code.number(extent(last)) - first))
        if goes_across:
            _advance_together(code, fold, totals, first, width)
        else:
            with code.loop("j", width) as j:
                code.bind(last, first + j)
                code.add(Assign(totals[j], code.fold(fold).to(totals.dtype)))
        with code.part_of_axis("j", last, first, width, kernel.values, grain, known=[fold]) as j:
            code.bind(fold, from_memory(totals[j], fold.dtype), "total")
            code.emit_epilogue()
    return code.finish(count * across)


def _advance_together(code: CpuEmitter, fold: Fold, totals: Name, first: Expr, width: Expr) -> None:
    """Reduce terms that lie in successive rows. Each total takes its own in order."""
    last = code.kernel.axes[-1]
    *outer, row = fold.loops
    rows = code.number(extent(row))
    with code.part_of_axis("j", last, first, width, [], GRAIN) as j:
        code.add(Assign(totals[j], code.value(neutral(fold.kind, fold.dtype)).to(totals.dtype)))
    with code.loops(outer, prefix="k"), code.loop("part", parts_of(rows, ROWS_AT_ONCE)) as part:
        base = code.let("base", part * ROWS_AT_ONCE)
        span = base, code.let("end", smaller(base + ROWS_AT_ONCE, rows))
        with code.part_of_axis("j", last, first, width, [fold.term], GRAIN) as j:
            total = code.declare(code.fresh("total"), from_memory(totals[j], fold.dtype))
            with code.loops([row], {row: span}, "k"):
                code.add(Assign(total, code.next_total(fold, total)))
            code.add(Assign(totals[j], total.to(totals.dtype)))
