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
"""The most shared memory that a block takes, if the card has it. Two blocks fit on the larger ones."""
FEWEST_STAGES = 2
TENSOR_TYPES = {"float16": "f16", "bfloat16": "bf16"}
"""The instructions of tensor cores, and how PTX spells their operands' type."""
CARRY = 2**12
"""Exact sums move multiples of this to a second accumulator."""
CHUNK_BYTES = 16
"""The widest load or copy of one thread."""
SLICE = 16
"""The terms that one instruction of a tensor core takes."""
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
    """The `rows` by `columns` of a product that one block computes, by an `instruction`."""

    instruction: str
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
    in_halves: bool = False
    """Whether a slice takes two instructions of 8 terms, as it does at compute capability 7.5."""

    @property
    def on_tensor_cores(self) -> bool:
        """Whether warps multiply by `mma`. Otherwise each thread does by multiply-adds."""
        return self.instruction in TENSOR_TYPES

    @property
    def dtype(self) -> str:
        """The dtype in which memory holds the operands."""
        return HALF if self.on_tensor_cores else self.instruction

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
    def thread_shape(self) -> tuple[int, int]:
        """The rows and the columns of each thread's sums, without tensor cores."""
        return max(4, self.rows // 16), max(4, self.columns // 16)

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
        return "float32" if self.on_tensor_cores else self.dtype

    @property
    def sum_bytes(self) -> int:
        """The shared memory of the sums. The stages use the same memory, before the sums do."""
        return self.planes * self.rows * self.pitch * np.dtype(self.sum_dtype).itemsize


def _warps(rows: int, columns: int) -> tuple[int, int]:
    """Lay warps down a tile and across it, so that each has whole squares of 16."""
    across = 2 if columns % 32 == 0 else 1
    return min(rows // 16, WARPS // 2), across


def cycles(tile: BlockTile, terms: int) -> float:
    """Estimate what a block costs: to copy, to multiply, to run the epilogue, and to start."""
    multiply_adds_per_cycle = {HALF: 2048, "float32": 96}.get(tile.dtype, 32)
    copying = (tile.rows + tile.columns) * np.dtype(tile.dtype).itemsize / 64
    multiplying = tile.rows * tile.columns / multiply_adds_per_cycle
    epilogue = tile.rows * tile.columns / 4
    return terms * (copying + multiplying) + epilogue + 400


class Problem(NamedTuple):
    """A product of m by k and k by n, by an `instruction`."""

    instruction: str
    m: int
    n: int
    k: int
    along_terms: tuple[bool, bool]
    flush_every: int | None
    """The most terms that a float32 may add up, if the product has more."""
    divides: bool
    """Whether finding an operand takes divisions, for which the largest tiles leave no registers."""


def choose_tile(problem: Problem, room: float, shared_bytes: int) -> BlockTile:
    """Choose the tile that leaves the busiest of `room` multiprocessors the least to do."""
    sides = [16, 32, 64]
    shapes = list(itertools.product(sides, sides))
    if problem.instruction in TENSOR_TYPES:
        shapes = list(itertools.product([*sides, 128], [*sides, 128, 48, 96]))
    elif problem.instruction == "float32":
        shapes += [(128, 64), (64, 128)]  # 128 by 128 would spill registers.
    most_sums = 128 * 64 if problem.divides else 128 * 128
    if problem.flush_every or problem.k < SHORT_SUM:
        most_sums = 64 * 64
    shapes = [(rows, columns) for rows, columns in shapes if rows * columns <= most_sums]

    def cost(tile: BlockTile) -> float:
        blocks = ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)
        return (math.ceil(blocks / room) + 0.25) * cycles(tile, problem.k)

    def fits(tile: BlockTile) -> bool:
        return max(tile.sum_bytes, FEWEST_STAGES * tile.stage_bytes) <= shared_bytes

    return min(filter(fits, (_tile_of(problem, *shape) for shape in shapes)), key=cost)


def _tile_of(problem: Problem, rows: int, columns: int) -> BlockTile:
    """Share a tile's terms among the threads that its sums leave spare."""
    tile = BlockTile(problem.instruction, rows, columns, 0, 0, *problem.along_terms, 0)
    if tile.on_tensor_cores:
        splits = WARPS // math.prod(tile.warps)
        depth = min(64 if splits == 1 else 128, padded(problem.k, SLICE * splits))
    else:
        splits = THREADS * math.prod(tile.thread_shape) // (rows * columns)
        chunks_per_group = 2 if splits < 16 else 1
        depth = max(16, tile.chunk * splits * chunks_per_group)
    carry_every = 0
    if problem.flush_every is not None:
        carry_every = min(problem.flush_every // SLICE, depth // SLICE // splits)
    return tile._replace(depth=depth, splits=splits, carry_every=carry_every)
