"""Cutting a matrix product into blocks and passes, which suit the caches and the threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from symfx.ir.extent import ceil_div, is_dynamic
from symfx.ir.index import Matmul, extent, trip_count
from symfx.util.traced import computed, computed_each

from ..kernel import Kernel, lies_along_terms, runs_of
from ..memory import padded
from .emitter import pieces
from .tiles import block_words, most_steps, packing_for

ROWS = 48
"""The rows of a strip, which are a multiple of every tile's."""
MANY_ROWS = 1000
"""From so many rows, blocks of whole strips divide evenly enough among the threads."""
STEPS_ACROSS = 128
"""The steps of a pass whose left operand is transposed in memory, as in a weight's gradient.

Each tile then reads a part of every line of the strip, so that must stay in the first-level cache.
"""
CACHE_LINE = 16
"""The 32-bit words in a cache line, and in the widest vector."""
WIDEST = 1280
"""The most columns of a block. Long rows keep the epilogue's loads streaming."""


def depth_of(kernel: Kernel) -> int:
    """How many terms of a product's sum one pass adds.

    The passes are of about equal length, and none can overflow the instruction's accumulator.
    """
    matmul = kernel.main_reduction
    assert isinstance(matmul, Matmul)
    k = matmul.reduction_loop
    run, steps = 1, STEPS_ACROSS
    if lies_along_terms(matmul.lhs, kernel.axes[-2], k):
        run, _ = runs_of(k, [matmul.lhs])
        steps = most_steps()
    group = packing_for(matmul.instruction).group
    return computed(_depth, extent(k), matmul.summing.flush_every, run, steps, group)


def _depth(terms: int, limit: int, run: int, steps: int, group: int) -> int:
    if terms <= limit:
        limit += group - 1  # The zeros that complete the last word do not count.
    most = min(steps * group, max(group, limit))
    unit = math.lcm(run if run <= most // 2 else 1, group)  # Short runs are not cut.
    passes = ceil_div(terms, most // unit * unit)
    return padded(ceil_div(terms, passes), unit)


def row_grain(rows: int) -> int:
    """The unit in which a product's rows are cut into blocks: a strip, or for few rows half of one."""
    return ROWS if not is_dynamic(rows) and rows >= MANY_ROWS else ROWS // 2


class Blocks(NamedTuple):
    """The result has `down` by `across` blocks of `height` by `width`, in each of its matrices."""

    down: int
    height: int
    across: int
    width: int

    pitch: int
    """The words between the rows of the packed right operand, and of the sums."""

    kept_rows: int
    """The rows of sums that the workspace holds."""


def blocks_of(kernel: Kernel, steps: int, passes: int, tile_columns: int, threads: int) -> Blocks:
    """Cut the result of a product, whose passes have so many steps."""
    *stack, row, column = kernel.axes
    shape = trip_count(stack), extent(row), extent(column)
    grains = row_grain(extent(row)), tile_columns
    return Blocks(*computed_each(_blocks, *shape, steps, passes, *grains, threads))


def _blocks(
    stacked: int,
    rows: int,
    columns: int,
    steps: int,
    passes: int,
    grain: int,
    tile_columns: int,
    threads: int,
) -> Blocks:
    """Cut the longer side for the threads, since each block loads the shorter one again."""
    widest = min(block_words() // steps, WIDEST)
    if passes > 1:  # All of a block's sums then wait in the cache between passes.
        tallest = block_words() // min(columns, widest)
    else:
        tallest = 2**30 // widest  # A thread counts in an int32.
    if rows > columns:
        across, width = pieces(columns, widest, 1, 1, tile_columns)
        down, height = pieces(rows, tallest, stacked * across, threads, grain)
    else:
        down, height = pieces(rows, tallest, 1, 1, grain)
        across, width = pieces(columns, widest, stacked * down, threads, tile_columns)
    # With an odd number of lines in a row, a column spreads over the whole cache.
    pitch = padded(width, CACHE_LINE) | CACHE_LINE
    return Blocks(down, height, across, width, pitch, height if passes > 1 else ROWS)
