"""The CPU's contraction. A unit is a block of the result.

Operands are computed as they are packed into the workspace, and the kernel's effects run on each
strip of sums while it is in cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from symfx.ir.extent import DynamicDim, ceil_div
from symfx.ir.index import LoopIndex, Matmul, extent
from symfx.ir.scalar import Scalar

from ..emitter import KernelSource
from ..kernel import runs_of, substitute, unit_strides
from ..memory import padded
from .emitter import CpuEmitter, pieces
from .host import block_words, tile_for

STEPS = 128  # words of each operand in one pass, so that a tile's columns stay in the first cache
ROWS = 48  # of the left operand at a time; a multiple of every tile's
WIDEST = 1280  # long rows keep the effects' loads streaming
LINE = STEPS + 16  # the pitch of an operand that is packed along its terms
ROOM = STEPS // 8 + 4  # for a list of `microkernel.find_runs`


class OperandSlice(NamedTuple):
    """`length` rows of the left operand or columns of the right, from `first`, a multiple of `block`."""

    value: Scalar
    axis: Scalar
    first: str
    length: str
    block: int


class CpuMatmul:
    def __init__(self, w: CpuEmitter, threads: int) -> None:
        self.w, main_reduction = w, w.kernel.main_reduction
        assert isinstance(main_reduction, Matmul)
        self.main_reduction, (*self.stack, self.row, self.column) = main_reduction, w.kernel.axes
        self.a, self.b = main_reduction.lhs, main_reduction.rhs
        self.how, self.term = main_reduction.summing, main_reduction.reduction_loop
        m, n, k = extent(self.row), extent(self.column), extent(self.term)
        self.tile = tile = tile_for(self.a.dtype, None if isinstance(n, DynamicDim) else n)
        self.word = "int32" if tile.group == 2 else self.a.dtype
        self.by_rows = self._along_terms(self.a, self.row)

        most = min(
            STEPS * tile.group, max(tile.group, self.how.flush_every + (k <= self.how.flush_every))
        )
        run = runs_of(self.term, [self.a])[0] if self.by_rows else 1
        unit = math.lcm(run if run <= most // 2 else 1, tile.group)  # short runs are not cut
        self.depth = padded(ceil_div(k, ceil_div(k, most // unit * unit)), unit)
        self.passes, self.steps = ceil_div(k, self.depth), self.depth // tile.group
        self.stacked = math.prod(map(extent, self.stack))
        widest = min(block_words() // self.steps, WIDEST)
        tallest = block_words() // min(n, widest) if self.passes > 1 else 2**30 // widest
        if (
            m > n
        ):  # cut the longer side for the threads, since each block loads the shorter one again
            self.across, self.width = pieces(n, widest, 1, 1, tile.columns)
            self.down, self.height = pieces(
                m, tallest, self.stacked * self.across, threads, tile.rows
            )
        else:
            self.down, self.height = pieces(m, tallest, 1, 1, tile.rows)
            self.across, self.width = pieces(
                n, widest, self.stacked * self.down, threads, tile.columns
            )

    def _along_terms(self, value: Scalar, axis: Scalar) -> bool:
        return unit_strides(value, self.term) >= max(1, unit_strides(value, axis))

    def _declare(self) -> None:
        w = self.w
        pitch = padded(self.width, 16) | 16  # an odd number of cache lines, so a column spreads out
        w.workspace("left", self.word, ROWS * LINE)
        w.workspace("right", self.word, padded(self.steps, 16) * pitch)
        w.workspace(
            "sums", self.main_reduction.dtype, (self.height if self.passes > 1 else ROWS) * pitch
        )
        if self.how.sparse:
            w.workspace("runs", "int64", ROWS * ROOM)
        sizes = dict(down=self.down, across=self.across, passes=self.passes, pitch=pitch)
        sizes.update(block_m=self.height, block_n=self.width, block_k=self.depth)
        for name, value in sizes.items():
            w.argument(name, value)

    def routine(self) -> KernelSource:
        w, group = self.w, self.tile.group
        self._declare()
        m, n, k = (w.number(extent(axis)) for axis in (self.row, self.column, self.term))
        with w.block("for unit in range(start, stop):"):
            w.bind_flat(self.stack, "quotient(unit, down * across)")
            w.line(
                "top = remainder(quotient(unit, across), down) * block_m",
                "first = remainder(unit, across) * block_n",
                f"height = smaller(block_m, {m} - top)",
                f"width = smaller(block_n, {n} - first)",
            )
            with w.block("for done in range(passes):"):
                w.line("base = done * block_k", f"depth = smaller(block_k, {k} - base)")
                w.line("steps = quotient(depth + 1, 2)" if group == 2 else "steps = depth")
                self._pack_right()
                with w.block(f"for strip in range(quotient(height + {ROWS - 1}, {ROWS})):"):
                    self._strip()
        setup = f"multiply, transpose, find_runs = inner_loops{(self.by_rows, *self.tile)}\n"
        return w.finish(self.stacked * self.down * self.across)._replace(setup=setup)

    def _pack_right(self) -> None:
        w, lanes = self.w, self.tile.lanes
        if not self._along_terms(self.b, self.column):
            self._pack_across(
                OperandSlice(self.b, self.column, "first", "width", self.width), "right", "pitch"
            )
            return
        with w.block(f"for part in range(quotient(width + {lanes - 1}, {lanes})):"):
            w.line(f"columns = smaller({lanes}, width - part * {lanes})")
            self._pack_along(
                OperandSlice(self.b, self.column, f"first + part * {lanes}", "columns", lanes)
            )
            w.line(f"transpose(left, {LINE}, right, part * {lanes}, pitch, steps)")

    def _strip(self) -> None:
        w = self.w
        w.line(f"rows = smaller({ROWS}, height - strip * {ROWS})")
        w.line(f"kept = select(passes > 1, strip * {ROWS}, 0)")
        part = OperandSlice(
            self.a, self.row, f"top + strip * {ROWS}", "rows", math.gcd(self.height, ROWS)
        )
        self._pack_along(part) if self.by_rows else self._pack_across(part, "left", str(ROWS))
        strides, skip = (f"{LINE}, 1" if self.by_rows else f"1, {ROWS}"), ""
        if self.how.sparse:
            skip = f", runs, {ROOM}"
            w.line(f"find_runs(left, {LINE if self.by_rows else ROWS}, rows, steps{skip})")
        w.line(
            f"multiply(left, {strides}, right, sums, kept, pitch, rows, width, steps, done == 0{skip})"
        )
        with w.block("for i in range(select(done == passes - 1, rows, 0)):"):
            w.bind(self.row, f"{part.first} + i")
            with w.span("j", "width", self.column, "first", w.kernel.values, self.width):
                w.bind(self.main_reduction, "sums[(kept + i) * pitch + j]", "total")
                w.emit_epilogue()

    def _pack_along(self, part: OperandSlice) -> None:
        """Into `left`, with a line of terms for each row or column."""
        w, group = self.w, self.tile.group
        target = f"{'as_terms(left)' if group == 2 else 'left'}[i * {LINE * group} + "
        with w.block(f"for i in range({part.length}):"):
            w.bind(part.axis, f"{part.first} + i")
            with w.span("k", "depth", self.term, "base", [part.value], self.depth):
                w.line(f"{target}k] = {w.value(part.value)}")
            if group == 2:  # completes the last word of an odd depth
                w.line(f"{target}depth] = int16(0)")

    def _pack_across(self, part: OperandSlice, target: str, pitch: str) -> None:
        """With a line of words for each step."""
        w, values = self.w, [part.value]
        with w.block("for k in range(steps):"):
            w.bind(self.term, f"base + k * {self.tile.group}", "k")
            if self.tile.group == 2:
                second = LoopIndex(extent(self.term))
                values.append(substitute(part.value, self.term, second))
                w.bind(second, "base + smaller(k * 2 + 1, depth - 1)", "k")
                w.line("exists = select(k * 2 + 1 < depth, int32(-1), int32(65535))")
            with w.span("j", part.length, part.axis, part.first, values, part.block):
                terms = ", ".join(map(w.value, values))
                word = f"int32(pair({terms}) & exists)" if self.tile.group == 2 else terms
                w.line(f"{target}[k * {pitch} + j] = {word}")
