"""The CPU's template for a matrix product. A unit of work is a block of the result.

A block takes its terms in *passes*. Each pass packs the right operand into the workspace, and then
one *strip* of the left operand's rows after another, which the microkernel multiplies. Operands are
computed as they are packed, and the epilogue runs on each strip of sums while it is in cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from symfx.ir.extent import DynamicDim, ceil_div
from symfx.ir.index import LoopIndex, Matmul, extent, trip_count
from symfx.ir.scalar import Scalar

from ..emitter import KernelSource
from ..kernel import lies_along_terms, runs_of, substitute
from ..memory import padded
from .emitter import CpuEmitter, pieces
from .host import block_words, tile_for

STEPS = 128
"""The words of each operand in one pass, so that a tile's columns stay in the first-level cache."""
ROWS = 48
"""The rows of a strip, which are a multiple of every tile's."""
WIDEST = 1280
"""The most columns of a block. Long rows keep the epilogue's loads streaming."""
LINE = STEPS + 16
"""The pitch of an operand that is packed along its terms."""
ROOM = STEPS // 8 + 4
"""The entries that one list of `microkernel.find_runs` may need."""
CACHE_LINE = 16
"""The 32-bit words in a cache line, and in the widest vector."""


class OperandSlice(NamedTuple):
    """`length` rows of the left operand or columns of the right, from `first`, a multiple of `block`."""

    value: Scalar
    axis: Scalar
    first: str
    length: str
    block: int


class CpuMatmul:
    """Chooses the blocking of one matrix product, and prints its loops.

    The result has `down` by `across` blocks of `height` by `width`, for each of `stacked` matrices.
    A pass takes `depth` terms, which fill `steps` words.
    """

    def __init__(self, code: CpuEmitter, threads: int) -> None:
        matmul = code.kernel.main_reduction
        assert isinstance(matmul, Matmul)
        self.code = code
        self.matmul = matmul
        *self.stack, self.row, self.column = code.kernel.axes
        self.k = matmul.reduction_loop
        self.stacked = trip_count(self.stack)

        columns = extent(self.column)
        self.tile = tile_for(matmul.lhs.dtype, None if isinstance(columns, DynamicDim) else columns)
        self.has_pairs = self.tile.group == 2
        """Whether a word holds two int16 terms."""
        self.by_rows = lies_along_terms(matmul.lhs, self.row, self.k)
        """Whether the left operand is packed with a line for each row, and not for each step."""

        self.depth = self._choose_depth()
        self.passes = ceil_div(extent(self.k), self.depth)
        self.steps = self.depth // self.tile.group
        self._choose_blocks(threads)

    def _choose_depth(self) -> int:
        """Cut the terms into even passes, which suit the cache and cannot overflow a register."""
        terms = extent(self.k)
        group = self.tile.group
        limit = self.matmul.summing.flush_every
        if terms <= limit:
            limit += 1  # The zero that completes the last word does not count.
        most = min(STEPS * group, max(group, limit))

        run = 1
        if self.by_rows:
            run, _ = runs_of(self.k, [self.matmul.lhs])
        unit = math.lcm(run if run <= most // 2 else 1, group)  # Short runs are not cut.
        passes = ceil_div(terms, most // unit * unit)
        return padded(ceil_div(terms, passes), unit)

    def _choose_blocks(self, threads: int) -> None:
        """Cut the longer side for the threads, since each block loads the shorter one again."""
        tile = self.tile
        rows = extent(self.row)
        columns = extent(self.column)
        widest = min(block_words() // self.steps, WIDEST)
        if self.passes > 1:  # All of a block's sums then wait in the cache between passes.
            tallest = block_words() // min(columns, widest)
        else:
            tallest = 2**30 // widest  # A thread counts in an int32.
        if rows > columns:
            self.across, self.width = pieces(columns, widest, 1, 1, tile.columns)
            others = self.stacked * self.across
            self.down, self.height = pieces(rows, tallest, others, threads, tile.rows)
        else:
            self.down, self.height = pieces(rows, tallest, 1, 1, tile.rows)
            others = self.stacked * self.down
            self.across, self.width = pieces(columns, widest, others, threads, tile.columns)

    def emit(self) -> KernelSource:
        """Print the kernel."""
        code = self.code
        self._declare()
        m, n, k = (code.number(extent(axis)) for axis in (self.row, self.column, self.k))
        with code.block("for unit in range(start, stop):"):
            code.bind_flat(self.stack, "quotient(unit, down * across)")
            code.line(
                "top = remainder(quotient(unit, across), down) * block_m",
                "first = remainder(unit, across) * block_n",
                f"height = smaller(block_m, {m} - top)",
                f"width = smaller(block_n, {n} - first)",
            )
            with code.block("for done in range(passes):"):
                code.line("base = done * block_k", f"depth = smaller(block_k, {k} - base)")
                code.line("steps = quotient(depth + 1, 2)" if self.has_pairs else "steps = depth")
                self._pack_right()
                with code.block(f"for strip in range(quotient(height + {ROWS - 1}, {ROWS})):"):
                    self._strip()
        setup = f"multiply, transpose, find_runs = inner_loops{(self.by_rows, *self.tile)}\n"
        return code.finish(self.stacked * self.down * self.across)._replace(setup=setup)

    def _declare(self) -> None:
        """Declare the workspace, and the blocking as arguments so that it changes no source."""
        code = self.code
        word = "int32" if self.has_pairs else self.matmul.lhs.dtype
        # With an odd number of lines in a row, a column spreads over the whole cache.
        pitch = padded(self.width, CACHE_LINE) | CACHE_LINE
        rows_of_sums = self.height if self.passes > 1 else ROWS
        code.workspace("left", word, ROWS * LINE)
        code.workspace("right", word, padded(self.steps, CACHE_LINE) * pitch)
        code.workspace("sums", self.matmul.dtype, rows_of_sums * pitch)
        if self.matmul.summing.sparse:
            code.workspace("runs", "int64", ROWS * ROOM)
        code.argument("down", self.down)
        code.argument("across", self.across)
        code.argument("passes", self.passes)
        code.argument("pitch", pitch)
        code.argument("block_m", self.height)
        code.argument("block_n", self.width)
        code.argument("block_k", self.depth)

    def _pack_right(self) -> None:
        """Pack one pass of the right operand, with a line for each step."""
        code = self.code
        rhs = self.matmul.rhs
        if not lies_along_terms(rhs, self.column, self.k):
            whole = OperandSlice(rhs, self.column, "first", "width", self.width)
            self._pack_across(whole, "right", "pitch")
            return
        # A few columns at a time are read along their terms into `left`, which is free for now.
        lanes = self.tile.lanes
        part = OperandSlice(rhs, self.column, f"first + part * {lanes}", "columns", lanes)
        with code.block(f"for part in range(quotient(width + {lanes - 1}, {lanes})):"):
            code.line(f"columns = smaller({lanes}, width - part * {lanes})")
            self._pack_along(part)
            code.line(f"transpose(left, {LINE}, right, part * {lanes}, pitch, steps)")

    def _strip(self) -> None:
        """Pack a strip of the left operand and multiply it. After the last pass, run the epilogue."""
        code = self.code
        code.line(f"rows = smaller({ROWS}, height - strip * {ROWS})")
        code.line(f"kept = select(passes > 1, strip * {ROWS}, 0)")
        first_row = f"top + strip * {ROWS}"
        part = OperandSlice(
            self.matmul.lhs, self.row, first_row, "rows", math.gcd(self.height, ROWS)
        )
        if self.by_rows:
            self._pack_along(part)
            pitch = LINE
            strides = f"{LINE}, 1"
        else:
            self._pack_across(part, "left", str(ROWS))
            pitch = ROWS
            strides = f"1, {ROWS}"

        arguments = f"left, {strides}, right, sums, kept, pitch, rows, width, steps, done == 0"
        if self.matmul.summing.sparse:
            code.line(f"find_runs(left, {pitch}, rows, steps, runs, {ROOM})")
            arguments += f", runs, {ROOM}"
        code.line(f"multiply({arguments})")

        values = code.kernel.values
        with code.block("for i in range(select(done == passes - 1, rows, 0)):"):
            code.bind(self.row, f"{first_row} + i")
            with code.innermost_loop("j", "width", self.column, "first", values, self.width):
                code.bind(self.matmul, "sums[(kept + i) * pitch + j]", "total")
                code.emit_epilogue()

    def _pack_along(self, part: OperandSlice) -> None:
        """Pack into `left`, with a line of terms for each row or column."""
        code = self.code
        terms = "as_terms(left)" if self.has_pairs else "left"
        line_start = f"i * {LINE * self.tile.group}"
        with code.block(f"for i in range({part.length}):"):
            code.bind(part.axis, f"{part.first} + i")
            with code.innermost_loop("k", "depth", self.k, "base", [part.value], self.depth):
                code.line(f"{terms}[{line_start} + k] = {code.value(part.value)}")
            if self.has_pairs:  # This completes the last word of an odd depth.
                code.line(f"{terms}[{line_start} + depth] = int16(0)")

    def _pack_across(self, part: OperandSlice, target: str, pitch: str) -> None:
        """Pack into `target`, with a line of words for each step."""
        code = self.code
        values = [part.value]
        with code.block("for k in range(steps):"):
            code.bind(self.k, f"base + k * {self.tile.group}", "k")
            if self.has_pairs:
                # After an odd depth, the last term is read again and then masked out.
                second = LoopIndex(extent(self.k))
                values.append(substitute(part.value, self.k, second))
                code.bind(second, "base + smaller(k * 2 + 1, depth - 1)", "k")
                code.line("exists = select(k * 2 + 1 < depth, int32(-1), int32(65535))")
            with code.innermost_loop("j", part.length, part.axis, part.first, values, part.block):
                terms = ", ".join(map(code.value, values))
                word = f"int32(pair({terms}) & exists)" if self.has_pairs else terms
                code.line(f"{target}[k * {pitch} + j] = {word}")
