"""The CPU's template for a product that takes its terms in order, as a narrow accumulator does.

It keeps a tile of sums in registers, like a plain product. The step of the sum is whatever the
recurrence's term computes.
"""

from __future__ import annotations

from symfx.ir.index import Fold, extent, trip_count
from symfx.ir.scalar import Operation, find
from symfx.util.dtypes import in_memory

from ..emitter import KernelSource, from_memory
from ..syntax import Assign, Expr, Name, parts_of, smaller
from .emitter import START, STOP, CpuEmitter, pieces

TALLEST = 64
WIDEST = 128
"""The most rows and columns of a block, which is a unit of work."""
GRAIN = 32
"""The columns of a block are a multiple of this, which fills the widest vectors."""
OPERATIONS = 48
"""A tile has as many rows as keep one step within so many operations,"""
MOST_ROWS = 4
"""and at most these, whose sums fill half of sixteen registers."""


def emit_tiles(code: CpuEmitter, fold: Fold, threads: int) -> KernelSource:
    """Write a recurrence whose last two axes are rows and columns."""
    kernel = code.kernel
    *stack, row, column = kernel.axes
    across, block_n = pieces(extent(column), WIDEST, 1, 1, GRAIN)
    others = trip_count(stack) * across
    down, block_m = pieces(extent(row), TALLEST, others, threads, MOST_ROWS)
    sums = code.workspace("sums", in_memory(fold.dtype), TALLEST * WIDEST)
    numbers = dict(down=down, across=across, block_m=block_m, block_n=block_n)
    blocks_down, blocks_across, tallest, widest = map(code.argument, numbers, numbers.values())

    with code.loop("unit", STOP, START) as unit:
        code.bind_flat(stack, unit // (blocks_down * blocks_across))
        top = code.let("top", unit % blocks_down * tallest)
        first = code.let("first", unit // blocks_down % blocks_across * widest)
        height = code.let("height", smaller(tallest, code.number(extent(row)) - top))
        width = code.let("width", smaller(widest, code.number(extent(column)) - first))
        with code.part_of_axis("j", column, first, width, [fold.term], GRAIN) as j:
            _column_of_tiles(code, fold, sums, top, height, j)
        with code.loop("i", height) as i:
            code.bind(row, top + i)
            with code.part_of_axis("j", column, first, width, kernel.values, GRAIN) as j:
                code.bind(fold, from_memory(sums[i * WIDEST + j], fold.dtype), "total")
                code.emit_epilogue()
    return code.finish(others * down)


def _column_of_tiles(
    code: CpuEmitter, fold: Fold, sums: Name, top: Expr, height: Expr, j: Expr
) -> None:
    """Fill one vector's width of `sums`. A tile that reaches beyond the last row repeats that."""
    row = code.kernel.axes[-2]
    operations = len(find(Operation, [fold.term]))
    count = max(n for n in (1, 2, MOST_ROWS) if n == 1 or n * operations <= OPERATIONS)
    with code.loop("tile", parts_of(height, count)) as tile:
        lines = [code.let(f"line{r}", smaller(tile * count + r, height - 1)) for r in range(count)]
        totals = [code.new_total(fold) for _ in lines]
        with code.loops(fold.loops, prefix="k"):
            for line, total in zip(lines, totals, strict=True):
                with code.nested(None):
                    code.bind(row, top + line)
                    code.add(Assign(total, code.next_total(fold, total)))
        for line, total in zip(lines, totals, strict=True):
            code.add(Assign(sums[line * WIDEST + j], total.to(sums.dtype)))
