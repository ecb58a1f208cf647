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

SHARED_BYTES = 96_000  # every card with tensor cores offers this; two blocks fit on the larger ones
PLAIN_SHARED_BYTES = 47_000  # and every card this
CARRY = 2**12  # exact sums move multiples of this to a second accumulator


class Panel(NamedTuple):
    """One operand's part of a stage in shared memory: rows of 16-byte chunks, as in global memory.

    Chunks are permuted within a row, so that eight rows of a column lie in different banks.
    """

    start: int  # in bytes
    rows: int
    chunks: int
    along_terms: bool

    @property
    def end(self) -> int:
        return self.start + 16 * self.rows * self.chunks

    @property
    def ways(self) -> int:
        return math.gcd(self.chunks, 8)


class BlockTile(NamedTuple):
    dtype: str
    rows: int
    columns: int
    depth: int  # terms in a stage
    splits: int  # groups of threads that share those terms
    left_along_terms: bool
    right_along_terms: bool
    carry_every: int  # slices of 16 terms, for exact sums on tensor cores; or 0

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return 16 // np.dtype(self.dtype).itemsize

    @property
    def panels(self) -> tuple[Panel, Panel]:
        def panel(start: int, count: int, along_terms: bool) -> Panel:
            rows, length = (count, self.depth) if along_terms else (self.depth, count)
            return Panel(start, rows, length // self.chunk, along_terms)

        left = panel(0, self.rows, self.left_along_terms)
        return left, panel(left.end, self.columns, self.right_along_terms)

    @property
    def warps(self) -> tuple[int, int]:
        return _warps(self.rows, self.columns)

    @property
    def pitch(self) -> int:
        """Of the sums in shared memory."""
        return self.columns + 8

    @property
    def planes(self) -> int:
        """Of sums: one for each group of threads, and as many of carries."""
        return self.splits * (2 if self.carry_every else 1)

    @property
    def sum_dtype(self) -> str:
        return "float32" if self.dtype == HALF else self.dtype


def _warps(rows: int, columns: int) -> tuple[int, int]:
    """Down and across a tile. Each has whole squares of 16."""
    across = 2 if columns % 32 == 0 else 1
    return min(rows // 16, WARPS // 2), across


def cycles(dtype: str, rows: int, columns: int, terms: int) -> float:
    """Roughly what a block costs: to copy, to multiply, and to run the effects."""
    rate = {HALF: 2048, "float32": 96}.get(dtype, 32)
    copied = (rows + columns) * np.dtype(dtype).itemsize / 64
    return terms * (copied + rows * columns / rate) + rows * columns / 4 + 400


def choose_shape(dtype: str, m: int, n: int, k: int, room: float, small: bool) -> tuple[int, int]:
    """The rows and columns that leave the busiest of `room` multiprocessors the least to do."""
    sides = (16, 32, 64) if dtype != HALF else (16, 32, 64, 128)
    shapes = itertools.product(sides, sides if dtype != HALF else (*sides, 48, 96))
    if small or k < 192:  # short sums leave the effects too much to do in a large tile
        shapes = (shape for shape in shapes if math.prod(shape) <= 64 * 64)  # type: ignore[assignment]

    def cost(shape: tuple[int, int]) -> float:
        turns = math.ceil(ceil_div(m, shape[0]) * ceil_div(n, shape[1]) / room)
        return (turns + 0.25) * cycles(dtype, *shape, k)

    return min(shapes, key=cost)


def choose_tile(
    dtype: str, shape: tuple[int, int], k: int, along_terms: tuple[bool, bool], span: int | None
) -> BlockTile:
    """`span` is the most terms that a float32 may add up, if the product has more."""
    rows, columns = shape
    if dtype == HALF:
        splits = WARPS // math.prod(_warps(rows, columns))
        depth = min(64 if splits == 1 else 128, padded(k, 16 * splits))
    else:
        splits = THREADS * 16 // (rows * columns)
        depth = max(16, 16 // np.dtype(dtype).itemsize * splits * (2 if splits < 16 else 1))
    carry_every = 0 if span is None else min(span // 16, depth // 16 // splits)
    return BlockTile(dtype, rows, columns, depth, splits, *along_terms, carry_every)
