"""The GPU's contraction. A block owns a tile of the result.

Operands stream through a ring of stages in shared memory. The sums then pass through it too, to
the kernel's effects.
"""

from __future__ import annotations

import math

import numpy as np

from symfx.ir.extent import ceil_div
from symfx.ir.index import Load, Matmul, extent

from ..emitter import KernelSource
from ..kernel import unit_strides
from .device import get_device
from .emitter import LANES, THREADS, CudaEmitter, is_adjacent, typical
from .tiles import CARRY, PLAIN_SHARED_BYTES, SHARED_BYTES, choose_shape, choose_tile


class CudaMatmul:
    def __init__(self, w: CudaEmitter, multiprocessors: int) -> None:
        self.w, main_reduction = w, w.kernel.main_reduction
        assert isinstance(main_reduction, Matmul)
        self.main_reduction, (*self.stack, self.row, self.column) = main_reduction, w.kernel.axes
        a, b, how, self.term = (
            main_reduction.lhs,
            main_reduction.rhs,
            main_reduction.summing,
            main_reduction.reduction_loop,
        )
        self.operands = (a, self.row, "top"), (b, self.column, "first")
        left, right = (
            unit_strides(value, self.term) >= max(1, unit_strides(value, axis))
            for value, axis, _ in self.operands
        )
        m, n, k = (typical([axis]) for axis in (self.row, self.column, self.term))
        span = how.flush_every if how.flush_every < extent(self.term) else None
        room = multiprocessors / typical(self.stack)
        shape = choose_shape(a.dtype, m, n, k, room, small=span is not None)
        self.tile = tile = choose_tile(a.dtype, shape, k, (left, right), span)
        self.name = "tile_" + "_".join(str(int(n) if isinstance(n, int) else n) for n in tile)
        self.copies_early = get_device().capability >= (8, 0)
        room = (SHARED_BYTES if self.copies_early else PLAIN_SHARED_BYTES) // tile.panels[1].end
        self.stages = max(2, min(4, room, ceil_div(k, tile.depth) + 1))

    def routine(self) -> KernelSource:
        w, tile, name = self.w, self.tile, self.name
        m, n, k = (w.number(extent(axis)) for axis in (self.row, self.column, self.term))
        stage_bytes, ahead = tile.panels[1].end, self.stages - 1
        w.shared("sums", tile.sum_dtype, tile.planes * tile.rows * tile.pitch)
        w.shared_bytes = max(w.shared_bytes, self.stages * stage_bytes)  # at another time
        w.line(f"down = quotient({m} + {tile.rows - 1}, {tile.rows})")
        w.line(f"across = quotient({n} + {tile.columns - 1}, {tile.columns})")
        w.bind_flat(self.stack, "quotient(block, down * across)")
        w.line(
            f"top = remainder(quotient(block, across), down) * {tile.rows}",
            f"first = remainder(block, across) * {tile.columns}",
            f"steps = quotient({k} + {tile.depth - 1}, {tile.depth})",
            f"cells = {name}_zeros()",
        )
        with w.block(f"for step in range(steps + {ahead}):"):
            w.line(
                *[f"wait_for_copies_but_{ahead - 1}()"] * self.copies_early, "cuda.syncthreads()"
            )
            with w.block("if step < steps:"):  # into the stage that the barrier has just freed
                w.line(f"stage = shared_start() + remainder(step, {self.stages}) * {stage_bytes}")
                self._copy(0)
                self._copy(1)
            w.line(*["commit_copies()"] * self.copies_early)
            with w.block(f"if step >= {ahead}:"):
                w.line(
                    f"stage = shared_start() + remainder(step + 1, {self.stages}) * {stage_bytes}"
                )
                w.line(f"cells = {name}_multiply(cells, stage, thread)")
        w.line("cuda.syncthreads()", f"{name}_spill(cells, sums, thread)", "cuda.syncthreads()")
        self._epilogue()
        tiles = ceil_div(extent(self.row), tile.rows) * ceil_div(extent(self.column), tile.columns)
        parts = ", ".join(f"{name}_{part}" for part in ("zeros", "multiply", "spill", "a", "b"))
        routine = w.finish(math.prod(map(extent, self.stack)) * tiles)
        return routine._replace(setup=f"{parts} = inner_loops{tuple(tile)}\n")

    def _copy(self, side: int) -> None:
        """An operand's panel: in whole chunks that arrive later, where its layout allows that."""
        w, tile, (value, axis, start) = self.w, self.tile, self.operands[side]
        panel, corner = tile.panels[side], [(axis, start), (self.term, f"step * {tile.depth}")]
        (slow, slow_start), (fast, fast_start) = corner if panel.along_terms else corner[::-1]
        whole = isinstance(value, Load) and is_adjacent(value.address, fast, tile.chunk)
        width = tile.chunk if whole and self.copies_early else 1
        across, itemsize = panel.chunks * tile.chunk // width, np.dtype(tile.dtype).itemsize
        count = panel.rows * across
        with w.block(f"for turn in range({ceil_div(count, THREADS)}):"):
            w.line(f"local = turn * {THREADS} + thread")
            with w.block(f"if local < {count}:" if count % THREADS else ""):
                w.line(
                    f"line, place = quotient(local, {across}), remainder(local, {across}) * {width}"
                )
                w.line(f"slow, fast = {slow_start} + line, {fast_start} + place")
                w.line(
                    f"left = select(slow < {w.number(extent(slow))}, {w.number(extent(fast))} - fast, 0)"
                )
                w.line(
                    f"target = {self.name}_{'ab'[side]}(stage, line, quotient(place, {tile.chunk}))"
                )
                names = {slow: "slow", fast: "fast"}
                if width > 1:
                    assert isinstance(value, Load)
                    with w.block("", names):
                        source = f"{w.buffer(value.buffer)}, select(left > 0, {w.value(value.address)}, 0)"
                        w.line(
                            f"copy_chunk(target, {source}, larger(0, smaller(left, {width})) * {itemsize})"
                        )
                    return
                w.line(f"value = {tile.dtype}(0)")
                with w.block("if left > 0:", names):
                    w.line(f"value = {w.value(value)}")
                w.line(f"store_shared(target + remainder(place, {tile.chunk}) * {itemsize}, value)")

    def _epilogue(self) -> None:
        w, tile = self.w, self.tile
        wide = w.has_vectors() and tile.rows * tile.columns > THREADS
        lanes = LANES if wide else 1
        across, plane = tile.columns // lanes, tile.rows * tile.pitch
        m, n = (w.number(extent(axis)) for axis in (self.row, self.column))
        with w.block(f"for turn in range({ceil_div(tile.rows * across, THREADS)}):"):
            w.line(f"local = turn * {THREADS} + thread")
            w.line(f"line, place = quotient(local, {across}), remainder(local, {across}) * {lanes}")
            w.line("row, column = top + line, first + place", f"at = line * {tile.pitch} + place")
            exists = f"if (line < {tile.rows}) & (row < {m}) & (column < {n}):"
            with w.block(exists, {self.row: "row", self.column: "column"}):
                self._add_planes("total", 0, plane, lanes)
                if tile.carry_every:
                    self._add_planes("carry", tile.splits * plane, plane, lanes)
                    w.line(
                        *(
                            f"total_{i} = fma(carry_{i}, float32({CARRY}), total_{i})"
                            for i in range(lanes)
                        )
                    )
                if wide:
                    w.emit_vector_epilogue("column")
                else:
                    w.bind(self.main_reduction, "total_0")
                    w.emit_epilogue()

    def _add_planes(self, name: str, start: int, plane: int, lanes: int) -> None:
        def load(prefix: str, offset: str) -> str:
            source = f"load_lanes(sums, at + {offset})" if lanes > 1 else f"sums[at + {offset}]"
            return f"{', '.join(f'{prefix}_{i}' for i in range(lanes))} = {source}"

        self.w.line(load(name, str(start)))
        if self.tile.splits > 1:
            with self.w.block(f"for group in range(1, {self.tile.splits}):"):
                self.w.line(load("more", f"{start} + group * {plane}"))
                self.w.line(*(f"{name}_{i} += more_{i}" for i in range(lanes)))
