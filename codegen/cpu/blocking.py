"""Cutting a matrix product into blocks and passes, which suit the caches and the threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from symfx.ir.extent import ceil_div
from symfx.ir.index import Matmul, extent, trip_count

from ..kernel import Kernel, lies_along_terms, runs_of
from ..memory import padded
from .emitter import pieces
from .tiles import block_words, most_steps, packing_for

ROWS = 48
"""The rows of a strip, which are a multiple of every tile's."""
ROW_GRAIN = 24
"""The rows of a block are a multiple of this, which is a multiple of every tile's too."""
WIDEST = 1280
"""The most columns of a block. Long rows keep the epilogue's loads streaming."""


def depth_of(kernel: Kernel) -> int:
    """The terms of one pass. Passes are even, and cannot overflow a register."""
    matmul = kernel.main_reduction
    assert isinstance(matmul, Matmul)
    k = matmul.reduction_loop
    group = packing_for(matmul.instruction).group
    terms = extent(k)
    limit = matmul.summing.flush_every
    if terms <= limit:
        limit += group - 1  # The zeros that complete the last word do not count.
    most = min(most_steps() * group, max(group, limit))

    run = 1
    if lies_along_terms(matmul.lhs, kernel.axes[-2], k):
        run, _ = runs_of(k, [matmul.lhs])
    unit = math.lcm(run if run <= most // 2 else 1, group)  # Short runs are not cut.
    passes = ceil_div(terms, most // unit * unit)
    return padded(ceil_div(terms, passes), unit)


class Blocks(NamedTuple):
    """The result has `down` by `across` blocks of `height` by `width`, in each of its matrices."""

    down: int
    height: int
    across: int
    width: int


def blocks_of(kernel: Kernel, steps: int, passes: int, tile_columns: int, threads: int) -> Blocks:
    """Cut the longer side for the threads, since each block loads the shorter one again."""
    *stack, row, column = kernel.axes
    stacked, rows, columns = trip_count(stack), extent(row), extent(column)
    widest = min(block_words() // steps, WIDEST)
    if passes > 1:  # All of a block's sums then wait in the cache between passes.
        tallest = block_words() // min(columns, widest)
    else:
        tallest = 2**30 // widest  # A thread counts in an int32.
    if rows > columns:
        across, width = pieces(columns, widest, 1, 1, tile_columns)
        down, height = pieces(rows, tallest, stacked * across, threads, ROW_GRAIN)
    else:
        down, height = pieces(rows, tallest, 1, 1, ROW_GRAIN)
        across, width = pieces(columns, widest, stacked * down, threads, tile_columns)
    return Blocks(down, height, across, width)
