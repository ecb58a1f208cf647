"""The code around a kernel's scalar code. A routine does the work of one block of threads.

Shapes and the device choose each layout by rule, since a choice by timing would change sums
between runs.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from symfx.extent import Varying, ceil_div
from symfx.index import extent, neutral, variable
from symfx.scalar import Scalar

from ..kernel import Kernel, reads_across, unit_strides
from ..memory import padded
from ..writer import Routine, Writer

THREADS = 256  # in every block, so that any routines can share a launch
WARPS = THREADS // 32
SIDE = 16  # a block as a square
DEPTH = 16  # terms of a product in shared memory at a time
TYPICAL = 256  # stands for a varying extent wherever a choice would change the source


class CudaWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, calls=["mul"])
        self.shared_bytes = 0
        self.line("thread = int64(cuda.threadIdx.x)")

    def shared(self, name: str, dtype: str, count: int) -> None:
        self.line(f"{name} = shared_{dtype}({self.shared_bytes})")
        self.shared_bytes += padded(count * np.dtype(dtype).itemsize, 16)

    def finish(self, blocks: int) -> Routine:
        """Tallies go from registers to a warp, to the block, and to at most one atomic each."""
        tallies = list(enumerate(zip(self.totals, self.kernel.tallies, strict=True)))
        if tallies:
            self.shared("tallies", "int32", WARPS * len(tallies))
            self.line(*(f"{n} = warp_{'sum' if t.counts else 'max'}({n})" for _, (n, t) in tallies))
            with self.block("if remainder(thread, 32) == 0:"):
                self.line(
                    *(f"tallies[{i * WARPS} + quotient(thread, 32)] = {n}" for i, (n, _) in tallies)
                )
            self.line("cuda.syncthreads()")
        for i, (total, tally) in tallies:
            target = self.buffer(tally.buffer, "int64" if tally.counts else "int32")
            with self.block(f"if thread == {i}:"):
                with self.block(f"for warp in range(1, {WARPS}):"):
                    other = f"tallies[{i * WARPS} + warp]"
                    self.line(
                        f"{total} = int32({total} + {other})"
                        if tally.counts
                        else f"{total} = larger({total}, {other})"
                    )
                with self.block(f"if {total}:"):
                    self.line(f"atomic_{'add' if tally.counts else 'max'}({target}, {total})")
        return self.routine(blocks, self.shared_bytes)


def typical(axes: list[Scalar]) -> int:
    return math.prod(TYPICAL if isinstance(n, Varying) else n for n in map(extent, axes))


def routine_for(kernel: Kernel, multiprocessors: int) -> Routine:
    w = CudaWriter(kernel)
    if kernel.anchor is None:
        return _elementwise(w, multiprocessors)
    return _reduction(w) if kernel.anchor.op == "fold" else _product(w, multiprocessors)


def _elementwise(w: CudaWriter, multiprocessors: int) -> Routine:
    kernel = w.kernel
    items = 4 if typical(kernel.axes) >= 4 * THREADS * multiprocessors else 1
    with w.block(f"for item in range({items}):"):
        w.line(f"flat = (block * {items} + item) * {THREADS} + thread")
        with w.block(f"if flat < {w.number(kernel.size)}:"):
            w.bind_flat(kernel.axes, "flat")
            with w.loops(kernel.serial):
                w.effects()
    return w.finish(ceil_div(kernel.size, items * THREADS))


def _reduction(w: CudaWriter) -> Routine:
    """`lanes` threads share the terms of each result, then combine in a fixed tree."""
    kernel, anchor = w.kernel, w.kernel.anchor
    assert anchor is not None
    (term,), (kind, over), dtype = anchor.args, anchor.attr, anchor.dtype
    if reads_across(kernel):  # adjacent threads take adjacent results
        lanes, distance = SIDE, SIDE
        w.line(
            f"lane = quotient(thread, {SIDE})", f"flat = block * {SIDE} + remainder(thread, {SIDE})"
        )
    else:
        lanes, distance = THREADS if typical(over) > 2048 or not kernel.axes else 32, 1
        w.line(
            f"lane = remainder(thread, {lanes})",
            f"flat = block * {THREADS // lanes} + quotient(thread, {lanes})",
        )
    inside, terms = f"flat < {w.number(kernel.size)}", w.number(math.prod(map(extent, over)))
    stored = dtype.replace("bool", "uint8")
    w.shared("partial", stored, THREADS)
    w.line(f"total = {w.value(neutral(kind, dtype))}")
    with w.block(f"if {inside}:"):
        w.bind_flat(kernel.axes, "flat")
        with w.block(f"for term in range(lane, {terms}, {lanes}):"):
            w.bind_flat(over, "term")
            w.line(f"total = {w.combined(kind, 'total', term)}")
    with w.block(f"for level in range({lanes.bit_length() - 1}):"):
        w.line(f"half = {lanes // 2} >> level")
        with w.block("if (lane >= half) & (lane < 2 * half):"):
            w.line(f"partial[thread] = {stored}(total)")
        w.line("cuda.syncthreads()")
        with w.block("if lane < half:"):
            other = variable("other", dtype)
            w.bind(
                other, f"partial[thread + half * {distance}]" + " != 0" * (dtype == "bool"), "other"
            )
            w.line(f"total = {w.combined(kind, 'total', other)}")
    with w.block(f"if (lane == 0) & ({inside}):", {anchor: "total"}):
        w.bind_flat(kernel.axes, "flat")
        w.effects()
    return w.finish(ceil_div(kernel.size, THREADS // lanes))


def _product(w: CudaWriter, multiprocessors: int) -> Routine:
    """A block owns a square tile of the result, and each thread `span` by `span` sums of it."""
    anchor, (*stack, row, column) = w.kernel.anchor, w.kernel.axes
    assert anchor is not None
    (a, b), (_, (term,)), dtype = anchor.args, anchor.attr, anchor.dtype
    m, n, k = (w.number(extent(axis)) for axis in (row, column, term))

    def blocks(span: int) -> int:
        return typical(stack) * math.prod(
            ceil_div(typical([x]), SIDE * span) for x in (row, column)
        )

    span = next(
        (
            s
            for s in (4, 2)
            if blocks(s) >= multiprocessors
            and min(typical([row]), typical([column])) > SIDE * s // 2
        ),
        1,
    )
    tile, cells = SIDE * span, list(itertools.product(range(span), repeat=2))
    for name in ("left", "right"):
        w.shared(name, dtype, DEPTH * (tile + 1))  # the spare column spreads writes over the banks
    w.shared("sums", dtype, tile * tile)
    w.line(f"down, across = quotient({m} + {tile - 1}, {tile}), quotient({n} + {tile - 1}, {tile})")
    w.bind_flat(stack, "quotient(block, down * across)")
    w.line(
        f"top = remainder(quotient(block, across), down) * {tile}",
        f"first = remainder(block, across) * {tile}",
        f"y, x = quotient(thread, {SIDE}), remainder(thread, {SIDE})",
        *(f"sum{r}{c} = {dtype}(0)" for r, c in cells),
    )
    with w.block(f"for step in range(quotient({k} + {DEPTH - 1}, {DEPTH})):"):
        for name, value, axis, start, stop in (
            ("left", a, row, "top", m),
            ("right", b, column, "first", n),
        ):
            along_k = unit_strides(value, term) >= unit_strides(value, axis)
            i, j = ("y", "x") if along_k else ("x", "y")  # adjacent threads read adjacent elements
            with w.block(f"for part in range({span}):"):
                w.line(f"place = part * {SIDE} + {i}", f"value = {dtype}(0)")
                with w.block(f"if ({start} + place < {stop}) & (step * {DEPTH} + {j} < {k}):"):
                    w.bind(axis, f"{start} + place")
                    w.bind(term, f"step * {DEPTH} + {j}", "k")
                    w.line(f"value = {w.value(value)}")
                w.line(f"{name}[{j} * {tile + 1} + place] = value")
        w.line("cuda.syncthreads()")
        with w.block(f"for k in range({DEPTH}):"):
            w.line(*(f"a{r} = left[k * {tile + 1} + {r * SIDE} + y]" for r in range(span)))
            w.line(*(f"b{c} = right[k * {tile + 1} + {c * SIDE} + x]" for c in range(span)))
            w.line(*(f"sum{r}{c} = fma(a{r}, b{c}, sum{r}{c})" for r, c in cells))
        w.line("cuda.syncthreads()")
    # Each thread reads back only its own sums: in memory they can be indexed, so one loop serves.
    w.line(*(f"sums[{i * THREADS} + thread] = sum{r}{c}" for i, (r, c) in enumerate(cells)))
    with w.block(f"for cell in range({len(cells)}):"):
        w.line(f"row = top + quotient(cell, {span}) * {SIDE} + y")
        w.line(f"column = first + remainder(cell, {span}) * {SIDE} + x")
        with w.block(f"if (row < {m}) & (column < {n}):", {row: "row", column: "column"}):
            w.bind(anchor, f"sums[cell * {THREADS} + thread]", "total")
            w.effects()
    tiles = math.prod(ceil_div(extent(axis), tile) for axis in (row, column))
    return w.finish(math.prod(map(extent, stack)) * tiles)
