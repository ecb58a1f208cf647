"""Split-K: a long product with a small result is cut along its terms, so that it fills the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable
from symfx.graph.rewrite import remake
from symfx.ir.extent import ceil_div, which_dynamic
from symfx.util.dtypes import POISON

from .blas import suits

LEAST_TERMS = 1024
"""The fewest terms of a part."""
CHUNK = 8
"""A part has a multiple of this many terms, so that it starts on a whole chunk."""
TILE = 64
"""The side of the tile that a block is assumed to compute."""
BLOCKS_EACH = 8
"""How many such tiles a multiprocessor gets at most."""
LARGEST_TERM = 2**22
"""The largest product of two codes on tensor cores."""


def split_long_product(
    multiprocessors: int, node: Apply, inputs: list[Variable]
) -> Sequence[Variable]:
    """Rewrite a product as the sum of a stack of shorter ones, if that is worth it."""
    count = _count_of_parts(node, multiprocessors)
    if count == 1:
        return remake(node, inputs)
    a, b = inputs
    y = node.outputs[0]
    *stack, rows, columns = y.static_shape
    terms = node.inputs[0].static_shape[-1] // count
    left = ops.reshape(a, [*stack, rows, count, terms]).swapaxes(-2, -3)
    right = ops.reshape(b, [*stack, count, terms, columns])
    parts = node.op(left, right)
    if not isinstance(node.op, ops.CodeDot) or not node.op.are_whole:
        return [parts.sum(-3)]
    # Sums of codes are added as integers, so that they stay exact.
    unit = Constant(np.int32(0))
    total = ops.Encode("int64")(parts, unit).sum(-3)
    return [ops.Decode(y.dtype, poisoned=True)(total, unit)]


def _count_of_parts(node: Apply, multiprocessors: int) -> int:
    """Choose how many parts to cut a node into. It is 1 for one that is to stay as it is."""
    op = node.op
    if not isinstance(op, ops.Dot):
        return 1
    terms = op.terms(node)
    if any(which_dynamic([terms])) or suits(node):
        return 1
    shape = node.outputs[0].static_shape
    if any(which_dynamic(shape)):
        return 1
    if isinstance(op, ops.CodeDot) and op.are_whole:
        # The sum of each part must be exact, and their total must not be taken for a NaN.
        if op.how.flush_every < terms or terms * LARGEST_TERM >= POISON:
            return 1
    *stack, rows, columns = shape
    blocks = math.prod(stack) * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    if blocks >= 2 * multiprocessors:
        return 1
    most = min(BLOCKS_EACH * multiprocessors // max(1, blocks), terms // LEAST_TERMS)
    return max((n for n in range(2, most + 1) if terms % (CHUNK * n) == 0), default=1)
