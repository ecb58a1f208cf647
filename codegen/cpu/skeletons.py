"""The loops around a kernel's scalar code. A routine does the units in `range(start, stop)`.

Threads share out results, never the terms of one, so no result depends on their number.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from symfx.extent import ceil_div, marks
from symfx.index import extent, neutral
from symfx.scalar import Scalar

from ..kernel import Kernel, reads_across, runs_of, unit_strides
from ..memory import padded
from ..writer import Routine, Writer
from .host import Tile, tile_for

DEPTH = 256  # terms of a product in one pass
ROWS = 48  # of the left operand at a time; a multiple of every tile's
BLOCK = 64 * 1024  # elements of the right operand, and of unfinished sums, that stay in cache
LINE = 2048  # results that a reduction over rows holds at a time


class CpuWriter(Writer):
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
        whole &= not any(marks([extent(axis), run]))
        self.line("offset = 0" if whole else f"offset = remainder({first}, {length})")
        with self.block(f"for run in range(quotient(offset + {count} + {length} - 1, {length})):"):
            self.line(f"low = run * {length} - offset")
            for quotient in quotients:
                self.bind(quotient, f"quotient({first} + low, {self.number(quotient.attr[1])})")
            cut = f"larger(-low, 0), smaller({length}, {count} - low)"
            with self.block(f"for step in range({length if whole else cut}):"):
                self.line(f"{name} = low + step")
                self.bind(axis, f"{first} + {name}")
                yield

    def finish(self, units: int) -> Routine:
        for total, tally in zip(self.totals, self.kernel.tallies, strict=True):
            target = self.buffer(tally.buffer, "int64" if tally.counts else "int32")
            self.line(f"atomic_{'add' if tally.counts else 'max'}({target}, {total})")
        self.blocks[0].lines.insert(0, "begin()")
        return self.routine(units, self.scratch)


def routine_for(kernel: Kernel, threads: int) -> Routine:
    if kernel.anchor is None or (kernel.anchor.op == "fold" and not reads_across(kernel)):
        return _loops(CpuWriter(kernel))
    return (_columns if kernel.anchor.op == "fold" else _product)(CpuWriter(kernel), threads)


def tile_of(kernel: Kernel) -> Tile | None:
    if kernel.anchor is None or kernel.anchor.op != "product":
        return None
    return tile_for(np.dtype(kernel.anchor.dtype).itemsize)


def _loops(w: CpuWriter) -> Routine:
    kernel = w.kernel
    outer = kernel.axes[:1]
    with w.loops([*kernel.serial, *kernel.axes], dict.fromkeys(outer, "start, stop")):
        if kernel.anchor is not None:
            w.bind(kernel.anchor, w.fold(kernel.anchor, any_order=True))
        w.effects()
    return w.finish(math.prod(map(extent, outer)))


def _pieces(total: int, most: int, others: int, threads: int, multiple: int) -> tuple[int, int]:
    """Cut `total` into (count, length): at most about `most` each, and even work for the threads."""
    step = threads // math.gcd(threads, others)
    length = padded(ceil_div(total, padded(ceil_div(total, most), step)), multiple)
    return ceil_div(total, length), length


def _columns(w: CpuWriter, threads: int) -> Routine:
    """A reduction whose terms lie in successive rows: a line of totals advances a row at a time."""
    anchor, (*outer, last) = w.kernel.anchor, w.kernel.axes
    assert anchor is not None
    (term,), (kind, over) = anchor.args, anchor.attr
    lines = math.prod(map(extent, outer))
    across, length = _pieces(extent(last), LINE, lines, threads, 16)
    w.workspace("totals", anchor.dtype, length)
    w.argument("across", across)
    w.argument("length", length)
    with w.block("for unit in range(start, stop):"):
        w.bind_flat(outer, "quotient(unit, across)")
        w.line("first = remainder(unit, across) * length")
        w.line(f"width = smaller(length, {w.number(extent(last))} - first)")
        with w.block("for j in range(width):"):
            w.line(f"totals[j] = {w.value(neutral(kind, anchor.dtype))}")
        with w.loops(over, prefix="k"), w.block("for j in range(width):"):
            w.bind(last, "first + j")
            w.line(f"totals[j] = {w.combined(kind, 'totals[j]', term)}")
        with w.block("for j in range(width):"):
            w.bind(last, "first + j")
            w.bind(anchor, "totals[j]", "total")
            w.effects()
    return w.finish(lines * across)


def _product(w: CpuWriter, threads: int) -> Routine:
    """A unit is a block of the result. Operands are computed as they are copied to the workspace,
    and the kernel's effects run on each strip of sums while it is in cache."""
    anchor, (*stack, row, column), tile = w.kernel.anchor, w.kernel.axes, tile_of(w.kernel)
    assert anchor is not None and tile is not None
    (a, b), (_, (term,)) = anchor.args, anchor.attr
    m, n, k = extent(row), extent(column), extent(term)
    count, run = math.prod(map(extent, stack)), runs_of(term, [a])[0]
    unit = run if run <= DEPTH // 2 else 1  # short runs are not cut
    depth = padded(ceil_div(k, ceil_div(k, DEPTH // unit * unit)), unit)
    passes = ceil_div(k, depth)
    widest = min(BLOCK // depth, 1280)
    tallest = BLOCK // min(n, widest) if passes > 1 else 2**30 // widest
    if m > n:  # cut the longer side for the threads, since each block loads the shorter one again
        across, width = _pieces(n, widest, 1, 1, tile.columns)
        down, height = _pieces(m, tallest, count * across, threads, tile.rows)
    else:
        down, height = _pieces(m, tallest, 1, 1, tile.rows)
        across, width = _pieces(n, widest, count * down, threads, tile.columns)
    pitch = padded(width, 16) | 16  # an odd number of cache lines, so that a column spreads out
    by_rows = unit_strides(a, term) >= unit_strides(a, row)
    row_step, k_step = (DEPTH + 16, 1) if by_rows else (1, ROWS)

    w.workspace("left", anchor.dtype, ROWS * (DEPTH + 16))
    w.workspace("right", anchor.dtype, depth * pitch)
    w.workspace("sums", anchor.dtype, (height if passes > 1 else ROWS) * pitch)
    sizes = dict(
        down=down,
        across=across,
        block_m=height,
        block_n=width,
        block_k=depth,
        passes=passes,
        pitch=pitch,
    )
    for name, value in sizes.items():
        w.argument(name, value)
    with w.block("for unit in range(start, stop):"):
        w.bind_flat(stack, "quotient(unit, down * across)")
        w.line(
            "top = remainder(quotient(unit, across), down) * block_m",
            "first = remainder(unit, across) * block_n",
            f"height = smaller(block_m, {w.number(m)} - top)",
            f"width = smaller(block_n, {w.number(n)} - first)",
        )
        with w.block("for done in range(passes):"):
            w.line(f"depth = smaller(block_k, {w.number(k)} - done * block_k)")
            with w.block("for k in range(depth):"):
                w.bind(term, "done * block_k + k", "k")
                with w.span("j", "width", column, "first", [b], width):
                    w.line(f"right[k * pitch + j] = {w.value(b)}")
            with w.block(f"for strip in range(quotient(height + {ROWS - 1}, {ROWS})):"):
                w.line(f"rows = smaller({ROWS}, height - strip * {ROWS})")
                w.line(f"kept = select(passes > 1, strip * {ROWS}, 0)")
                down_rows = "i", "rows", row, f"top + strip * {ROWS}", [a], math.gcd(height, ROWS)
                along_terms = "k", "depth", term, "done * block_k", [a], depth
                outer, inner = (down_rows, along_terms) if by_rows else (along_terms, down_rows)
                with w.block(f"for {outer[0]} in range({outer[1]}):"):
                    w.bind(outer[2], f"{outer[3]} + {outer[0]}", outer[0])
                    with w.span(*inner):
                        w.line(f"left[i * {row_step} + k * {k_step}] = {w.value(a)}")
                w.line(
                    f"multiply(left, {row_step}, {k_step}, right, sums, kept, pitch, rows, width, depth, done == 0)"
                )
                with w.block("for i in range(select(done == passes - 1, rows, 0)):"):
                    w.bind(row, f"top + strip * {ROWS} + i")
                    with w.span("j", "width", column, "first", w.kernel.values, width):
                        w.bind(anchor, "sums[(kept + i) * pitch + j]", "total")
                        w.effects()
    return w.finish(count * down * across)
