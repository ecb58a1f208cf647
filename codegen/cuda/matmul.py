"""The GPU's template for a matrix product. A block owns a tile of the result.

Operands stream through a ring of stages in shared memory. The sums then pass through it too, to
the kernel's epilogue.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from symfx.ir.extent import ceil_div, is_dynamic
from symfx.ir.index import Load, Matmul, Quotient, extent, trip_count
from symfx.ir.scalar import Scalar, find

from ..emitter import KernelSource
from ..kernel import lies_along_terms
from .device import get_device
from .emitter import LANES, THREADS, CudaEmitter, is_adjacent, lane_names, typical, verbatim
from .tiles import CARRY, FEWEST_STAGES, SHARED_BYTES, Panel, Problem, choose_tile

MOST_STAGES = 4
SPARE_BYTES = 2048
"""The shared memory that is left for the epilogue's side reductions."""


class _Operand(NamedTuple):
    """One side of the product. `axis` is its loop other than the terms', and starts at `start`."""

    letter: str
    value: Scalar
    axis: Scalar
    start: str
    panel: Panel


class CudaMatmul:
    """Chooses the tile of one matrix product, and prints its loops."""

    def __init__(self, code: CudaEmitter, multiprocessors: int) -> None:
        matmul = code.kernel.main_reduction
        assert isinstance(matmul, Matmul)
        self.code = code
        self.matmul = matmul
        *self.stack, self.row, self.column = code.kernel.axes
        self.k = matmul.reduction_loop

        m, n, k = (typical([axis]) for axis in (self.row, self.column, self.k))
        flush_every = matmul.summing.flush_every
        along_terms = (
            lies_along_terms(matmul.lhs, self.row, self.k),
            lies_along_terms(matmul.rhs, self.column, self.k),
        )
        flushes = flush_every if flush_every < extent(self.k) else None
        divides = bool(find(Quotient, matmul.operands))
        problem = Problem(matmul.instruction, m, n, k, along_terms, flushes, divides)
        device = get_device()
        self.has_async_copy = device.capability >= (8, 0)
        shared_bytes = min(SHARED_BYTES, device.shared_bytes - SPARE_BYTES)
        tile = choose_tile(problem, multiprocessors / typical(self.stack), shared_bytes)
        self.tile = tile._replace(in_halves=device.capability < (8, 0))
        self.name = "tile_" + "_".join(str(int(x) if isinstance(x, int) else x) for x in self.tile)

        fitting = shared_bytes // tile.stage_bytes
        useful = ceil_div(k, tile.depth) + 1
        most = MOST_STAGES if self.has_async_copy else FEWEST_STAGES
        self.stages = min(most, fitting, useful)

    def emit(self) -> KernelSource:
        """Print the kernel."""
        code = self.code
        tile = self.tile
        m, n, k = (code.spell(extent(axis)) for axis in (self.row, self.column, self.k))
        code.shared("sums", tile.sum_dtype, tile.planes * tile.rows * tile.pitch)
        code.shared_bytes = max(code.shared_bytes, self.stages * tile.stage_bytes)
        code.line(f"down = quotient({m} + {tile.rows - 1}, {tile.rows})")
        code.line(f"across = quotient({n} + {tile.columns - 1}, {tile.columns})")
        code.bind_flat(self.stack, verbatim("quotient(block, down * across)"))
        code.line(
            f"top = remainder(quotient(block, across), down) * {tile.rows}",
            f"first = remainder(block, across) * {tile.columns}",
            f"steps = quotient({k} + {tile.depth - 1}, {tile.depth})",
            f"cells = {self.name}_zeros()",
        )
        self._main_loop()
        code.line("cuda.syncthreads()")
        code.line(f"{self.name}_spill(cells, sums, thread)")
        code.line("cuda.syncthreads()")
        self._epilogue()

        down = ceil_div(extent(self.row), tile.rows)
        across = ceil_div(extent(self.column), tile.columns)
        source = code.finish(trip_count(self.stack) * (down * across))
        names = [f"{self.name}_{part}" for part in ("zeros", "multiply", "spill", "a", "b")]
        source.setup = f"{', '.join(names)} = inner_loops{tuple(tile)}\n"
        return source

    def _main_loop(self) -> None:
        """In each step, start to fill one stage, and multiply the oldest of the others."""
        code = self.code
        ahead = self.stages - 1
        left, right = self.tile.panels
        with code.block(f"for step in range(steps + {ahead}):"):
            if self.has_async_copy:
                code.line(f"wait_for_copies_but_{ahead - 1}()")
            code.line("cuda.syncthreads()")
            with code.block("if step < steps:"):  # The barrier has just freed this stage.
                self._choose_stage("step")
                self._copy(_Operand("a", self.matmul.lhs, self.row, "top", left))
                self._copy(_Operand("b", self.matmul.rhs, self.column, "first", right))
            if self.has_async_copy:
                code.line("commit_copies()")
            with code.block(f"if step >= {ahead}:"):
                self._choose_stage("step + 1")
                code.line(f"cells = {self.name}_multiply(cells, stage, thread)")

    def _choose_stage(self, number: str) -> None:
        offset = f"remainder({number}, {self.stages}) * {self.tile.stage_bytes}"
        self.code.line(f"stage = shared_start() + {offset}")

    def _copy(self, operand: _Operand) -> None:
        """Fill an operand's panel: in whole chunks, where its layout allows that.

        The panel's rows follow the `slow` loop, and the elements within one follow the `fast` loop.
        """
        code = self.code
        chunk = self.tile.chunk
        value = operand.value
        starts = {operand.axis: operand.start, self.k: f"step * {self.tile.depth}"}
        slow, fast = (operand.axis, self.k) if operand.panel.along_terms else (self.k, operand.axis)
        is_plain = isinstance(value, Load) and is_adjacent(value.address, fast, chunk)
        is_whole = not is_dynamic(extent(fast)) and extent(fast) % chunk == 0
        width = chunk if is_plain and (self.has_async_copy or is_whole) else 1
        across = operand.panel.chunks * chunk // width
        count = operand.panel.rows * across

        with code.block(f"for turn in range({ceil_div(count, THREADS)}):"):
            code.line(f"local = turn * {THREADS} + thread")
            with code.block(f"if local < {count}:" if count % THREADS else ""):
                self._line_and_place(across, width)
                code.line(f"slow, fast = {starts[slow]} + line, {starts[fast]} + place")
                lines, length = code.spell(extent(slow)), code.spell(extent(fast))
                code.line(f"left = select(slow < {lines}, {length} - fast, 0)")
                address = f"{self.name}_{operand.letter}(stage, line, quotient(place, {chunk}))"
                code.line(f"target = {address}")
                names = {slow: "slow", fast: "fast"}
                if isinstance(value, Load) and width > 1:
                    self._copy_chunk(value, names)
                else:
                    self._copy_element(value, names)

    def _line_and_place(self, across: int, width: int) -> None:
        """Find the piece numbered `local`, in lines of `across` pieces of `width` elements each."""
        line = f"quotient(local, {across})"
        place = f"remainder(local, {across}) * {width}"
        self.code.line(f"line, place = {line}, {place}")

    def _copy_chunk(self, load: Load, names: dict[Scalar, str]) -> None:
        """Start to copy a chunk to `target`. Beyond the `left` elements that exist, it gets zeros."""
        code = self.code
        itemsize = np.dtype(self.tile.dtype).itemsize
        with code.block("", names):
            source = f"{code.spell(load.buffer)}, select(left > 0, {code.spell(load.address)}, 0)"
            size = f"larger(0, smaller(left, {self.tile.chunk})) * {itemsize}"
            copy = "copy_chunk" if self.has_async_copy else "copy_chunk_now"
            code.line(f"{copy}(target, {source}, {size})")

    def _copy_element(self, value: Scalar, names: dict[Scalar, str]) -> None:
        """Compute one element, or zero if none is `left`, and store it in the chunk at `target`."""
        code = self.code
        tile = self.tile
        itemsize = np.dtype(tile.dtype).itemsize
        code.line(f"value = {tile.dtype}(0)")
        with code.block("if left > 0:", names):
            code.line(f"value = {code.spell(value)}")
        code.line(f"store_shared(target + remainder(place, {tile.chunk}) * {itemsize}, value)")

    def _epilogue(self) -> None:
        """Go through the tile in shared memory, add up each result's planes, and run the epilogue."""
        code = self.code
        tile = self.tile
        lanes = LANES if code.has_vectors() and tile.rows * tile.columns > THREADS else 1
        across = tile.columns // lanes
        m, n = (code.spell(extent(axis)) for axis in (self.row, self.column))
        with code.block(f"for turn in range({ceil_div(tile.rows * across, THREADS)}):"):
            code.line(f"local = turn * {THREADS} + thread")
            self._line_and_place(across, lanes)
            code.line("row, column = top + line, first + place")
            code.line(f"at = line * {tile.pitch} + place")
            exists = f"if (line < {tile.rows}) & (row < {m}) & (column < {n}):"
            with code.block(exists, {self.row: "row", self.column: "column"}):
                self._add_planes("total", 0, lanes)
                if tile.carry_every:
                    self._add_planes("carry", tile.splits, lanes)
                    for i in range(lanes):
                        code.line(f"total_{i} = fma(carry_{i}, float32({CARRY}), total_{i})")
                if lanes > 1:
                    code.emit_vector_epilogue("column")
                else:
                    code.bind(self.matmul, verbatim("total_0", self.matmul.dtype))
                    code.emit_epilogue()

    def _add_planes(self, name: str, first_plane: int, lanes: int) -> None:
        """Add up what each group of threads has left at `at`, into the lanes of `name`."""
        code = self.code
        plane = self.tile.rows * self.tile.pitch
        start = first_plane * plane

        def load(target: str, offset: str) -> None:
            source = f"load_lanes(sums, at + {offset})" if lanes > 1 else f"sums[at + {offset}]"
            code.line(f"{', '.join(lane_names(target, lanes))} = {source}")

        load(name, str(start))
        if self.tile.splits > 1:
            with code.block(f"for group in range(1, {self.tile.splits}):"):
                load("more", f"{start} + group * {plane}")
                for i in range(lanes):
                    code.line(f"{name}_{i} += more_{i}")
