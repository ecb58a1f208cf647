"""How a block of threads lays out its part of a product, and the rule that chooses that."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from symfx.ir.extent import ceil_div
from symfx.util.dtypes import HALF

from ..memory import padded
from .emitter import THREADS, WARPS

SHARED_BYTES = 96_000
"""The shared memory that every card with tensor cores offers. Two blocks fit on the larger ones."""
PLAIN_SHARED_BYTES = 47_000
"""The shared memory that every card offers."""
CARRY = 2**12
"""Exact sums move multiples of this to a second accumulator."""
CHUNK_BYTES = 16
"""The widest load or copy of one thread."""
SLICE = 16
"""The terms that one instruction of a tensor core takes."""
THREAD_SUMS = 4 * 4
"""The square of sums that each thread keeps, without tensor cores."""
SHORT_SUM = 192
"""With fewer terms than this, a large tile would leave the epilogue too much to do."""


class Panel(NamedTuple):
    """One operand's part of a stage in shared memory: rows of 16-byte chunks, as in global memory.

    Chunks are permuted within a row, so that eight rows of a column lie in different banks.
    """

    start: int
    """The offset within the stage, in bytes."""
    rows: int
    chunks: int
    along_terms: bool
    """Whether each row runs along the terms."""

    @property
    def end(self) -> int:
        """The offset of the first byte after the panel."""
        return self.start + CHUNK_BYTES * self.rows * self.chunks

    @property
    def ways(self) -> int:
        """How many different permutations its rows have."""
        return math.gcd(self.chunks, 8)


class BlockTile(NamedTuple):
    """The `rows` by `columns` of a product that one block computes, from operands of `dtype`."""

    dtype: str
    rows: int
    columns: int
    depth: int
    """The terms in a stage."""
    splits: int
    """The groups of threads that share those terms."""
    left_along_terms: bool
    right_along_terms: bool
    carry_every: int
    """After how many slices an exact sum on tensor cores moves its carries; or 0."""

    @property
    def chunk(self) -> int:
        """The number of elements in a chunk."""
        return CHUNK_BYTES // np.dtype(self.dtype).itemsize

    @property
    def panels(self) -> tuple[Panel, Panel]:
        """Where the left and the right operand lie in a stage."""

        def panel(start: int, count: int, along_terms: bool) -> Panel:
            rows, length = (count, self.depth) if along_terms else (self.depth, count)
            return Panel(start, rows, length // self.chunk, along_terms)

        left = panel(0, self.rows, self.left_along_terms)
        return left, panel(left.end, self.columns, self.right_along_terms)

    @property
    def stage_bytes(self) -> int:
        """The size of a stage."""
        _, right = self.panels
        return right.end

    @property
    def warps(self) -> tuple[int, int]:
        """How many warps lie down the tile and across it, on tensor cores."""
        return _warps(self.rows, self.columns)

    @property
    def warp_shape(self) -> tuple[int, int]:
        """The rows and the columns of each of those warps."""
        down, across = self.warps
        return self.rows // down, self.columns // across

    @property
    def pitch(self) -> int:
        """The distance between rows of the sums in shared memory."""
        return self.columns + 8

    @property
    def planes(self) -> int:
        """The copies of the sums there: one for each group of threads, and as many of any carries."""
        return self.splits * (2 if self.carry_every else 1)

    @property
    def sum_dtype(self) -> str:
        """The dtype of the sums."""
        return "float32" if self.dtype == HALF else self.dtype


def _warps(rows: int, columns: int) -> tuple[int, int]:
    """Lay warps down a tile and across it, so that each has whole squares of 16."""
    across = 2 if columns % 32 == 0 else 1
    return min(rows // 16, WARPS // 2), across


def cycles(dtype: str, rows: int, columns: int, terms: int) -> float:
    """Estimate what a block costs: to copy, to multiply, to run the epilogue, and to start."""
    multiply_adds_per_cycle = {HALF: 2048, "float32": 96}.get(dtype, 32)
    copying = (rows + columns) * np.dtype(dtype).itemsize / 64
    multiplying = rows * columns / multiply_adds_per_cycle
    epilogue = rows * columns / 4
    return terms * (copying + multiplying) + epilogue + 400


def choose_shape(dtype: str, m: int, n: int, k: int, room: float, small: bool) -> tuple[int, int]:
    """Choose the rows and columns that leave the busiest of `room` multiprocessors the least to do.

    The product is of m by k and k by n. With `small`, the tile has at most 64 * 64 sums.
    """
    if dtype == HALF:
        shapes = list(itertools.product((16, 32, 64, 128), (16, 32, 64, 128, 48, 96)))
    else:
        shapes = list(itertools.product((16, 32, 64), (16, 32, 64)))
    if small or k < SHORT_SUM:
        shapes = [(rows, columns) for rows, columns in shapes if rows * columns <= 64 * 64]

    def cost(shape: tuple[int, int]) -> float:
        rows, columns = shape
        turns = math.ceil(ceil_div(m, rows) * ceil_div(n, columns) / room)
        return (turns + 0.25) * cycles(dtype, rows, columns, k)

    return min(shapes, key=cost)


def choose_tile(
    dtype: str,
    shape: tuple[int, int],
    k: int,
    along_terms: tuple[bool, bool],
    flush_every: int | None,
) -> BlockTile:
    """Share a tile's terms among the threads that its sums leave spare.

    `flush_every` is the most terms that a float32 may add up, if the product has more.
    """
    rows, columns = shape
    if dtype == HALF:
        splits = WARPS // math.prod(_warps(rows, columns))
        depth = min(64 if splits == 1 else 128, padded(k, SLICE * splits))
    else:
        splits = THREADS * THREAD_SUMS // (rows * columns)
        chunk = CHUNK_BYTES // np.dtype(dtype).itemsize
        chunks_per_group = 2 if splits < 16 else 1
        depth = max(16, chunk * splits * chunks_per_group)
    carry_every = 0
    if flush_every is not None:
        carry_every = min(flush_every // SLICE, depth // SLICE // splits)
    return BlockTile(dtype, rows, columns, depth, splits, *along_terms, carry_every)
